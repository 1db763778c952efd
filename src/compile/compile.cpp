#include "compile/compile.h"

#include "codegen/generate.h"
#include "compile/kernel_compiler.h"
#include "compile/tuner.h"
#include "optimize/optimize.h"
#include "runtime/backend.h"
#include "support/containers.h"

namespace kiln {
namespace {

using runtime::Backend;

// What every GPU from Ampere on gives a block.
constexpr int kCommonSharedBytes = 99 * 1024;
constexpr int kOldestArchitecture = 80;

struct Plans {
  plan::Plan preparation;
  plan::Plan main;

  std::vector<plan::Kernel*> kernels() { return concatenated(kernels_of(preparation), kernels_of(main)); }
};

Plans make_plans(const Network& network, const Target& target) {
  const Optimized optimized = optimize(network, target);
  return {generate(legalize(optimized.preparation, target), target), generate(optimized.main, target)};
}

Target configured(Target target, const Options& options) {
  target.matmul_tf32 = options.matmul_tf32;
  target.convolution_tf32 = options.convolution_tf32;
  target.separate_buffers = options.separate_buffers;
  if (options.optimization_level < 0 || options.optimization_level > kHighestLevel) {
    fail(Fault::Input, "optimization_level is {}, but it must lie in [0, {}]", options.optimization_level,
         kHighestLevel);
  }
  if (options.workspace_size < 0)
    fail(Fault::Input, "workspace_size is {}, but it must not be negative", options.workspace_size);
  target.optimization_level = options.optimization_level;
  target.tunes = options.optimization_level >= kDefaultLevel;
  target.workspace_bytes = options.workspace_size;
  const int wanted = options.gpu_architecture;
  if (!target.is_cuda() || wanted == 0 || wanted == target.architecture) return target;
  if (wanted < kOldestArchitecture || (target.real_gpu && wanted > target.architecture)) {
    fail(Fault::Input, "gpu_architecture is {}, but on {} it must lie in [{}, {}]", wanted, target.device,
         kOldestArchitecture, target.architecture);
  }
  target.architecture = wanted;
  target.shared_bytes = std::min(target.shared_bytes, kCommonSharedBytes);
  return target;
}

// Runs the preparation on the original weights, into memory that the engine will own.
runtime::Arena prepare_weights(const std::shared_ptr<Backend>& backend, runtime::Parts preparation,
                               std::span<const TensorView> originals, void* stream) {
  runtime::Arena weights([backend](int64_t bytes) { return backend->allocate(bytes); }, preparation.separate_buffers);
  weights.place(mapped(preparation.plan.outputs, [](const Port& port) {
    const auto count = element_count(port.type.shape).constant();
    if (!count) fail(Fault::Internal, "the weight {} has the dynamic type {}", port.name, port.type);
    return *count * byte_size(port.type.dtype);
  }));
  const auto context = backend->load(std::move(preparation))->create_context();
  context->run({.inputs = originals, .allocate = [&](int index, auto) { return weights[index]; }, .stream = stream});
  context->check_errors();
  return weights;
}

}  // namespace

std::shared_ptr<Engine> compile(const Network& network, std::span<const TensorView> weights, const Options& options,
                                void* stream) {
  const bool on_cpu = options.device.kind == Device::Kind::Cpu && options.simulator.empty();
  const auto backend = on_cpu ? runtime::cpu_backend() : runtime::cuda_backend(options.device.index, options.simulator);
  const Target machine = backend->target();
  const KernelCompiler compiler = on_cpu ? cpu_compiler() : cuda_compiler(machine.architecture, options.simulator);

  Plans plans = make_plans(network, configured(machine, options));
  tune(plans.main, *backend, compiler, options);

  std::vector<plan::Kernel> runtime_kernels = backend->runtime_kernels();
  std::vector<plan::Kernel*> kernels = plans.kernels();
  for (plan::Kernel& kernel : runtime_kernels) kernels.push_back(&kernel);
  compile_kernels(kernels, compiler, options);

  const auto parts_of = [&](plan::Plan& plan, runtime::Arena own_weights) {
    return runtime::Parts{std::move(plan), runtime_kernels, std::move(own_weights), options.defer_input_checks,
                          options.separate_buffers};
  };
  runtime::Arena prepared = prepare_weights(backend, parts_of(plans.preparation, {}), weights, stream);
  return backend->load(parts_of(plans.main, std::move(prepared)));
}

std::vector<plan::Kernel> compile_kernels_for_gpu(const Network& network, int architecture) {
  constexpr int kHopperSharedBytes = 227 * 1024;
  Plans plans = make_plans(network, {.device = {Device::Kind::Cuda},
                                     .processors = 132,
                                     .architecture = architecture,
                                     .shared_bytes = architecture == 90 ? kHopperSharedBytes : kCommonSharedBytes,
                                     .real_gpu = true,
                                     .convolution_tf32 = true});
  compile_kernels(plans.kernels(), cuda_compiler(architecture));
  return mapped(plans.kernels(), [](const plan::Kernel* kernel) { return *kernel; });
}

}  // namespace kiln
