#include "codegen/plan_writer.h"

#include "support/containers.h"

namespace kiln {
namespace {

constexpr std::string_view kScalarLibrary =
#include "codegen/library/scalar.h.inc"
    ;

}  // namespace

PlanWriter::PlanWriter(const Target& target, std::vector<Buffer> buffers)
    : target_(target), buffers_(std::move(buffers)), allocated_(buffers_.size()), memory_(!target.separate_buffers) {}

plan::Pointer PlanWriter::pointer(const Binding& binding, Sym offset) const {
  return {buffer(binding).storage, (binding.start + offset) * byte_size(buffer(binding).dtype)};
}

Binding PlanWriter::temporary(DType type, Sym count) {
  const int buffer = static_cast<int>(buffers_.size());
  buffers_.push_back({{}, type, count});
  allocated_.push_back(false);
  allocate(buffer);
  release(buffer);
  return {buffer, 0};
}

void PlanWriter::require(Sym condition, std::string reason) {
  if (!always(condition)) plan_.requirements.push_back({condition, std::move(reason)});
}

int PlanWriter::check_number(Value check) {
  const auto [entry, is_new] = checks_.try_emplace(check, static_cast<int>(checks_.size()) + 1);
  if (is_new) plan_.checks.push_back({check->as<op::Check>()->fault, check->as<op::Check>()->message});
  return entry->second;
}

int PlanWriter::kernel(std::string_view kind, std::string_view library, std::string source) {
  const auto [entry, is_new] = kernels_.try_emplace(source, static_cast<int>(plan_.kernels.size()));
  if (is_new) {
    const std::string name = text("kiln_{}_{:08x}", kind, static_cast<uint32_t>(std::hash<std::string>()(source)));
    source.replace(source.find(kKernelName), kKernelName.size(), name);
    plan_.kernels.push_back({name, text("{}{}\nnamespace kiln {{\n{}}}\n", kScalarLibrary, library, source)});
  }
  return entry->second;
}

void PlanWriter::allocate(int buffer) {
  auto& [storage, type, count] = buffers_[buffer];
  if (storage.kind != plan::Storage::Kind::Scratch || allocated_[buffer]) return;
  storage.index = memory_.acquire(count * byte_size(type));
  allocated_[buffer] = true;
}

void PlanWriter::release(int buffer) { released_.push_back(buffer); }

void PlanWriter::start_step(bool beside, bool precedes_product) {
  beside_ = beside;
  precedes_product_ = precedes_product;
  if (beside) return;
  ++team_;
  for (const int buffer : std::exchange(released_, {})) {
    if (allocated_[buffer]) memory_.release(buffers_[buffer].storage.index);
    allocated_[buffer] = false;
  }
}

void PlanWriter::join_team(plan::Variant& variant) {
  for (plan::Launch& launch : variant.launches) {
    auto* call = std::get_if<plan::KernelLaunch>(&launch);
    if (call == nullptr) continue;
    call->team = team_;
    call->runs_beside = beside_ && &launch == variant.launches.data();
    if (!call->runs_beside) continue;
    const auto [entry, is_new] = kernels_beside_.try_emplace(call->kernel, static_cast<int>(plan_.kernels.size()));
    const plan::Kernel& original = plan_.kernels[call->kernel];
    if (is_new) plan_.kernels.push_back({original.name, "#define KILN_RUNS_BESIDE true\n" + original.source});
    call->kernel = entry->second;
  }
}

void PlanWriter::finish_step(plan::Step step) {
  if (auto* work = std::get_if<plan::Work>(&step)) {
    for (plan::Variant& variant : work->variants) join_team(variant);
  }
  if (std::holds_alternative<plan::ReadSize>(step)) memory_.start_phase();
  plan_.steps.push_back(std::move(step));
}

plan::Plan PlanWriter::finish() {
  plan_.slots = memory_.slots();
  drop_unused_kernels(plan_);
  return std::move(plan_);
}

}  // namespace kiln
