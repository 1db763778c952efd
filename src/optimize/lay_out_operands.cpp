#include <algorithm>

#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

// wgmma's weights load this many columns at a time.
constexpr int kColumnGroup = 32;
// Bounds the memory for a copy of an image that repeats its pixels.
constexpr int kMostChannelsOfAPixel = 64;

class OperandLayout {
 public:
  OperandLayout(Builder& net, const Target& target) : net_(net), target_(target), layouts_(net.network()) {}

  Value matmul(const Node& node, std::vector<Value> x, bool constant_b) {
    const int groups = x[1]->rank() - 2;
    const bool tensor_cores = has_tensor_cores(node);
    // Codes load along the depth alone.
    const bool repacks = constant_b || multiplies_codes(node);
    const int run = run_length(x[1]->dtype);
    if (tensor_cores && repacks && x[0]->shape.back() % run != 0) {
      x[0] = padded(x[0], x[0]->rank() - 1, run);
      x[1] = padded(x[1], groups, run);
    }
    if (!is_matrix(x[0], groups, !tensor_cores)) x[0] = copy_in_order(net_, x[0], row_major(x[0]->rank()));
    if (constant_b && groups == 0 && wants_spare_columns(node, node.shape.back()))
      x[1] = with_spare_columns(x[1], 1, {1, 0});
    const Value flipped = net_.transpose(x[1], groups, groups + 1);
    if (!is_matrix(flipped, groups, !(repacks && tensor_cores))) {
      const bool rows_run_along_k = repacks || layouts_.order(x[1]).back() == groups;
      x[1] = copy_in_order(
          net_, x[1],
          concatenated(row_major(groups), rows_run_along_k ? Order{groups + 1, groups} : Order{groups, groups + 1}));
    }
    return net_.copy(node, x);
  }

  Value convolution(const Node& node, std::vector<Value> x, bool constant_weight) {
    op::Convolution window = *node.as<op::Convolution>();
    const Sym channels = x[0]->shape[1];
    const int run = run_length(x[1]->dtype);
    if (has_tensor_cores(node) && window.groups == 1 && channels.constant() && channels % run != 0) {
      if (always(channels < run)) fold_taps_into_channels(node, x, window);
      x[0] = padded(x[0], 1, run);
      x[1] = padded(x[1], 1, run);
    }
    const Order order = channels_last(node.rank());
    if (constant_weight && wants_spare_columns(node, node.shape[1])) x[1] = with_spare_columns(x[1], 0, order);
    for (int i = 0; i < 2; ++i) x[i] = dense(x[i], order);
    return net_.copy(Node{window, node.dtype, node.shape}, x);
  }

  Value attention(const Node& node, std::vector<Value> x) {
    for (int i = 0; i < 3; ++i) {
      const Coordinates at = axes_of(x[i]->shape);
      const Sym row = layouts_.offset(x[i], at) - at[3];
      const bool readable =
          storable(x[i]) && !depends_on(row, at[3]) && always(always_divisible(row, run_length(node.dtype)));
      if (!readable) x[i] = copy_in_order(net_, x[i], {0, 2, 1, 3});
    }
    if (x.size() > 3)
      x[3] = varies_along(x[3], 1) || varies_along(x[3], 2) ? in_fragment_order(x[3], node.dtype) : by_key(x[3]);
    return net_.copy(node, x);
  }

  Value dense(Value x, const Order& order) {
    const Coordinates at = axes_of(x->shape);
    const bool fits = storable(x) && layouts_.offset(x, at) == dense_offset(at, x->shape, order);
    return fits ? x : copy_in_order(net_, x, order);
  }

 private:
  bool has_tensor_cores(const Node& product) const { return target_.has_tensor_cores_for(product.dtype); }
  bool wants_spare_columns(const Node& product, Sym columns) const {
    return target_.has_hopper() && has_tensor_cores(product) && columns % kColumnGroup != 0;
  }

  // Storing all of an elementwise result to read a corner of it would waste the rest.
  static bool storable(Value x) {
    const Value storage = storage_of(x);
    return !storage->is<op::View>() && (!storage->is<op::Map>() || storage->is(ScalarOp::Copy) ||
                                        usual_count(storage->shape) <= 4 * usual_count(x->shape));
  }

  // Whether [groups..., rows..., k] has fixed strides, with unit stride along k or, if allowed, along the rows.
  bool is_matrix(Value x, int groups, bool may_be_transposed) {
    if (!storable(x)) return false;
    const Shape batch = slice_of(x->shape, 0, groups);
    const Shape rows = slice_of(x->shape, groups, x->rank() - 1);
    const Coordinates at = axes_of({element_count(batch), element_count(rows), x->shape.back()});
    const Sym offset =
        layouts_.offset(x, concatenated(concatenated(unflatten(at[0], batch), unflatten(at[1], rows)), {at[2]}));
    const auto row_stride = stride_of(offset, at[1]);
    const auto k_stride = stride_of(offset, at[2]);
    if (!row_stride || !k_stride || row_stride->varies() || k_stride->varies()) return false;
    const auto batch_stride = stride_of(offset, at[0]);
    if (target_.is_cuda() && !(batch_stride && always(*batch_stride >= 0))) return false;
    // Rows must not overlap or run backwards.
    const auto spans = [](Sym stride, Sym extent) {
      return stride.hint() >= extent.hint() && !never(stride >= extent);
    };
    if (*k_stride == 1 || at[2] == 0) return at[1] == 0 || spans(*row_stride, x->shape.back());
    return may_be_transposed && *row_stride == 1 && spans(*k_stride, element_count(rows));
  }

