#include "support/build.h"

#include "build.inc"

namespace kiln {

std::string_view version() { return KILN_VERSION; }
std::string_view build_identity() { return KILN_BUILD_IDENTITY; }

}  // namespace kiln
