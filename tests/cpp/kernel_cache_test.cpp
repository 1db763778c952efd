#include "compile/kernel_cache.h"

#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "compile/kernel_compiler.h"
#include "fixtures.h"
#include "runtime/files.h"

namespace kiln::testing {
namespace {

namespace fs = std::filesystem;

class SetVariable {
 public:
  SetVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ~SetVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

class Cache : public ::testing::Test {
 protected:
  std::vector<fs::path> files() const {
    std::vector<fs::path> found;
    for (const auto& entry : fs::recursive_directory_iterator(root.path())) {
      if (entry.is_regular_file()) found.push_back(entry);
    }
    return found;
  }

  TemporaryFolder root;
  fs::path folder = root.path() / "kernels";
};

TEST_F(Cache, CompilesEachSourceOnceForEachCompiler) {
  const SetVariable place("KILN_CACHE_DIR", root.path());
  std::atomic<int> compiles = 0;
  const auto compiled_by = [&](const std::string& identity) {
    plan::Plan plan{.kernels = {{"k", "a"}, {"k", "b"}, {"k", "a"}}};
    compile_kernels(kernels_of(plan), {identity, [&](const plan::Kernel& kernel) {
                                         ++compiles;
                                         return identity + kernel.source;
                                       }});
    return plan.kernels[0].binary + plan.kernels[1].binary + plan.kernels[2].binary;
  };
  for (int round = 0; round < 2; ++round) EXPECT_EQ(compiled_by("1"), "1a1b1a");
  EXPECT_EQ(compiles, 2);
  EXPECT_EQ(compiled_by("2"), "2a2b2a");
}

TEST_F(Cache, MissesADamagedEntry) {
  const KernelCache cache(folder, 1 << 20);
  cache.store("key", "binary");
  EXPECT_EQ(cache.find("key"), "binary");
  const std::string whole = read_file(files().at(0)).value_or("");
  for (const std::string& damaged : {whole.substr(0, 9), whole.substr(0, whole.size() - 1), whole + "x"}) {
    write_file(files().at(0), damaged);
    EXPECT_FALSE(cache.find("key"));
  }
}

TEST_F(Cache, StaysWithinItsBound) {
  constexpr size_t kBound = 1 << 16;
  const KernelCache cache(folder, kBound);
  for (int i = 0; i < 500; ++i) cache.store(std::to_string(i), std::string(400, 'x'));
  size_t bytes = 0;
  for (const auto& file : files()) bytes += file_size(file);
  EXPECT_LE(bytes, kBound);
  EXPECT_GT(bytes, kBound / 2);
}

TEST_F(Cache, IgnoresAFolderThatOthersCanWrite) {
  KernelCache(folder, 1 << 20).store("key", "binary");
  EXPECT_EQ(status(folder).permissions(), fs::perms::owner_all);
  permissions(folder, fs::perms::all);
  EXPECT_FALSE(KernelCache(folder, 1 << 20).find("key"));
}

TEST_F(Cache, KeepsToItsFolderWhenAnotherTakesItsName) {
  const KernelCache cache(folder, 1 << 20);
  rename(folder, root.path() / "moved");
  KernelCache(folder, 1 << 20).store("key", "planted");
  EXPECT_FALSE(cache.find("key"));
}

TEST_F(Cache, SurvivesWritersThatRaceAndAreKilled) {
  constexpr size_t kBound = 1 << 22;
  constexpr int kKeys = 300;
  const auto binary_of = [](int key) { return std::string(20000 + key, static_cast<char>(key)); };
  const KernelCache cache(folder, kBound);
  for (int round = 0; round < 10; ++round) {
    std::array<pid_t, 3> writers{};
    for (pid_t& writer : writers) {
      writer = fork();
      ASSERT_GE(writer, 0);
      for (int i = round * kKeys / 10; writer == 0; i = (i + 1) % kKeys) cache.store(std::to_string(i), binary_of(i));
    }
    for (int i = 0; i < kKeys; ++i) EXPECT_EQ(cache.find(std::to_string(i)).value_or(binary_of(i)), binary_of(i));
    std::this_thread::sleep_for(std::chrono::milliseconds(round));
    for (const pid_t writer : writers) kill(writer, SIGKILL);
    for (const pid_t writer : writers) waitpid(writer, nullptr, 0);
  }
  for (int i = 0; i < 2 * kKeys; ++i) {
    cache.store(std::to_string(i), binary_of(i));
    EXPECT_EQ(cache.find(std::to_string(i)), binary_of(i));
  }
  size_t bytes = 0;
  for (const auto& file : files()) bytes += file_size(file);
  EXPECT_LE(bytes, kBound);
}

TEST(HostCompiler, IsNamedWhenMissingAndNeverMeetsAShell) {
  const TemporaryFolder folder;
  const SetVariable compiler("CXX", text("no-such-compiler; touch {}/mark", folder.path().string()));
  EXPECT_TRUE(raises(Fault::Environment, "needs a C++20 compiler, but 'no-such-compiler;' does not run", cpu_compiler));
  EXPECT_TRUE(is_empty(folder.path()));
}

TEST(Nvrtc, BuildsTheRuntimesOwnKernels) {
  for (const int architecture : {80, 89, 90, 120}) {
    for (const auto& kernel : runtime::cuda_backend(0, simulator_path())->runtime_kernels()) {
      EXPECT_EQ(cuda_compiler(architecture).compile(kernel).substr(1, 3), "ELF");
    }
  }
}

}  // namespace
}  // namespace kiln::testing
