// Which variant of a model serves which sizes.
#pragma once

#include <span>
#include <string_view>

#include "shape/sym.h"

namespace kiln::format {

class Choice {
 public:
  struct Dimension {
    int leaf;  // Of the arguments.
    int axis;
  };

  // From the JSON that docs/files.md describes.
  Choice(std::string_view source, size_t variants);

  const std::vector<Dimension>& dimensions() const { return dimensions_; }
  // Sizes that fit no variant go to the first, which says what is wrong with them.
  int variant(std::span<const int64_t> sizes) const;

 private:
  // A number, one of the sizes, or an operation on two earlier terms.
  struct Term {
    int64_t (*operation)(int64_t, int64_t) = nullptr;
    int64_t first = 0;
    int64_t second = 0;
  };
  struct Region {
    int variant;
    std::vector<int64_t> conditions;
  };

  std::vector<Dimension> dimensions_;
  std::vector<Term> terms_;  // The first ones stand for the sizes.
  std::vector<Region> regions_;
};

}  // namespace kiln::format
