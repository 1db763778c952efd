// Libraries that are loaded on first use, and compiled kernels that are loaded from memory.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

// The folders in which wheels are installed (Python's sys.path). Libraries are sought there before the system's paths.
void set_wheel_folders(std::vector<std::string> folders);

class SharedLibrary {
 public:
  // A library that stays loaded, or none. `folder` is its place inside a wheel. `why_not` gets the loader's message.
  static std::optional<SharedLibrary> find(const std::string& folder, const std::string& file, std::string& why_not);
  // As `find`, but raises, with `advice` on how to get the library.
  static SharedLibrary require(const std::string& folder, const std::string& file, const std::string& advice);
  // Unloaded with its last copy.
  static SharedLibrary from_bytes(const std::string& binary);

  void* symbol(const std::string& name) const;
  template <class Function>
  Function* function(const std::string& name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  explicit SharedLibrary(void* handle);
  std::shared_ptr<void> handle_;
};

// Declares a member that holds a function of the enclosing struct's `library`. Headers rename some functions to their
// versioned symbols by macro, so the name is expanded before it is quoted.
#define KILN_QUOTE(name) #name
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name.
#define KILN_IMPORT(name) decltype(&::name) name = library.function<decltype(::name)>(KILN_QUOTE(name))

}  // namespace kiln
