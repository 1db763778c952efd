#include <algorithm>
#include <map>
#include <span>

#include "schedule/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using Kind = ExprNode::Kind;
using Storage = plan::Storage;

std::vector<Sym> part_starts(const Node& concat) {
  std::vector<Sym> starts{0};
  for (const Value part : concat.operands) starts.push_back(starts.back() + part->shape[concat.as<op::Concat>()->axis]);
  return starts;
}

// Writes one task's expressions.
class TaskWriter {
 public:
  TaskWriter(Layouts& layouts, const std::vector<int>& buffer_of, const std::vector<Buffer>& buffers, std::string name)
      : layouts_(layouts), buffer_of_(buffer_of), buffers_(buffers), task_{std::move(name)}, pool_(*task_.pool) {}

  // Where the element at these coordinates goes.
  using Destination = std::function<Expr(const Coordinates&)>;

  Expr place(int buffer, Sym offset, Sym start = 0) {
    position_or_append(task_.writes, buffer);
    return pool_.load(bind(buffer, start), buffers_[buffer].dtype, offset - start);
  }

  Task copy(int from, int to) {
    const Axis axis = make_axis(0, buffers_[to].count);
    task_.work = Loops{.rows = {axis}, .store = {place(to, axis.variable), load(from, axis.variable, 1)}};
    return std::move(task_);
  }

  // `readers` are the users of the group's value, and null if it is a root.
  Task write(const Group& group, const Destination& destination, const std::vector<Value>& readers) {
    const Node& node = *group.value;
    const bool own = group.role == Group::Role::Own;
    computed_ = own ? group.value : nullptr;
    if (own) task_.nodes.push_back(group.value);
    if (group.product != nullptr) {
      task_.work = product(group, destination);
    } else if (own && node.is<op::Attention>()) {
      task_.work = attention(node, destination);
    } else if (own && node.is<op::ArgSort, op::Scan>()) {
      along_rows(node, readers);
    } else {
      task_.work = loops(group, destination);
    }
    task_.writes_a_part = group.role == Group::Role::Part && group.owner->is<op::Concat>();
    return std::move(task_);
  }

  Task opaque(const Node& node, const std::vector<int>& results) {
    Opaque call{&node};
    for (const Value operand : node.operands) call.arguments.push_back(stored(operand, Coordinates(operand->rank())));
    for (const int buffer : results) call.results.push_back(place(buffer, 0)->slot);
    task_.work = std::move(call);
    return std::move(task_);
  }

 private:
  int bind(int buffer, Sym start) {
    task_.largest_count = max(task_.largest_count, buffers_[buffer].count);
    return position_or_append(task_.slots, Binding{buffer, start});
  }

  Expr load(int buffer, Sym offset, Sym guard) {
    position_or_append(task_.reads, buffer);
    return pool_.load(bind(buffer, 0), buffers_[buffer].dtype, offset, guard);
  }

  // Reads a template's operand, which is in memory.
  Expr stored(Value operand, const Coordinates& at, Sym guard = 1) {
    return load(buffer_of_[storage_of(operand)->id], layouts_.offset(operand, at), guard);
  }

  Expr value(Value node, const Coordinates& at, Sym guard = 1) {
    if (never(guard)) return pool_.literal({}, node->dtype);
    if (buffer_of_[node->id] >= 0 && node != computed_) {
      return load(buffer_of_[node->id], dense_offset(at, node->shape, layouts_.order(node)), guard);
    }
    auto key = mapped(concatenated(at, {guard}), [](Sym coordinate) { return coordinate.operator->(); });
    Expr& known = known_[{node->id, std::move(key)}];
    if (known == nullptr) known = compute(*node, at, guard);
    return known;
  }

  // Puts a place's coordinates, and the values of the index operands there, into a View's or Scatter's expression.
  Sym resolve(Sym expression, const Coordinates& at, std::span<const Value> indices, Sym guard) {
    return substitute(expression, [&](Sym leaf) {
      if (leaf->kind == Sym::Kind::Data)
        return Sym::data(value(indices[leaf->value], at, guard)->id, leaf->operands[0]);
      return leaf.varies() ? at[leaf->value] : leaf;
    });
  }

  Expr select(Sym condition, Expr if_true, Expr if_false) {
    const bool zero_already = if_true->kind == Kind::Load && if_false == pool_.literal({}, if_true->dtype);
    if (zero_already) return if_true;
    return pool_.apply(ScalarOp::Select, if_true->dtype, {pool_.index(condition, DType::Bool), if_true, if_false});
  }

