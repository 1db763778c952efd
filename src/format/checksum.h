#pragma once

#include <cstdint>
#include <string_view>

namespace kiln::format {

// XXH64 with the seed 0. Files hold it, so it never changes.
uint64_t checksum(std::string_view bytes);

}  // namespace kiln::format
