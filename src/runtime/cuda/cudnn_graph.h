// cuDNN's graph interface, loaded on first use.
#pragma once

#include <cudnn_graph.h>

#include <span>

#include "runtime/shared_library.h"

namespace kiln::runtime::cuda {

struct Cudnn {
  SharedLibrary library = SharedLibrary::require("nvidia/cudnn/lib", "libcudnn.so.9",
                                                 "the CUDA target needs cuDNN 9: install a PyTorch built for CUDA 13");
  KILN_IMPORT(cudnnCreate);
  KILN_IMPORT(cudnnSetStream);
  KILN_IMPORT(cudnnGetCudartVersion);
  KILN_IMPORT(cudnnGetErrorString);
  KILN_IMPORT(cudnnBackendCreateDescriptor);
  KILN_IMPORT(cudnnBackendDestroyDescriptor);
  KILN_IMPORT(cudnnBackendSetAttribute);
  KILN_IMPORT(cudnnBackendGetAttribute);
  KILN_IMPORT(cudnnBackendFinalize);
  KILN_IMPORT(cudnnBackendExecute);
  cudnnHandle_t handle = nullptr;

  Cudnn();
  void check(cudnnStatus_t status) const;
};

// A backend descriptor. It keeps alive the descriptors that it was given.
class Descriptor {
 public:
  Descriptor(const Cudnn& cudnn, cudnnBackendDescriptorType_t type);
  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T& value) {
    return set_array(name, type, 1, static_cast<const void*>(&value));
  }
  Descriptor& set(cudnnBackendAttributeName_t name, std::span<const int64_t> values);
  Descriptor& set(cudnnBackendAttributeName_t name, int64_t value) { return set(name, CUDNN_TYPE_INT64, value); }
  Descriptor& set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& parts);
  Descriptor& set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t count,
                        const void* values);
  // A descriptor that cuDNN refuses stays unusable, as does any that is given it.
  Descriptor& finalize();
  bool usable() const { return usable_; }

  template <class T>
  std::vector<T> values(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t most) const {
    std::vector<T> found(most);
    found.resize(read(name, type, most, found.data()));
    return found;
  }
  std::vector<Descriptor> parts(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type) const;

 private:
  size_t read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t most, void* values) const;
  void note(cudnnStatus_t status);

  const Cudnn* cudnn_;
  std::vector<std::shared_ptr<void>> kept_;
  std::shared_ptr<void> handle_;
  bool usable_ = true;
};

}  // namespace kiln::runtime::cuda