  Expr reduction(const Node& node, ScalarOp combine, Expr body, Sym inner, Sym begin, Sym end) {
    const DType wide = compute_type(node.dtype);
    const Expr total = pool_.add({.kind = Kind::Reduce,
                                  .dtype = wide,
                                  .op = combine,
                                  .operands = {pool_.cast(body, wide)},
                                  .index = inner,
                                  .begin = begin,
                                  .end = end});
    return pool_.cast(total, node.dtype);
  }

  Expr compute(const Node& node, const Coordinates& at, Sym guard) {
    const auto& x = node.operands;
    task_.nodes.push_back(&node);
    if (!node.is<op::Map, op::Literal>()) task_.largest_count = max(task_.largest_count, element_count(node.shape));
    if (const auto* literal = node.as<op::Literal>()) return pool_.literal(literal->value, node.dtype);
    if (const auto* iota = node.as<op::Iota>()) return pool_.index(resolve(iota->value, at, {}, guard), node.dtype);
    if (const auto* map = node.as<op::Map>()) {
      return pool_.apply(map->op, node.dtype, mapped(x, [&](Value operand) { return value(operand, at, guard); }));
    }
    if (const auto* view = node.as<op::View>()) {
      const auto resolved = [&](Sym expression) { return resolve(expression, at, std::span(x).subspan(1), guard); };
      const Sym valid = resolved(view->valid);
      return select(valid, value(x[0], mapped(view->coordinates, resolved), guard & valid),
                    pool_.literal({}, node.dtype));
    }
    if (const auto* check = node.as<op::Check>()) {
      return pool_.add({.kind = Kind::Check,
                        .dtype = DType::I64,
                        .operands = {value(x[0], at, guard)},
                        .slot = position_or_append(task_.checks, &node),
                        .wraps = check->wraps,
                        .index = check->bound,
                        .guard = guard});
    }
    if (const auto* concat = node.as<op::Concat>()) {
      Expr result = nullptr;
      const std::vector<Sym> starts = part_starts(node);
      for (int part = static_cast<int>(x.size()); part-- > 0;) {
        Coordinates inside = at;
        Sym& position = inside[concat->axis];
        position = position - starts[part];
        const Sym before_end = position < x[part]->shape[concat->axis];
        const Expr element = value(x[part], inside, guard & position >= 0 & before_end);
        result = result == nullptr ? element : select(before_end, element, result);
      }
      return result;
    }
    if (const auto* reduce = node.as<op::Reduce>()) {
      const Axis inner = make_axis(kInnerAxis, reduced_count(node));
      const Expr body = value(x[0], reduced_coordinates(node, at, inner.variable, layouts_), guard);
      return reduction(node, reduce->combine, body, inner.variable, 0, inner.extent);
    }
    if (const auto* reduce = node.as<op::SegmentReduce>()) {
      const Sym rows = x[0]->shape[0];
      const auto bound = [&](Value offsets) { return Sym::data(value(offsets, {at[0]}, guard)->id, rows + 1); };
      Coordinates row = at;
      row[0] = Sym::axis(kInnerAxis, rows);
      segments_in_order_ = at[0]->kind == Sym::Kind::Axis;
      return reduction(node, reduce->combine, value(x[0], row, guard), row[0], bound(x[1]), bound(x[2]));
    }
    ensure(node.is<op::Matmul, op::Convolution>(), "{} cannot be fused", node.name());
    Expr sum = accumulator(node);
    if (x.size() > 2) {
      const Expr bias = value(x[2], {at[node.is<op::Matmul>() ? node.rank() - 1 : 1]});
      sum = pool_.apply(ScalarOp::Add, sum->dtype, {sum, pool_.cast(bias, sum->dtype)});
    }
    return pool_.cast(sum, node.dtype);
  }

  Expr accumulator(const Node& node) { return pool_.add({.kind = Kind::Product, .dtype = compute_type(node.dtype)}); }

  Loops loops(const Group& group, const Destination& destination) {
    const Shape extents = permuted(group.value->shape, group.order);
    const size_t rows = group.row_count < 0 ? extents.size() : group.row_count;
    const Shape columns = slice_of(extents, rows, extents.size());
    Loops nest{.column = make_axis(kInnerAxis, element_count(columns))};
    for (size_t i = 0; i < rows; ++i) nest.rows.push_back(make_axis(static_cast<int>(i), extents[i]));
    const Coordinates in_order =
        concatenated(mapped(nest.rows, std::mem_fn(&Axis::variable)), unflatten(nest.column.variable, columns));
    const Coordinates at = permuted(in_order, inverse(group.order));
    task_.largest_count = max(task_.largest_count, element_count(extents));
    if (group.role != Group::Role::Scatter) {
      nest.store = {destination(at), value(group.value, at)};
      nest.segments_in_order = segments_in_order_;
      return nest;
    }
    const auto& [coordinates, combine] = *group.owner->as<op::Scatter>();
    const auto& x = group.owner->operands;
    const Expr mask = value(x[2], at);
    const Coordinates target = mapped(coordinates, [&](Sym to) { return resolve(to, at, std::span(x).subspan(3), 1); });
    nest.store = {destination(target), value(x[1], at),
                  mask == pool_.literal({.integer = 1}, DType::Bool) ? nullptr : mask, combine};
    nest.may_collide = x.size() > 3 || combine != ScalarOp::Copy;
    position_or_append(task_.reads, buffer_of_[group.owner->id]);
    return nest;
  }

