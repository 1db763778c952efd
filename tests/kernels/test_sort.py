"""Sorting and selection, at lengths on both sides of each change of method."""

import pytest
import torch
from torch.export import Dim

D = Dim.DYNAMIC


def keys(dtype, *size):
    """Many ties, and the type's extremes."""
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        pool = torch.cat([torch.randint(info.min, info.max, (size[1] // 2,)), torch.tensor([info.min, info.max, 0])])
    else:
        pool = torch.cat([torch.randn(size[1] // 2), torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0])])
    return pool[torch.randint(len(pool), size)].to(dtype)


@pytest.mark.parametrize(
    ("dtype", "descending"),
    [(torch.float32, True), (torch.int32, False), (torch.float16, False), (torch.int64, True), (torch.uint8, False)],
)
def test_sorting_is_stable(target, dtype, descending):
    sizes = [
        (3, 5),
        (1, 1),
        (300, 8),
        (7, 100),
        (2, 2048),
        (1, 2049),
        (2, 4096),
        (2, 9000),
        (2, 33_001),
        (1, 140_000),
        (0, 4),
        (2, 0),
    ]
    if target.device == "cuda":
        sizes += [(300, 6000), (300, 12_000), (300, 24_576), (3, 32_768), (1, 3_000_001), (900, 30_000)]
    runs = [(keys(dtype, *size),) for size in sizes]
    target.check(
        lambda x: tuple(x.sort(dim=1, descending=descending, stable=True)),
        *runs,
        dynamic_shapes=({0: D, 1: D},),
        separate_buffers=True,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_selection_takes_the_first_of_equal_keys(target, dtype):
    def select(x, wanted):
        return x.topk(wanted.shape[0], dim=1).indices

    sizes = [
        (2, 50, 7),
        (70, 2100, 32),
        (90, 100, 3),
        (3, 3000, 1),
        (2, 9000, 2500),
        (1, 40_000, 300),
        (2, 20_000, 0),
        (2, 5000, 4000),
    ]
    if target.device == "cuda":
        sizes += [(1, 3_000_001, 100_000), (900, 30_000, 10), (5, 200_000, 5000)]
    runs = [(keys(dtype, rows, length), torch.empty(count)) for rows, length, count in sizes]
    runs.append((torch.zeros(1, 30_000, dtype=dtype), torch.empty(9000)))
    compiled = target.compile(select, runs[0], dynamic_shapes=({0: D, 1: D}, {0: D}), separate_buffers=True)
    for x, wanted in runs:
        expected = x.argsort(dim=1, descending=True, stable=True)[:, : len(wanted)]
        assert torch.equal(compiled(*target.place((x, wanted))).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_keys_that_differ_in_few_digits_or_only_in_their_last(target, dtype):
    small = torch.randint(70_000, (3, 1500), dtype=dtype)
    top = torch.iinfo(dtype).max // 4
    runs = [(small,), (small - 9,), (small + torch.randint(3, small.shape, dtype=dtype) * top,), (small * 0,)]
    target.check(lambda x: tuple(x.sort(stable=True)), *[(x.repeat(30, 1),) for (x,) in runs])


def test_sorted_values_keep_the_signs_of_zeros(target):
    x = torch.tensor([0.0, -0.0, -1.0, -0.0, 0.0])
    actual = target.compile(lambda x: x.sort(stable=True).values, (x,))(target.place(x))
    assert actual.signbit().tolist() == [True, False, True, True, False]


def test_a_sort_and_a_slice_are_a_selection(target):
    def best(x):
        values, positions = x.sort(dim=1, descending=True, stable=True)
        return values[:, :5] + 1, positions[:, 2] + 1

    compiled = target.check(best, (torch.randn(2, 9000),))
    if target.simulator or target.device == "cuda":
        assert any("select" in name for name, _ in compiled._engines[0].kernel_sources())
