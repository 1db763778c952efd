"""Calls into cuBLASLt and cuDNN, which the simulator cannot stand in for."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln
from harness import Target, assert_same

pytestmark = pytest.mark.gpu
GPU = Target("cuda")
# On Hopper, and wherever the tuner finds them quicker, Kiln's own kernels take the products.
OLDER_GPU = {"gpu_architecture": 86, "optimization_level": 2}


class Block(nn.Module):
    """The layer between two kernels of Kiln's, so that it is part of a graph."""

    def __init__(self, layer, residual=False, relu=False):
        super().__init__()
        self.layer, self.residual, self.relu = layer, residual, relu

    def forward(self, x):
        x = x.cumsum(-1).sin()
        y = self.layer(x) + x if self.residual else self.layer(x)
        return (y.relu() if self.relu else y).cumsum(0) / x.shape[0]


def check(library, model, shape, batches, dtype, **settings):
    model = model.to(dtype)
    runs = [
        torch.randint(-1, 2, (batch, *shape)).to(dtype) for batch in batches for _ in range(3)
    ]  # Direct, captured, replayed.
    compiled = GPU.compile(model, runs[:1], dynamic_shapes=[{0: Dim.DYNAMIC}], **OLDER_GPU, **settings)
    exact = copy.deepcopy(model).double().cuda()
    for x in GPU.place(runs):
        with torch.no_grad():
            assert_same(compiled(x), exact(x.double()).to(dtype))
    assert any(library in name for name, _ in compiled.profile(runs[0].cuda()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("bias", "residual", "relu"), [(False, False, False), (True, False, True), (True, True, True)])
def test_matrix_products(dtype, bias, residual, relu):
    check("cuBLASLt", Block(nn.Linear(1024, 1024, bias), residual, relu), [1024], [8192, 8000, 3, 8192], dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("bias", "residual", "relu"), [(False, False, False), (True, False, False), (True, False, True), (True, True, True)]
)
def test_convolutions(dtype, bias, residual, relu):
    layer = nn.Conv2d(256, 256, 3, padding=1, bias=bias)
    check("cuDNN", Block(layer, residual, relu), [256, 14, 14], [64, 61, 1, 64], dtype)


def test_a_chain_of_convolutions_returns_to_an_earlier_size():
    """The kernels' cluster shapes and the workspace differ between the sizes."""
    windows = [(256, 512, 1), (512, 512, 3, 2, 1), (512, 2048, 1), (2048, 512, 1), (512, 512, 3, 1, 1)]
    chain = nn.Sequential(*(layer for window in windows for layer in (nn.Conv2d(*window), nn.ReLU())))
    check("cuDNN", Block(chain), [256, 14, 14], [64, 24, 64, 3, 128, 64], torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_what_a_convolutions_output_held_does_not_matter(dtype):
    """With no residual, cuDNN is given the output in its place, which here holds NaN."""
    check("cuDNN", Block(nn.Conv2d(256, 256, 3)), [256, 16, 16], [64, 2], dtype, separate_buffers=True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(8, 12, 3, stride=2, dilation=2), [8, 33]),
        (nn.Conv2d(8, 16, (3, 2), padding=(2, 0), groups=2), [8, 9, 7]),
        (nn.Conv3d(4, 8, 2), [4, 5, 6, 7]),
    ],
)
def test_other_windows(layer, shape):
    runs = [(torch.randn(batch, *shape),) for batch in (3, 1, 0, 7)]
    GPU.check(layer, *runs, dynamic_shapes=[{0: Dim.DYNAMIC}])


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
def test_products_of_inputs_in_either_layout(transposed):
    def product(a, b):
        return (a.mT if transposed[0] else a) @ (b.mT if transposed[1] else b)

    def operands(batch, m, k, n):
        return torch.randn(batch, *(k, m) if transposed[0] else (m, k)), torch.randn(
            batch, *(n, k) if transposed[1] else (k, n)
        )

    sizes = [(3, 64, 32, 16), (1, 7, 5, 3), (2, 1, 9, 1), (2, 4, 0, 6), (2, 0, 3, 3), (3, 64, 32, 16)]
    GPU.check(product, *(operands(*size) for size in sizes), dynamic_shapes=[[Dim.DYNAMIC] * 3] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(1024, 1024), [8192, 1024]), (nn.Conv2d(256, 256, 3), [64, 256, 16, 16])]
)
def test_a_fused_relu_keeps_nan(layer, shape, dtype):
    model = nn.Sequential(copy.deepcopy(layer), nn.ReLU()).to(dtype)
    x = torch.randn(shape, dtype=dtype)
    x[0] = torch.nan
    result = GPU.compile(model, [x], **OLDER_GPU)(x.cuda())
    assert result[0].isnan().all()
    assert not result[1:].isnan().any()


def test_a_live_weight_that_moves_is_followed():
    from torch_kiln._backend import kiln_backend

    torch._dynamo.reset()
    model, x = Block(nn.Linear(64, 64)).cuda().requires_grad_(False), torch.randn(8, 64, device="cuda")
    compiled = torch.compile(model, backend=kiln_backend)
    retired = []
    for _ in range(3):
        assert_same(compiled(x), model(x))
        retired.append(model.layer.weight.data)
        model.layer.weight.data = torch.randn(64, 64, device="cuda") / 8


def test_tf32_is_used_only_when_asked(request):
    a, b = torch.full((256, 256), 1 + 2**-16, device="cuda"), torch.eye(256, device="cuda")
    program = GPU.export(lambda a, b: a @ b, (a, b))
    assert torch.equal(torch_kiln.dynamo.compile(program)(a, b), a)
    request.getfixturevalue("matmul_tf32")
    assert torch.equal(torch_kiln.dynamo.compile(program)(a, b), torch.ones_like(a))
