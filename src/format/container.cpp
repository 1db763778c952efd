#include "format/container.h"

#include <atomic>
#include <charconv>
#include <cstring>

#include "format/checksum.h"
#include "format/json.h"
#include "network/network.h"
#include "runtime/strides.h"
#include "support/containers.h"

namespace kiln::format {
namespace {

// Every version starts its header so, and goes on with its number.
constexpr std::string_view kMagic = R"({"__metadata__":{"format":"kiln","version":")";
constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMostHeaderBytes = int64_t{32} << 20;
constexpr int64_t kPieceBytes = int64_t{4} << 20;
constexpr int64_t kTensorAlignment = 64;

constexpr std::pair<DType, std::string_view> kTypeNames[] = {
    {DType::Bool, "BOOL"}, {DType::U8, "U8"},   {DType::I8, "I8"},     {DType::I16, "I16"}, {DType::I32, "I32"},
    {DType::I64, "I64"},   {DType::F16, "F16"}, {DType::BF16, "BF16"}, {DType::F32, "F32"}, {DType::F64, "F64"}};

// The start of the header, which vouches for the rest of it.
std::string seal_of(int version, std::string_view rest) {
  return text(R"({}{}","checksum":"{:016x}",)", kMagic, version, checksum(rest));
}

int64_t pieces_in(int64_t bytes) { return (bytes + kPieceBytes - 1) / kPieceBytes; }
int64_t round_up(int64_t bytes, int64_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

std::vector<uint64_t> checksums_of(std::string_view bytes) {
  std::vector<uint64_t> sums(pieces_in(std::ssize(bytes)));
#pragma omp parallel for if (sums.size() > 1)
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = checksum(bytes.substr(i * kPieceBytes, kPieceBytes));
  return sums;
}

std::string_view what_else(std::string_view start) {
  if (start.empty()) return "it is empty";
  if (start.starts_with("PK"))
    return "it is a zip archive, such as torch.export.save, torch.jit.save and torch.save write";
  if (start.starts_with("version https://git-lfs")) return "it is a Git LFS pointer, whose content was not fetched";
  if (start.find("{\"") == kLengthBytes)
    return "it is a safetensors file that holds no engine, or its start is corrupt";
  return "it does not start as one, or its start is corrupt";
}

Container::Entry parse_entry(const Json& json, const Json& checksums) {
  const std::string type_name = json.at("dtype");
  const auto* type = std::ranges::find(kTypeNames, type_name, &std::pair<DType, std::string_view>::second);
  expect(type != std::end(kTypeNames), "a tensor has the unknown type {:?}", type_name);
  const auto shape = mapped(json.at("shape"), [](const Json& size) { return integer_in(size, 0); });
  expect(std::cmp_less_equal(shape.size(), kMostRank), "a tensor has {} dimensions", shape.size());
  int64_t bytes = byte_size(type->first);
  for (const int64_t size : shape) {
    expect(!__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes), "the shape [{}] overflows", join(shape));
  }
  if (contains(shape, 0)) bytes = 0;
  const int64_t begin = integer_in(json.at("data_offsets").at(0), 0, INT64_MAX / 4);
  const int64_t end = integer_in(json.at("data_offsets").at(1), 0, INT64_MAX / 4);
  expect(end - begin == bytes, "a tensor of shape [{}] has {} bytes", join(shape), end - begin);
  expect(std::ssize(checksums) == pieces_in(bytes), "a tensor of {} bytes has {} checksums", bytes, checksums.size());
  return {type->first, shape, begin, bytes, checksums};
}

}  // namespace

std::string_view bytes_of(const TensorView& tensor) {
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(runtime::bytes_in(tensor.shape, tensor.dtype))};
}

