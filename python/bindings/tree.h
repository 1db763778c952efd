// The nesting of a call's arguments and results, taken apart and put together without running Python code.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bindings.h"

namespace kiln::python {

// The values of one call, by number.
using Slots = std::span<nb::object>;

struct Tree {
  enum class Kind : uint8_t {
    Leaf,
    Constant,  // `detail` is the value.
    Tuple,
    List,
    Dict,    // `detail` is the tuple of keys.
    Custom,  // `detail` maps an argument to the list of its children, or the list of children to a result.
  };
  Kind kind;
  std::string name;  // "batch['levels'][0]"
  int slot;
  nb::object detail;
  std::vector<Tree> children;

  void flatten(nb::handle value, Slots slots) const;
  nb::object rebuild(Slots slots) const;
};

// One parameter of the model's `forward`.
struct Parameter {
  nb::str name;
  int position;  // Negative if it is passed by name alone.
  Tree tree;
};

void flatten_arguments(const std::vector<Parameter>& parameters, const nb::tuple& args, const nb::dict& kwargs,
                       Slots slots);

}  // namespace kiln::python
