#include "runtime/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "support/error.h"

namespace kiln {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

std::filesystem::path system_temporary_folder() {
  std::error_code error;
  auto path = std::filesystem::temp_directory_path(error);
  if (error) fail(Fault::Environment, "TMPDIR must name a folder for temporary files: {}", error.message());
  return path;
}

}  // namespace

std::optional<std::string> read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  std::ofstream file(path, std::ios::binary);
  file << content;
  file.close();
  if (!file) fail(Fault::Environment, "cannot write {}: {}", path.string(), last_error());
}

TemporaryFolder::TemporaryFolder() : TemporaryFolder(system_temporary_folder()) {}

TemporaryFolder::TemporaryFolder(const std::filesystem::path& parent) {
  // Absolute, so that no command takes it for an option.
  std::string name = absolute(parent) / "kiln-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    fail(Fault::Environment, "cannot make a folder in {}: {}", parent.string(), last_error());
  }
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

}  // namespace kiln
