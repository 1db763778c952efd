"""Quantization on request, and graphs that already hold quantizing operators."""

import copy

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kiln
from harness import CPU, assert_same
from torch_kiln._precision.quantization import round_to_8_bits

decomposed = torch.ops.quantized_decomposed
ROWS = ({0: Dim.DYNAMIC},)
INT8 = (-127, 127, torch.int8)


def multiplies_codes(compiled):
    """Whether the engine's weights stay at one byte each, which they do for a single row on every target."""
    sources = [source for _, source in compiled._engines[0].kernel_sources()]
    return any("(i8*)args" in source or "(u8*)args" in source for source in sources)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("inputs", ["exact", "measured", "calibrated"])
def test_layers_compute_with_rounded_operands(target, kind, inputs):
    is_float8, layer = kind == "fp8", nn.Linear(64, 48).half()
    batches = [torch.randn(5, 64).half(), torch.randn(3, 64).half()]
    largest = float(torch.cat(batches).abs().max()) * (1 + is_float8) if inputs == "calibrated" else None

    def expected(x):
        x = x if inputs == "exact" else round_to_8_bits(x.float(), is_float8, [-1], largest)
        weight = round_to_8_bits(layer.weight.float(), is_float8, [1], None)
        return F.linear(x.float(), weight, layer.bias.float()).half()

    settings = {"quantize_activations": inputs != "exact", "calibration_dataloader": batches if largest else None}
    compiled = target.compile(layer, batches[:1], None, ROWS, quantize=kind, **settings)
    rows = [1, 70] + [3000] * (target.device == "cuda")
    target.compare(compiled, expected, [(3 * torch.randn(n, 64).half(),) for n in rows])


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_convolutions(target, kind):
    layer, x = nn.Conv2d(32, 40, 3, padding=1), torch.randn(2, 32, 6, 5)

    def expected(x):
        return F.conv2d(
            *(round_to_8_bits(each, kind == "fp8", [1, 2, 3], None) for each in (x, layer.weight)),
            layer.bias,
            padding=1,
        )

    target.compare(target.compile(layer, (x,), quantize=kind, quantize_activations=True), expected, [(x,)])


def test_one_outlier_does_not_set_the_scale_of_every_row():
    layer, x = nn.Linear(64, 16), torch.randn(20, 64)
    x[0, 0] = 500
    compiled = CPU.compile(layer, (x,), quantize="int8", quantize_activations=True, calibration_dataloader=[x])
    assert_same(compiled(x)[1:], layer(x)[1:].detach(), tolerance=0.03)


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))


def test_shallow_and_excluded_layers_stay_and_the_rest_mixes_with_half():
    model, x = mlp(), torch.randn(1, 8)
    settings = {"enable_autocast": True, "quantize_excluded_nodes": ["^2$"], "calibration_dataloader": iter([x])}
    compiled = CPU.check(model, (x,), tolerance=0.01, quantize=torch.int8, quantize_activations=True, **settings)
    assert str(compiled._networks[0]).count(": int8[") == 2
    assert multiplies_codes(compiled)


def test_a_saved_model_refits_to_other_weights(tmp_path):
    model, other, x = mlp(), mlp(), torch.randn(1, 8)
    torch_kiln.save(CPU.compile(model, (x,), quantize="fp8"), tmp_path / "model.kiln")
    refitted = torch_kiln.dynamo.refit_module_weights(torch_kiln.load(tmp_path / "model.kiln"), CPU.export(other, (x,)))
    assert multiplies_codes(refitted)
    assert_same(refitted(x), CPU.compile(other, (x,), quantize="fp8")(x))


def test_the_backend_quantizes_only_immutable_weights():
    model, x = mlp(), torch.randn(1, 8)
    options = {**CPU.settings, "quantize": "fp8"}
    torch._dynamo.reset()
    with pytest.warns(UserWarning, match="immutable_weights"):
        assert_same(torch.compile(model, backend="kiln", options=options)(x), model(x).detach())
    result = torch.compile(model, backend="kiln", options=options | {"immutable_weights": True})(x)
    assert_same(result, CPU.compile(model, (x,), quantize="fp8")(x))


