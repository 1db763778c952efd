#include "runtime/shared_library.h"

#include <dlfcn.h>

#include <mutex>

#include "runtime/files.h"
#include "support/error.h"

namespace kiln {
namespace {

std::mutex folders_mutex;
std::vector<std::string> wheel_folders;

}  // namespace

void set_wheel_folders(std::vector<std::string> folders) {
  const std::scoped_lock lock(folders_mutex);
  wheel_folders = std::move(folders);
}

SharedLibrary::SharedLibrary(void* handle) : handle_(handle, dlclose) {}

std::optional<SharedLibrary> SharedLibrary::find(const std::string& folder, const std::string& file,
                                                 std::string& why_not) {
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
  // A copy that the process already has comes first, since two copies of one CUDA library do not get along.
  if (void* handle = dlopen(file.c_str(), kFlags | RTLD_NOLOAD)) return SharedLibrary(handle);

  std::string chosen = file;
  const std::scoped_lock lock(folders_mutex);
  for (const std::filesystem::path root : wheel_folders) {
    std::error_code ignored;
    if (!folder.empty() && root.is_absolute() && exists(root / folder / file, ignored)) {
      chosen = root / folder / file;
      break;
    }
  }
  if (void* handle = dlopen(chosen.c_str(), kFlags)) return SharedLibrary(handle);
  why_not = dlerror();
  return std::nullopt;
}

SharedLibrary SharedLibrary::require(const std::string& folder, const std::string& file, const std::string& advice) {
  std::string why_not;
  if (auto library = find(folder, file, why_not)) return *library;
  fail(Fault::Environment, "{} ({})", advice, why_not);
}

SharedLibrary SharedLibrary::from_bytes(const std::string& binary) {
  const TemporaryFolder folder;
  const auto path = folder.path() / "kernel.so";
  write_file(path, binary);
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(Fault::Environment, "cannot load a compiled kernel; TMPDIR must name a folder that allows programs ({})",
         dlerror());
  }
  return SharedLibrary(handle);
}

void* SharedLibrary::symbol(const std::string& name) const {
  void* address = dlsym(handle_.get(), name.c_str());
  if (address == nullptr) fail(Fault::Environment, "a library lacks the function {} ({})", name, dlerror());
  return address;
}

}  // namespace kiln
