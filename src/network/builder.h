// Builds a network: infers result types, verifies each node, shares equal nodes and simplifies on the way.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "network/network.h"

namespace kiln {

// Axes are never negative here. Operands must already share a type: promotion is the converters' job.
class Builder {
 public:
  using CoordinateMap = std::function<Coordinates(const Coordinates&)>;
  // Also receives, for each index tensor, a symbol for its element.
  using IndexedMap = std::function<Coordinates(const Coordinates&, const std::vector<Sym>&)>;
  // An int64 tensor whose elements are known to lie in [0, bound), for instance through `check_index`.
  struct Index {
    Value values;
    Sym bound;
  };

  Builder() = default;
  // Starts with the inputs, weights, sizes and requirements of another network, and none of its nodes.
  explicit Builder(const Network& interface);

  Network& network() { return network_; }
  Network finish();
  // Applies to the nodes that are added from now on.
  void set_origin(std::shared_ptr<const Origin> origin) { origin_ = std::move(origin); }

  // The interface. An empty order in a port means row-major.
  Value input(Port port);
  Value weight(Port port);
  void output(std::string name, Value value, Order order = {});
  void update(int input, Value value);
  // Checked on the host, in each call, as soon as the sizes are known.
  void require(Sym condition, std::string reason);

  // Sources. A number is converted to the type as a cast would.
  Value literal(double value, DType type, const Shape& shape = {});
  Value literal(int64_t value, DType type, const Shape& shape = {});
  Value literal(Scalar value, DType type, const Shape& shape = {});
  Value iota(const Shape& shape, const std::function<Sym(const Coordinates&)>& element, DType type = DType::I64);
  Value size(Sym value, DType type = DType::I64);

  // Elementwise work. Operands broadcast.
  Value map(ScalarOp op, std::vector<Value> operands);
  Value cast(Value x, DType type);
  Value bitcast(Value x, DType type);

  // Index maps, which cost no kernel. `view` reads x at the mapped coordinates, and gives zero where `valid` is false.
  Value view(Value x, const Shape& shape, const CoordinateMap& source,
             const std::function<Sym(const Coordinates&)>& valid = {});
  Value reshape(Value x, const Shape& shape);
  Value permute(Value x, const Order& order);
  Value transpose(Value x, int first, int second);
  // Aligns at the last axis and repeats along sizes that are the constant 1. Other sizes are required to agree.
  Value broadcast(Value x, const Shape& shape);
  Shape broadcast_shape(const std::vector<Value>& operands);
  Value unsqueeze(Value x, int axis);
  // The elements start, start + step, ..., `length` of them, which must all exist.
  Value slice(Value x, int axis, Sym start, Sym length, Sym step = 1);
  Value select(Value x, int axis, Sym position);
  // One amount for each axis. Negative amounts crop.
  Value pad(Value x, const std::vector<Sym>& before, const std::vector<Sym>& after, Scalar fill = {});
  Value concat(std::vector<Value> parts, int axis);

  // Indexing by data. Index tensors broadcast to `shape`, or to the shape of the updates.
  Index check_index(Value indices, Sym bound, bool wraps, std::string message);
  Value gather(Value x, const Shape& shape, const std::vector<Index>& indices, const IndexedMap& source);
  Value scatter(Value base, Value updates, const std::vector<Index>& indices, const IndexedMap& destination,
                ScalarOp combine = ScalarOp::Copy, Value mask = nullptr);
  // Makes the call raise unless every element is true.
  void assert_all(Value condition, std::string message, Fault fault = Fault::Assertion);
  void read_size(Value scalar, Sym symbol);

  // See network.h for the rules of these.
  Value reduce(ScalarOp combine, Value x, std::vector<int> axes, bool keep_axes = false);
  Value segment_reduce(ScalarOp combine, Value values, Value begin, Value end);
  Value scan(ScalarOp combine, Value x, int axis);
  // The first `count` keys in order, and their positions.
  std::pair<Value, Value> sort(Value keys, int axis, bool descending, Sym count);
  Value matmul(Value a, Value b, Value bias = nullptr);
  Value convolution(Value x, Value weight, Value bias, op::Convolution window);
  Value attention(Value q, Value k, Value v, Value mask, op::Attention options);
  // Adds a Branch, Loop or CustomKernel, and returns its results.
  std::vector<Value> call(Op op, std::vector<Value> operands);

  // Adds a node with the operation and type of one from another network.
  Value copy(const Node& node, std::vector<Value> operands);

 private:
  // Simplifies, then appends.
  Value add(Op op, DType type, Shape shape, std::vector<Value> operands);
  Value append(Node node);
  Value simplify(const Node& node);
  Value simplify_map(const Node& node);
  Value simplify_view(const Node& node);
  Value conform(Value x, const Shape& shape);
  Coordinates indexed(const Shape& shape, const std::vector<Index>& indices, const IndexedMap& map,
                      std::vector<Value>& operands);

  Network network_;
  std::shared_ptr<const Origin> origin_;
  std::unordered_multimap<uint64_t, Value> known_;
  std::unordered_set<Sym> required_;
};

// Rebuilds the live nodes in order. `replace` sees each old node with its new operands, and returns the new value,
// or nullptr to keep the node as it is.
using Replacement = std::function<Value(Builder&, const Node&, const std::vector<Value>&)>;
Network rewrite(const Network& network, const Replacement& replace);

}  // namespace kiln