  Product product(const Group& group, const Destination& destination) {
    const Node& node = *group.product;
    const Value a = node.operands[0];
    const Value b = node.operands[1];
    Product result{.accumulator = accumulator(node), .node = &node};
    auto& [batch, m, n, k, a_element, b_element, sum, store, source] = result;
    Coordinates at;
    if (const auto* window = node.as<op::Convolution>()) {
      const int rank = node.rank();
      const Shape pixels = concatenated({node.shape[0]}, slice_of(node.shape, 2, rank));
      const Shape taps = concatenated(slice_of(b->shape, 2, rank), {b->shape[1]});
      batch = make_axis(0, window->groups);
      m = make_axis(1, element_count(pixels));
      n = make_axis(2, node.shape[1] / window->groups);
      k = make_axis(3, element_count(taps));
      at = unflatten(m.variable, pixels);
      at.insert(at.begin() + 1, batch.variable * n.extent + n.variable);
      const Coordinates tap = unflatten(k.variable, taps);
      Coordinates read{at[0], batch.variable * taps.back() + tap.back()};
      Sym inside = 1;
      for (int i = 0; i + 2 < rank; ++i) {
        read.push_back(at[i + 2] * window->stride[i] + tap[i] * window->dilation[i] - window->padding[i]);
        if (window->padding[i] != 0) inside = inside & within({read.back()}, {a->shape[i + 2]});
      }
      // A view forgets the stride of a size of 1, and the libraries and TMA find the tensor's start through it.
      const Sym start = layouts_.offset(a, Coordinates(rank));
      a_element =
          load(buffer_of_[storage_of(a)->id], start + dense_offset(read, a->shape, channels_last(rank)), inside);
      b_element = stored(b, concatenated({at[1], tap.back()}, slice_of(tap, 0, rank - 2)));
    } else {
      const Shape groups = slice_of(b->shape, 0, b->rank() - 2);
      const Shape rows = slice_of(a->shape, groups.size(), a->rank() - 1);
      batch = make_axis(0, element_count(groups));
      m = make_axis(1, element_count(rows));
      n = make_axis(2, node.shape.back());
      k = make_axis(3, a->shape.back());
      const Coordinates which = unflatten(batch.variable, groups);
      const Coordinates row = concatenated(which, unflatten(m.variable, rows));
      a_element = stored(a, concatenated(row, {k.variable}));
      b_element = stored(b, concatenated(which, {k.variable, n.variable}));
      at = concatenated(row, {n.variable});
      if (group.value->shape != node.shape) at = unflatten(flatten(at, node.shape), group.value->shape);
    }
    store = {destination(at), value(group.value, at)};
    return result;
  }

  Attention attention(const Node& node, const Destination& destination) {
    const auto& x = node.operands;
    Attention result{make_axis(0, node.shape[0]), make_axis(1, node.shape[1]),  make_axis(2, x[1]->shape[1]),
                     make_axis(3, node.shape[2]), make_axis(4, x[1]->shape[2]), make_axis(5, x[0]->shape[3]),
                     make_axis(6, node.shape[3])};
    const Coordinates query{result.batch.variable, result.head.variable, result.query.variable};
    const Coordinates key{result.batch.variable, result.key_head.variable, result.key.variable};
    result.q = stored(x[0], concatenated(query, {result.depth.variable}));
    result.k = stored(x[1], concatenated(key, {result.depth.variable}));
    result.v = stored(x[2], concatenated(key, {result.value_depth.variable}));
    result.mask = x.size() > 3 ? value(x[3], concatenated(query, {result.key.variable})) : nullptr;
    result.out = destination(concatenated(query, {result.value_depth.variable}));
    result.options = *node.as<op::Attention>();
    return result;
  }

