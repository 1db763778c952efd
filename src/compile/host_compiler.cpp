// Runs the system's C++ compiler.
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iterator>
#include <map>
#include <mutex>
#include <sstream>

#include "compile/kernel_compiler.h"
#include "runtime/files.h"
#include "support/containers.h"

namespace kiln {
namespace {

using Command = std::vector<std::string>;

struct Outcome {
  bool succeeded;
  std::string output;
};

Outcome spawn(Command command) {
  const TemporaryFolder folder;
  const auto log = folder.path() / "log";
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return {false, std::generic_category().message(error)};

  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {status == 0, read_file(log).value_or("")};
}

// $CXX may hold several words, as in "ccache g++".
Command compiler_command() {
  const char* chosen = std::getenv("CXX");
  std::istringstream words(chosen != nullptr ? chosen : "");
  const Command command{std::istream_iterator<std::string>(words), {}};
  return command.empty() ? Command{"c++"} : command;
}

// The predefined macros tell the compiler's version and what -march=native stands for. A binary also needs the C
// library that it was linked to.
std::string identify(const Command& command) {
  static std::mutex mutex;
  static std::map<Command, std::string> known;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(command); found != known.end()) return found->second;
  const auto [succeeded, macros] = spawn(concatenated(command, {"-E", "-dM", "-x", "c++", "/dev/null"}));
  if (!succeeded) {
    fail(Fault::Environment,
         "the CPU target needs a C++20 compiler, but '{}' does not run; install g++ or set CXX ({})", command.front(),
         macros);
  }
  return known[command] =
             text("{} {:016x} glibc {}", join(command, " "), std::hash<std::string>()(macros), gnu_get_libc_version());
}

std::string build_library(const Command& command, const plan::Kernel& kernel) {
  const TemporaryFolder folder;
  const std::string source = folder.path() / "kernel.cpp";
  const std::string library = folder.path() / "kernel.so";
  write_file(source, kernel.source);
  // Kernels use no C++ library, and linking one would take longer than compiling them.
  const auto [succeeded, output] =
      spawn(concatenated(command, {source, "-o", library, "-shared", "-nodefaultlibs", "-lm", "-lgcc", "-lc"}));
  auto binary = read_file(library);
  if (!succeeded || !binary) {
    // A full disk or a killed compiler gives a fatal error, or no message at all.
    const bool rejected = output.find(": error: ") != std::string::npos && output.find("collect2") == std::string::npos;
    fail(rejected ? Fault::Internal : Fault::Environment, "{} cannot compile kernel {} in {}:\n{}", command.front(),
         kernel.name, folder.path().string(), output);
  }
  return std::move(*binary);
}

}  // namespace

KernelCompiler host_compiler(const std::vector<std::string>& flags) {
  const Command command = concatenated(
      concatenated(compiler_command(), {"-std=c++20", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-ffp-contract=off",
                                        "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing"}),
      flags);
  return {identify(command), [command](const plan::Kernel& kernel) { return build_library(command, kernel); }};
}

KernelCompiler cpu_compiler() {
  Command flags{"-O3", "-march=native", "-fopenmp-simd"};
#ifdef __x86_64__
  flags.emplace_back("-mprefer-vector-width=512");
#endif
  KernelCompiler compiler = host_compiler(flags);
  // Starting the compiler and the linker takes longer than a usual kernel does.
  compiler.most_together = 16;
  return compiler;
}

}  // namespace kiln
