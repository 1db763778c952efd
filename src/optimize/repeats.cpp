// Finds the axes along which a tensor only repeats itself.
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {

bool varies_along(Value x, int axis) {
  std::vector<std::pair<Value, int>> pending{{x, axis}};
  for (size_t next = 0; next < pending.size(); ++next) {
    const auto [value, along] = pending[next];
    const Sym moving = axes_of(value->shape)[along];
    const auto* iota = value->as<op::Iota>();
    const auto* view = value->as<op::View>();
    if (moving == 0 || value->is<op::Literal>() || (iota != nullptr && !depends_on(iota->value, moving))) continue;
    if (!value->is<op::Map, op::View>() || (view != nullptr && depends_on(view->valid, moving)) || next > 100)
      return true;
    for (size_t i = view != nullptr ? 1 : 0; i < value->operands.size(); ++i) {
      if (view != nullptr && varies_along(value->operands[i], along)) return true;
      if (view == nullptr) position_or_append(pending, {value->operands[i], along});
    }
    for (int i = 0; view != nullptr && i < std::ssize(view->coordinates); ++i) {
      if (depends_on(view->coordinates[i], moving)) position_or_append(pending, {value->operands[0], i});
    }
  }
  return false;
}

Value without_repeats(Builder& net, Value x, int axes) {
  Shape distinct = x->shape;
  for (int axis = 0; axis < axes; ++axis) distinct[axis] = varies_along(x, axis) ? distinct[axis] : 1;
  return net.view(x, distinct, std::identity());
}

}  // namespace kiln
