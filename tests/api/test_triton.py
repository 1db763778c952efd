"""A Triton operator has no converter, and runs in PyTorch between engines."""

import pytest
import torch

import torch_kiln
from harness import assert_same

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.gpu


@triton.jit
def doubling(source, result):
    at = tl.program_id(0)
    tl.store(result + at, tl.load(source + at) * 2)


@torch.library.triton_op("triton_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    torch.library.wrap_triton(doubling)[(x.numel(),)](x, result)
    return result


def model(x):
    return doubled(x + 1).sin()


def test_it_stays_in_pytorch():
    x = torch.randn(6, device="cuda")
    compiled = torch_kiln.compile(model, inputs=[x])
    assert compiled.describe()["fallback"] == ["triton_test.doubled.default"]
    for each in (compiled, torch.compile(model, backend="kiln")):
        assert_same(each(x), ((x + 1) * 2).sin())
