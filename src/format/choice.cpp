#include "format/choice.h"

#include "format/json.h"
#include "support/containers.h"
#include "support/saturate.h"

namespace kiln::format {
namespace {

using Operation = int64_t (*)(int64_t, int64_t);

template <Sym::Kind kKind>
int64_t applied(int64_t a, int64_t b) {
  return apply(kKind, a, b);
}
template <class Comparison>
int64_t compared(int64_t a, int64_t b) {
  return Comparison()(a, b) ? 1 : 0;
}

Operation operation_named(const std::string& name) {
  static const std::unordered_map<std::string_view, Operation> kOperations = {
      {"+", [](int64_t a, int64_t b) { return saturated(__int128{a} + b); }},
      {"*", [](int64_t a, int64_t b) { return saturated(__int128{a} * b); }},
      {"//", applied<Sym::Kind::Div>},
      {"%", applied<Sym::Kind::Mod>},
      {"min", applied<Sym::Kind::Min>},
      {"max", applied<Sym::Kind::Max>},
      {"==", compared<std::equal_to<>>},
      {"!=", compared<std::not_equal_to<>>},
      {"<=", compared<std::less_equal<>>},
      {"<", compared<std::less<>>}};
  const auto found = kOperations.find(name);
  expect(found != kOperations.end(), "a condition has the unknown operation {:?}", name);
  return found->second;
}

}  // namespace

Choice::Choice(std::string_view source, size_t variants) {
  const Json json = parse_json(source);
  dimensions_ = mapped(json.at("dimensions"), [](const Json& pair) {
    return Dimension{position_in(pair.at(0), INT32_MAX), position_in(pair.at(1), INT32_MAX)};
  });
  terms_.resize(dimensions_.size());
  const auto add = [&](const auto& self, const Json& term) -> int64_t {
    if (term.is_string()) return position_in(std::stoll(term.get<std::string>()), dimensions_.size());
    terms_.push_back(term.is_array() ? Term{operation_named(term.at(0)), self(self, term.at(1)), self(self, term.at(2))}
                                     : Term{nullptr, integer_in(term)});
    return std::ssize(terms_) - 1;
  };
  expect(variants > 0 && json.at("regions").size() == variants, "each of {} variants needs its regions", variants);
  for (int variant = 0; const Json& regions : json.at("regions")) {
    for (const Json& region : regions) {
      regions_.push_back({variant, mapped(region, [&](const Json& condition) { return add(add, condition); })});
    }
    ++variant;
  }
}

int Choice::variant(std::span<const int64_t> sizes) const {
  ensure(sizes.size() == dimensions_.size(), "a choice got {} sizes", sizes.size());
  std::vector<int64_t> values(sizes.begin(), sizes.end());
  for (const auto& [operation, first, second] : std::span(terms_).subspan(sizes.size())) {
    values.push_back(operation != nullptr ? operation(values[first], values[second]) : first);
  }
  for (const auto& [variant, conditions] : regions_) {
    if (std::ranges::all_of(conditions, [&](int64_t term) { return values[term] != 0; })) return variant;
  }
  return 0;
}

}  // namespace kiln::format
