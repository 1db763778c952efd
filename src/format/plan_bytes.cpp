#include "format/plan_bytes.h"

#include <cstring>

#include "format/checksum.h"
#include "format/expressions.h"
#include "format/fields.h"
#include "support/build.h"

namespace kiln::format {
namespace {

template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <class T>
concept Optional = requires(T holder) { holder.reset(); };
template <class T>
concept Variant = requires(T variant) { variant.valueless_by_exception(); };
template <class T>
concept Resizable = requires(T items) { items.resize(0); };

class Writer {
 public:
  template <class T>
  void put(const T& value) {
    if constexpr (Plain<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    } else if constexpr (Optional<T>) {
      put(static_cast<bool>(value));
      if (value) put(*value);
    } else if constexpr (Variant<T>) {
      put(value.index());
      std::visit([this](const auto& chosen) { this->put(chosen); }, value);
    } else if constexpr (std::ranges::range<T>) {
      put(value.size());
      for (const auto& item : value) put(item);
    } else {
      visit_fields(value, [this](const auto&... fields) { (this->put(fields), ...); });
    }
  }
  void put(const Sym& expression) { put(expressions_.add(expression)); }
  void put(const std::string& letters) {
    put(letters.size());
    bytes_ += letters;
  }
  void put(plan::Kernel kernel) {
    kernel.source.clear();
    put<plan::Kernel>(kernel);
  }

  std::string finish() const {
    Writer table;
    table.put(to_text(expressions_.table()));
    return table.bytes_ + bytes_;
  }

 private:
  std::string bytes_;
  ExpressionWriter expressions_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {
    expressions_ = read_expressions(parse_json(next<std::string>()), true);
  }

  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }

 private:
  std::string_view take(size_t count) {
    expect(count <= rest_.size(), "the bytes end early");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  template <class T>
  void get(T& value) {
    if constexpr (Plain<T>) {
      std::memcpy(&value, &take(sizeof(value)).front(), sizeof(value));
    } else if constexpr (std::ranges::range<T>) {
      const auto count = next<size_t>();
      expect(count <= rest_.size(), "the bytes end early");
      if constexpr (Resizable<T>) value.resize(count);
      for (auto& item : value) get(item);
    } else {
      visit_fields(value, [this](auto&... fields) { (this->get(fields), ...); });
    }
  }
  void get(Sym& expression) { expression = expressions_.at(next<int>()); }
  void get(std::string& letters) { letters = take(next<size_t>()); }
  template <class T>
  void get(std::optional<T>& holder) {
    if (next<bool>()) holder = next<T>();
  }
  template <class T>
  void get(std::shared_ptr<T>& holder) {
    if (next<bool>()) holder = std::make_shared<T>(next<std::remove_const_t<T>>());
  }
  template <class... Choices>
  void get(std::variant<Choices...>& variant) {
    auto countdown = next<size_t>();
    ((countdown-- == 0 ? void(variant = next<Choices>()) : void()), ...);
  }

  std::string_view rest_;
  std::vector<Sym> expressions_;
};

}  // namespace

std::string plan_key(const Options& options) {
  Target machine = backend_of(options)->target();
  if (!machine.is_cuda()) return {};
  machine.device.index = 0;
  Writer writer;
  writer.put(configured(machine, options));
  return text("{}sm_{} with {} multiprocessors, build {}, target {:016x}", machine.real_gpu ? "" : "simulated ",
              machine.architecture, machine.processors, build_identity(), checksum(writer.finish()));
}

std::string write_plans(const Plans& plans) {
  Writer writer;
  writer.put(plans);
  return writer.finish();
}

Plans read_plans(std::string_view bytes) { return Reader(bytes).next<Plans>(); }

}  // namespace kiln::format
