// The engine's language: a functional graph of a few primitives, each with one result.
#pragma once

#include <bit>
#include <memory>
#include <variant>

#include "network/scalar_op.h"
#include "shape/shape.h"
#include "support/error.h"

namespace kiln {

struct Network;

// The builder refuses what is past these.
inline constexpr int kMostRank = 64;
inline constexpr int kMostNodes = 2'000'000;
// Each reshape of a transposed tensor doubles an index's arithmetic. Past this much, the tensor is stored instead.
inline constexpr int kMostIndexWork = 1000;

// A number of some DType: `real` for floating-point types, `integer` for the rest.
struct Scalar {
  double real = 0;
  int64_t integer = 0;
  bool operator==(const Scalar& other) const {
    return std::bit_cast<uint64_t>(real) == std::bit_cast<uint64_t>(other.real) && integer == other.integer;
  }
};
// Converts as a cast in PyTorch does.
Scalar scalar_of(double value, DType type);
Scalar scalar_of(int64_t value, DType type);
// The result of reducing no elements with Add, Mul, Min or Max.
Scalar identity_of(ScalarOp combine, DType type);

// Expressions in these attributes are over `axes_of(shape)` of the node's result, unless noted.
namespace op {

struct Input {
  int index;
  bool operator==(const Input&) const = default;
};
struct Weight {
  int index;
  bool operator==(const Weight&) const = default;
};
struct Literal {
  Scalar value;
  bool operator==(const Literal&) const = default;
};
// Each element is an expression of its coordinates and of sizes. The type is int64 or bool.
struct Iota {
  Sym value;
  bool operator==(const Iota&) const = default;
};
// Elementwise. All operands have the result's shape.
struct Map {
  ScalarOp op;
  bool operator==(const Map&) const = default;
};
// (source, indices...): reads the source at `coordinates`, or gives zero where `valid` is false. With index operands,
// which have the result's shape, it is a gather: `Sym::data(k, bound)` stands for the element of the k-th.
struct View {
  Coordinates coordinates;
  Sym valid = 1;
  bool operator==(const View&) const = default;
};
// (indices): passes on those in [0, bound), and makes the call raise for any other. With `wraps`, negative ones count
// from the end. "{value}" and "{bound}" in the message are filled in.
struct Check {
  Sym bound;
  bool wraps;
  Fault fault;
  std::string message;
  bool operator==(const Check&) const = default;
};
struct Concat {
  int axis;
  bool operator==(const Concat&) const = default;
};
// Removes `axes`, which are sorted. `combine` is Add, Mul, Min or Max, here and in SegmentReduce and Scan.
struct Reduce {
  ScalarOp combine;
  std::vector<int> axes;
  bool operator==(const Reduce&) const = default;
};
// (values [N, ...], begin [B], end [B]) -> [B, ...]: reduces rows begin to end, both known to lie in [0, N].
// Unless a check has failed, each segment begins where the one before it ends.
struct SegmentReduce {
  ScalarOp combine;
  bool operator==(const SegmentReduce&) const = default;
};
// Inclusive, along the last axis.
struct Scan {
  ScalarOp combine;
  bool operator==(const Scan&) const = default;
};
// (base, updates, mask, indices...): the base, with each update whose mask is true combined into the element at
// `coordinates`. Those are over the axes of the updates, with indices as in View. Copy overwrites.
struct Scatter {
  Coordinates coordinates;
  ScalarOp combine;
  bool operator==(const Scatter&) const = default;
};
// (keys [..., N]) -> int64 [..., K]: the positions of the first K keys in stable order. NaN is the largest key.
struct ArgSort {
  bool descending;
  bool operator==(const ArgSort&) const = default;
};
// (an ArgSort): the keys at its positions.
struct SortedKeys {
  bool operator==(const SortedKeys&) const = default;
};
// (a [G..., M..., K], b [G..., K, N], optional bias [N]) -> [G..., M..., N]
struct Matmul {
  bool operator==(const Matmul&) const = default;
};
// (x [N, C, spatial...], weight [O, C / groups, window...], optional bias [O])
struct Convolution {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  int64_t groups = 1;
  bool operator==(const Convolution&) const = default;
};
// (q [B, H, Lq, D], k [B, Hkv, Lk, D], v [B, Hkv, Lk, Dv], optional mask [B, H, Lq, Lk], boolean or added).
// A causal query i sees keys 0 to i. A query that sees no key gives zeros.
struct Attention {
  double scale;
  bool causal;
  // Only passes set this. It stands for a softmax between two products, where such a query gives NaN.
  bool written_out = false;
  bool operator==(const Attention&) const = default;
};
// (0-d int64): gives `symbol` its value. Only later nodes may use the symbol.
struct ReadSize {
  Sym symbol;
  bool operator==(const ReadSize&) const = default;
};
// (0-d bool, arguments...): runs one of two networks on the arguments. Its values are read through Result.
struct Branch {
  std::shared_ptr<const Network> if_true;
  std::shared_ptr<const Network> if_false;
  bool operator==(const Branch&) const = default;
};
// (carried..., others...): while `condition` gives true, replaces the carried values by the outputs of `body`.
// Both networks take all the operands. Its values are read through Result.
struct Loop {
  std::shared_ptr<const Network> condition;
  std::shared_ptr<const Network> body;
  bool operator==(const Loop&) const = default;
};
// (inputs...): a user's `extern "C" __global__` function, which takes a pointer to each input, then to each result,
// all row-major, then each size as a `long long`. Its values are read through Result.
struct CustomKernel {
  std::string name;
  std::string source;
  std::vector<Sym> sizes;
  Sym blocks;
  int threads;
  std::vector<TensorType> results;
  bool operator==(const CustomKernel&) const = default;
};
struct Result {
  int index;
  bool operator==(const Result&) const = default;
};

}  // namespace op

using Op =
    std::variant<op::Input, op::Weight, op::Literal, op::Iota, op::Map, op::View, op::Check, op::Concat, op::Reduce,
                 op::SegmentReduce, op::Scan, op::Scatter, op::ArgSort, op::SortedKeys, op::Matmul, op::Convolution,
                 op::Attention, op::ReadSize, op::Branch, op::Loop, op::CustomKernel, op::Result>;

// Where in the user's model a node came from.
struct Origin {
  std::string node;    // The ATen node's name.
  std::string module;  // "encoder.layer.3.attention"
  std::string source;  // "model.py:42"

