#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

namespace kiln {

template <class Range, class Function>
auto mapped(const Range& items, Function function) {
  std::vector<std::decay_t<decltype(function(*std::begin(items)))>> results;
  results.reserve(std::size(items));
  for (const auto& item : items) results.push_back(function(item));
  return results;
}

template <class Range, class T>
bool contains(const Range& items, const T& item) {
  return std::find(std::begin(items), std::end(items), item) != std::end(items);
}

// The position of `item`, which is appended when it is new.
template <class T>
int position_or_append(std::vector<T>& items, const T& item) {
  const auto position = std::find(items.begin(), items.end(), item) - items.begin();
  if (position == std::ssize(items)) items.push_back(item);
  return static_cast<int>(position);
}

template <class T>
std::vector<T> slice_of(const std::vector<T>& items, size_t begin, size_t end) {
  return {items.data() + begin, items.data() + end};
}

template <class T>
std::vector<T> concatenated(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

template <class T>
std::vector<T> permuted(const std::vector<T>& items, const std::vector<int>& order) {
  return mapped(order, [&](int position) { return items[position]; });
}

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace kiln
