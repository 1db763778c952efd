#include "runtime/shared_library.h"

#include <dlfcn.h>

#include <mutex>
#include <sstream>

#include "runtime/files.h"
#include "support/containers.h"
#include "support/error.h"

namespace kiln {
namespace {

std::mutex folders_mutex;
std::vector<std::string> wheel_folders;

// Where wheels lie for a process with no Python: as the user says, around Kiln's own, or as when it was built.
std::vector<std::string> usual_wheel_folders() {
  Dl_info own{};
  dladdr(&wheel_folders, &own);
  std::error_code ignored;
  const auto prefix = std::filesystem::canonical(own.dli_fname, ignored).parent_path().parent_path();
  const char* chosen = std::getenv("KILN_WHEEL_PATH");
  std::vector<std::string> folders;
  const auto add = [&](const std::string& list) {
    std::istringstream parts(list);
    for (std::string folder; std::getline(parts, folder, ':');) folders.push_back(folder);
  };
  add(chosen != nullptr ? chosen : "");
  if (prefix.filename() == "torch_kiln") folders.push_back(prefix.parent_path());
  add(KILN_BUILD_WHEEL_PATH);
  return folders;
}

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
  for (const std::filesystem::path root : concatenated(wheel_folders, usual_wheel_folders())) {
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