@pytest.mark.parametrize("settings", [{"quantize": "int4"}, {"quantize_activations": True}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(torch_kiln.InputError, match='"int8" or'):
        CPU.compile(mlp(), (torch.ones(1, 8),), **settings)


def test_pytorchs_operators(target):
    def model(x, scales, points):
        each_token = (scales[:5, None], points[:5, None].float())
        calls = [
            (decomposed.quantize_per_tensor, decomposed.dequantize_per_tensor, (0.03, 7, 0, 255, torch.uint8), ()),
            (decomposed.quantize_per_channel, decomposed.dequantize_per_channel, (scales, points, 1, *INT8), ()),
            (decomposed.quantize_per_token, decomposed.dequantize_per_token, (*each_token, *INT8), (torch.float32,)),
            (
                decomposed.quantize_per_tensor.tensor,
                decomposed.dequantize_per_tensor.tensor,
                (scales[0], points[0], *INT8),
                (),
            ),
        ]
        return [(codes := to(x, *how), back(codes, *how, *more)) for to, back, how, more in calls]

    target.check(model, (3 * torch.randn(5, 9), torch.rand(9) / 20 + 0.01, torch.randint(-9, 9, (9,))))


class Quantized(nn.Linear):
    """A layer as PyTorch's quantization flows leave it."""

    def __init__(self, fake):
        super().__init__(32, 16)
        self.fake = fake
        self.scales = nn.Buffer(self.weight.detach().abs().amax(1) / 127)
        self.points = nn.Buffer(torch.zeros(16, dtype=torch.int32))
        self.codes = nn.Buffer(decomposed.quantize_per_channel(self.weight, self.scales, self.points, 0, *INT8))

    def forward(self, x):
        if self.fake:
            weight = torch.fake_quantize_per_channel_affine(self.weight, self.scales, self.points, 0, -127, 127)
            return F.linear(torch.fake_quantize_per_tensor_affine(x, 0.03, 0, -128, 127), weight, self.bias)
        x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, 0.03, 0, *INT8), 0.03, 0, *INT8)
        return F.linear(x, decomposed.dequantize_per_channel(self.codes, self.scales, self.points, 0, *INT8), self.bias)


@pytest.mark.parametrize("fake", [False, True])
def test_quantized_graphs_use_the_same_kernels(target, fake):
    model, x = Quantized(fake), torch.randn(1, 32)
    compiled = target.check(model, (x,))
    assert multiplies_codes(compiled)
    shifted = copy.deepcopy(model)
    shifted.points += 3
    target.check(shifted, (x,))
    with pytest.raises(torch_kiln.Error, match="built for zeros in points"):
        torch_kiln.dynamo.refit_module_weights(compiled, target.export(shifted, (x,)))


@pytest.fixture(scope="module")
def modelopt():
    """Declares the operator as ModelOpt does, with what its formats mean for a definition."""

    def rounded(x, amax, bits, exponent, unsigned, narrow):
        if exponent:
            return (x * (448 / amax)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * amax / 448
        top = 2 ** (bits - 1 + unsigned) - 1
        return (x * (top / amax)).round().clamp(0 if unsigned else -top - (not narrow), top) * amax / top

    with torch.library._scoped_library("tensorrt", "FRAGMENT") as library:
        library.define(
            "quantize_op(Tensor input, Tensor amax, int num_bits, int exponent_bits, bool unsigned, bool narrow_range)"
            " -> Tensor"
        )
        library.impl("quantize_op", rounded, "CompositeExplicitAutograd")
        yield torch.ops.tensorrt.quantize_op


@pytest.mark.parametrize("form", [(8, 0, False, False), (8, 4, False, False), (4, 0, False, True), (8, 0, True, False)])
def test_modelopts_operator(target, modelopt, form):
    class Layer(nn.Linear):
        def forward(self, x):
            weight = modelopt(self.weight, self.weight.abs().amax(1, keepdim=True), *form)
            return F.linear(modelopt(x, x.new_full((), 2), *form), weight, self.bias)

    assert multiplies_codes(target.check(Layer(32, 16), (torch.randn(1, 32),))) != form[2]
