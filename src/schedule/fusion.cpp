// Goes through the network backwards. Each node learns from its users which kernels read it, and where, and is then
// either computed at those places or stored by a kernel of its own.
#include "schedule/fusion.h"

#include <algorithm>
#include <set>

#include "schedule/schedule.h"
#include "support/containers.h"

namespace kiln {
namespace {

// Bounds the size of a kernel's expressions, and the recursion over them.
constexpr int kDeepestFusion = 200;
// Keeps its arguments well within the 32 KB that a launch takes.
constexpr int kMostReads = 1000;
constexpr size_t kMostPlaces = 4;

struct Access {
  int group;
  Coordinates at;
  double evaluations;  // How often the kernel evaluates it, at the usual sizes.
  Sym innermost;       // The loop variable that changes fastest there.
  bool guarded = false;
  int depth = 0;
};

bool is_product(Value node) { return node->is<op::Matmul, op::Convolution>(); }

// It takes no work to speak of, so its operand is the one to store.
bool only_picks_bits(Value node) {
  if (node->is(ScalarOp::Shr)) return storage_of(node->operands[1])->is<op::Literal>();
  return node->is(ScalarOp::Bitcast) ||
         (node->is(ScalarOp::Cast) && node->dtype == DType::I32 && node->operands[0]->dtype == DType::I64);
}

class Fuser {
 public:
  Fuser(const Network& network, Layouts& layouts)
      : network_(network),
        layouts_(layouts),
        users_(users_of(network)),
        must_store_(network.nodes.size()),
        is_root_(network.nodes.size()),
        in_epilogue_(network.nodes.size()),
        product_of_(network.nodes.size()),
        accesses_(network.nodes.size()),
        fusion_{.stored = std::vector<bool>(network.nodes.size())} {}

  Fusion run() {
    for (const Value root : network_.roots()) is_root_[root->id] = true;
    for (const Value effect : network_.effects) must_store_[effect->id] = true;
    for (const auto& update : network_.updates) must_store_[update.value->id] = true;
    measure_recomputation();
    for (int index = static_cast<int>(network_.outputs.size()); index-- > 0;) {
      const auto& [port, value] = network_.outputs[index];
      read(value, open({Group::Role::Output, nullptr, value, index, port.order}));
    }
    const std::vector<bool> live = live_nodes(network_);
    for (const Value product : products_by_depth(live)) claim_epilogue(product);
    for (size_t id = live.size(); id-- > 0;) {
      if (live[id]) place(network_.nodes[id].get());
    }
    std::ranges::reverse(fusion_.groups);
    return std::move(fusion_);
  }

 private:
  struct Recomputation {
    int operations = 0;
    double elements_read = 0;
    bool reads_input = false;
    bool gathers = false;
  };

  void measure_recomputation() {
    constexpr int kCostly = 100;
    for (const auto& node : network_.nodes) {
      Recomputation cost;
      if (node->is<op::Map, op::View>()) {
        for (const Value operand : node->operands) {
          cost.operations += recomputation_[operand->id].operations;
          cost.elements_read += recomputation_[operand->id].elements_read;
          cost.reads_input |= recomputation_[operand->id].reads_input;
          cost.gathers |= recomputation_[operand->id].gathers || (node->is<op::View>() && node->operands.size() > 1);
        }
        if (const auto* map = node->as<op::Map>()) cost.operations += traits(map->op).costly ? kCostly : 1;
        if (node->is<op::View>()) cost.elements_read = std::min(cost.elements_read, usual_count(node->shape));
        cost.operations = std::min(cost.operations, kCostly);
      } else if (!node->is<op::Literal, op::Iota>()) {
        const auto* input = node->as<op::Input>();
        cost = {0, usual_count(node->shape), input != nullptr && !network_.inputs[input->index].stable};
      }
      recomputation_.push_back(cost);
    }
  }

