"""Fused loops in each of the ways in which they are mapped onto threads."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from harness import assert_same

D = Dim.DYNAMIC


def steps(compiled):
    return [name for engine in compiled._engines for name in engine.step_names() if name != "publish the checks"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_elementwise_work_is_one_kernel_at_aligned_and_odd_sizes(target, dtype):
    def f(x, bias, ids):
        return F.gelu(x * 2 + bias).t() * (ids > 0)

    def make(rows, columns):
        return torch.randn(rows, columns, dtype=dtype), torch.randn(columns, dtype=dtype), torch.randint(-2, 3, (rows,))

    runs = [make(*size) for size in ((4, 16), (3, 7), (1, 1), (70, 520), (5, 0))]
    compiled = target.check(f, *runs, dynamic_shapes=({0: D, 1: D}, {0: D}, {0: D}), separate_buffers=True)
    assert len(steps(compiled)) == 1


def test_half_precision_rounds_after_each_operator_as_pytorch_does(target):
    def f(x, y):
        product = x * y
        return product + y, product == product.amax(1, keepdim=True)

    x, y = torch.randn(2, 64, 40, dtype=torch.half)
    actual = target.compile(f, (x, y))(*target.place((x, y)))
    assert all(torch.equal(mine.cpu(), theirs) for mine, theirs in zip(actual, f(x, y), strict=True))


@pytest.mark.parametrize("width", [1, 6, 40, 384, 1000, 4104, 20000])
def test_a_norm_with_its_residual_is_one_kernel(target, width):
    def f(x, residual, weight):
        return F.layer_norm(x + residual, (width,), weight, weight)

    runs = [(*torch.randn(2, rows, width).half(), torch.randn(width).half()) for rows in (3, 1, 19)]
    compiled = target.check(f, *runs, dynamic_shapes=({0: D}, {0: D}, None), separate_buffers=True)
    assert len(steps(compiled)) == 1


def test_softmax_over_rows_of_any_length(target):
    runs = [(torch.randn(size) * 5,) for size in ((3, 8), (300, 3), (1, 1), (2, 4099), (9, 256), (0, 4))]
    compiled = target.check(lambda x: x.softmax(1), *runs, dynamic_shapes=({0: D, 1: D},), separate_buffers=True)
    assert len(steps(compiled)) == 1


def test_reductions_across_rows(target):
    def f(x):
        return x.sum(0), x.amax(1), x.argmin(1), (x > 2).any(0), x.long().sum((0, 1))

    runs = [(torch.randn(size),) for size in ((3, 5, 8), (700, 2, 4), (2, 300, 33), (1, 1, 1))]
    target.check(f, *runs, dynamic_shapes=({0: D, 1: D, 2: D},), separate_buffers=True)


def test_long_reductions_and_scans_are_split(target):
    def f(x, ids):
        return x.mean(), x.amax(), ids.cumsum(0), ids.sum()

    runs = [(torch.randn(n), torch.randint(-9, 10, (n,))) for n in (100, 1, 8192, 70_001)]
    target.check(f, *runs, dynamic_shapes=({0: D}, {0: D}), separate_buffers=True)
    target.check(lambda x: (x.mean((0, 1)), x.double().cumsum(0)), (torch.randn(64, 96, 16),))


def test_scans_of_many_rows(target):
    runs = [
        (torch.randint(-9, 10, size),)
        for size in ((3, 5), (600, 2), (2, 1500), (40, 130), (1, 1), (2, 5000), (3, 20_000))
    ]
    target.check(lambda x: (x.cumsum(1), x.cumsum(0)), *runs, dynamic_shapes=({0: D, 1: D},), separate_buffers=True)


class Bags(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(50 + w, w, mode="sum") for w in widths)

    def forward(self, indices, offsets):
        return torch.cat([table(i, o) for table, i, o in zip(self.tables, indices, offsets, strict=True)], 1)


def test_all_bags_are_one_launch_that_writes_the_concatenation(target):
    widths = (16, 16, 4, 40, 1, 16, 23, 94, 137)

    def make(bags, count):
        offsets = [F.pad(torch.randint(count + 1, (bags - 1,)).sort().values, (1, 0)) for _ in widths]
        return [torch.randint(50, (count,)) for _ in widths], offsets

    shapes = ([{0: D}] * len(widths), [{0: D}] * len(widths))
    runs = [make(4, 9), make(70, 100), make(2, 3000), make(3, 0), make(5, 9000), make(1100, 9000)]
    runs[-1][1][0][1:900] = 3
    compiled = target.check(Bags(widths), *runs, dynamic_shapes=shapes, separate_buffers=True, tolerance=1e-3)
    assert len(steps(compiled)) == (len(widths) if target.device == "cpu" and not target.simulator else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rows_that_collide_all_add_up(target, dtype):
    """Small whole numbers add exactly, in any order."""
    runs = [
        (torch.ones(7, width, dtype=dtype), torch.randint(7, (300,)), torch.randint(4, (300, width)).to(dtype))
        for width in (16, 4, 6)
    ]
    target.check(
        lambda base, rows, updates: base.index_add(0, rows, updates), *runs, dynamic_shapes=({1: D}, {}, {1: D})
    )


def test_a_cache_update_does_not_copy_the_cache(target):
    def f(cache, position, entry):
        cache.index_copy_(1, position, entry * 2)
        return cache.sum(1)

    runs = [(torch.randn(2, 9, 8), torch.tensor([p]), torch.randn(2, 1, 8)) for p in (0, 8)]
    assert len(steps(target.check(f, *runs))) == 3  # The check, the write, the sum.


def test_updates_read_the_old_values(target):
    def f(a, b):
        old = a.clone()
        a.copy_(a.flip(0) + b)
        b.copy_(old)
        return old * 2

    target.check(f, (torch.randn(3000), torch.randn(3000)))


def test_a_long_chain_compiles(target):
    def f(x):
        for step in range(500):
            x = x * 0.99 + step % 3
        return x

    target.check(f, (torch.randn(7),))


def test_scattered_halves_add_up_in_float32(target):
    if target.device == "cpu" and not target.simulator:
        pytest.skip("PyTorch's CPU kernels round after each addition, and so do Kiln's")
    inputs = torch.zeros(2).half(), torch.zeros(3000, dtype=torch.int64), torch.ones(3000).half()
    compiled = target.compile(lambda base, rows, ones: base.index_add(0, rows, ones), inputs)
    assert compiled(*target.place(inputs)).tolist() == [3000, 0]


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("groups", [1, 4, 24])
def test_group_norm_of_a_channels_last_tensor(target, groups, dtype):
    def image(*size):
        x = torch.randn(size) + 100
        x[0, :, 0, 0] = 300  # Where a chunk starts.
        x[1:, 3, 0, 0], x[2:, 20, -1, -1] = torch.inf, torch.nan
        return (x.to(dtype, memory_format=torch.channels_last),)

    def f(x):
        return F.group_norm(x.float(), groups).to(dtype), *torch.var_mean(x[:1].float(), (2, 3))

    runs = [image(*size) for size in ((3, 24, 20, 13), (1, 24, 2, 3), (2, 24, 8, 16))]
    compiled = target.compile(f, runs[0], dynamic_shapes=({0: D, 2: D, 3: D},))
    for (x,) in runs:
        variance, mean = torch.var_mean(x[:1].double(), (2, 3))
        expected = F.group_norm(x.double().contiguous(), groups).to(dtype), variance.float(), mean.float()
        assert_same(compiled(x.to(target.device)), expected)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.half, 64), (torch.half, 196), (torch.float32, 24), (torch.int8, 6)]
)
def test_large_transpositions(target, dtype, width):
    def f(x, y):
        return (x.mT + y).contiguous()

    def tensors(batch, rows):
        return tuple(torch.randint(-60, 60, size).to(dtype) for size in ((batch, rows, width), (batch, width, rows)))

    sizes = [(2, 16), (3, 13), (600_000 // 200 // width + 1, 200), (2, 404)]
    target.check(f, *(tensors(*size) for size in sizes), dynamic_shapes=({0: D, 1: D}, {0: D, 2: D}))


def test_indices_that_repeat_are_still_checked(target):
    def f(x, index):
        return x.gather(2, index.expand(x.shape[0], -1, -1))

    x, index = torch.randn(3, 4, 5), torch.randint(5, (1, 4, 6))
    compiled = target.check(f, (x, index), (x[:0], index + 5), dynamic_shapes=({0: D}, None))
    with pytest.raises(IndexError, match="5"):
        compiled(*target.place((x, index * 0 + 5)))


def test_a_few_very_long_rows_do_not_drift(target):
    """The example hides that the rows may be few and long."""
    compiled = target.compile(lambda x: x.sum(1), (torch.ones(300, 8),), dynamic_shapes=({0: D, 1: D},))
    x = torch.full((2, 4_000_000), 0.1)
    assert_same(compiled(x.to(target.device)), x.double().sum(1).float(), 2e-5)