  void along_rows(const Node& node, const std::vector<Value>& readers) {
    const Value x = node.operands[0];
    const Shape rows = slice_of(x->shape, 0, x->rank() - 1);
    const Axis row = make_axis(0, element_count(rows));
    const Axis position = make_axis(1, x->shape.back());
    const Expr element = value(x, concatenated(unflatten(row.variable, rows), {position.variable}));
    const auto slot_of = [&](Value result) { return place(buffer_of_[result->id], 0)->slot; };
    if (const auto* scan = node.as<op::Scan>()) {
      task_.work = Scan{row, position, element, slot_of(&node), scan->combine};
      return;
    }
    Sort sort{.row = row,
              .position = position,
              .count = node.shape.back(),
              .key = element,
              .descending = node.as<op::ArgSort>()->descending};
    for (const Value reader : readers) {
      if (reader != nullptr && reader->is<op::SortedKeys>()) {
        sort.values = slot_of(reader);
      } else {
        sort.positions = slot_of(&node);
      }
    }
    task_.work = sort;
  }

  Layouts& layouts_;
  const std::vector<int>& buffer_of_;
  const std::vector<Buffer>& buffers_;
  Task task_;
  ExprPool& pool_;
  bool segments_in_order_ = false;
  Value computed_ = nullptr;  // The stored node that this task itself computes.
  std::map<std::pair<int, std::vector<const SymNode*>>, Expr> known_;
};

}  // namespace

std::vector<Task> lower(const Network& network, Layouts& layouts, const Fusion& fusion, std::vector<Buffer>& buffers) {
  const auto add_buffer = [&](Storage storage, const TensorType& type) {
    buffers.push_back({storage, type.dtype, element_count(type.shape)});
    return static_cast<int>(buffers.size()) - 1;
  };
  // An input's buffer has the input's number.
  for (int i = 0; i < std::ssize(network.inputs); ++i) add_buffer({Storage::Kind::Input, i}, network.inputs[i].type);
  std::vector<int> buffer_of(network.nodes.size(), -1);
  std::map<Value, std::vector<int>> results;
  for (const auto& node : network.nodes) {
    if (!fusion.stored[node->id]) continue;
    int& buffer = buffer_of[node->id];
    if (const auto* input = node->as<op::Input>()) {
      buffer = input->index;
    } else if (const auto* weight = node->as<op::Weight>()) {
      buffer = add_buffer({Storage::Kind::Weight, weight->index}, node->type());
    } else if (const auto* result = node->as<op::Result>()) {
      buffer = results[node->operands[0]][result->index];
    } else if (node->is<op::Branch, op::Loop, op::CustomKernel>()) {
      results[node.get()] = mapped(result_types(*node), [&](const TensorType& type) { return add_buffer({}, type); });
    } else {
      buffer = add_buffer({}, node->type());
    }
  }

  auto readers = users_of(network);
  for (const Value root : network.roots()) readers[root->id].push_back(nullptr);
  std::vector<Task> tasks;
  std::map<Value, std::vector<Sym>> starts;
  const auto write = [&](const Group& group, int buffer, const Shape& shape, const Order& order) {
    TaskWriter writer(layouts, buffer_of, buffers, (group.product != nullptr ? group.product : group.value)->name());
    Coordinates corner(shape.size());
    if (group.role == Group::Role::Part && group.owner->is<op::Concat>()) {
      std::vector<Sym>& own = starts[group.owner];
      if (own.empty()) own = part_starts(*group.owner);
      corner[group.owner->as<op::Concat>()->axis] = own[group.index];
    }
    const Sym start = dense_offset(corner, shape, order);
    tasks.push_back(writer.write(
        group,
        [&](const Coordinates& at) { return writer.place(buffer, start + dense_offset(at, shape, order), start); },
        readers[group.value->id]));
  };
  for (const Group& group : fusion.groups) {
    if (group.role == Group::Role::Output) {
      const Port& port = network.outputs[group.index].port;
      write(group, add_buffer({Storage::Kind::Output, group.index}, port.type), port.type.shape, port.order);
    } else if (group.owner->is_opaque()) {
      tasks.push_back(
          TaskWriter(layouts, buffer_of, buffers, group.owner->name()).opaque(*group.owner, results[group.owner]));
    } else {
      write(group, buffer_of[group.owner->id], group.owner->shape, layouts.order(group.owner));
    }
  }

  // All new values are formed aside before any input changes.
  std::vector<int> new_values;
  for (const auto& [input, value] : network.updates) {
    const Port& port = network.inputs[input];
    new_values.push_back(add_buffer({}, port.type));
    write({Group::Role::Output, nullptr, value, 0, port.order}, new_values.back(), port.type.shape, port.order);
  }
  for (size_t i = 0; i < new_values.size(); ++i) {
    const int input = network.updates[i].input;
    tasks.push_back(TaskWriter(layouts, buffer_of, buffers, network.inputs[input].name).copy(new_values[i], input));
  }
  return tasks;
}

}  // namespace kiln
