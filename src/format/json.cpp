#include "format/json.h"

namespace kiln::format {

Json parse_json(std::string_view source) {
  constexpr int kDeepest = 200;
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < source.size(); ++i) {
    const char letter = source[i];
    if (letter == '\\') ++i;
    if (letter == '"') quoted = !quoted;
    if (quoted) continue;
    if (letter == '[' || letter == '{') expect(++depth <= kDeepest, "lists nest more than {} deep", kDeepest);
    if (letter == ']' || letter == '}') --depth;
  }
  return Json::parse(source);
}

std::string to_text(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

int64_t integer_in(const Json& json, int64_t least, int64_t most) {
  expect(json.is_number_integer(), "a {} stands in the place of an integer", json.type_name());
  const auto value = json.get<int64_t>();
  expect(value >= least && value <= most, "the number {} lies outside [{}, {}]", value, least, most);
  return value;
}

}  // namespace kiln::format
