// Formatting through {fmt}'s light header. A type with a `to_string` overload formats as that string.
#pragma once

#include <fmt/base.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace kiln {
namespace detail {

std::string vformat(fmt::string_view pattern, fmt::format_args arguments);

template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (!std::is_arithmetic_v<T> && requires { to_string(value); }) {
    return to_string(value);
  } else {
    return (value);
  }
}

template <class T>
using Printable = decltype(printable(std::declval<const T&>()));

}  // namespace detail

template <class... Args>
using Pattern = fmt::format_string<detail::Printable<Args>...>;

template <class... Args>
std::string text(Pattern<Args...> pattern, const Args&... arguments) {
  return [&](const auto&... printed) {
    return detail::vformat(pattern.get(), fmt::make_format_args(printed...));
  }(detail::printable(arguments)...);
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string joined;
  std::string_view before;
  for (const auto& item : items) {
    joined.append(before).append(text("{}", item));
    before = separator;
  }
  return joined;
}

}  // namespace kiln
