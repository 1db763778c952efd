#include "compile/kernel_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <tuple>
#include <vector>

#include "runtime/files.h"
#include "support/error.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

// Each shard is bounded by itself, so that a store looks at few files.
constexpr size_t kShards = 64;
constexpr std::string_view kSuffix = ".kernel";

// An entry is this line, the key and the binary. With the whole key kept, a collision of hashes is only a miss.
std::string header_of(std::string_view key, std::string_view binary) {
  return text("{:016x} {:016x}\n", key.size(), std::hash<std::string_view>()(binary));
}

fs::path folder_of(const Options& options) {
  if (!options.reuse_cached_engines && !options.cache_built_engines) return {};
  if (!options.engine_cache_dir.empty()) return fs::path(options.engine_cache_dir) / "kernels";
  for (const auto& [variable, below] :
       {std::pair{"KILN_CACHE_DIR", "kernels"}, {"XDG_CACHE_HOME", "kiln/kernels"}, {"HOME", ".cache/kiln/kernels"}}) {
    if (const char* root = std::getenv(variable); root != nullptr && *root != '\0') return fs::path(root) / below;
  }
  return {};
}

}  // namespace

KernelCache::KernelCache(const fs::path& folder, uintmax_t max_bytes) : max_bytes_(max_bytes) {
  std::error_code ignored;
  create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  descriptor_ = open(folder.c_str(), O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  struct stat status{};
  if (fstat(descriptor_, &status) == 0 && status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0) {
    // Whoever can write to a folder above it could give its name to another.
    folder_ = text("/proc/self/fd/{}", descriptor_);
  }
}

KernelCache::~KernelCache() {
  if (descriptor_ >= 0) close(descriptor_);
}

KernelCache::KernelCache(const Options& options) : KernelCache(folder_of(options), options.engine_cache_size) {
  if (options.engine_cache_size < 0) {
    fail(Fault::Input, "engine_cache_size is a number of bytes, and cannot be {}", options.engine_cache_size);
  }
  reads_ = options.reuse_cached_engines;
  writes_ = options.cache_built_engines;
}

fs::path KernelCache::entry_of(const std::string& key) const {
  const size_t hash = std::hash<std::string>()(key);
  return folder_ / text("{:02x}", hash % kShards) / text("{:016x}{}", hash, kSuffix);
}

std::optional<std::string> KernelCache::find(const std::string& key) const {
  if (folder_.empty() || !reads_) return std::nullopt;
  const fs::path entry = entry_of(key);
  const auto content = read_file(entry);
  const size_t start = header_of({}, {}).size() + key.size();
  if (!content || content->size() < start) return std::nullopt;
  std::string binary = content->substr(start);
  if (!content->starts_with(header_of(key, binary) + key)) return std::nullopt;
  std::error_code ignored;
  last_write_time(entry, fs::file_time_type::clock::now(), ignored);
  return binary;
}

void KernelCache::store(const std::string& key, const std::string& binary) const {
  if (folder_.empty() || !writes_) return;
  const fs::path entry = entry_of(key);
  try {
    create_directory(entry.parent_path());
    // A draft counts as an entry that nobody asks for, so one that a killed process leaves is dropped in its turn.
    const fs::path draft = entry.parent_path() / text("draft-{:08x}{}", std::random_device()(), kSuffix);
    write_file(draft, header_of(key, binary) + key + binary);
    rename(draft, entry);
    trim(entry.parent_path());
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): a full disk costs only a later compile.
  }
}

void KernelCache::trim(const fs::path& shard) const {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  for (const auto& file : fs::directory_iterator(shard)) {
    std::error_code gone;
    const uintmax_t bytes = file.file_size(gone);
    if (!gone && file.path().extension() == kSuffix) entries.emplace_back(file.last_write_time(gone), bytes, file);
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t kept = 0;
  for (const auto& [used, bytes, path] : entries) {
    kept += bytes;
    if (kept > max_bytes_ / kShards) remove(path);
  }
}

}  // namespace kiln
