// Where the bytes of a file come from, and where they go.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace kiln::format {

struct Source {
  std::string name;  // For errors.
  int64_t size = 0;
  std::function<void(int64_t offset, std::span<char> into)> read;  // Safe to call from several threads.
};
using Sink = std::function<void(std::string_view)>;

Source open_file(const std::string& path);
// The bytes must outlive the source.
Source open_bytes(std::string_view bytes);

// Whatever fails and whenever the process ends, the path has either its old content or all of the new.
void write_atomically(const std::string& path, const std::function<void(const Sink&)>& write);

}  // namespace kiln::format
