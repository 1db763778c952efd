#include "format/checksum.h"

#include <array>
#include <bit>
#include <cstring>

namespace kiln::format {
namespace {

static_assert(std::endian::native == std::endian::little, "files are little-endian");

constexpr uint64_t kPrime1 = 0x9e3779b185ebca87;
constexpr uint64_t kPrime2 = 0xc2b2ae3d27d4eb4f;
constexpr uint64_t kPrime3 = 0x165667b19e3779f9;
constexpr uint64_t kPrime4 = 0x85ebca77c2b2ae63;
constexpr uint64_t kPrime5 = 0x27d4eb2f165667c5;

template <class Word>
uint64_t take(std::string_view& bytes) {
  Word word = 0;
  std::memcpy(&word, &bytes.front(), sizeof(word));
  bytes.remove_prefix(sizeof(word));
  return word;
}

uint64_t absorb(uint64_t lane, uint64_t word) { return std::rotl(lane + (word * kPrime2), 31) * kPrime1; }

uint64_t absorb_stripes(std::string_view& bytes) {
  std::array<uint64_t, 4> lanes{kPrime1 + kPrime2, kPrime2, 0, -kPrime1};
  if (bytes.size() < sizeof(lanes)) return kPrime5;
  while (bytes.size() >= sizeof(lanes)) {
    lanes = {absorb(lanes[0], take<uint64_t>(bytes)), absorb(lanes[1], take<uint64_t>(bytes)),
             absorb(lanes[2], take<uint64_t>(bytes)), absorb(lanes[3], take<uint64_t>(bytes))};
  }
  uint64_t hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) + std::rotl(lanes[3], 18);
  for (const uint64_t lane : lanes) hash = ((hash ^ absorb(0, lane)) * kPrime1) + kPrime4;
  return hash;
}

}  // namespace

uint64_t checksum(std::string_view bytes) {
  uint64_t hash = bytes.size();
  hash += absorb_stripes(bytes);
  while (bytes.size() >= 8) hash = (std::rotl(hash ^ absorb(0, take<uint64_t>(bytes)), 27) * kPrime1) + kPrime4;
  if (bytes.size() >= 4) hash = (std::rotl(hash ^ (take<uint32_t>(bytes) * kPrime1), 23) * kPrime2) + kPrime3;
  while (!bytes.empty()) hash = std::rotl(hash ^ (take<uint8_t>(bytes) * kPrime5), 11) * kPrime1;
  hash = (hash ^ (hash >> 33)) * kPrime2;
  hash = (hash ^ (hash >> 29)) * kPrime3;
  return hash ^ (hash >> 32);
}

}  // namespace kiln::format
