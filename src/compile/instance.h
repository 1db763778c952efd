// Compiled plans with their weights, on the device.
#pragma once

#include "compile/compile.h"

namespace kiln {

// Weights match `network.weights`, and lie on the engine's device or on the host. They are read at once, and only
// their prepared form is kept.
class Instance {
 public:
  Instance(const Plans& plans, const Options& options, std::span<const TensorView> weights, void* stream = nullptr);

  const std::shared_ptr<Engine>& engine() const { return engine_; }
  // Waits for earlier calls, and overwrites the weights where they lie, so that captured graphs see the new ones.
  void refit(std::span<const TensorView> weights, void* stream = nullptr);

 private:
  void prepare(std::span<const TensorView> weights, void* stream);

  std::shared_ptr<runtime::Backend> backend_;
  runtime::Parts preparation_;
  std::vector<int> plain_copies_;
  runtime::Arena prepared_;
  std::shared_ptr<Engine> engine_;
};

}  // namespace kiln
