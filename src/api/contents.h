// A model as the C++ API runs it: engines over numbered slots.
#pragma once

#include "compile/instance.h"
#include "format/choice.h"
#include "kiln/model.h"

namespace kiln {

struct Model::Contents {
  struct Size {
    int slot;
    int dimension;  // Negative if the slot holds an integer.
  };
  struct Step {
    std::shared_ptr<Engine> engine;
    std::vector<int> inputs;
    std::vector<Size> size_inputs;
    std::vector<int> outputs;
    std::vector<int> size_outputs;
  };
  struct Variant {
    int slots = 0;
    std::vector<int> inputs;
    std::vector<std::pair<int, int>> state;  // A slot, and its tensor in `Contents::state`.
    std::vector<Step> steps;
    std::vector<int> results;
  };

  std::shared_ptr<runtime::Backend> backend;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  std::vector<Variant> variants;
  std::optional<format::Choice> choice;  // Where there are several.
  std::vector<int> input_of_leaf;        // Negative for a constant.
  std::vector<OwnedTensor> state;        // What each context starts from, on the host.
};

// The options with the caller's changes.
Options overridden(Options options, const ModelOptions& changes);

}  // namespace kiln
