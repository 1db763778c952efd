#include "format/model_file.h"

#include <deque>

#include "format/json.h"
#include "format/network_text.h"
#include "format/plan_bytes.h"
#include "support/build.h"

namespace kiln::format {
namespace {

std::string network_name(int engine) { return text("kiln/network/{}", engine); }
std::string plans_name(int engine) { return text("kiln/plans/{}", engine); }

// The options that a file keeps: those that steer how a network is built and run, and that name nothing on the machine.
template <class Settings, class Visit>
void visit_saved_options(Settings& options, const Visit& visit) {
  visit("matmul_tf32", options.matmul_tf32);
  visit("convolution_tf32", options.convolution_tf32);
  visit("defer_input_checks", options.defer_input_checks);
  visit("gpu_architecture", options.gpu_architecture);
  visit("optimization_level", options.optimization_level);
  visit("workspace_size", options.workspace_size);
  visit("disabled_passes", options.disabled_passes);
}

template <class Work>
auto deferred(Work work) {
  return std::async(std::launch::deferred, std::move(work)).share();
}

}  // namespace

Recipe recipe_of(const std::shared_ptr<const Network>& network, const Options& options) {
  return {options, deferred([network] { return write_network(*network); }),
          deferred([network, options] { return compile(*network, options); }), custom_kernel_sources(*network)};
}

void write_model(const Sink& sink, const std::string& model, std::span<const Recipe> engines,
                 std::map<std::string, TensorView> tensors) {
  const Options& options = engines.front().options;
  Json settings{{"device", options.device.kind == Device::Kind::Cuda ? "cuda" : "cpu"}};
  visit_saved_options(options, [&](const char* name, const auto& value) { settings[name] = value; });
  const std::string key = plan_key(options);

  struct Blob {
    std::string bytes;
    int64_t size = std::ssize(bytes);
    int64_t stride = 1;
  };
  std::deque<Blob> blobs;
  const auto add = [&](const std::string& name, std::string bytes) {
    Blob& blob = blobs.emplace_back(Blob{std::move(bytes)});
    const TensorView view{blob.bytes.data(), DType::U8, {}, {&blob.size, 1}, {&blob.stride, 1}};
    if (!tensors.emplace(name, view).second) fail(Fault::File, "a file cannot hold a tensor named {}", name);
  };
  for (int i = 0; i < std::ssize(engines); ++i) {
    add(network_name(i), engines[i].network.get());
    if (!key.empty()) add(plans_name(i), write_plans(engines[i].plans.get()));
  }
  write_container(
      sink,
      {{"written_by", std::string(version())}, {"model", model}, {"settings", to_text(settings)}, {"built_for", key}},
      tensors);
}

ModelFile::ModelFile(Source source) : container_(std::move(source)) {
  blaming(container_.name(), "header", [&] {
    parse_json(model());
    const Json settings = parse_json(container_.metadata("settings"));
    if (settings.at("device") == "cuda") options_.device.kind = Device::Kind::Cuda;
    visit_saved_options(options_, [&](const char* name, auto& value) { value = settings.value(name, value); });
  });
}

void ModelFile::read() { tensors_ = container_.read_tensors(); }

const OwnedTensor& ModelFile::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail(Fault::File, "{} is corrupt: it lacks the tensor {:?}", container_.name(), name);
  return found->second;
}

Recipe ModelFile::engine(int index, Options options, bool trust_binaries,
                         const std::vector<std::string>& kernel_sources) const {
  // The file may have asked for the kernels of a GPU that is newer than this one.
  if (options.gpu_architecture == options_.gpu_architecture) {
    options.gpu_architecture = std::min(options.gpu_architecture, backend_of(options)->target().architecture);
  }
  const std::string key = plan_key(options);
  const bool reuses = trust_binaries && !key.empty() && key == container_.metadata("built_for");
  const auto network = deferred([bytes = std::string(bytes_of(tensor(network_name(index)).view()))] { return bytes; });
  const std::string saved_plans(reuses ? bytes_of(tensor(plans_name(index)).view()) : "");
  const auto plans = [=, file = container_.name()] {
    if (reuses) return blaming(file, "plans", [&] { return read_plans(saved_plans); });
    return compile(blaming(file, "network", [&] { return read_network(network.get(), kernel_sources); }), options);
  };
  return {options, network, deferred(plans), kernel_sources};
}

}  // namespace kiln::format
