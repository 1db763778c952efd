// Runs NVRTC.
#include <nvrtc.h>

#include "compile/kernel_compiler.h"
#include "runtime/shared_library.h"
#include "support/containers.h"

namespace kiln {
namespace {

struct Nvrtc {
  SharedLibrary library;
  KILN_IMPORT(nvrtcVersion);
  KILN_IMPORT(nvrtcGetErrorString);
  KILN_IMPORT(nvrtcCreateProgram);
  KILN_IMPORT(nvrtcDestroyProgram);
  KILN_IMPORT(nvrtcCompileProgram);
  KILN_IMPORT(nvrtcGetProgramLogSize);
  KILN_IMPORT(nvrtcGetProgramLog);
  KILN_IMPORT(nvrtcGetCUBINSize);
  KILN_IMPORT(nvrtcGetCUBIN);

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(Fault::Environment, "NVRTC failed: {}", nvrtcGetErrorString(result));
  }
};

SharedLibrary find_nvrtc() {
  std::string why_not;
  std::string ignored;
  if (auto library = SharedLibrary::find("nvidia/cu13/lib", "libnvrtc.so.13", why_not)) {
    // NVRTC seeks its other half by name alone, which works only if that is loaded or on the system's paths.
    int major = 0;
    int minor = 0;
    library->function<decltype(nvrtcVersion)>("nvrtcVersion")(&major, &minor);
    SharedLibrary::find("nvidia/cu13/lib", text("libnvrtc-builtins.so.{}.{}", major, minor), ignored);
    return *library;
  }
  const bool has_cuda_12 = SharedLibrary::find("nvidia/cuda_nvrtc/lib", "libnvrtc.so.12", ignored).has_value();
  fail(Fault::Environment, "the CUDA target needs NVRTC of CUDA 13{}: install a PyTorch built for CUDA 13 ({})",
       has_cuda_12 ? ", but only CUDA 12 is installed" : "", why_not);
}

std::string build_cubin(const Nvrtc& nvrtc, const std::vector<std::string>& flags, const plan::Kernel& kernel) {
  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.nvrtcCreateProgram(&program, kernel.source.c_str(), kernel.name.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(&program, nvrtc.nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    nvrtc.check(get_size(program, &size));
    std::string content(size, '\0');
    nvrtc.check(get(program, content.data()));
    return content;
  };

  const auto options = mapped(flags, [](const std::string& flag) { return flag.c_str(); });
  const nvrtcResult result = nvrtc.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  if (result != NVRTC_SUCCESS) {
    fail(result == NVRTC_ERROR_COMPILATION ? Fault::Internal : Fault::Environment,
         "NVRTC cannot compile kernel {} ({}):\n{}", kernel.name, nvrtc.nvrtcGetErrorString(result),
         fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).c_str());
  }
  return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
}

}  // namespace

KernelCompiler cuda_compiler(int architecture, const std::string& simulator) {
  const Nvrtc nvrtc{simulator.empty() ? find_nvrtc() : SharedLibrary::require("", simulator, "no GPU simulator")};
  int major = 0;
  int minor = 0;
  nvrtc.check(nvrtc.nvrtcVersion(&major, &minor));
  // wgmma exists only in Hopper's own instruction set.
  const std::vector<std::string> flags{text("-arch=sm_{}{}", architecture, architecture == 90 ? "a" : ""), "-std=c++20",
                                       "--fmad=false", "-default-device", "-w"};
  return {text("NVRTC {}.{} {}", major, minor, join(flags, " ")),
          [nvrtc, flags](const plan::Kernel& kernel) { return build_cubin(nvrtc, flags, kernel); }};
}

}  // namespace kiln
