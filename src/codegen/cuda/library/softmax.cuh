// The running softmax that both attention kernels keep, for a warp's 16 rows. A thread has parts of two of them.
namespace kiln {

enum class Masking : u8 { None, ByKey, ByQueryAndKey };

// Scores are kept in units of log 2.
constexpr float kLog2E = 1.44269504F;
KILN_INLINE float unseen() { return bitcast<float>(0xff800000U); }

template <class Problem, class Mask>
KILN_INLINE float bias_of(Mask mask) {
  if constexpr (kSame<Mask, bool>) {
    return mask ? 0 : unseen();
  } else {
    // The most negative finite number, a common mask, must stay finite. Added in float16, it swallows the score.
    const bool swallows = Problem::kWrittenOut && kSame<typename Problem::Element, f16> && mask <= -65504;
    return mask == unseen() ? unseen() : swallows ? -3e38F : op::max(static_cast<float>(mask) * kLog2E, -3e38F);
  }
}

// What a key adds to the scores of all queries.
template <class Problem>
KILN_INLINE float key_bias(const i64* args, int batch, int key) {
  if (key >= Problem::keys(args)) return unseen();
  if constexpr (Problem::kMasking == Masking::ByKey) {
    Wide<typename Problem::Mask> mask{};
    Problem::mask(args, batch, key, mask);
    return bias_of<Problem>(mask);
  }
  return 0;
}

struct Query {
  int head;
  int position;
};

template <class Problem, int kKeys, int kValueDepth>
struct RunningSoftmax {
  using Scores = float[kKeys / 8][4];
  static constexpr float kScale = Problem::kScale * kLog2E;
  float sums[kValueDepth / 8][4] = {};
  float largest[2] = {unseen(), unseen()};
  float totals[2] = {};

  // A thread's share of a mask that differs between queries. In memory, those of each 32 keys are neighbours.
  static constexpr int kNeighbours = kKeys < 32 ? 4 : 8;
  struct Addends {
    Vector<typename Problem::Mask, kNeighbours> runs[2][kKeys / 4 / kNeighbours];
  };

  // `query_of(half)` names the thread's upper or lower row.
  template <class QueryOf>
  static KILN_INLINE Addends load_addends(const i64* args, int batch, QueryOf query_of, int first_key) {
    Addends addends{};
    if constexpr (Problem::kMasking == Masking::ByQueryAndKey) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto [head, query] = query_of(half);
        const auto* own = Problem::mask_row(args, batch, head, op::min(query, Problem::queries(args) - 1)).pointer +
                          (first_key & -32) + (first_key % 32 / 4) + (threadIdx.x % 4 * 8);
#pragma unroll
        for (int run = 0; run < kKeys / 4 / kNeighbours; ++run)
          addends.runs[half][run] = load_vector<kNeighbours>(own + (32 * run));
      }
    }
    return addends;
  }

  // Scales the products and applies the masks.
  template <class QueryOf>
  static KILN_INLINE void mask(QueryOf query_of, int first_key, const float* biases, const Addends& addends,
                               Scores& scores) {
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      const int column = (8 * j) + (threadIdx.x % 4 * 2);
      const auto pair = load_vector<2>(biases + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& score = scores[j][i];
        score = op::fma(score, kScale, pair[i % 2]);
        if constexpr (Problem::kMasking == Masking::ByQueryAndKey) {
          score += bias_of<Problem>(widen(addends.runs[i / 2][j / 4][(j % 4 * 2) + (i % 2)]));
        }
        if (Problem::kCausal && first_key + column + (i % 2) > query_of(i / 2).position) score = unseen();
      }
    }
  }

  // Turns scores, times a positive scale, into weights, and scales what came before to match.
  KILN_INLINE void weigh(Scores& scores, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float most = unseen();
#pragma unroll
      for (const auto& tile : scores) most = op::max(most, op::max(tile[2 * half], tile[(2 * half) + 1]));
      most = op::max(most, __shfl_xor_sync(kWholeWarp, most, 1));
      most = op::max(op::max(most, __shfl_xor_sync(kWholeWarp, most, 2)) * scale, largest[half]);
      const float base = most == unseen() ? 0 : most;
      const float shrink = fast_exp2(largest[half] - base);
      largest[half] = most;
      totals[half] *= shrink;
#pragma unroll
      for (int i = 2 * half; i < (2 * half) + 2; ++i) {
#pragma unroll
        for (auto& tile : sums) tile[i] *= shrink;
#pragma unroll
        for (auto& tile : scores) totals[half] += tile[i] = fast_exp2(op::fma(tile[i], scale, -base));
      }
    }
  }

  // The weights of two runs of keys, as the left operand of the next product.
  static KILN_INLINE void pack(const Scores& weights, int first_key, unsigned (&fragment)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsHalf<typename Problem::Element>) {
        const float* pair = weights[(first_key / 8) + (i / 2)] + (i % 2 * 2);
        fragment[i] = pack_pair<kSame<typename Problem::Element, bf16>>(pair[0], pair[1]);
      } else {
        fragment[i] = bitcast<unsigned>(weights[first_key / 8][(i % 2 * 2) + (i / 2)]);
      }
    }
  }

  KILN_INLINE float total_of_row(int half) const {
    const float pair = totals[half] + __shfl_xor_sync(kWholeWarp, totals[half], 1);
    return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
  }

  // A query that sees no key gives zeros, or the NaN of a softmax.
  static KILN_INLINE float share_of(const i64* args, float total) {
    return total == 0 && !(Problem::kWrittenOut && Problem::keys(args) > 0) ? 0 : fast_reciprocal(total);
  }
};

}  // namespace kiln
