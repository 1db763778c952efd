// Turns some of a program's nodes into the network of one engine.
#pragma once

#include "aten/program.h"
#include "compile/options.h"

namespace kiln {

struct Block {
  // In the program's order. A placeholder among them is taken and checked even if nothing reads it.
  std::vector<int> nodes;
  // Placeholders that the engine cannot take, and whose sizes it checks all the same.
  std::vector<int> measured;
  std::vector<aten::TensorRef> outputs;  // Tensors, integers and booleans.
  // A placeholder, and the value that it holds after the call.
  std::vector<std::pair<int, aten::TensorRef>> updates;
};

// Where a size comes from: a dimension of a tensor, or without one an integer or boolean.
struct SizeSource {
  aten::TensorRef value;
  std::optional<int> dimension;
};

// The network, and the program's value for each of its inputs. Weights go by name.
struct ConvertedBlock {
  Network network;
  std::vector<aten::TensorRef> inputs;
  std::vector<SizeSource> size_inputs;
};

ConvertedBlock convert_block(const aten::Program& program, const Block& block, const Options& options);

}  // namespace kiln
