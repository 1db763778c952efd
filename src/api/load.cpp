// From a file to a model. python/torch_kiln/_running/model.py names the records that describe it.
#include "api/contents.h"
#include "format/json.h"
#include "format/model_file.h"
#include "runtime/strides.h"
#include "support/containers.h"

namespace kiln {
namespace {

using Contents = Model::Contents;
using format::expect;
using format::integer_in;
using format::Json;
using format::position_in;

constexpr int kMostSlots = 1 << 20;

bool is_a(const Json& record, std::string_view type) { return record.is_object() && record.at("type") == type; }

void refuse_fallback(const Json& model, const std::string& file) {
  static const std::map<std::string, std::string> kChores = {{"MoveStep", "a copy between the host and the GPU"},
                                                             {"WriteStep", "a write to an input or a buffer"},
                                                             {"GuardStep", "a guard that has no integer form"}};
  std::vector<std::string> left;
  for (const Json& variant : model.at("variants")) {
    const Json& steps = variant.at("steps");
    const bool only_results = std::ranges::all_of(
        steps, [](const Json& step) { return is_a(step, "EngineStep") || is_a(step, "ResultStep"); });
    if (only_results && !variant.at("native_results").is_null()) continue;
    for (const Json& step : steps) {
      if (is_a(step, "FallbackStep") || (only_results && is_a(step, "ResultStep"))) {
        for (const Json& name : step.at("operators")) position_or_append(left, name.get<std::string>());
      } else if (kChores.contains(step.at("type"))) {
        position_or_append(left, kChores.at(step.at("type")));
      }
    }
    if (left.empty()) left.emplace_back("results that no engine can copy");
  }
  if (!left.empty()) {
    fail(Fault::Unsupported, "{} runs only from Python, since it leaves these to PyTorch: {}", file, join(left));
  }
}

std::vector<TensorSpec> specs_of(const Json& ports) {
  const auto dimension = [](const Json& size) -> TensorSpec::Dimension {
    if (size.is_number()) return {integer_in(size), integer_in(size), integer_in(size)};
    const Json& most = size.at("max");
    return {integer_in(size.at("min")), integer_in(size.at("usual")), most.is_null() ? INT64_MAX : integer_in(most)};
  };
  std::vector<TensorSpec> specs;
  for (const Json& port : ports) {
    if (port.at("kind") == "constant") continue;
    const std::string type = port.at("dtype");
    if (!parse_dtype(type))
      fail(Fault::Unsupported, "the model's {} is a {} tensor, which only Python has", port.at("name").dump(), type);
    specs.push_back({port.at("name"), *parse_dtype(type), mapped(port.at("shape"), dimension)});
  }
  return specs;
}

// A copy that lies in memory as the engines were built for, so that they update it in place.
OwnedTensor laid_out(const OwnedTensor& tensor, const Json& order) {
  const size_t rank = tensor.shape.size();
  const Order axes = mapped(order, [&](const Json& axis) { return position_in(axis, rank); });
  expect(std::ranges::is_permutation(axes, row_major(rank)), "a buffer's order is no permutation");
  const std::string_view from = format::bytes_of(tensor.view());
  OwnedTensor copy{allocate_host(std::ssize(from)), tensor.dtype, {}, tensor.shape, dense_strides(tensor.shape, axes)};
  auto* const to = reinterpret_cast<char*>(copy.memory.get());
  const int64_t width = copy.strides == tensor.strides ? std::ssize(from) : byte_size(tensor.dtype);
  for (int64_t start = 0; start < std::ssize(from); start += width) {
    int64_t place = 0;
    for (size_t i = 0; i < rank; ++i) place += start / width / tensor.strides[i] % tensor.shape[i] * copy.strides[i];
    from.copy(to + (place * width), width, start);
  }
  return copy;
}

class Loader {
 public:
  Loader(const format::ModelFile& file, const Json& model, const ModelOptions& options)
      : file_(file), model_(model), changes_(options), options_(overridden(file.options(), options)) {}

