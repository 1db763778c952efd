// The outer layer of a file: named tensors and texts in the safetensors layout, with a version and checksums.
#pragma once

#include <map>

#include "format/streams.h"
#include "runtime/tensor.h"

namespace kiln::format {

// What this Kiln writes. It reads this and every earlier version.
inline constexpr int kVersion = 1;

using Metadata = std::map<std::string, std::string>;

// The tensors are row-major, in host memory.
void write_container(const Sink& sink, const Metadata& metadata, const std::map<std::string, TensorView>& tensors);

// The bytes of a row-major tensor in host memory.
std::string_view bytes_of(const TensorView& tensor);

class Container {
 public:
  struct Entry {
    DType dtype;
    std::vector<int64_t> shape;
    int64_t offset;
    int64_t bytes;
    std::vector<uint64_t> checksums;  // One for each piece.
  };

  // Reads and checks the header alone.
  explicit Container(Source source);

  const std::string& name() const { return source_.name; }
  int version() const { return version_; }
  const std::string& metadata(const std::string& key) const;
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Stops at the first piece that is damaged.
  std::map<std::string, OwnedTensor> read_tensors() const;

 private:
  std::string read_header();
  void parse_header(std::string_view header);

  Source source_;
  int version_ = 0;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace kiln::format
