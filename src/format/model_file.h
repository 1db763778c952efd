// A .kiln file: a description of the model, its tensors, and what each of its engines is made of.
#pragma once

#include <future>

#include "compile/compile.h"
#include "format/container.h"

namespace kiln::format {

// An engine, but for its weights. Each part is worked out when it is first asked for.
struct Recipe {
  Options options;
  std::shared_future<std::string> network;  // As a file holds it.
  std::shared_future<Plans> plans;
  std::vector<std::string> kernel_sources;  // Those of custom kernels, which a file does not hold.
};

Recipe recipe_of(const std::shared_ptr<const Network>& network, const Options& options);

// `model` is JSON that refers to the engines by their positions, and to the tensors by their names. The engines, of
// which there is at least one, share their options.
void write_model(const Sink& sink, const std::string& model, std::span<const Recipe> engines,
                 std::map<std::string, TensorView> tensors);

class ModelFile {
 public:
  // Reads the header alone, and needs no device.
  explicit ModelFile(Source source);

  const Container& container() const { return container_; }
  // JSON that is safe to walk.
  const std::string& model() const { return container_.metadata("model"); }
  // What the model was compiled with.
  const Options& options() const { return options_; }

  // Reads and checks the rest of the file. The calls below need it.
  void read();
  const OwnedTensor& tensor(const std::string& name) const;
  // The file's binaries serve if they are trusted, and were made by this build for this kind of GPU.
  Recipe engine(int index, Options options, bool trust_binaries, const std::vector<std::string>& kernel_sources) const;

 private:
  Container container_;
  Options options_;
  std::map<std::string, OwnedTensor> tensors_;
};

}  // namespace kiln::format
