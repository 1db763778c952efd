#include "fixtures.h"

#include "compile/kernel_compiler.h"
#include "runtime/strides.h"
#include "support/containers.h"

namespace kiln::testing {
namespace {

struct Wheels : ::testing::Environment {
  void SetUp() override { set_wheel_folders({KILN_WHEEL_FOLDERS}); }
};
const auto* const kWheels = ::testing::AddGlobalTestEnvironment(new Wheels);

constexpr int kThreads = 64;

}  // namespace

std::string simulator_path() { return KILN_SIMULATOR_PATH; }

const SharedLibrary& simulator_library() {
  static const auto library = SharedLibrary::require("", simulator_path(), "no GPU simulator");
  return library;
}

Tensor::Tensor(Numbers values) : Tensor(std::move(values), {}, {1}) { shape = {std::ssize(*storage)}; }

Tensor::Tensor(Numbers values, Numbers shape, Numbers strides, int64_t offset)
    : storage(std::make_shared<Numbers>(std::move(values))),
      shape(std::move(shape)),
      strides(std::move(strides)),
      offset(offset) {}

Invocation::Invocation(std::vector<Tensor> tensors, Numbers sizes, void* stream)
    : inputs(std::move(tensors)),
      views(mapped(inputs, [](const Tensor& tensor) { return tensor.view(); })),
      size_inputs(std::move(sizes)),
      call{.inputs = views, .size_inputs = size_inputs, .stream = stream} {
  call.allocate = [this](int, std::span<const int64_t> shape) {
    output.resize(runtime::count_of(shape));
    return output.data();
  };
}

Numbers run(const Engine& engine, std::vector<Tensor> inputs, Numbers size_inputs) {
  const Invocation invocation(std::move(inputs), std::move(size_inputs));
  engine.run(invocation.call);
  return invocation.output;
}

::testing::AssertionResult raises(Fault fault, const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.fault() == fault && std::string(error.what()).find(words) != std::string::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "raised fault " << static_cast<int>(error.fault()) << ": " << error.what();
  }
  return ::testing::AssertionFailure() << "raised nothing";
}

plan::Pointer PlanWriter::scratch(Sym count, int phase) {
  plan.slots.push_back({count * 8, phase});
  return {{plan::Storage::Kind::Scratch, static_cast<int>(plan.slots.size()) - 1}};
}

plan::KernelLaunch PlanWriter::each(Sym count, const std::string& body, const std::vector<plan::Argument>& arguments) {
  const bool on_cpu = machine_ == Machine::Cpu;
  const std::string name = text("kernel_{:x}", std::hash<std::string>()(body));
  const std::string head =
      on_cpu ? text("extern \"C\" void {}(const long* words, long i, long end, const void*) {{ for (; i < end; ++i) ",
                    name)
             : text(
                   "struct Arguments {{ long words[{}]; }};\n"
                   "extern \"C\" __global__ void {}(Arguments arguments) {{\n"
                   "  kiln::await_previous_kernel();\n"
                   "  const long* words = arguments.words;\n"
                   "  const long i = blockIdx.x * blockDim.x + threadIdx.x;\n"
                   "  if (i < words[0]) ",
                   arguments.size() + 1, name);
  plan.kernels.push_back(
      {name, text("#define n(k) words[k + 1]\n#define p(k) ((long*)n(k))\n{}{{ {}; }} }}\n", head, body)});
  return {.kernel = static_cast<int>(plan.kernels.size()) - 1,
          .blocks = on_cpu ? count : ceil_div(count, kThreads),
          .threads = on_cpu ? 0 : kThreads,
          .arguments = concatenated({count}, arguments)};
}

void PlanWriter::add(Sym count, const std::string& body, const std::vector<plan::Argument>& arguments) {
  plan.steps.emplace_back(plan::Work{text("work{}", plan.steps.size()), {{1, {each(count, body, arguments)}}}});
}

void PlanWriter::add_check(const plan::Pointer& values, Sym count, Sym bound) {
  const plan::Pointer status{{plan::Storage::Kind::Status}};
  plan.checks.push_back({Fault::Index, "{value} is not below {bound}"});
  add(count, "if (p(0)[i] >= n(1) && !p(2)[0]) p(2)[0] = n(3), p(2)[1] = p(0)[i], p(2)[2] = n(1)",
      {values, bound, status, Sym(plan.checks.size())});
  if (machine_ == Machine::Cpu) return;
  add(1, "for (int k = 0; k < 3; ++k) p(1)[k] = p(0)[k]; p(1)[3] = 1",
      {status, plan::Pointer{{plan::Storage::Kind::HostStatus}}});
  std::get<plan::Work>(plan.steps.back()).publishes_status = true;
}

std::shared_ptr<Engine> PlanWriter::build(bool defer_input_checks, bool separate_buffers) const {
  const bool on_cpu = machine_ == Machine::Cpu;
  const auto backend = on_cpu ? runtime::cpu_backend() : runtime::cuda_backend(0, simulator_path());
  runtime::Parts parts{plan, backend->runtime_kernels(), {}, defer_input_checks, separate_buffers};
  auto kernels = kernels_of(parts.plan);
  for (plan::Kernel& kernel : parts.runtime_kernels) kernels.push_back(&kernel);
  compile_kernels(kernels, on_cpu ? cpu_compiler() : cuda_compiler(80, simulator_path()));
  return backend->load(std::move(parts));
}

PlanWriter twice_plus_one(Machine machine, Sym size) {
  PlanWriter writer(machine);
  writer.plan.inputs = {port("x", {size})};
  writer.plan.outputs = {port("y", {size})};
  const auto twice = writer.scratch(size);
  writer.add(size, "p(1)[i] = 2 * p(0)[i]", {input(0), twice});
  writer.add(size, "p(1)[i] = p(0)[i] + 1", {twice, output()});
  return writer;
}

}  // namespace kiln::testing
