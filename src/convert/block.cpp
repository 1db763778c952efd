#include "convert/block.h"

#include <set>
#include <unordered_set>

#include "convert/driver.h"
#include "support/containers.h"

namespace kiln {
namespace {

using aten::Role;
using aten::TensorRef;

class BlockConverter {
 public:
  BlockConverter(const aten::Program& program, const Options& options)
      : program_(program), graph_(program.graph), driver_(net_, graph_, options) {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) roles_[graph_.inputs[i]] = program.roles.at(i);
  }

  ConvertedBlock convert(const Block& block) {
    for (const int node : block.nodes) roles_.contains(node) ? take_placeholder(node) : convert_node(node);
    for (const int node : block.measured) {
      for (int axis = 0; const Sym extent : sizes_of(result_of({node}))) take_size({{node}, axis++}, extent);
    }
    for (const auto& [placeholder, value] : block.updates) {
      take({placeholder});
      net_.update(position_or_append(converted_.inputs, {placeholder}), driver_.value_of(value));
    }
    for (const TensorRef output : block.outputs) give(output);
    for (const Sym symbol : needed_) take_symbol(symbol);
    for (const auto& [condition, reason] : program_.requirements) {
      if (std::ranges::all_of(leaves(condition), [&](Sym leaf) { return known_.contains(leaf); })) {
        net_.require(condition, reason);
      }
    }
    converted_.network = net_.finish();
    return std::move(converted_);
  }

 private:
  const aten::ResultMeta& result_of(TensorRef value) const { return graph_.nodes[value.node].results.at(value.result); }

  std::string name_of(TensorRef value) const {
    const aten::Node& node = graph_.nodes[value.node];
    return node.results.size() == 1 ? node.origin->node : text("{}[{}]", node.origin->node, value.result);
  }

  void need_symbols(Sym size) {
    for (const Sym leaf : leaves(size)) position_or_append(needed_, leaf);
  }

  void take(TensorRef tensor) {
    if (!present_.insert(tensor).second) return;
    const aten::TensorMeta& meta = meta_of(graph_, tensor);
    const Role role = roles_.contains(tensor.node) ? roles_.at(tensor.node) : Role::Argument;
    const Port port{name_of(tensor), meta.type, order_of(meta), role == Role::State};
    net_.set_origin(graph_.nodes[tensor.node].origin);
    driver_.define(tensor, role == Role::Weight ? net_.weight(port) : net_.input(port));
    if (role != Role::Weight) converted_.inputs.push_back(tensor);
    for (const Sym extent : meta.type.shape) {
      known_.insert(extent);
      need_symbols(extent);
    }
  }

  void take_size(SizeSource source, Sym size) {
    converted_.size_inputs.push_back(source);
    net_.network().size_inputs.push_back(size);
    known_.insert(size);
  }

  void take_placeholder(int node) {
    if (std::holds_alternative<aten::TensorMeta>(result_of({node}))) take({node});
    if (const auto* size = std::get_if<Sym>(&result_of({node}))) take_size({{node}}, *size);
  }

  void convert_node(int position) {
    const aten::Node& node = graph_.nodes[position];
    for (const TensorRef tensor : tensor_arguments(node)) take(tensor);
    for (const Sym symbol : symbols_of(graph_, node)) position_or_append(needed_, symbol);
    driver_.convert(position);
    for (int result = 0; result < std::ssize(node.results); ++result) present_.insert({position, result});
    known_.insert(node.new_sizes.begin(), node.new_sizes.end());
  }

  void give(TensorRef value) {
    if (const auto* tensor = std::get_if<aten::TensorMeta>(&result_of(value))) {
      net_.output(name_of(value), driver_.value_of(value), order_of(*tensor));
    } else {
      net_.network().size_outputs.push_back(sizes_of(result_of(value)).at(0));
    }
  }

  // Reads a symbol that no input shows from the first value of the program that does.
  void take_symbol(Sym symbol) {
    if (known_.contains(symbol)) return;
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      for (int result = 0; result < std::ssize(graph_.nodes[node].results); ++result) {
        if (take_symbol_from({node, result}, symbol)) return;
      }
    }
    fail(Fault::Unsupported, "no input gives the size {}", symbol);
  }

  bool take_symbol_from(TensorRef value, Sym symbol) {
    const std::vector<Sym> sizes = sizes_of(result_of(value));
    auto found = std::ranges::find(sizes, symbol);
    if (found == sizes.end()) {
      found = std::ranges::find_if(sizes, [&](Sym size) { return leaves(size) == std::vector{symbol}; });
    }
    if (found == sizes.end()) return false;
    SizeSource source{value};
    if (std::holds_alternative<aten::TensorMeta>(result_of(value))) source.dimension = found - sizes.begin();
    // A boolean that depends on data is spelled `symbol == 1`, and so has the symbol's value.
    const Sym size = std::holds_alternative<aten::Bool>(result_of(value)) ? symbol : *found;
    if (!known_.contains(size)) take_size(source, size);
    known_.insert(symbol);
    return true;
  }

  const aten::Program& program_;
  const aten::Graph& graph_;
  Builder net_;
  Driver driver_;
  ConvertedBlock converted_;
  std::unordered_map<int, Role> roles_;
  std::set<TensorRef> present_;
  std::vector<Sym> needed_;
  std::unordered_set<Sym> known_;  // Sizes that the engine's inputs or its own nodes give.
};

}  // namespace

ConvertedBlock convert_block(const aten::Program& program, const Block& block, const Options& options) {
  return BlockConverter(program, options).convert(block);
}

}  // namespace kiln
