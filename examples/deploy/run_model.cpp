// Runs a .kiln file on its own memory and stream, and prints how long loading and calling took.
//
//   run_model MODEL FOLDER [CALLS]
//
// It reads FOLDER/input0, input1 and so on, and writes FOLDER/output0 and so on after the last call. Each is a line of
// sizes, a line of strides, and then the bytes of a dense tensor.
#include <kiln/model.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <numeric>
#include <sstream>

#include "device.h"

namespace {

using Numbers = std::vector<int64_t>;

Numbers read_line(std::istream& file) {
  std::string line;
  std::getline(file, line);
  std::istringstream words(line);
  return {std::istream_iterator<int64_t>(words), {}};
}

size_t bytes_in(std::span<const int64_t> shape, kiln::DType type) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) * kiln::element_bytes(type);
}

void write_tensor(const std::string& path, const kiln::TensorView& tensor, Device& device) {
  std::ofstream file(path, std::ios::binary);
  for (const auto numbers : {tensor.shape, tensor.strides}) {
    std::ranges::copy(numbers, std::ostream_iterator<int64_t>(file, " "));
    file << '\n';
  }
  std::string bytes(bytes_in(tensor.shape, tensor.dtype), '\0');
  device.copy(bytes.data(), tensor.data, bytes.size());
  if (!(file << bytes).flush()) throw std::runtime_error("cannot write " + path);
}

double seconds_for(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void run(const std::string& path, const std::string& folder, int calls) {
  Device::start();
  std::optional<kiln::Model> model;
  std::cout << "load_seconds " << seconds_for([&] { model = kiln::Model::load(path); }) << '\n';
  kiln::Model::Context context = model->create_context();
  Device device(model->device());

  std::vector<kiln::TensorView> inputs;
  std::vector<std::pair<Numbers, Numbers>> layouts(model->inputs().size());
  for (const kiln::TensorSpec& input : model->inputs()) {
    const std::string name = folder + "/input" + std::to_string(inputs.size());
    std::ifstream file(name, std::ios::binary);
    const auto& [shape, strides] = layouts[inputs.size()] = {read_line(file), read_line(file)};
    const std::string bytes{std::istreambuf_iterator(file), {}};
    if (bytes.size() != bytes_in(shape, input.dtype)) throw std::runtime_error(name + " must hold " + input.name);
    inputs.push_back({device.allocate(bytes.size()), input.dtype, model->device(), shape, strides});
    device.copy(inputs.back().data, bytes.data(), bytes.size());
  }

  // The first call asks for the memory of each output, and the others are given it.
  std::vector<kiln::OutputBuffer> buffers(model->outputs().size());
  const auto allocate = [&](int output, std::span<const int64_t> /*shape*/, size_t bytes) {
    return (buffers.at(output) = {device.allocate(bytes), bytes}).data;
  };
  std::span<const kiln::TensorView> outputs = context.run(inputs, allocate, device.stream());
  std::vector<double> times(std::max(calls - 1, 0));
  for (double& time : times) {
    time = seconds_for([&] {
      outputs = context.run(inputs, buffers, device.stream());
      device.wait();
    });
  }
  context.check_errors();
  std::ranges::sort(times);
  if (!times.empty()) std::cout << "call_seconds " << times[times.size() / 2] << '\n';
  for (size_t i = 0; i < outputs.size(); ++i) write_tensor(folder + "/output" + std::to_string(i), outputs[i], device);
}

}  // namespace

int main(int count, char** words) try {
  if (count != 3 && count != 4) throw std::runtime_error("usage: run_model MODEL FOLDER [CALLS]");
  run(words[1], words[2], count == 4 ? std::stoi(words[3]) : 1);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
