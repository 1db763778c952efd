// The running softmax that both attention kernels keep, for a warp's 16 rows. A thread has parts of two of them.
namespace kiln {

enum class Masking : u8 { None, ByKey, ByQueryAndKey };

// Scores are kept in units of log 2.
constexpr float kLog2E = 1.44269504F;
KILN_INLINE float unseen() { return bitcast<float>(0xff800000U); }

template <class Problem>
KILN_INLINE float mask_bias(const i64* args, int batch, int head, int query, int key) {
  typename Problem::Mask mask{};
  Problem::mask(args, batch, head, query, key, mask);
  if constexpr (kSame<typename Problem::Mask, bool>) {
    return mask ? 0 : unseen();
  } else {
    // The most negative finite number, a common mask, must stay finite.
    return mask == unseen() ? unseen() : op::max(static_cast<float>(mask) * kLog2E, -3e38F);
  }
}

// What a key adds to the scores of all queries.
template <class Problem>
KILN_INLINE float key_bias(const i64* args, int batch, int key) {
  const int keys = Problem::keys(args);
  if constexpr (Problem::kMasking == Masking::ByKey) {
    if (key < keys) return mask_bias<Problem>(args, batch, 0, 0, key);
  }
  return key < keys ? 0 : unseen();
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

  // Scales the products and applies the masks. `query_of(half)` names the thread's upper or lower row.
  template <class QueryOf>
  static KILN_INLINE void mask(const i64* args, int batch, QueryOf query_of, int first_key, const float* biases,
                               Scores& scores) {
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      const int column = (8 * j) + (threadIdx.x % 4 * 2);
      const auto pair = load_vector<2>(biases + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [head, query] = query_of(i / 2);
        const int key = first_key + column + (i % 2);
        float& score = scores[j][i];
        score = op::fma(score, kScale, pair[i % 2]);
        if constexpr (Problem::kMasking == Masking::ByQueryAndKey) {
          score += mask_bias<Problem>(args, batch, head, op::min(query, Problem::queries(args) - 1),
                                      op::min(key, Problem::keys(args) - 1));
        }
        if (Problem::kCausal && key > query) score = unseen();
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
};

// A query that sees no key gives zeros.
KILN_INLINE float share_of(float total) { return total == 0 ? 0 : fast_reciprocal(total); }

}  // namespace kiln