  Contents load() {
    contents_ = {backend_of(options_), specs_of(model_.at("inputs")), specs_of(model_.at("outputs"))};
    for (const auto& [name, tensor] : model_.at("state").items()) {
      state_names_.push_back(name);
      contents_.state.push_back(laid_out(file_.tensor(name), tensor.at("order")));
    }
    for (int next = 0; const Json& port : model_.at("inputs")) {
      contents_.input_of_leaf.push_back(port.at("kind") == "constant" ? -1 : next++);
    }
    contents_.variants = mapped(model_.at("variants"), [&](const Json& each) { return variant(each); });
    if (contents_.variants.size() != 1) {
      for (const auto [leaf, axis] :
           contents_.choice.emplace(model_.at("choice").dump(), contents_.variants.size()).dimensions()) {
        expect(contents_.input_of_leaf.at(leaf) >= 0, "a constant tells the variants apart");
      }
    }
    return std::move(contents_);
  }

 private:
  // Each slot is filled once, and before it is read.
  int fill(const Json& json) {
    const int slot = position_in(json, filled_.size());
    expect(!filled_[slot], "slot {} is filled twice", slot);
    filled_[slot] = true;
    return slot;
  }
  int read(const Json& json) const {
    const int slot = position_in(json, filled_.size());
    expect(filled_[slot], "slot {} is read before it is filled", slot);
    return slot;
  }

  Contents::Variant variant(const Json& json) {
    Contents::Variant loaded{static_cast<int>(integer_in(json.at("slots"), 0, kMostSlots))};
    filled_.assign(loaded.slots, false);
    for (const Json& leaf : json.at("argument_leaves")) {
      if (is_a(leaf, "Slot")) loaded.inputs.push_back(fill(leaf.at("index")));
    }
    expect(loaded.inputs.size() == contents_.inputs.size(), "a variant takes {} inputs", loaded.inputs.size());
    for (const Json& held : json.at("held")) {
      const auto found = std::ranges::find(state_names_, held.at("name").get<std::string>());
      if (found == state_names_.end()) {
        fail(Fault::Unsupported, "the model's results need its weight {}, which only Python keeps",
             held.at("name").dump());
      }
      loaded.state.emplace_back(fill(held.at("slot")), found - state_names_.begin());
    }
    for (const Json& each : json.at("steps")) {
      if (is_a(each, "EngineStep")) loaded.steps.push_back(step(each));
    }
    if (!json.at("copy_step").is_null()) loaded.steps.push_back(step(json.at("copy_step")));
    loaded.results = mapped(json.at("native_results"), [&](const Json& slot) { return read(slot); });
    return loaded;
  }

  Contents::Step step(const Json& json) {
    const auto size = [&](const Json& pair) {
      return Contents::Size{read(pair.at(0)), pair.at(1).is_null() ? -1 : position_in(pair.at(1), INT32_MAX)};
    };
    const Contents::Step loaded{engine(position_in(json.at("engine"), model_.at("engine_weights").size())),
                                mapped(json.at("inputs"), [&](const Json& slot) { return read(slot); }),
                                mapped(json.at("size_inputs"), size),
                                mapped(json.at("outputs"), [&](const Json& slot) { return fill(slot); }),
                                mapped(json.at("size_outputs"), [&](const Json& slot) { return fill(slot); })};
    const plan::Plan& plan = loaded.engine->plan();
    expect(loaded.outputs.size() == plan.outputs.size() && loaded.size_inputs.size() == plan.size_inputs.size(),
           "a step does not fit its engine");
    return loaded;
  }

  std::shared_ptr<Engine> engine(int index) const {
    const auto weights = mapped(model_.at("engine_weights").at(index), [&](const Json& name) {
      if (!model_.at("weights").at(name.get<std::string>()).contains("name")) {
        fail(Fault::Unsupported, "the model was saved without its weight {}: refit it from Python, and save it again",
             name.dump());
      }
      return file_.tensor(name).view();
    });
    const format::Recipe recipe = file_.engine(index, options_, changes_.trust_binaries, changes_.kernels);
    return Instance(recipe.plans.get(), recipe.options, weights).engine();
  }

  const format::ModelFile& file_;
  const Json& model_;
  const ModelOptions& changes_;
  Options options_;
  Contents contents_;
  std::vector<std::string> state_names_;
  std::vector<bool> filled_;
};

}  // namespace

Model Model::load(const std::string& path, const ModelOptions& options) {
  format::ModelFile file(format::open_file(path));
  return format::blaming(path, "description of the model", [&] {
    const Json model = format::parse_json(file.model());
    refuse_fallback(model, path);
    file.read();
    return Model(std::make_shared<const Contents>(Loader(file, model, options).load()));
  });
}

}  // namespace kiln
