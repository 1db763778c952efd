#include "convert/registry.h"

#include "support/containers.h"

namespace kiln {
namespace {

// "aten::add.Tensor(Tensor self, ...) -> Tensor" is "aten.add.Tensor". A schema always names one overload.
std::string operator_name(const std::string& spelling) {
  const size_t arguments = spelling.find('(');
  std::string name = spelling.substr(0, arguments);
  std::erase(name, ' ');
  if (const size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, ".");
  const auto dots = std::ranges::count(name, '.');
  if (dots < 1 || dots > 2) {
    fail(Fault::Input, "'{}' is neither an operator's name, such as aten.add.Tensor, nor a schema", spelling);
  }
  return dots == 1 && arguments != std::string::npos ? name + ".default" : name;
}

}  // namespace

Registry& Registry::global() {
  static Registry& registry = []() -> Registry& {
    static Registry filled;
    add_language_converters(filled);
    add_builtin_converters(filled);
    filled.built_in_ = filled.added_;
    return filled;
  }();
  return registry;
}

std::shared_ptr<const Converter> Registry::add(const std::string& op, Converter converter) {
  if (!converter.convert) fail(Fault::Input, "the converter for {} has no `convert` function", op);
  const std::scoped_lock lock(mutex_);
  ++added_;
  const int rank = converter.priority == Priority::High ? -added_ : added_;
  auto& entries = entries_[operator_name(op)];
  entries.push_back({std::make_shared<const Converter>(std::move(converter)), rank});
  return entries.back().converter;
}

void Registry::remove(const Converter& converter) {
  const std::scoped_lock lock(mutex_);
  for (auto& [op, entries] : entries_) {
    std::erase_if(entries, [&](const Entry& entry) { return entry.converter.get() == &converter; });
  }
}

std::vector<std::shared_ptr<const Converter>> Registry::candidates(const std::string& op) const {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> found;
  for (const std::string& name : {op, op.substr(0, op.rfind('.'))}) {
    if (const auto entries = entries_.find(name); entries != entries_.end()) {
      found = concatenated(std::move(found), entries->second);
    }
  }
  std::ranges::sort(found, {}, &Entry::rank);
  return mapped(found, std::mem_fn(&Entry::converter));
}

std::vector<std::string> Registry::operators_from(int first) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  for (const auto& [op, entries] : entries_) {
    if (std::ranges::any_of(entries, [&](const Entry& entry) { return std::abs(entry.rank) >= first; })) {
      names.push_back(op);
    }
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> Registry::operators() const { return operators_from(1); }
std::vector<std::string> Registry::extended_operators() const { return operators_from(built_in_ + 1); }

}  // namespace kiln
