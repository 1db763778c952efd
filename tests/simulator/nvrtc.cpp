// NVRTC's interface over the host compiler. A "cubin" is a length followed by a shared library.
#include <nvrtc.h>

#include <algorithm>
#include <bit>

#include "compile/kernel_compiler.h"

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): named by nvrtc.h.
  kiln::plan::Kernel kernel;
  std::string log;
};

namespace {

constexpr std::string_view kPreamble =
#include "simulator/library/interface.h.inc"
    "\n"
#include "simulator/library/builtins.h.inc"
    ;

kiln::KernelCompiler compiler() {
  return kiln::host_compiler(
      {"-O1", "-DKILN_SIMULATOR", "-fvisibility=hidden", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"});
}

nvrtcResult give_size(const std::string& content, size_t* size) {
  *size = content.size();
  return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& content, char* out) {
  std::ranges::copy(content, out);
  return NVRTC_SUCCESS;
}

}  // namespace

// The kernel cache is keyed on the version, so it has to stand for all that decides a binary.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  try {
    *major = static_cast<int>(std::hash<std::string_view>()(kPreamble));
    *minor = static_cast<int>(std::hash<std::string>()(compiler().identity));
    return NVRTC_SUCCESS;
  } catch (const kiln::Error&) {
    return NVRTC_ERROR_INTERNAL_ERROR;
  }
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "the simulator's host compiler failed"; }

// The program's name must be that of its kernel.
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int /*header_count*/,
                               const char* const* /*headers*/, const char* const* /*header_names*/) {
  *program = new _nvrtcProgram{
      {name, kiln::text("{}#line 1\n{}\nnamespace kiln {{}}\nusing namespace kiln;\nKILN_SIMULATOR_ENTRY({})\n",
                        kPreamble, source, name)}};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int /*option_count*/, const char* const* /*options*/) {
  try {
    const std::string library = compiler().compile(program->kernel);
    const auto length = std::bit_cast<std::array<char, sizeof(size_t)>>(library.size());
    program->kernel.binary = std::string(length.begin(), length.end()) + library;
    return NVRTC_SUCCESS;
  } catch (const kiln::Error& error) {
    program->log = error.what();
    return NVRTC_ERROR_COMPILATION;
  }
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) { return give_size(program->log, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return give(program->log, log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return give_size(program->kernel.binary, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) { return give(program->kernel.binary, cubin); }
