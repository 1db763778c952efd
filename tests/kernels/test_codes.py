"""Products of 8-bit codes, at sizes that reach each kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from harness import CPU


def coded(x, scale):
    codes = (x.float() * (1 / scale)).round().clamp(-127, 127).to(torch.int8)
    return (codes.float() * scale).to(x.dtype)


class Coded(nn.Module):
    """Scales that are powers of two keep the decoded values exact, so only the sums round."""

    def __init__(self, function, shape, activations):
        super().__init__()
        self.function, self.activations = function, activations
        self.weight, self.bias = nn.Buffer(torch.randn(shape) / 16), nn.Buffer(torch.randn(shape[0]))
        self.scale = nn.Buffer(2.0 ** torch.randint(-9, -7, (shape[0], *[1] * (len(shape) - 1))))

    def forward(self, x):
        x = coded(x, 1 / 32) if self.activations else x
        return self.function(x, coded(self.weight, self.scale.float()), self.bias).relu()


def reads_codes(compiled):
    return any(
        "using ElementB = i8" in source or "s32.s8.s8" in source for _, source in compiled._engines[0].kernel_sources()
    )


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(("columns", "depth", "dtype"), [(192, 272, torch.half), (203, 100, torch.bfloat16)])
def test_linear_layers(target, activations, columns, depth, dtype):
    rows = [5, 1, 70] + [300, 9000] * (target.device == "cuda")
    runs = [(torch.randn(count, depth).to(dtype),) for count in rows]
    model = Coded(F.linear, (columns, depth), activations).to(dtype)
    compiled = target.check(model, *runs, dynamic_shapes=({0: Dim.DYNAMIC},), separate_buffers=True)
    assert reads_codes(compiled) == (target != CPU)


@pytest.mark.parametrize("activations", [False, True])
def test_one_row_reads_the_codes_on_every_target(target, activations):
    compiled = target.check(Coded(F.linear, (24, 512), activations), (torch.randn(1, 512),))
    assert any("(i8*)args" in source for _, source in compiled._engines[0].kernel_sources())


@pytest.mark.parametrize("channels", [3, 128])
def test_convolutions(target, channels):
    def convolve(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=2, padding=1)

    runs = [(torch.randn(batch, channels, 9, 11).half(),) for batch in (2, 700 if target.device == "cuda" else 1)]
    model = Coded(convolve, (40, channels, 3, 3), activations=True).half()
    compiled = target.check(model, *runs, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert reads_codes(compiled) == (target != CPU)


def test_sibling_projections_of_codes_are_one_product(target):
    class Projections(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(16, 32) / 16 for _ in range(3))

        def forward(self, x):
            x = coded(x, 1 / 32)
            return [F.linear(x, coded(weight, 2.0 ** -(7 + i))).amax(1) for i, weight in enumerate(self.weights)]

    compiled = target.check(Projections().half(), (torch.randn(5, 32).half(),))
    assert sum(name.startswith("linear") for name in compiled._engines[0].step_names()) == 1
    assert reads_codes(compiled) == (target != CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_picking_few_results_of_a_product_of_unscaled_codes(target, dtype):
    class Picked(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Buffer(torch.randint(-9, 9, (24, 64), dtype=torch.int8))

        def forward(self, x):
            rows, columns = torch.tril_indices(24, 24, -12, device=x.device)
            return F.linear(x.to(dtype), self.weight.to(dtype))[:, rows, columns]

    target.check(Picked(), (torch.randint(-9, 9, (3, 24, 64), dtype=torch.int8),))
