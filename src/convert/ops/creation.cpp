// Operators that make, copy or cast a tensor.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

template <int kValue>
Tensor constant(const Call& c) {
  for (const Sym extent : c.shape()) c.require(extent >= 0, text("the size {} must not be negative", extent));
  return c.full(c.shape(), kValue, c.dtype());
}

Tensor filled(const Call& c) { return constant<0>(c).filled(c.element("fill_value|value|s")); }

Tensor arange(const Call& c) {
  const auto is_real = [&](Key key) { return c.has(key) && is_float(c.tensor(key).dtype()); };
  const bool whole = !is_float(c.dtype()) || !(is_real("start") || is_real("step"));
  const DType type = whole ? DType::I64 : DType::F64;
  c.require(c.shape()[0] >= 0, "the end of a range must not come before its start");
  Tensor steps = c.arange(c.shape()[0], type);
  if (c.has("step")) steps = steps * c.operand("step", type);
  return c.has("start") ? steps + c.operand("start", type) : steps;
}

Tensor linspace(const Call& c) {
  const DType type = is_float(c.dtype()) ? compute_type(c.dtype()) : DType::F64;
  const Sym count = c.shape()[0];
  const Tensor start = c.operand("start", c.dtype()).to(type);
  const Tensor end = c.operand("end", c.dtype()).to(type);
  const Tensor step = (end - start) / max(count - 1, 1);
  const Tensor position = c.arange(count);
  // Each half counts from its own end, so that both ends are exact.
  return where(position < max(count / 2, 1), start + step * position.to(type),
               end - step * (count - 1 - position).to(type));
}

Tensor eye(const Call& c) {
  return c.iota(c.shape(), [](const Coordinates& at) { return equal(at[0], at[1]); });
}

template <bool kUpper>
Tensor triangle(const Call& c) {
  const Tensor x = c.tensor();
  const Tensor offset = x.positions(-1) - x.positions(-2);
  return where(kUpper ? offset >= c.size("diagonal") : offset <= c.size("diagonal"), x, 0);
}

// Splits each element into several narrower ones, or joins several, with the least significant first.
Tensor reinterpret(const Call& c) {
  const auto bits_of = [](int bytes) {
    return std::array{DType::U8, DType::I16, DType::I32, DType::I64}[bytes / 2 - bytes / 8];
  };
  const int from = byte_size(c.tensor().dtype());
  const int to = byte_size(c.dtype());
  Tensor x = c.tensor();
  if (from != to) {
    x = x.with(c.net.bitcast(x.value(), bits_of(from))).to(DType::I64);
    const int narrow = std::min(from, to);
    const Sym parts = std::max(from, to) / narrow;
    const Tensor shifts = c.arange(parts) * (8 * narrow);
    if (from > to) {
      x = map(ScalarOp::Shr, {x.unsqueeze(-1), shifts});
    } else {
      const Tensor digits = x.reshape(concatenated(c.shape(), {parts})) & ((int64_t{1} << (8 * narrow)) - 1);
      x = map(ScalarOp::Shl, {digits, shifts}).sum({x.rank()});
    }
    x = x.reshape(c.shape()).to(bits_of(to));
  }
  // Kernels rely on a boolean's byte being 0 or 1.
  return c.dtype() == DType::Bool ? x.to(DType::Bool) : x.with(c.net.bitcast(x.value(), c.dtype()));
}

}  // namespace

void add_creation(Table& table) {
  table.add("zeros zeros_like new_zeros zero", constant<0>);
  table.add("empty empty_like new_empty empty_strided new_empty_strided empty_permuted", constant<0>);
  table.add("ones ones_like new_ones", constant<1>);
  table.add("full full_like new_full fill scalar_tensor", filled);
  table.add("arange prims::iota", arange);
  table.add("linspace", linspace);
  table.add("eye", eye);
  table.add("triu", triangle<true>);
  table.add("tril", triangle<false>);

  table.add(
      "to _to_copy type_as clone contiguous alias alias_copy detach detach_copy lift_fresh_copy positive "
      "resolve_conj resolve_neg prims::convert_element_type prims::view_of prims::clone",
      [](const Call& c) { return c.tensor(); });
  table.add("copy",
            [](const Call& c) { return c.tensor("src").trimmed_to(c.tensor().rank()).broadcast(c.tensor().shape()); });
  table.add("view.dtype view_copy.dtype", reinterpret);
}

}  // namespace kiln::ops