  // Read so, it does not seem to differ between queries even if it is stored whole.
  Value by_key(Value mask) {
    return net_.view(mask, mask->shape, [](const Coordinates& at) { return Coordinates{at[0], 0, 0, at[3]}; });
  }

  // Stores a mask as addends, so that the eight of each 32 keys that one thread holds are neighbours. See softmax.cuh.
  Value in_fragment_order(Value mask, DType type) {
    Value addends = without_repeats(net_, mask, 3);
    const Shape distinct = addends->shape;
    addends = padded(as_addends(net_, addends, type), 3, 64);
    // Swapping the two digits of a pair's number is its own inverse.
    const auto shuffled = [&](Coordinates at) {
      for (int axis = 0; axis < 3; ++axis) at[axis] = distinct[axis] == 1 ? 0 : at[axis];
      at[3] = at[3] / 32 * 32 + at[3] / 2 % 4 * 8 + at[3] / 8 % 4 * 2 + at[3] % 2;
      return at;
    };
    return net_.view(net_.map(ScalarOp::Copy, {net_.view(addends, addends->shape, shuffled)}), mask->shape, shuffled);
  }

  Value padded(Value x, int axis, int multiple) {
    std::vector<Sym> after(x->rank());
    after[axis] = -x->shape[axis] % multiple;
    const auto* concat = x->as<op::Concat>();
    if (concat == nullptr || concat->axis != axis) return net_.pad(x, std::vector<Sym>(x->rank()), after);
    // The parts are then written straight into the padded whole.
    Shape zeros = x->shape;
    zeros[axis] = after[axis];
    return net_.concat(concatenated(x->operands, {net_.literal(0.0, x->dtype, zeros)}), axis);
  }

  // The same values, in storage that goes on to a whole group of columns.
  Value with_spare_columns(Value weight, int axis, const Order& order) {
    return net_.slice(copy_in_order(net_, padded(weight, axis, kColumnGroup), order), axis, 0, weight->shape[axis]);
  }

  // An image's few channels would be mostly padding, so the taps along some axes become channels too. Each place that
  // is left over holds zero in the image as well as in the weights, since zero times NaN is not zero.
  void fold_taps_into_channels(const Node& node, std::vector<Value>& x, op::Convolution& window) {
    const Shape kernel = slice_of(x[1]->shape, 1, node.rank());  // The channels, and then the taps.
    if (!element_count(kernel).constant()) return;
    const auto room = [&](const Shape& folded) { return round_up(element_count(folded), run_length(x[1]->dtype)); };
    // The taps along the last axis stay, unless a long stride makes a copy of whole windows the smaller one.
    Shape folded = slice_of(kernel, 0, kernel.size() - 1);
    if (always(4 * room(kernel) < 3 * room(folded) * window.stride.back())) folded = kernel;
    const size_t axes = folded.size() - 1;
    const Shape strides(window.stride.begin(), window.stride.begin() + static_cast<std::ptrdiff_t>(axes));
    if (!always(room(folded) <= kMostChannelsOfAPixel * element_count(strides))) return;
    // A power of two spares a division for each element.
    Shape stored = folded;
    stored.back() = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(folded.back().hint())));
    if (room(stored) != room(folded)) stored = folded;

    const auto fold = [&](Value tensor, const Shape& extents, const std::function<Sym(size_t, Sym, Sym)>& place) {
      Shape shape = tensor->shape;
      shape[1] = element_count(stored);
      std::copy_n(extents.begin(), axes, shape.begin() + 2);
      const auto source = [&](Coordinates at) {
        const Coordinates inside = unflatten(at[1], stored);
        at[1] = inside[0];
        for (size_t i = 0; i < axes; ++i) at[i + 2] = place(i, at[i + 2], inside[i + 1]);
        return at;
      };
      return net_.view(tensor, shape, source, [&](const Coordinates& at) {
        return within(source(at), tensor->shape) & within(unflatten(at[1], stored), folded);
      });
    };
    x[0] = fold(x[0], slice_of(node.shape, 2, node.rank()), [&](size_t i, Sym pixel, Sym tap) {
      return pixel * window.stride[i] + tap * window.dilation[i] - window.padding[i];
    });
    x[1] = fold(x[1], Shape(axes, 1), [](size_t, Sym, Sym tap) { return tap; });
    std::fill_n(window.stride.begin(), axes, 1);
    std::fill_n(window.padding.begin(), axes, 0);
    // With its padding stored, the taps along a line are one run of memory.
    std::vector<Sym> margins(node.rank());
    margins.back() = std::exchange(window.padding.back(), 0);
    x[0] = net_.pad(x[0], margins, margins);
  }

  Builder& net_;
  const Target& target_;
  Layouts layouts_;
};

}  // namespace

Value copy_in_order(Builder& net, Value x, const Order& order) {
  return net.permute(net.map(ScalarOp::Copy, {net.permute(x, order)}), inverse(order));
}

Network lay_out_operands(const Network& network, const Target& target) {
  const std::vector<bool> constant = constant_nodes(network);
  std::optional<OperandLayout> layout;
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!layout) layout.emplace(net, target);
    if (node.is<op::Matmul>()) return layout->matmul(node, x, constant[node.operands[1]->id]);
    if (node.is<op::Convolution>()) return layout->convolution(node, x, constant[node.operands[1]->id]);
    if (node.is<op::Attention>()) return layout->attention(node, x);
    if (!node.is_opaque()) return nullptr;
    return net.copy(node, mapped(x, [&](Value operand) { return layout->dense(operand, row_major(operand->rank())); }));
  });
}

}  // namespace kiln
