// Seeded damage to each layer of a file. Reading it and generating its kernels must work, or blame the file.
// KILN_DAMAGED_FILES sets how many are tried, for a long run under sanitizers.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "codegen/generate.h"
#include "format/checksum.h"
#include "format/container.h"
#include "format/json.h"
#include "format/network_text.h"
#include "network/builder.h"
#include "optimize/optimize.h"

namespace kiln::format {
namespace {

using enum ScalarOp;
using Random = std::mt19937;

// Small networks, so that each change matters. Between them they have every primitive but custom kernels.
std::vector<std::string> sample_networks() {
  const Sym n = Sym::size("n", {0, INT64_MAX}, 5);
  const auto tensor = [](Builder& net, DType type, const Shape& shape) { return net.input({"x", {type, shape}}); };
  const auto inner = [&](bool gives_condition) {
    Builder net;
    const Value x = tensor(net, DType::F16, {n, 8});
    net.output("y", gives_condition ? net.reduce(Max, net.cast(x, DType::Bool), {0, 1}) : net.map(Neg, {x}));
    return std::make_shared<const Network>(net.finish());
  };
  const auto row = [](const Coordinates& at, const std::vector<Sym>& index) { return Coordinates{index[0], at[1]}; };
  const std::function<Value(Builder&, Value)> samples[] = {
      [&](Builder& net, Value x) {
        const Value y = net.matmul(x, net.weight({"w", {DType::F16, {8, 6}}}), net.literal(1.0, DType::F16, {6}));
        return net.reduce(Add, net.concat({net.pad(net.reshape(y, {n * 2, 3}), {1, 0}, {0, 5}), x}, 0), {1});
      },
      [&](Builder& net, Value x) {
        const auto index = net.check_index(tensor(net, DType::I64, {4, 1}), n, true, "index {value}");
        const Value rows = net.gather(x, {4, 8}, {index}, row);
        net.update(0, net.scatter(x, rows, {index}, row, Add));
        const Value offsets = net.iota({2}, [](const Coordinates& at) { return at[0] * 2; });
        return net.segment_reduce(Add, rows, offsets, net.map(Add, {offsets, net.size(2)}));
      },
      [&](Builder& net, Value x) {
        const Value heads = net.reshape(x, {1, 1, n, 8});
        const Value attended = net.attention(heads, heads, heads, nullptr, {0.5, true});
        return net.convolution(attended, net.weight({"w", {DType::F16, {4, 1, 3, 3}}}), nullptr,
                               {{1, 2}, {2, 1}, {1, 1}});
      },
      [&](Builder& net, Value x) {
        const auto [keys, positions] = net.sort(net.scan(Add, x, 0), 1, true, 3);
        const Sym count = Sym::size("count", {0, INT64_MAX}, 2);
        net.read_size(net.reduce(Max, positions, {0, 1}), count);
        return net.broadcast(keys, {count, n, 3});
      },
      [&](Builder& net, Value x) {
        const Value last = net.call(op::Loop{inner(true), inner(false)}, {x})[0];
        return net.call(op::Branch{inner(false), inner(false)}, {tensor(net, DType::Bool, {}), last})[0];
      }};
  std::vector<std::string> texts;
  for (const auto& sample : samples) {
    Builder net;
    net.output("y", sample(net, tensor(net, DType::F16, {n, 8})));
    texts.push_back(write_network(net.finish()));
  }
  return texts;
}

void collect_places(Json& json, std::vector<Json*>& places) {
  places.push_back(&json);
  if (!json.is_structured()) return;
  for (Json& part : json) collect_places(part, places);
}

// Mostly with a value of the same kind, which gets further than one of another.
void damage(Json& document, Random& random) {
  std::vector<Json*> places;
  collect_places(document, places);
  const auto any = [&]() -> Json& { return *places[1 + (random() % (places.size() - 1))]; };
  constexpr int64_t kEdges[] = {-1, 0, 1, 64, INT32_MAX, int64_t{1} << 32, INT64_MAX / 2, INT64_MAX, INT64_MIN};
  Json& place = any();
  if (place.is_number() && random() % 8 != 0) {
    place = random() % 3 == 0 ? kEdges[random() % std::size(kEdges)] : static_cast<int64_t>(random() % 16);
  } else if (place.is_array() && !place.empty() && random() % 2 == 0) {
    random() % 2 == 0 ? place.erase(random() % place.size()) : place.push_back(Json(place[random() % place.size()]));
  } else {
    Json* other = &any();
    for (int tries = random() % 8 == 0 ? 0 : 30; tries > 0 && other->type() != place.type(); --tries) other = &any();
    place = Json(*other);
  }
}

// Returns how many were accepted.
int try_damaged(const std::vector<std::string>& sources, const std::function<void(const std::string&)>& read) {
  const char* wanted = std::getenv("KILN_DAMAGED_FILES");
  int accepted = 0;
  for (int seed = 0; seed < (wanted != nullptr ? std::stoi(wanted) : 1500); ++seed) {
    Random random(seed);
    Json document = Json::parse(sources[seed % sources.size()]);
    for (auto changes = 1 + (random() % 2); changes > 0; --changes) damage(document, random);
    try {
      read(to_text(document));
      ++accepted;
    } catch (const Error& error) {
      EXPECT_NE(error.fault(), Fault::Internal) << "seed " << seed << ": " << error.what();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "seed " << seed << ": " << error.what();
    }
  }
  return accepted;
}

TEST(DamagedFile, ANetworkBuildsOrIsRefused) {
  const Target gpu{.device = {Device::Kind::Cuda},
                   .processors = 132,
                   .architecture = 90,
                   .shared_bytes = 227 << 10,
                   .real_gpu = true};
  const auto build = [&](const std::string& source) {
    const Network network = blaming("it", "network", [&] { return read_network(source, {}); });
    const Target target = checksum(source) % 4 == 0 ? gpu : Target{};
    const Optimized optimized = optimize(network, target);
    generate(legalize(optimized.preparation, target), target);
    generate(optimized.main, target);
  };
  const std::vector<std::string> sources = sample_networks();
  for (const std::string& source : sources) build(source);
  EXPECT_GT(try_damaged(sources, build), 0);
}

TEST(DamagedFile, AHeaderWithTheRightChecksumIsReadOrRefused) {
  std::vector<int64_t> numbers{2, 3, 3, 1, 0, 0};
  const std::span all(numbers);
  std::string file;
  write_container([&](std::string_view bytes) { file += bytes; }, {{"model", "{}"}},
                  {{"a", {numbers.data(), DType::I64, {}, all.first(2), all.subspan(2, 2)}},
                   {"b", {numbers.data(), DType::F16, {}, all.subspan(1, 1), all.subspan(3, 1)}}});
  const std::string tensors = file.substr(file.size() - 54);
  Json header = Json::parse(file.substr(8, file.size() - 8 - tensors.size()));
  const Json checksums = Json::parse(header["__metadata__"]["checksums"].get<std::string>());
  header.erase("__metadata__");

  const auto read = [&](const std::string& source) {
    const Json parts = Json::parse(source);
    const std::string entries = to_text(parts.front());
    const std::string rest = text(R"("checksums":{}}},{})", to_text(to_text(parts.back())), entries.substr(1));
    const std::string sealed =
        text(R"({{"__metadata__":{{"format":"kiln","version":"1","checksum":"{:016x}",{})", checksum(rest), rest);
    const auto length = std::bit_cast<std::array<char, 8>>(sealed.size());
    const std::string bytes = std::string(length.begin(), length.end()) + sealed + tensors;
    Container(open_bytes(bytes)).read_tensors();
  };
  const std::string source = to_text(Json::array({header, checksums}));
  read(source);
  EXPECT_GT(try_damaged({source}, read), 0);
}

}  // namespace
}  // namespace kiln::format
