// Hand-written plans and plain tensors, for testing the runtime without the compiler.
#pragma once

#include <gtest/gtest.h>

#include "runtime/backend.h"
#include "runtime/shared_library.h"

namespace kiln::testing {

enum class Machine : uint8_t { Cpu, Simulator };
inline std::string machine_name(const ::testing::TestParamInfo<Machine>& info) {
  return info.param == Machine::Cpu ? "Cpu" : "Simulator";
}

std::string simulator_path();
const SharedLibrary& simulator_library();

using Numbers = std::vector<int64_t>;

// A view of int64 values.
struct Tensor {
  Tensor(Numbers values);  // NOLINT(google-explicit-constructor)
  Tensor(Numbers values, Numbers shape, Numbers strides, int64_t offset = 0);
  TensorView view() const { return {storage->data() + offset, dtype, device, shape, strides}; }

  std::shared_ptr<Numbers> storage;
  Numbers shape, strides;
  int64_t offset = 0;
  DType dtype = DType::I64;
  Device device;
};

// Holds what a Call refers to. Outputs are int64.
struct Invocation {
  explicit Invocation(std::vector<Tensor> inputs, Numbers size_inputs = {}, void* stream = nullptr);
  Invocation(const Invocation&) = delete;

  std::vector<Tensor> inputs;
  std::vector<TensorView> views;
  Numbers size_inputs;
  Numbers output;
  Call call;
};

Numbers run(const Engine& engine, std::vector<Tensor> inputs, Numbers size_inputs = {});
// Succeeds if the action raises an Error of this fault that holds these words.
::testing::AssertionResult raises(Fault fault, const std::string& words, const std::function<void()>& action);

inline plan::Pointer input(int index) { return {{plan::Storage::Kind::Input, index}}; }
inline plan::Pointer output(int index = 0) { return {{plan::Storage::Kind::Output, index}}; }
inline Port port(const std::string& name, const Shape& shape) {
  return {name, {DType::I64, shape}, row_major(shape.size())};
}

class PlanWriter {
 public:
  explicit PlanWriter(Machine machine) : machine_(machine) {}

  plan::Pointer scratch(Sym count, int phase = 0);
  // Runs `body` for each i below `count`. In it, n(k) is argument k as a number, and p(k) as a pointer to int64.
  plan::KernelLaunch each(Sym count, const std::string& body, const std::vector<plan::Argument>& arguments);
  void add(Sym count, const std::string& body, const std::vector<plan::Argument>& arguments);
  // Makes the call raise unless every value is below the bound.
  void add_check(const plan::Pointer& values, Sym count, Sym bound);
  std::shared_ptr<Engine> build(bool defer_input_checks = false, bool separate_buffers = false) const;

  plan::Plan plan{.dependent_launch = true};

 private:
  Machine machine_;
};

// out = 2 * x + 1, in two kernels.
PlanWriter twice_plus_one(Machine machine, Sym size = Sym::size("n", {0, INT64_MAX}, 8));

}  // namespace kiln::testing
