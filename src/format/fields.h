// The fields of any aggregate, without naming them.
#pragma once

#include <cstddef>

namespace kiln::format {

struct AnyField {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class T, class... Known>
consteval size_t field_count() {
  if constexpr (requires { T{Known{}..., AnyField{}}; }) {
    return field_count<T, Known..., AnyField>();
  } else {
    return sizeof...(Known);
  }
}

// Calls `visit` once, with all of the fields.
template <class T, class Visit>
void visit_fields(T& aggregate, const Visit& visit) {
  constexpr size_t kCount = field_count<T>();
  static_assert(kCount <= 20, "add a line below");
#define KILN_FIELDS(count, ...)      \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = aggregate; \
    visit(__VA_ARGS__);              \
  }
  KILN_FIELDS(1, a)
  KILN_FIELDS(2, a, b)
  KILN_FIELDS(3, a, b, c)
  KILN_FIELDS(4, a, b, c, d)
  KILN_FIELDS(5, a, b, c, d, e)
  KILN_FIELDS(6, a, b, c, d, e, f)
  KILN_FIELDS(7, a, b, c, d, e, f, g)
  KILN_FIELDS(8, a, b, c, d, e, f, g, h)
  KILN_FIELDS(9, a, b, c, d, e, f, g, h, i)
  KILN_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  KILN_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  KILN_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  KILN_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  KILN_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  KILN_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  KILN_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  KILN_FIELDS(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  KILN_FIELDS(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  KILN_FIELDS(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  KILN_FIELDS(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
#undef KILN_FIELDS
}

}  // namespace kiln::format