  // The product at the end of the longer chain takes work that follows two of them, so the other can run early.
  std::vector<Value> products_by_depth(const std::vector<bool>& live) const {
    std::vector<int> depth(live.size());
    std::vector<Value> products;
    for (const auto& node : network_.nodes) {
      for (const Value operand : node->operands) depth[node->id] = std::max(depth[node->id], depth[operand->id]);
      if (!live[node->id] || !is_product(node.get())) continue;
      ++depth[node->id];
      products.push_back(node.get());
    }
    std::ranges::sort(products, std::greater(),
                      [&](Value product) { return std::pair(depth[product->id], product->id); });
    return products;
  }

  // Finds the last node through which all uses of the product pass, by elementwise work alone.
  void claim_epilogue(Value product) {
    const auto by_id = [](Value a, Value b) { return a->id < b->id; };
    std::set<Value, decltype(by_id)> pending{product};
    std::vector<Value> region;
    size_t claimed = 1;
    int widest = byte_size(product->dtype);
    while (!pending.empty() && std::ssize(region) < kDeepestFusion / 2) {
      const Value node = pending.extract(pending.begin()).value();
      const bool follows =
          (node->is<op::Map>() && !node->is(ScalarOp::Copy)) || (product->is<op::Matmul>() && is_reshape(node));
      if (node != product && (!follows || in_epilogue_[node->id])) break;
      region.push_back(node);
      // The float32 sums of codes are never meant for memory.
      if (multiplies_codes(*product) && is_half(node->dtype)) widest = 2;
      const bool no_wider = byte_size(node->dtype) <= widest || is_root_[node->id];
      if (pending.empty() && !node->is<op::View>() && no_wider) claimed = region.size();
      if (is_root_[node->id] ||
          std::ranges::any_of(users_[node->id], [&](Value user) { return needs_in_memory(user, node); })) {
        break;
      }
      pending.insert(users_[node->id].begin(), users_[node->id].end());
    }
    for (size_t i = 0; i < claimed; ++i) in_epilogue_[region[i]->id] = true;
    product_of_[region[claimed - 1]->id] = product;
  }

  static size_t operands_in_memory(Value node) {
    if (is_product(node)) return 2;
    // A mask that is a copy has been laid out for the kernel.
    if (node->is<op::Attention>())
      return node->operands.size() > 3 && storage_of(node->operands[3])->is(ScalarOp::Copy) ? 4 : 3;
    return node->is_opaque() ? node->operands.size() : 0;
  }

  static bool needs_in_memory(Value user, Value operand) {
    return contains(slice_of(user->operands, 0, operands_in_memory(user)), operand);
  }

  // Starts a group, and gives the place at which it evaluates its value.
  Access open(Group group) {
    const Shape& shape = group.value->shape;
    Access access{static_cast<int>(fusion_.groups.size()), axes_of(shape), usual_count(shape)};
    for (const int dimension : group.order) {
      if (shape[dimension] != 1) access.innermost = access.at[dimension];
    }
    fusion_.groups.push_back(std::move(group));
    reads_.push_back(0);
    return access;
  }

  void read(Value value, Access access) {
    ++access.depth;
    ++reads_[access.group];
    auto& known = accesses_[value->id];
    const auto same = [&](const Access& other) { return other.group == access.group && other.at == access.at; };
    // A value with many places is stored, whether or not two of them are the same.
    const auto recent = known.end() - std::min<std::ptrdiff_t>(std::ssize(known), 64);
    if (const auto found = std::find_if(recent, known.end(), same); found != known.end()) {
      found->depth = std::max(found->depth, access.depth);
      found->guarded |= access.guarded;
    } else {
      known.push_back(std::move(access));
    }
  }

  static bool in_one_group(const std::vector<Access>& accesses) {
    return std::ranges::count(accesses, accesses[0].group, &Access::group) == std::ssize(accesses);
  }

  static double evaluations_of(const std::vector<Access>& accesses) {
    double total = 0;
    for (const Access& access : accesses) total += access.evaluations;
    return total;
  }