void write_container(const Sink& sink, const Metadata& metadata, const std::map<std::string, TensorView>& tensors) {
  // The layout allows no gaps, so this order is what aligns each tensor to its type.
  auto ordered = mapped(tensors, [](const auto& item) { return &item; });
  std::ranges::stable_sort(ordered, std::greater(), [](const auto* item) { return byte_size(item->second.dtype); });
  Json entries = Json::object();
  Json checksums = Json::object();
  for (size_t offset = 0; const auto* item : ordered) {
    const auto& [name, tensor] = *item;
    ensure(tensor.device == Device{} && runtime::is_dense(tensor, row_major(tensor.shape.size())),
           "{} is not row-major on the host", name);
    const std::string_view bytes = bytes_of(tensor);
    entries[name] = {{"dtype", std::ranges::find(kTypeNames, tensor.dtype, [](auto& t) { return t.first; })->second},
                     {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                     {"data_offsets", {offset, offset + bytes.size()}}};
    checksums[name] = checksums_of(bytes);
    offset += bytes.size();
  }
  Json texts = metadata;
  texts["checksums"] = to_text(checksums);

  // Both objects lose their opening braces to the seal.
  std::string rest = to_text(texts).substr(1) + (entries.empty() ? "" : ",") + to_text(entries).substr(1);
  const auto seal_bytes = std::ssize(seal_of(kVersion, {}));
  const int64_t length = round_up(seal_bytes + std::ssize(rest), kLengthBytes);
  if (length > kMostHeaderBytes) {
    fail(Fault::File, "a file's header holds at most {} bytes, and this model needs {}", kMostHeaderBytes, length);
  }
  rest.resize(length - seal_bytes, ' ');
  sink({reinterpret_cast<const char*>(&length), kLengthBytes});
  sink(seal_of(kVersion, rest) + rest);
  for (const auto* item : ordered) sink(bytes_of(item->second));
}

Container::Container(Source source) : source_(std::move(source)) {
  const std::string header = read_header();
  blaming(name(), "header", [&] { parse_header(header); });
}

std::string Container::read_header() {
  std::string start(std::min<int64_t>(source_.size, 128), '\0');
  source_.read(0, start);
  const std::string_view begun = std::string_view(start).substr(std::min<size_t>(kLengthBytes, start.size()));
  const auto truncated = [&] {
    fail(Fault::File, "{} is truncated: it ends inside its header, after {} bytes", name(), source_.size);
  };
  if (!begun.empty() && kMagic.starts_with(begun)) truncated();
  if (!begun.starts_with(kMagic)) {
    fail(Fault::File, "{} is not a Kiln file: {}", name(),
         begun.empty() && !start.empty() ? "it is too short, and may be truncated" : what_else(start));
  }
  std::from_chars(begun.data() + kMagic.size(), begun.data() + begun.size(), version_);
  if (version_ > kVersion) {
    fail(Fault::File, "{} has format version {}, and this Kiln reads up to version {}: it needs a newer Kiln", name(),
         version_, kVersion);
  }
  int64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  const auto seal_bytes = std::ssize(seal_of(version_, {}));
  if (version_ < 1 || length < seal_bytes || length > kMostHeaderBytes) {
    fail(Fault::File, "{} is corrupt: its header claims version {} and {} bytes", name(), version_, length);
  }
  if (kLengthBytes + length > source_.size) truncated();
  std::string header(length, '\0');
  source_.read(kLengthBytes, header);
  if (!header.starts_with(seal_of(version_, std::string_view(header).substr(seal_bytes)))) {
    fail(Fault::File, "{} is corrupt: its header does not match its checksum", name());
  }
  return header;
}

void Container::parse_header(std::string_view header) {
  Json json = parse_json(header);
  metadata_ = json.at("__metadata__");
  json.erase("__metadata__");
  const Json checksums = parse_json(metadata("checksums"));
  std::vector<Entry*> ordered;
  for (const auto& [key, entry] : json.items()) {
    ordered.push_back(&entries_.emplace(key, parse_entry(entry, checksums.at(key))).first->second);
  }
  std::ranges::sort(ordered, {}, [](const Entry* entry) { return std::pair(entry->offset, entry->bytes); });
  const int64_t first = kLengthBytes + std::ssize(header);
  int64_t end = first;
  for (Entry* entry : ordered) {
    entry->offset += first;
    expect(entry->offset == end, "the tensors overlap or leave a gap at byte {}", end);
    end += entry->bytes;
  }
  if (end != source_.size) {
    fail(Fault::File, "{} is {}: it has {} bytes, and its header describes {}", name(),
         source_.size < end ? "truncated" : "corrupt", source_.size, end);
  }
}

const std::string& Container::metadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) fail(Fault::File, "{} is corrupt: its header lacks '{}'", name(), key);
  return found->second;
}

std::map<std::string, OwnedTensor> Container::read_tensors() const {
  struct Piece {
    const std::string* tensor;
    int64_t offset;
    std::span<char> room;
    uint64_t checksum;
  };
  int64_t total = 0;
  for (const auto& [key, entry] : entries_) total += round_up(entry.bytes, kTensorAlignment);
  // Its pages are taken only as pieces arrive.
  const std::shared_ptr<std::byte> memory = allocate_host(total);

  std::map<std::string, OwnedTensor> tensors;
  std::vector<Piece> pieces;
  for (std::byte* next = memory.get(); const auto& [key, entry] : entries_) {
    tensors[key] = {{memory, next}, entry.dtype, {}, entry.shape, dense_strides(entry.shape)};
    for (int64_t start = 0; const uint64_t sum : entry.checksums) {
      const auto bytes = static_cast<size_t>(std::min(kPieceBytes, entry.bytes - start));
      pieces.push_back({&key, entry.offset + start, {reinterpret_cast<char*>(next + start), bytes}, sum});
      start += kPieceBytes;
    }
    next += round_up(entry.bytes, kTensorAlignment);
  }

  std::atomic_flag failed;
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) if (total > kPieceBytes)
  for (const Piece& piece : pieces) {
    if (failed.test()) continue;
    try {
      source_.read(piece.offset, piece.room);
      if (checksum({piece.room.data(), piece.room.size()}) != piece.checksum) {
        fail(Fault::File, "{} is corrupt: the bytes of {:?} do not match their checksum", name(), *piece.tensor);
      }
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return tensors;
}

}  // namespace kiln::format
