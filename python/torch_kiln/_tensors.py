"""Tools for real tensors."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch


def main_device(values: Iterable[Any]) -> torch.device | None:
    """Where the tensors among the values are, if there are any. A model on a GPU may keep a few on the CPU."""
    devices = (each.device for each in values if isinstance(each, torch.Tensor))
    return max(devices, key=lambda each: each.type != "cpu", default=None)


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Random numbers on the CPU are the same each time, and the caller's generator does not advance."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """What runs on the device draws the numbers that would come next, and leaves them to come."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


@contextlib.contextmanager
def keeping(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Puts their values back afterwards."""
    with torch.inference_mode(any(each.is_inference() for each in tensors)), torch.no_grad():
        before = [each.clone() for each in tensors]
        try:
            yield
        finally:
            for tensor, old in zip(tensors, before, strict=True):
                # An expanded tensor could not be written to.
                if tensor.layout != torch.strided or not tensor.equal(old):
                    tensor.copy_(old)


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights."""
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return (
        tensor.data_ptr(),
        tensor.device,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_neg(),
        tensor.is_conj(),
    )


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cuts or repeats the example, so that indices stay valid. Floats are shaken against ties, and offsets sorted."""
    if example.numel() == 0:
        return example.new_zeros(shape)
    tiled = example
    for axis, size in enumerate(shape):
        tiled = tiled.index_select(axis, torch.arange(size, device=example.device) % example.shape[axis])
    if example.is_floating_point() and any(new > old for new, old in zip(shape, example.shape, strict=True)):
        factors = 1 - torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu") / 8
        return (tiled * factors.to(example.device)).to(example.dtype)
    are_offsets = example.dim() == 1 and not example.is_floating_point() and not example.is_complex()
    return tiled.sort().values if are_offsets and example.equal(example.sort().values) else tiled
