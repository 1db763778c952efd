// Builds relu(x @ w) for any number of rows, compiles it for the CPU, and runs it.
#include <kiln/network.h>

#include <array>
#include <iostream>

int main() try {
  using kiln::DType;
  kiln::Builder net;
  const kiln::Sym rows = kiln::Sym::size("rows", {1, 1024}, /*hint=*/8);
  const kiln::Value x = net.input({"x", {DType::F32, {rows, 2}}});
  const kiln::Value w = net.weight({"w", {DType::F32, {2, 2}}});
  net.output("y", net.map(kiln::ScalarOp::Max, {net.matmul(x, w), net.literal(0.0, DType::F32)}));

  std::array<float, 4> weight{1, -1, 2, 1};
  const std::array<int64_t, 2> square{2, 2};
  const std::array<int64_t, 2> strides{2, 1};
  const kiln::TensorView weights[] = {{weight.data(), DType::F32, {}, square, strides}};
  const kiln::Model model = kiln::compile(net.finish(), weights);

  std::array<float, 6> input{1, 0, 0, 1, 1, 3};
  std::array<float, 6> output{};
  const std::array<int64_t, 2> shape{3, 2};
  const kiln::TensorView inputs[] = {{input.data(), DType::F32, model.device(), shape, strides}};
  const kiln::OutputBuffer outputs[] = {{output.data(), sizeof(output)}};
  model.create_context().run(inputs, outputs);
  for (const float value : output) std::cout << value << ' ';
  std::cout << '\n';
} catch (const kiln::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
