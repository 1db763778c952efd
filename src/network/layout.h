// The order in which each value's dimensions lie in memory, should it be stored.
#pragma once

#include "network/network.h"

namespace kiln {

// Convolutions are channels-last, a Copy is row-major, and other work follows its largest operand. So a pass gets the
// layout that it wants by putting a Copy between two permutations.
class Layouts {
 public:
  // The network may still be growing.
  explicit Layouts(const Network& network) : network_(network) {}

  Order order(Value value);
  // For a value that no template reads. The orders of the others stay.
  void change_order(Value value, Order order);
  // Where an element lies in the storage of `storage_of(value)`.
  Sym offset(Value value, const Coordinates& at);

 private:
  struct Entry {
    Order order;
    double elements;  // How many distinct ones it reads, at the usual sizes.
  };
  Entry infer(const Node& node);
  Order order_of_view(const Node& view);

  const Network& network_;
  std::vector<Entry> entries_;
};

// Whether it is a view that reads each element from its source, with no padding and no index tensors.
bool is_plain_view(Value value);
// Whether it is a view that keeps the row-major sequence of its source's elements.
bool is_reshape(Value value);
// The source of a plain view, or else the value itself.
Value storage_of(Value value);
// The arithmetic that a kernel does for the costliest of these coordinates.
int index_work(const Coordinates& at);
Order channels_last(int rank);
Sym dense_offset(const Coordinates& at, const Shape& shape, const Order& order);
// The number of elements at the usual sizes.
double usual_count(const Shape& shape);

}  // namespace kiln