  static bool changes_with(const Coordinates& at, Sym axis) {
    return std::ranges::any_of(at, [&](Sym coordinate) {
      return std::ranges::any_of(leaves(coordinate),
                                 [&](Sym leaf) { return leaf == axis || leaf->kind == Sym::Kind::Data; });
    });
  }

  bool inlines_elementwise(Value node, const std::vector<Access>& accesses) const {
    const auto* map = node->as<op::Map>();
    const Recomputation& cost = recomputation_[node->id];
    const bool only_converts =
        node->is(ScalarOp::Cast) && byte_size(node->dtype) >= byte_size(node->operands[0]->dtype);
    if (only_converts || only_picks_bits(node)) return true;
    const double count = usual_count(node->shape);
    const bool costly = node->is<op::Concat>() || (map != nullptr && traits(map->op).costly);
    for (const Access& access : accesses) {
      const Group& group = fusion_.groups[access.group];
      const bool in_template =
          group.product != nullptr || group.value->is<op::Attention>() && group.role == Group::Role::Own;
      if (in_template && node->is<op::Check>()) return false;
      const double repeats = access.evaluations / count;
      const bool hoisted = !in_template && !changes_with(access.at, access.innermost);
      const bool in_reduction = access.innermost->value == kInnerAxis;
      if (!hoisted && (costly ? repeats > 1.5 : in_reduction && repeats > 4 && cost.elements_read > 0)) return false;
    }
    const bool blends =
        node->is(ScalarOp::Add) && is_float(node->dtype) &&
        std::ranges::all_of(node->operands, [&](Value part) { return recomputation_[part->id].gathers; });
    if (blends && evaluations_of(accesses) >= 8 * count) return false;
    if (in_one_group(accesses)) return accesses.size() <= kMostPlaces;
    // Each kernel that reads a caller's tensor must be patched whenever that tensor moves.
    return map != nullptr && cost.operations <= 8 && cost.elements_read <= count &&
           (accesses.size() <= 2 || !cost.reads_input);
  }

  // A reduction joins a kernel whose outer loops run over exactly its results.
  bool inlines_reduction(Value node, const std::vector<Access>& accesses) {
    const Access& access = accesses[0];
    Group& group = fusion_.groups[access.group];
    if (accesses.size() > 1 || access.guarded || group.product != nullptr) return false;
    if (group.role == Group::Role::Own && group.value->is<op::Attention, op::ArgSort, op::Scan>()) return false;
    std::vector<Sym> used;
    for (const Sym coordinate : access.at) {
      for (const Sym leaf : leaves(coordinate)) {
        if (leaf.varies()) position_or_append(used, leaf);
      }
    }
    const Shape extents = permuted(group.value->shape, group.order);
    const Coordinates axes = permuted(axes_of(group.value->shape), group.order);
    size_t rows = 0;
    size_t found = 0;
    for (; rows < axes.size() && (extents[rows] == 1 || contains(used, axes[rows])); ++rows)
      found += extents[rows] != 1;
    if (found != used.size() || usual_count(slice_of(extents, 0, rows)) > usual_count(node->shape)) return false;
    if (group.row_count >= 0 && group.row_count != static_cast<int>(rows)) return false;
    if (rows < axes.size() &&
        (!node->is<op::Reduce>() || element_count(slice_of(extents, rows, axes.size())) != reduced_count(*node))) {
      return false;
    }
    group.row_count = static_cast<int>(rows);
    return true;
  }

