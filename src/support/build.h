// Which Kiln this is.
#pragma once

#include <string_view>

namespace kiln {

std::string_view version();
// A digest of all of its sources.
std::string_view build_identity();

}  // namespace kiln
