#include "runtime/cuda/cudnn_graph.h"

#include "support/containers.h"
#include "support/error.h"

namespace kiln::runtime::cuda {
namespace {

bool is_refusal(cudnnStatus_t status) {
  const auto category = CUDNN_STATUS_CATEGORY(status);
  return category == CUDNN_STATUS_NOT_SUPPORTED || category == CUDNN_STATUS_BAD_PARAM;
}

}  // namespace

Cudnn::Cudnn() {
  if (const size_t version = cudnnGetCudartVersion(); version < 13000) {
    fail(Fault::Environment, "the CUDA target needs cuDNN for CUDA 13, but this one is for CUDA {}", version / 1000);
  }
  check(cudnnCreate(&handle));
}

void Cudnn::check(cudnnStatus_t status) const {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail(status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ? Fault::OutOfMemory : Fault::Environment,
       "cuDNN failed: {}", cudnnGetErrorString(status));
}

Descriptor::Descriptor(const Cudnn& cudnn, cudnnBackendDescriptorType_t type) : cudnn_(&cudnn) {
  cudnnBackendDescriptor_t made = nullptr;
  cudnn.check(cudnn.cudnnBackendCreateDescriptor(type, &made));
  handle_.reset(made, cudnn.cudnnBackendDestroyDescriptor);
}

void Descriptor::note(cudnnStatus_t status) {
  usable_ = status == CUDNN_STATUS_SUCCESS;
  if (!is_refusal(status)) cudnn_->check(status);
}

Descriptor& Descriptor::set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t count,
                                  const void* values) {
  if (usable_) note(cudnn_->cudnnBackendSetAttribute(get(), name, type, static_cast<int64_t>(count), values));
  return *this;
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, std::span<const int64_t> values) {
  return set_array(name, CUDNN_TYPE_INT64, values.size(), values.data());
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& parts) {
  for (const Descriptor& part : parts) {
    usable_ &= part.usable_;
    kept_ = concatenated(std::move(kept_), part.kept_);
    kept_.push_back(part.handle_);
  }
  const auto handles = mapped(parts, [](const Descriptor& part) { return part.get(); });
  return set_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.size(), static_cast<const void*>(handles.data()));
}

Descriptor& Descriptor::finalize() {
  if (usable_) note(cudnn_->cudnnBackendFinalize(get()));
  return *this;
}

size_t Descriptor::read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t most,
                        void* values) const {
  if (!usable_) return 0;
  int64_t count = 0;
  const cudnnStatus_t status =
      cudnn_->cudnnBackendGetAttribute(get(), name, type, static_cast<int64_t>(most), &count, values);
  if (is_refusal(status)) return 0;
  cudnn_->check(status);
  return values == nullptr ? count : std::min<size_t>(count, most);
}

std::vector<Descriptor> Descriptor::parts(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type) const {
  // Only a list of configurations has a length to ask for.
  const size_t most =
      type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR ? read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr) : 1;
  std::vector<Descriptor> found;
  if (most == 0) return found;
  for (size_t i = 0; i < most; ++i) found.emplace_back(*cudnn_, type).kept_ = concatenated(kept_, {handle_});
  auto handles = mapped(found, [](const Descriptor& part) { return part.get(); });
  return slice_of(found, 0, read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, static_cast<void*>(handles.data())));
}

}  // namespace kiln::runtime::cuda