  bool inlines(Value node, const std::vector<Access>& accesses) {
    if (must_store_[node->id]) return false;
    if (const Value product = product_of_[node->id]) {
      // A kernel that would only move the result elsewhere can be the product's kernel instead.
      Group& group = fusion_.groups[accesses[0].group];
      const bool moves = accesses.size() == 1 && group.value == node && group.role != Group::Role::Scatter;
      if (moves) group.product = product;
      return moves;
    }
    if (in_epilogue_[node->id] || node->is<op::Literal, op::Iota>() || is_plain_view(node)) return true;
    const auto is_full = [&](const Access& access) {
      return access.depth > kDeepestFusion || reads_[access.group] > kMostReads ||
             index_work(access.at) > kMostIndexWork;
    };
    if (std::ranges::any_of(accesses, is_full)) return false;
    if (node->is<op::View>()) return accesses.size() <= 2 * kMostPlaces || node->operands.size() == 1;
    if (node->is<op::Reduce, op::SegmentReduce>()) return inlines_reduction(node, accesses);
    if (node->is<op::Concat>()) {
      // Products and reductions write straight into a stored concatenation.
      const bool computed = std::ranges::any_of(node->operands, [&](Value part) {
        const Value source = storage_of(part);
        return (product_of_[part->id] != nullptr || source->is<op::Reduce, op::SegmentReduce>()) &&
               users_[source->id].size() == 1;
      });
      return !computed && node->operands.size() <= kMostPlaces && inlines_elementwise(node, accesses);
    }
    return node->is<op::Map, op::Check>() && inlines_elementwise(node, accesses);
  }

  // A table that is read many times over is stored in the order in which its readers go through it.
  void suit_order_to(const std::vector<Access>& accesses, Value node) {
    std::vector<int> fastest;
    for (const Access& access : accesses) {
      for (int axis = 0; axis < node->rank(); ++axis) {
        if (depends_on(access.at[axis], access.innermost)) position_or_append(fastest, axis);
      }
    }
    if (fastest.size() != 1 || evaluations_of(accesses) < 4 * usual_count(node->shape)) return;
    Order order = layouts_.order(node);
    const auto place = std::ranges::find(order, fastest[0]);
    if (std::all_of(place + 1, order.end(), [&](int axis) { return node->shape[axis] == 1; })) return;
    std::rotate(place, place + 1, order.end());
    layouts_.change_order(node, order);
  }

  void place(Value node) {
    std::vector<Access> accesses = std::move(accesses_[node->id]);
    const bool given = node->is<op::Input, op::Weight, op::Result, op::SortedKeys>();
    if (node->is<op::SortedKeys>()) must_store_[node->operands[0]->id] = true;
    if (accesses.empty() && !must_store_[node->id] && !given && !node->is_opaque()) return;
    const bool stored = given || node->is_opaque() || !inlines(node, accesses);
    fusion_.stored[node->id] = stored;
    if (given) return;
    for (size_t i = 0; i < operands_in_memory(node); ++i) must_store_[storage_of(node->operands[i])->id] = true;

    // A sort reads its keys many times over.
    if (node->is<op::ArgSort>()) must_store_[storage_of(node->operands[0])->id] = true;

    if (stored && node->is<op::Concat>()) {
      for (int index = static_cast<int>(node->operands.size()); index-- > 0;) {
        const Value part = node->operands[index];
        read(part, open({Group::Role::Part, node, part, index, layouts_.order(node)}));
      }
    } else if (node->is<op::Scatter>()) {
      const Value updates = node->operands[1];
      const Access access = open({Group::Role::Scatter, node, updates, 0, layouts_.order(updates)});
      for (const Value operand : slice_of(node->operands, 1, node->operands.size())) {
        read(operand, access);
        // No state may be written once an index is bad, so indices are checked beforehand.
        if (!network_.updates.empty() && storage_of(operand)->is<op::Check>())
          must_store_[storage_of(operand)->id] = true;
      }
      read(node->operands[0], open({Group::Role::Part, node, node->operands[0], 0, layouts_.order(node)}));
    } else if (stored) {
      if (node->is<op::Map>() && !node->is(ScalarOp::Copy) && !must_store_[node->id] &&
          product_of_[node->id] == nullptr)
        suit_order_to(accesses, node);
      pass_on(node, open({Group::Role::Own, node, node, 0, layouts_.order(node), product_of_[node->id]}));
    } else {
      for (const Access& access : accesses) pass_on(node, access);
    }
  }

