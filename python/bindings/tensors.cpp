#include "tensors.h"

#include <dlpack/dlpack.h>

#include "runtime/backend.h"
#include "support/containers.h"
#include "support/error.h"

namespace kiln::python {
namespace {

// These references are never given back, so that nothing touches Python after it has shut down.
struct PyTorch {
  const DLPackExchangeAPI* api;
  nb::handle tensor_type;
  nb::handle increment_version;
} pytorch;

std::optional<DType> dtype_of(DLDataType type) {
  static constexpr std::pair<DLDataTypeCode, DType> kCodes[] = {
      {kDLFloat, DType::F32}, {kDLInt, DType::I64},   {kDLFloat, DType::F16}, {kDLBfloat, DType::BF16},
      {kDLInt, DType::I32},   {kDLBool, DType::Bool}, {kDLFloat, DType::F64}, {kDLUInt, DType::U8},
      {kDLInt, DType::I8},    {kDLInt, DType::I16}};
  for (const auto& [code, dtype] : kCodes) {
    if (type.code == code && type.bits == 8 * byte_size(dtype)) return dtype;
  }
  return std::nullopt;
}

void* start_of(const DLTensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

[[noreturn]] void refuse(nb::handle tensor, std::string_view name, const char* attribute) {
  fail(Fault::Input, "input {} has the {} {}, which no engine takes", name, attribute,
       nb::repr(tensor.attr(attribute)).c_str());
}

// DLPack drops the flag of a lazily negated view. Those are the imaginary parts of conjugates, so only a tensor
// whose elements are not adjacent pays for the question.
bool is_negated(nb::handle tensor, const TensorView& view) {
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.strides[axis] == 1 && view.shape[axis] > 1) return false;
  }
  return is_float(view.dtype) && nb::cast<bool>(tensor.attr("is_neg")());
}

void empty_cache() {
  const nb::gil_scoped_acquire locked;
  nb::module_::import_("torch.cuda").attr("empty_cache")();
}

}  // namespace

void connect_to_pytorch() {
  const nb::module_ torch = nb::module_::import_("torch");
  nb::object tensor_type = torch.attr("Tensor");
  const auto api = nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__"));
  pytorch = {static_cast<const DLPackExchangeAPI*>(api.data()), tensor_type.release(),
             nb::object(torch.attr("_C").attr("_increment_version")).release()};
  runtime::release_cached_memory = empty_cache;
  // Only the header is the same in every major version.
  if (const auto major = pytorch.api->header.version.major; major != DLPACK_MAJOR_VERSION) {
    fail(Fault::Environment, "this PyTorch speaks DLPack {}, and this Kiln speaks {}: it needs a newer Kiln", major,
         DLPACK_MAJOR_VERSION);
  }
}

TensorView view_of(nb::handle tensor, std::string_view name) {
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(pytorch.tensor_type.ptr())) == 0) {
    fail(Fault::Input, "input {} must be a tensor, and is a {}", name, nb::inst_name(tensor).c_str());
  }
  DLTensor borrowed;
  if (pytorch.api->dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) != 0) {
    const nb::python_error error;
    const std::string cause = nb::str(error.value()).c_str();
    fail(Fault::Input, "input {} is not a dense tensor in memory: {}", name, cause.substr(0, cause.find('\n')));
  }
  const std::optional<DType> dtype = dtype_of(borrowed.dtype);
  if (!dtype) refuse(tensor, name, "dtype");
  const bool on_gpu = borrowed.device.device_type == kDLCUDA;
  if (!on_gpu && borrowed.device.device_type != kDLCPU) refuse(tensor, name, "device");
  const auto rank = static_cast<size_t>(borrowed.ndim);
  const TensorView view{.data = start_of(borrowed),
                        .dtype = *dtype,
                        .device = on_gpu ? Device{Device::Kind::Cuda, borrowed.device.device_id} : Device{},
                        .shape = {borrowed.shape, rank},
                        .strides = {borrowed.strides, rank}};
  if (borrowed.data == nullptr && !contains(view.shape, 0)) {
    fail(Fault::Input, "input {}, a {}, has no memory of its own", name, nb::inst_name(tensor).c_str());
  }
  if (is_negated(tensor, view)) fail(Fault::Input, "input {} is a negated view: pass its resolve_neg()", name);
  return view;
}

void* data_of(nb::handle tensor) {
  DLTensor borrowed;
  if (pytorch.api->dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) != 0) throw nb::python_error();
  return start_of(borrowed);
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.kind == Device::Kind::Cuda && pytorch.api->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

void bump_versions(nb::handle tensors) { pytorch.increment_version(tensors); }

}  // namespace kiln::python
