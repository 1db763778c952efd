#include "format/input_spec.h"

#include <algorithm>
#include <charconv>

#include "support/error.h"

namespace kiln {
namespace {

constexpr size_t kMostAxes = 64;
constexpr size_t kMostQuotedBytes = 200;

std::string lowercase(std::string_view word) {
  std::string lowered(word);
  for (char& c : lowered) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lowered;
}

// A message stays one short line of valid text, whatever bytes it repeats.
std::string shown(std::string_view given) {
  std::string safe(given.substr(0, kMostQuotedBytes));
  std::ranges::replace_if(safe, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text("'{}{}'", safe, given.size() > safe.size() ? "..." : "");
}

class Parser {
 public:
  explicit Parser(std::string_view spec) : spec_(spec), rest_(spec) {}

  InputSpec parse() {
    InputSpec spec;
    if (take('[')) {
      spec.min_shape = shape();
      expect(';', "';' and the usual shape");
      spec.opt_shape = shape();
      expect(';', "';' and the largest shape");
      spec.max_shape = shape();
      expect(']', "']'");
    } else {
      spec.min_shape = spec.opt_shape = spec.max_shape = shape();
    }
    if (take('@')) spec.dtype = parse_type_name(word());
    if (take('%')) spec.channels_last = is_channels_last(word(), spec.opt_shape.size());
    skip_spaces();
    if (!rest_.empty()) reject("'@type', '%layout' or the end, in this order");
    check_ranges(spec);
    return spec;
  }

 private:
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(char mark) {
    skip_spaces();
    if (!rest_.starts_with(mark)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char mark, std::string_view wanted) {
    if (!take(mark)) reject(wanted);
  }

  [[noreturn]] void reject(std::string_view wanted) const {
    fail(Fault::Input, "the input spec {} needs {} at column {}, as in '[(1,3);(4,3);(8,3)]@f16'", shown(spec_), wanted,
         spec_.size() - rest_.size() + 1);
  }

  std::string_view word() {
    skip_spaces();
    const std::string_view found = rest_.substr(0, rest_.find_first_of(" \t\r\n@%"));
    rest_.remove_prefix(found.size());
    return found;
  }

  int64_t size() {
    skip_spaces();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc() || value < 0) reject("a size from 0 to 2^63 - 1");
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  std::vector<int64_t> shape() {
    std::vector<int64_t> sizes;
    expect('(', "'('");
    while (!take(')')) {
      if (sizes.size() == kMostAxes) reject(text("')' after {} sizes", kMostAxes));
      sizes.push_back(size());
      if (take(',')) continue;
      expect(')', "',' or ')'");
      break;
    }
    return sizes;
  }

  bool is_channels_last(std::string_view layout, size_t rank) const {
    const std::string name = lowercase(layout);
    if (name == "contiguous" || name == "linear" || name == "nchw" || name == "chw") return false;
    if (name != "channels_last" && name != "nhwc" && name != "hwc" && name != "ndhwc") {
      fail(Fault::Input, "the layout {} is neither contiguous (NCHW) nor channels_last (NHWC)", shown(layout));
    }
    if (rank != 4 && rank != 5) {
      fail(Fault::Input, "the input spec {} has rank {}, and channels_last needs 4 or 5", shown(spec_), rank);
    }
    return true;
  }

  void check_ranges(const InputSpec& spec) const {
    const auto& [low, usual, high, dtype, channels_last] = spec;
    if (low.size() != usual.size() || usual.size() != high.size()) {
      fail(Fault::Input, "the shapes of the input spec {} must have one rank, and have {}, {} and {}", shown(spec_),
           low.size(), usual.size(), high.size());
    }
    for (size_t axis = 0; axis < low.size(); ++axis) {
      if (low[axis] <= usual[axis] && usual[axis] <= high[axis]) continue;
      fail(Fault::Input, "dimension {} of the input spec {} must have min <= opt <= max, and has {}, {} and {}", axis,
           shown(spec_), low[axis], usual[axis], high[axis]);
    }
  }

  std::string_view spec_;
  std::string_view rest_;
};

}  // namespace

InputSpec parse_input_spec(std::string_view spec) { return Parser(spec).parse(); }

DType parse_type_name(std::string_view name) {
  static constexpr std::pair<std::string_view, DType> kShortNames[] = {
      {"f32", DType::F32},  {"fp32", DType::F32},  {"float", DType::F32}, {"f16", DType::F16},  {"fp16", DType::F16},
      {"half", DType::F16}, {"bf16", DType::BF16}, {"f64", DType::F64},   {"fp64", DType::F64}, {"double", DType::F64},
      {"i8", DType::I8},    {"char", DType::I8},   {"u8", DType::U8},     {"i16", DType::I16},  {"i32", DType::I32},
      {"int", DType::I32},  {"i64", DType::I64},   {"long", DType::I64},  {"b", DType::Bool}};
  const std::string lowered = lowercase(name);
  for (const auto& [short_name, dtype] : kShortNames) {
    if (lowered == short_name) return dtype;
  }
  if (const std::optional<DType> dtype = parse_dtype(lowered)) return *dtype;
  fail(Fault::Input, "the type {} is none of f32, f16, bf16, f64, i8, u8, i16, i32, i64 and bool", shown(name));
}

}  // namespace kiln
