#include "compile/compile.h"

#include "codegen/generate.h"
#include "compile/kernel_compiler.h"
#include "compile/tuner.h"
#include "optimize/optimize.h"
#include "support/containers.h"

namespace kiln {
namespace {

// What every GPU from Ampere on gives a block.
constexpr int kCommonSharedBytes = 99 * 1024;
constexpr int kOldestArchitecture = 80;

std::vector<plan::Kernel*> all_kernels(Plans& plans) {
  std::vector<plan::Kernel*> kernels = concatenated(kernels_of(plans.preparation), kernels_of(plans.main));
  for (plan::Kernel& kernel : plans.runtime_kernels) kernels.push_back(&kernel);
  return kernels;
}

std::vector<int> plain_copies(const Network& preparation) {
  std::vector<int> copies(preparation.inputs.size(), -1);
  for (int position = 0; const auto& [port, value] : preparation.outputs) {
    const auto* input = value->as<op::Input>();
    if (input != nullptr && port.order == preparation.inputs[input->index].order) copies[input->index] = position;
    ++position;
  }
  return copies;
}

Plans make_plans(const Network& network, const Target& target) {
  const Optimized optimized = optimize(network, target);
  return {generate(legalize(optimized.preparation, target), target), generate(optimized.main, target),
          plain_copies(optimized.preparation)};
}

}  // namespace

std::shared_ptr<runtime::Backend> backend_of(const Options& options) {
  const bool on_cpu = options.device.kind == Device::Kind::Cpu && options.simulator.empty();
  return on_cpu ? runtime::cpu_backend() : runtime::cuda_backend(options.device.index, options.simulator);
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
  target.disabled_passes = options.disabled_passes;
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

Plans compile(const Network& network, const Options& options) {
  const auto backend = backend_of(options);
  const Target machine = backend->target();
  const KernelCompiler compiler =
      machine.is_cuda() ? cuda_compiler(machine.architecture, options.simulator) : cpu_compiler();
  Plans plans = make_plans(network, configured(machine, options));
  tune(plans.main, *backend, compiler, options);
  plans.runtime_kernels = backend->runtime_kernels();
  compile_kernels(all_kernels(plans), compiler, options);
  return plans;
}

std::vector<plan::Kernel> compile_kernels_for_gpu(const Network& network, int architecture) {
  constexpr int kHopperSharedBytes = 227 * 1024;
  Plans plans = make_plans(network, {.device = {Device::Kind::Cuda},
                                     .processors = 132,
                                     .architecture = architecture,
                                     .shared_bytes = architecture == 90 ? kHopperSharedBytes : kCommonSharedBytes,
                                     .real_gpu = true,
                                     .convolution_tf32 = true});
  compile_kernels(all_kernels(plans), cuda_compiler(architecture));
  return mapped(all_kernels(plans), [](const plan::Kernel* kernel) { return *kernel; });
}

}  // namespace kiln
