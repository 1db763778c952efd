// Calls into cuBLASLt and cuDNN.
#pragma once

#include <map>
#include <mutex>

#include "runtime/cuda/gpu.h"
#include "runtime/program.h"

namespace kiln::runtime::cuda {

// A library's choice of algorithm for one problem. It serves any addresses of the problem's alignment.
class LibraryCall {
 public:
  virtual ~LibraryCall() = default;
  virtual int64_t workspace_bytes() const = 0;
  virtual void run(const Launch& launch, const Frame& frame, std::byte* workspace, CUstream stream) const = 0;
};
using PreparedCall = std::shared_ptr<const LibraryCall>;

// Null when the library has nothing for the problem.
PreparedCall prepare(const Gpu& gpu, const plan::MatmulCall& call, const Frame& frame);
PreparedCall prepare(const Gpu& gpu, const plan::ConvolutionCall& call, const Frame& frame);

inline int64_t workspace_limit(int64_t asked, int64_t most) { return asked == 0 ? most : std::min(asked, most); }

// What can be promised of the address for these sizes, wherever its storage lies.
inline int64_t alignment_of(const plan::Pointer& pointer, const Frame& frame) {
  const int64_t bits = frame(pointer.byte_offset) | plan::kAlignment;
  return bits & -bits;
}

// One library on one GPU, shared by all engines, with its answers so far.
template <class Library, class Problem>
PreparedCall prepare_once(const Gpu& gpu, const Problem& problem) {
  constexpr size_t kMaxProblems = 4096;
  struct Known {
    std::unique_ptr<Library> library;
    std::map<Problem, PreparedCall> answers;
  };
  static std::mutex mutex;
  // Never destroyed, since the driver may be gone before static objects are.
  static auto& by_gpu = *new std::map<const Gpu*, Known>;

  const std::scoped_lock lock(mutex);
  auto& [library, answers] = by_gpu[&gpu];
  if (const auto found = answers.find(problem); found != answers.end()) return found->second;
  if (!library) library = std::make_unique<Library>();
  if (answers.size() == kMaxProblems) answers.clear();
  return answers.emplace(problem, library->prepare(problem)).first->second;
}

}  // namespace kiln::runtime::cuda
