#include "runtime/signature.h"

#include "support/containers.h"
#include "support/saturate.h"

namespace kiln::runtime {

Signature::Signature(Program& program, Device device)
    : program_(program), plan_(*program.main().plan), device_(device) {
  const auto add = [&](Sym size, std::string description) {
    given_.push_back({size, program.sizes.add(size), std::move(description)});
  };
  for (const Port& port : plan_.inputs) {
    for (int i = 0; const Sym size : port.type.shape) add(size, text("dimension {} of input '{}'", i++, port.name));
  }
  for (const Sym size : plan_.size_inputs) add(size, text("the integer input {}", size));

  solve(program.sizes);
  for (const Sym symbol : program.sizes.symbols()) {
    if (binding_of(symbol) == nullptr && !program.reads.contains(symbol)) {
      fail(Fault::Unsupported, "the size {} cannot be derived from the sizes of the inputs", symbol);
    }
  }
}

void Signature::solve(SizeProgram& sizes) {
  // A bare symbol is the best source of its value, and a scale that may turn out to be zero is the worst.
  const auto quality = [&](const Binding& binding) {
    return std::pair(given_[binding.given].size == binding.symbol, binding.scale.constant().has_value());
  };
  while (true) {
    std::optional<Binding> best;
    for (int i = 0; i < std::ssize(given_); ++i) {
      const Sym size = given_[i].size;
      auto unknown = leaves(size);
      std::erase_if(unknown, [&](Sym leaf) { return binding_of(leaf) != nullptr; });
      const auto scale = unknown.size() == 1 ? stride_of(size, unknown[0]) : std::nullopt;
      if (!scale) continue;
      const Binding found{i, unknown[0], sizes.add(unknown[0]), *scale, size - (*scale * unknown[0])};
      if (!best || quality(found) > quality(*best)) best = found;
    }
    if (!best) return;
    sizes.add(best->scale);
    sizes.add(best->rest);
    bindings_.push_back(*best);
  }
}

const Signature::Binding* Signature::binding_of(Sym symbol) const {
  const auto found = std::ranges::find(bindings_, symbol, &Binding::symbol);
  return found == bindings_.end() ? nullptr : &*found;
}

void Signature::gather_sizes(const Call& call, std::vector<int64_t>& given) const {
  if (call.inputs.size() != plan_.inputs.size() || call.size_inputs.size() != plan_.size_inputs.size()) {
    fail(Fault::Input, "the engine takes {} tensors and {} integers, but got {} and {}", plan_.inputs.size(),
         plan_.size_inputs.size(), call.inputs.size(), call.size_inputs.size());
  }
  if (call.size_outputs.size() != plan_.size_outputs.size()) {
    fail(Fault::Input, "the engine gives {} integers, but got room for {}", plan_.size_outputs.size(),
         call.size_outputs.size());
  }
  given.resize(given_.size());
  auto next = given.begin();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const TensorView& input = call.inputs[i];
    const Port& port = plan_.inputs[i];
    if (input.shape.size() != port.type.shape.size() || input.strides.size() != input.shape.size()) {
      fail(Fault::Input, "input '{}' has rank {} (shape [{}]), but the engine takes rank {} (shape [{}])", port.name,
           input.shape.size(), join(input.shape), port.type.shape.size(), join(port.type.shape));
    }
    if (input.dtype != port.type.dtype) {
      fail(Fault::Input, "input '{}' has dtype {}, but the engine takes {}", port.name, input.dtype, port.type.dtype);
    }
    if (input.device != device_) {
      fail(Fault::Input, "input '{}' is on device {}, but the engine runs on {}", port.name, input.device, device_);
    }
    for (const int64_t size : input.shape) *next++ = size;
  }
  std::ranges::copy(call.size_inputs, next);
}

int64_t Signature::solve_for(const Binding& binding, int64_t given, Frame& frame) const {
  if (given_[binding.given].size == binding.symbol) return given;
  if (!binding.scale.constant() || !binding.rest.constant()) frame.evaluate();
  const int64_t scale = frame(binding.scale);
  // With a scale of zero every value fits.
  if (scale == 0) return binding.symbol.hint();
  return apply(Sym::Kind::Div, saturated(__int128{given} - frame(binding.rest)), scale);
}

void Signature::bind(std::span<const int64_t> given, Frame& frame) const {
  // Ranges come first, since expressions were simplified on the strength of them.
  for (const Binding& binding : bindings_) {
    const int64_t value = solve_for(binding, given[binding.given], frame);
    const Interval range = binding.symbol.range();
    if (value < range.lo || value > range.hi) reject_range(binding, given[binding.given]);
    frame.values[binding.position] = value;
  }
  frame.evaluate();
  for (size_t i = 0; i < given.size(); ++i) {
    if (frame.values[given_[i].position] != given[i]) reject_size(given_[i], given[i], frame);
  }
}

void Signature::reject_range(const Binding& binding, int64_t given) const {
  const auto& [size, position, description] = given_[binding.given];
  const auto [lo, hi] = binding.symbol.range();
  const std::string range = hi == INT64_MAX ? text("[{}, inf)", lo) : text("[{}, {}]", lo, hi);
  if (size == binding.symbol) {
    fail(Fault::Input, "{} is {}, outside the range {} that the engine was built for", description, given, range);
  }
  fail(Fault::Input, "{} is {}, but it must be {} with {} in the range {}", description, given, size, binding.symbol,
       range);
}

void Signature::reject_size(const GivenSize& expected, int64_t given, const Frame& frame) const {
  const auto& [size, position, description] = expected;
  if (size.constant()) fail(Fault::Input, "{} is {}, but the engine was built for {}", description, given, size);
  if (const Binding* same = binding_of(size)) {
    fail(Fault::Input, "{} is {}, but it must equal {}, which is {}", description, given,
         given_[same->given].description, frame(size));
  }
  if (std::ranges::any_of(bindings_, [&](const Binding& binding) { return &given_[binding.given] == &expected; })) {
    fail(Fault::Input, "{} is {}, but it must have the form {}", description, given, size);
  }
  fail(Fault::Input, "{} is {}, but it must equal {}, which is {} for {}", description, given, size, frame(size),
       describe_symbols(size, frame));
}

std::string Signature::describe_symbols(Sym expression, const Frame& frame) const {
  return join(mapped(leaves(expression), [&](Sym symbol) {
    const Binding* binding = binding_of(symbol);
    return text(
        "{} = {} (from {})", symbol, frame(symbol),
        binding != nullptr ? given_[binding->given].description : "the data" + program_.reads.at(symbol)->place);
  }));
}

void Signature::check(const Requirement& requirement, const Frame& frame) const {
  if (frame(requirement.condition) != 0) return;
  const bool from_inputs =
      std::ranges::all_of(leaves(requirement.condition), [&](Sym symbol) { return binding_of(symbol) != nullptr; });
  fail(from_inputs ? Fault::Input : Fault::Assertion, "{}: the engine requires {}, but got {}", requirement.reason,
       requirement.condition, describe_symbols(requirement.condition, frame));
}

}  // namespace kiln::runtime
