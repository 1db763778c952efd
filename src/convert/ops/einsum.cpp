// einsum: every operand is aligned to one list of labels, and then pairs contract from left to right.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using Labels = std::vector<int>;

// The dimensions that an ellipsis stands for get the labels ..., -2, -1, so that they broadcast from the right.
Labels labels_of(const std::string& term, int rank) {
  const size_t dots = term.find("...");
  if (dots == std::string::npos) return {term.begin(), term.end()};
  Labels labels(term.begin(), term.end());
  const Axes hidden = axes_between(static_cast<int>(term.size()) - 3 - rank, 0);
  return concatenated(concatenated(slice_of(labels, 0, dots), hidden), slice_of(labels, dots + 3, labels.size()));
}

// Without an arrow, the result has the ellipsis and then the letters that occur once, in alphabetical order.
Labels implied_result(Labels all) {
  std::ranges::sort(all);
  Labels result;
  for (const int label : all) {
    if (label < 0 || std::ranges::count(all, label) == 1) position_or_append(result, label);
  }
  return result;
}

// Gives x one axis for each label in `order`. A repeated label reads a diagonal.
Tensor aligned(Tensor x, const Labels& own, Labels order) {
  const Axes places = mapped(own, [&](int label) { return position_or_append(order, label); });
  Shape shape(order.size(), 1);
  for (const int axis : x.axes()) {
    const Sym extent = std::exchange(shape[places[axis]], x.size(axis));
    x.net().require(extent == 1 ? 1 : equal(extent, x.size(axis)), "dimensions with one label must have one size");
  }
  return x.view(shape, [&](const Coordinates& at) { return permuted(at, places); });
}

// The sum of a * b over `summed`, as a matrix product where it is one.
Tensor contract(Tensor a, Tensor b, const Axes& summed) {
  Axes batch;
  Axes rows;
  Axes columns;
  Axes depth;
  for (const int axis : a.axes()) {
    const bool shared = a.size(axis) != 1 && b.size(axis) != 1;
    if (contains(summed, axis) && !shared) {
      a = a.sum({axis});
      b = b.sum({axis});
    }
    if (shared) (contains(summed, axis) ? depth : batch).push_back(axis);
    if (!shared) (b.size(axis) == 1 ? rows : columns).push_back(axis);
  }
  if (depth.empty()) return a * b;
  const auto matrices = [&](Tensor x, const Axes& down, const Axes& across, const Axes& absent) {
    const Tensor ordered = x.permute(concatenated(concatenated(batch, down), concatenated(across, absent)));
    return ordered.reshape(concatenated(permuted(x.shape(), batch), {x.count(down), x.count(across)}));
  };
  const Tensor result = product(matrices(a, rows, depth, columns), matrices(b, depth, columns, rows));
  const Axes from_a = concatenated(batch, rows);
  const Shape shape = concatenated(permuted(a.shape(), from_a), permuted(b.shape(), columns));
  const Order order = concatenated(concatenated(from_a, columns), depth);
  return result.reshape(shape).placed(0, a.rank()).permute(inverse(order));
}

Tensor einsum(const Call& c) {
  std::string equation = c.string("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::vector<std::string> terms = split(equation.substr(0, arrow) + ",", ',');
  const Tensors operands = c.tensors("tensors");
  std::vector<Labels> labels;
  Labels all;
  for (const Tensor x : operands) {
    labels.push_back(labels_of(terms.at(labels.size()), x.rank()));
    all = concatenated(all, labels.back());
  }
  const int rank = static_cast<int>(c.shape().size());
  Labels order = arrow == std::string::npos ? implied_result(all) : labels_of(equation.substr(arrow + 2), rank);
  for (const int label : all) position_or_append(order, label);

  const Axes summed = axes_between(rank, static_cast<int>(order.size()));
  Tensor result = aligned(operands[0].to(c.dtype()), labels[0], order);
  for (size_t i = 1; i < operands.size(); ++i) {
    Axes finished = summed;
    for (size_t later = i + 1; later < operands.size(); ++later) {
      std::erase_if(finished, [&](int axis) { return contains(labels[later], order[axis]); });
    }
    result = contract(result, aligned(operands[i].to(c.dtype()), labels[i], order), finished);
  }
  return result.sum(summed).without(summed);
}

}  // namespace

void add_einsum(Table& table) { table.add("einsum", einsum); }

}  // namespace kiln::ops
