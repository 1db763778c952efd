// Tensors, devices and errors.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace kiln {

enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda };
  Kind kind = Kind::Cpu;
  int index = 0;
  bool operator==(const Device&) const = default;
};

// A caller's tensor. Strides count elements.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::F32;
  Device device;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
};

// Says whose fault an error is.
enum class Fault : uint8_t {
  Input,        // A call or a program breaks a rule: rank, type, device, size.
  Index,        // A tensor holds an index or offset that is out of range.
  Assertion,    // A run-time assertion of the model failed.
  Unsupported,  // Valid in PyTorch, but not something that Kiln builds.
  Environment,  // A missing GPU, library or compiler, or a failure inside one.
  OutOfMemory,
  File,      // A file cannot be read or written, or is damaged, foreign or too new.
  Internal,  // A bug in Kiln.
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

}  // namespace kiln
