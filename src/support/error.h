#pragma once

#include "kiln/types.h"
#include "support/text.h"

namespace kiln {

template <class... Args>
[[noreturn]] void fail(Fault fault, Pattern<Args...> pattern, const Args&... arguments) {
  throw Error(fault, text<Args...>(pattern, arguments...));
}

// States an invariant of Kiln's own code.
template <class... Args>
void ensure(bool holds, Pattern<Args...> pattern, const Args&... arguments) {
  if (!holds) throw Error(Fault::Internal, "internal error in Kiln: " + text<Args...>(pattern, arguments...));
}

}  // namespace kiln
