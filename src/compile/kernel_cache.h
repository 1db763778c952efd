// Compiled kernels on disk. Processes may share it, and a cache that cannot be used is simply empty.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "compile/options.h"

namespace kiln {

class KernelCache {
 public:
  // Binaries are code, so a folder that another user could write to is not used.
  KernelCache(const std::filesystem::path& folder, uintmax_t max_bytes);
  // Under the options' folder, or else $KILN_CACHE_DIR, $XDG_CACHE_HOME/kiln or ~/.cache/kiln.
  explicit KernelCache(const Options& options);
  ~KernelCache();
  KernelCache(const KernelCache&) = delete;
  KernelCache& operator=(const KernelCache&) = delete;

  std::optional<std::string> find(const std::string& key) const;
  void store(const std::string& key, const std::string& binary) const;

 private:
  std::filesystem::path entry_of(const std::string& key) const;
  void trim(const std::filesystem::path& shard) const;

  int descriptor_ = -1;
  std::filesystem::path folder_;  // Empty when the cache is not used.
  uintmax_t max_bytes_;
  bool reads_ = true;
  bool writes_ = true;
};

}  // namespace kiln
