"""Convolutions whose groups are narrow enough for a kernel of their own."""

import pytest
import torch
from precise import check
from torch import nn
from torch.export import Dim

from harness import CPU, Target

D = Dim.DYNAMIC

# The channels in and out, the groups, and the window.
LAYERS = {
    "2 wide": (24, 24, 12, {"kernel_size": 3, "padding": 1}),
    "4 wide": (72, 72, 18, {"kernel_size": 3, "padding": 1}),
    "8 wide, strided": (80, 80, 10, {"kernel_size": 3, "padding": 1, "stride": 2}),
    "16 to 8, uneven": (48, 24, 3, {"kernel_size": (2, 3), "padding": (2, 0), "stride": (2, 1), "dilation": (1, 2)}),
    "8 to 24": (24, 72, 3, {"kernel_size": 3}),
}


def enough_images(target):
    """With fewer, the general kernels run."""
    return 48 if target.device == "cuda" else 2


def assert_own_kernel(target, compiled):
    names = [name for name, _ in compiled._engines[0].kernel_sources()]
    assert target == CPU or any("grouped_convolution" in name for name in names)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("name", LAYERS)
def test_any_size(target, name, dtype):
    inward, outward, groups, window = LAYERS[name]
    model = nn.Sequential(nn.Conv2d(inward, outward, groups=groups, **window), nn.ReLU())
    many = enough_images(target)
    sizes = (many, 10, 19), (1, 6, 7), (many, 6, 7), (many + 1, 17, 8)
    runs = [(torch.randn(batch, inward, *image),) for batch, *image in sizes]
    assert_own_kernel(target, check(target, model, runs, dtype, ({0: D, 2: D, 3: D},)))


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("width", [2, 4, 8])
def test_a_nan_or_an_infinite_weight_stays_in_its_group(target, width, dtype):
    model = nn.Conv2d(4 * width, 4 * width, 3, groups=4).to(dtype)
    model.weight.data[2 * width, 0, 2, 2] = torch.inf
    x = torch.randn(enough_images(target), 4 * width, 9, 9, dtype=dtype)
    x[0, width, 4, 4], x[0, 0, 8, 8] = torch.nan, torch.inf
    assert_own_kernel(target, target.check(model, (x,)))


def test_weights_that_are_inputs_and_a_residual(target):
    def model(x, weight):
        return nn.functional.conv2d(x[1:], weight, padding=1, groups=4) + x[:-1]

    x = torch.randn(enough_images(target) + 1, 32, 9, 11).contiguous(memory_format=torch.channels_last)
    assert_own_kernel(target, check(target, model, [(x, torch.randn(32, 8, 3, 3))], torch.bfloat16))


def test_one_small_image_goes_to_the_general_kernels(target):
    compiled = check(target, nn.Conv2d(32, 32, 3, padding=1, groups=4), [(torch.randn(1, 32, 7, 7),)], torch.half)
    assert not any("grouped_convolution" in name for name, _ in compiled._engines[0].kernel_sources())


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
def test_blocks_that_take_many_squares(dtype, tf32):
    model = nn.Sequential(*(nn.Conv2d(192, 192, 3, 1, 1, groups=192 // width) for width in (4, 8, 16, 24, 32)))
    check(
        Target("cuda"),
        model,
        [(torch.randn(batch, 192, 29, 30),) for batch in (2, 1, 70)],
        dtype,
        ({0: D},),
        like=torch.half if tf32 and dtype == torch.float32 else None,
        disable_tf32=not tf32,
    )
