// JSON that comes from a file, and so may hold anything.
#pragma once

#include <nlohmann/json.hpp>

#include "support/error.h"

namespace kiln::format {

using Json = nlohmann::json;

// Refuses nesting so deep that walking it would overflow the stack.
Json parse_json(std::string_view source);
std::string to_text(const Json& json);

// States a rule that every file which Kiln wrote obeys.
template <class... Args>
void expect(bool holds, Pattern<Args...> pattern, const Args&... arguments) {
  if (!holds) fail<Args...>(Fault::Input, pattern, arguments...);
}

int64_t integer_in(const Json& json, int64_t least = INT64_MIN, int64_t most = INT64_MAX);
// A position in a list of this size.
inline int position_in(const Json& json, size_t size) {
  return static_cast<int>(integer_in(json, 0, static_cast<int64_t>(size) - 1));
}

// Whatever goes wrong in `read`, but for the machine, is the fault of this part of the file.
template <class Read>
auto blaming(std::string_view file, std::string_view part, const Read& read) {
  const auto blame = [&](const std::exception& error) {
    return Error(Fault::File, text("{} is corrupt: in its {}, {}", file, part, error.what()));
  };
  try {
    return read();
  } catch (const Json::exception& error) {
    throw blame(error);
  } catch (const std::logic_error& error) {
    throw blame(error);
  } catch (const Error& error) {
    if (error.fault() != Fault::Input) throw;
    throw blame(error);
  }
}

}  // namespace kiln::format
