// Decides which values are stored, and which are computed inside the kernels that use them.
#pragma once

#include "network/layout.h"

namespace kiln {

// One kernel's worth of work.
struct Group {
  enum class Role : uint8_t {
    Own,     // Stores `owner`, which is `value`.
    Part,    // Stores `value` into `owner`, a Concat or Scatter, as its operand `index`.
    Output,  // Stores `value` as the network's output `index`.
    Scatter  // Applies the updates of `owner`.
  };
  Role role;
  Value owner;  // It runs in this node's turn. Outputs run last, and have none.
  Value value;
  int index = 0;
  Order order;              // Of its loops over the dimensions of `value`.
  Value product = nullptr;  // The Matmul or Convolution whose epilogue it is.
  int row_count = -1;       // How many of the outer loops its reductions depend on.
};

struct Fusion {
  std::vector<bool> stored;
  std::vector<Group> groups;  // In order.
};

Fusion fuse(const Network& network, Layouts& layouts);

// Where a node reads each operand, for one element of its result. These are shared with lowering.
Coordinates reduced_coordinates(const Node& reduce, const Coordinates& at, Sym inner, Layouts& layouts);
Sym reduced_count(const Node& reduce);

}  // namespace kiln
