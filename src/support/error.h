#pragma once

#include <cstdint>
#include <stdexcept>

#include "support/text.h"

namespace kiln {

// Says whose fault an error is.
enum class Fault : uint8_t {
  Input,        // A call or a program breaks a rule: rank, type, device, size.
  Index,        // A tensor holds an index or offset that is out of range.
  Assertion,    // A run-time assertion of the model failed.
  Unsupported,  // Valid in PyTorch, but not something that Kiln builds.
  Environment,  // A missing GPU, library or compiler, or a failure inside one.
  OutOfMemory,
  Internal,  // A bug in Kiln.
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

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