  // Tells the operands where they are read when the node is computed at this place.
  void pass_on(Value node, const Access& access) {
    const auto& x = node->operands;
    const auto at = [&](Coordinates coordinates, bool guarded = false) {
      Access moved = access;
      moved.at = std::move(coordinates);
      moved.guarded |= guarded;
      // Every load below tests all the guards above it.
      if (guarded) moved.depth += kDeepestFusion / 16;
      return moved;
    };
    const auto inside = [&](Coordinates coordinates, Sym inner, double count) {
      return Access{access.group, std::move(coordinates), count, inner, access.guarded, access.depth};
    };
    const auto whole = [&](Value operand) {
      const Coordinates axes = axes_of(operand->shape);
      read(operand, inside(axes, axes.back(), usual_count(operand->shape)));
    };

    if (const auto* view = node->as<op::View>()) {
      const Coordinates source = mapped(view->coordinates, [&](Sym coordinate) {
        return substitute(coordinate, [&](Sym leaf) {
          if (leaf->kind == Sym::Kind::Data) return Sym::data(x[leaf->value + 1]->id, leaf->operands[0]);
          return leaf.varies() ? access.at[leaf->value] : leaf;
        });
      });
      read(x[0], at(source, view->valid != 1));
      for (const Value index : slice_of(x, 1, x.size())) read(index, at(access.at, view->valid != 1));
    } else if (node->is<op::Concat>()) {
      for (const Value part : x) read(part, at(access.at, true));
    } else if (node->is<op::Reduce>()) {
      const Sym inner = Sym::axis(kInnerAxis, reduced_count(*node));
      read(x[0], inside(reduced_coordinates(*node, access.at, inner, layouts_), inner, usual_count(x[0]->shape)));
    } else if (node->is<op::SegmentReduce>()) {
      Coordinates row = access.at;
      row[0] = Sym::axis(kInnerAxis, x[0]->shape[0]);
      // Threads take a row's columns side by side, and share what does not change along them.
      read(x[0], inside(row, row.back(), usual_count(x[0]->shape)));
      for (const Value bound : {x[1], x[2]}) read(bound, at({access.at[0]}));
    } else if (is_product(node)) {
      if (x.size() > 2) read(x[2], at({access.at[node->is<op::Matmul>() ? node->rank() - 1 : 1]}));
    } else if (node->is<op::Attention>()) {
      if (x.size() > operands_in_memory(node)) whole(x[3]);
    } else if (node->is<op::ArgSort, op::Scan>()) {
      whole(x[0]);
    } else if (!node->is_opaque()) {
      for (const Value operand : x) read(operand, access);
    }
  }

  const Network& network_;
  Layouts& layouts_;
  std::vector<std::vector<Value>> users_;
  std::vector<bool> must_store_;
  std::vector<bool> is_root_;
  std::vector<bool> in_epilogue_;
  std::vector<Value> product_of_;  // For the last node of each epilogue.
  std::vector<Recomputation> recomputation_;
  std::vector<std::vector<Access>> accesses_;
  std::vector<int> reads_;  // For each group.
  Fusion fusion_;
};

}  // namespace

Sym reduced_count(const Node& reduce) {
  return element_count(permuted(reduce.operands[0]->shape, reduce.as<op::Reduce>()->axes));
}

Coordinates reduced_coordinates(const Node& reduce, const Coordinates& at, Sym inner, Layouts& layouts) {
  const Value x = reduce.operands[0];
  const auto& axes = reduce.as<op::Reduce>()->axes;
  Order in_memory = layouts.order(x);
  std::erase_if(in_memory, [&](int axis) { return !contains(axes, axis); });
  const Coordinates moving = unflatten(inner, permuted(x->shape, in_memory));
  Coordinates source(x->rank());
  for (size_t i = 0; i < in_memory.size(); ++i) source[in_memory[i]] = moving[i];
  auto next = at.begin();
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!contains(axes, axis)) source[axis] = *next++;
  }
  return source;
}

Fusion fuse(const Network& network, Layouts& layouts) { return Fuser(network, layouts).run(); }

}  // namespace kiln