  // Continues a message with what is known: ", in encoder, at model.py:42".
  std::string place() const;
};

struct Node;
using Value = const Node*;

struct Node {
  Op op;
  DType dtype = DType::F32;
  Shape shape;
  std::vector<Value> operands;
  std::shared_ptr<const Origin> origin;
  int id = 0;  // Its position in the network.

  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  template <class... T>
  bool is() const {
    return (std::holds_alternative<T>(op) || ...);
  }
  bool is(ScalarOp scalar) const { return is<op::Map>() && as<op::Map>()->op == scalar; }
  // Whether it takes and gives whole tensors, in a step of its own.
  bool is_opaque() const { return is<op::ReadSize, op::Branch, op::Loop, op::CustomKernel>(); }
  int rank() const { return static_cast<int>(shape.size()); }
  TensorType type() const { return {dtype, shape}; }
  // Unique in the network, and led by the name of its ATen node.
  std::string name() const;
};

struct Network {
  struct Output {
    Port port;
    Value value;
  };
  // The value that an input holds after the call.
  struct Update {
    int input;
    Value value;
  };

  std::vector<Port> inputs;
  std::vector<Sym> size_inputs;  // Integers that the caller passes beside the tensors.
  std::vector<Port> weights;
  std::vector<std::unique_ptr<Node>> nodes;  // Operands come before their users.
  std::vector<Output> outputs;               // Each is a fresh tensor.
  std::vector<Sym> size_outputs;
  std::vector<Update> updates;
  std::vector<Value> effects;  // Kept although nothing reads them: assertions and ReadSize.
  std::vector<Requirement> requirements;
  bool runs_once = false;  // Then compile time counts for more than the kernels' speed.

  // The outputs, updates and effects.
  std::vector<Value> roots() const;
};

// Only passes make such a Matmul or Convolution. Its b is int8, or uint8 with the bits of e4m3, and it gives float32.
inline bool multiplies_codes(const Node& product) {
  return product.dtype == DType::F32 && byte_size(product.operands[1]->dtype) == 1;
}
// What gives a number in this type its value, in a product of codes.
inline ScalarOp decoder_of(DType type) { return type == DType::U8 ? ScalarOp::FromFloat8 : ScalarOp::Cast; }

// For each node, the nodes that read it and that a root depends on.
std::vector<std::vector<Value>> users_of(const Network& network);
// For each node, whether a root depends on it.
std::vector<bool> live_nodes(const Network& network);
// The types of the values that a Branch, Loop or CustomKernel gives.
std::vector<TensorType> result_types(const Node& call);

std::string kind_name(const Node& node);
std::string to_string(const Network& network);
// Raises unless the node obeys the rules stated above.
void verify(const Node& node);
void verify(const Network& network);

}  // namespace kiln
