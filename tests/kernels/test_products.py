"""Matrix products, convolutions and attention, at sizes that reach each kernel and its edges."""

import pytest
import torch
import torch.nn.functional as F
from precise import check
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from harness import CPU, GPU_ARCHITECTURE, Target

D = Dim.DYNAMIC
HALVES = [torch.float16, torch.bfloat16]
CUDA = Target("cuda")


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return (x + self.down(F.gelu(self.up(x)))).relu()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_epilogues_ride_with_their_products(target, dtype):
    runs = [(torch.randn(batch, rows, 72),) for batch, rows in ((2, 3), (1, 1), (1, 33), (3, 50), (2, 333))]
    compiled = check(target, Block(72, 264), runs, dtype, ({0: D, 1: D},))
    assert len(compiled._engines[0].step_names()) == 2


@pytest.mark.parametrize(("depth", "columns"), [(13, 10), (2056, 24), (40, 1), (8, 7)])
def test_odd_depths_and_widths(target, depth, columns):
    check(target, nn.Linear(depth, columns), [(torch.randn(m, depth),) for m in (5, 1, 70)], torch.half, ({0: D},))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [0, 80])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_large_products(dtype, architecture):
    for width, hidden in ((520, 2056), (352, 2080)):
        runs = [(torch.randn(rows, width),) for rows in (2, 17, 64, 130, 600, 2500, 9000, 20_001)]
        check(CUDA, Block(width, hidden), runs, dtype, ({0: D},), gpu_architecture=architecture)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_batched_products_of_any_layout_and_size(target, dtype):
    def f(a, b):
        return a @ b, a @ a.mT, a.mT @ a, b.mT @ a.mT

    runs = [
        (torch.randn(g, m, k), torch.randn(g, k, n)) for g, m, k, n in ((2, 8, 16, 24), (3, 5, 7, 2), (1, 40, 72, 8))
    ]
    check(target, f, runs, dtype, ({0: D, 1: D, 2: D},) * 2)


def test_float32_products_keep_all_their_bits_and_their_infinities(target):
    """Tensor cores take float32 in two parts."""
    a, b = torch.randn(40, 2048), torch.randn(32, 2048)
    a[0, 0], a[1, 1], a[2, 2], a[3, 3] = torch.inf, -torch.inf, torch.nan, torch.finfo().max
    b[:, 3] /= 8
    b[4, 4] = torch.inf
    result = target.compile(lambda a, b: a @ b.T, (a, b))(*target.place((a, b))).cpu()
    torch.testing.assert_close(result, F.linear(a, b), rtol=1e-5, atol=1e-3, equal_nan=True)
    exact = F.linear(a[4:].double(), b[5:].double())
    assert (result[4:, 5:] - exact).abs().max() <= 2 * (F.linear(a, b)[4:, 5:] - exact).abs().max()


@pytest.mark.parametrize("target", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.usefixtures("matmul_tf32")
def test_tf32_products_are_as_close_as_tf32_allows(target):
    layers = [nn.Conv2d(3, 40, 3, 2), Residual(40), nn.Conv2d(40, 96, 1), Residual(96), nn.Flatten(2)]
    model = nn.Sequential(*layers, nn.Linear(64, 72), Block(72, 272))
    runs = [(torch.randn(batch, 3, 17, 17),) for batch in (2, 1, 600 if target.device == "cuda" else 3)]
    check(target, model, runs, torch.float32, ({0: D},), like=torch.float16, disable_tf32=False)


def test_integer_products_are_exact(target):
    target.check(lambda a, b: a @ b + 1, (torch.randint(2**24, (5, 9)), torch.randint(2**24, (9, 4))))


def test_sibling_projections_are_one_product(target):
    class Projections(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 16)])

        def forward(self, x):
            return torch.stack([layer(x).unflatten(1, (2, 8)).amax(1) for layer in self.layers]).sum(0)

    compiled = check(target, Projections(), [(torch.randn(5, 16),)], torch.half)
    assert sum(name.startswith("linear") for name in compiled._engines[0].step_names()) == 1


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        for statistic in (self.norm.running_mean, self.norm.running_var, self.norm.weight.data):
            statistic.uniform_(0.5, 2)

    def forward(self, x):
        return (self.norm(self.convolution(x)) + x).relu()


CONVOLUTIONS = {
    "stem": lambda: nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), Residual(16), nn.MaxPool2d(3, 2, 1)),
    "patches": lambda: nn.Conv2d(3, 24, 4, 4),
    "odd": lambda: nn.Sequential(nn.Conv2d(3, 10, (3, 1), dilation=2), nn.Conv2d(10, 5, 1)),
    "grouped": lambda: nn.Sequential(
        nn.Conv2d(3, 32, 1), nn.Conv2d(32, 16, 3, 2, 1, groups=2), nn.Conv2d(16, 8, 1, groups=4)
    ),
    "depthwise": lambda: nn.Sequential(
        nn.Conv2d(3, 24, 1), nn.Conv2d(24, 24, 5, 1, 2, groups=24), nn.Conv2d(24, 48, 3, 2, groups=24)
    ),
}


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(target, name, dtype):
    runs = [(torch.randn(size),) for size in ((2, 3, 16, 20), (1, 3, 15, 11), (3, 3, 24, 35))]
    check(target, CONVOLUTIONS[name](), runs, dtype, ({0: D, 2: D, 3: D},))


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_convolutions_of_one_and_three_dimensions(target, dtype):
    check(target, nn.Conv1d(8, 16, 3, 2, 1), [(torch.randn(2, 8, 21),)], dtype)
    check(target, nn.Conv3d(8, 8, 3, (1, 2, 1), (1, 0, 2)), [(torch.randn(2, 8, 4, 5, 6),)], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [0, 80])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_large_convolutions(dtype, architecture):
    uneven = nn.Conv2d(128, 64, (3, 2), stride=(1, 2), padding=(2, 0), dilation=(1, 3))
    model = nn.Sequential(Residual(128), uneven, nn.Conv2d(64, 192, 1, 2), nn.Hardswish(), nn.Conv2d(192, 264, 3, 1, 1))
    runs = [(torch.randn(batch, 128, 29, 30),) for batch in (2, 1, 24, 70)]
    check(CUDA, model, runs, dtype, ({0: D},), gpu_architecture=architecture)


@pytest.mark.gpu
def test_large_convolutions_of_any_number_of_channels():
    model = nn.Sequential(nn.Conv2d(40, 104, 3, 1, 1), Residual(104), nn.Flatten(2), nn.Conv1d(104, 72, 5, 2, 3, 2))
    check(CUDA, model, [(torch.randn(batch, 40, 19, 21),) for batch in (2, 1, 150)], torch.half, ({0: D},))


def test_batch_norm_is_folded_into_the_weights(target):
    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    assert len(check(target, Residual(8), [(x,)], torch.half)._engines[0].step_names()) == 1


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_attention_with_every_kind_of_mask(target, dtype):
    def f(q, k, v, padding, bias):
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v, padding[:, None, None], enable_gqa=True),
            attend(q, k, v, bias, scale=0.3, enable_gqa=True),
            attend(q, k, v, is_causal=True, enable_gqa=True),
        )

    def make(batch, queries, keys):
        # The first row sees no key at all, and in the others whole tiles are masked.
        padding = (torch.arange(keys) % 300 > 140) | (torch.arange(keys) < torch.arange(batch)[:, None])
        padding[0] = batch == 1
        shapes = ((batch, 4, queries, 24), (batch, 2, keys, 24), (batch, 2, keys, 40))
        return *map(torch.randn, shapes), padding, torch.randn(queries, keys)

    sizes = [(2, 5, 7), (1, 2, 1), (3, 1, 450), (2, 75, 160)] + [(70, 40, 90), (50, 301, 700)] * (
        target.device == "cuda"
    )
    runs = [make(*size) for size in sizes]
    lengths = {0: D, 2: D}
    check(target, f, runs, dtype, (lengths, lengths, lengths, {0: D, 1: D}, {0: D, 1: D}))


@pytest.mark.parametrize("width", [64, 128, 256])
def test_attention_with_wide_heads(target, width):
    def f(x):
        return F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4))

    sizes = [(2, 9), (3, 70)] + [(40, 200)] * (target.device == "cuda")
    check(target, f, [(torch.randn(*size, 3, 2, width),) for size in sizes], torch.half, ({0: D, 1: D},))


def written_out(q, k, v, mask=lambda scores: scores):
    return mask(q @ k.mT / 5).float().softmax(-1).to(v.dtype) @ v


def steps_of(compiled):
    return [name.split("#")[0] for name in compiled._engines[0].step_names()]


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_a_softmax_between_products_is_attention(target, dtype):
    def f(q, k, v, bias, padding):
        future = torch.arange(k.shape[2], device=q.device) > torch.arange(q.shape[2], device=q.device)[:, None]
        lowest = torch.finfo(dtype).min
        return (
            written_out(q * 0.3, k, v, lambda scores: scores + bias),
            written_out(q, k, v, lambda scores: scores.masked_fill(future, -torch.inf)),
            # All keys of the first row are padding, which makes its weights even.
            written_out(q, k, v, lambda scores: (scores + bias).masked_fill(padding[:, None, None], lowest)),
            written_out(*(x.flatten(0, 1) for x in (q, k, v))),
        )

    def make(batch, queries, keys):
        tensors = map(torch.randn, ((batch, 3, queries, 32), *[(batch, 3, keys, 32)] * 2, (3, queries, keys)))
        return *tensors, torch.arange(keys) >= 5 * torch.arange(batch)[:, None]

    sizes = [(2, 5, 7), (3, 70, 131)] + [(40, 49, 49), (30, 200, 333)] * (target.device == "cuda")
    shapes = (*[{0: D, 2: D}] * 3, {1: D, 2: D}, {0: D, 1: D})
    compiled = check(target, f, [make(*size) for size in sizes], dtype, shapes)
    kinds = {
        name.replace("wgmma_attention", "attention").split("_")[1] for name, _ in compiled._engines[0].kernel_sources()
    }
    assert target == CPU or kinds - {"loops"} == {"attention"}


def test_written_out_attention_keeps_the_edges_of_a_softmax(target):
    def f(q, k, v, mask):
        return written_out(q, k, v, lambda scores: scores + mask)

    def make(keys):
        mask = torch.tensor([[0], [-torch.inf], [-65504]]).expand(3, keys)
        return tuple(x.half().contiguous() for x in (torch.randn(3, 8), *torch.randn(2, keys, 8), mask))

    target.check(f, make(5), make(0), dynamic_shapes=({}, {0: D}, {0: D}, {1: D}))


def test_a_triangle_beside_a_key_mask_needs_no_mask_in_memory(target):
    def f(q, padding):
        at = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(q, q, q, (at <= at[:, None]) & padding[:, None, None])

    sizes = [(2, 9), (3, 100)] + [(40, 300)] * (target.device == "cuda")
    runs = [(torch.randn(batch, 2, length, 16), torch.rand(batch, length) > 0.3) for batch, length in sizes]
    compiled = check(target, f, runs, torch.half, ({0: D, 2: D}, {0: D, 1: D}))
    assert target == CPU or len(steps_of(compiled)) <= 2


def test_a_written_out_gelu_rounds_once_unless_the_model_casts(target):
    def gelu(x, cube):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * cube)))

    x = torch.linspace(-6, 6, 500).half()
    forms = lambda x: gelu(x, x**3), lambda x: gelu(x, (x.float() ** 3).half())
    once, cast = (target.compile(form, (x,))(target.place(x)) for form in forms)
    exact = F.gelu(x.double(), approximate="tanh")
    torch.testing.assert_close(once.cpu().double(), exact, rtol=5e-4, atol=2e-6)
    torch.testing.assert_close(cast.cpu(), gelu(x, x**3), rtol=1e-3, atol=1e-3)
    assert not torch.equal(once, cast)


def test_picked_products_are_formed_where_they_are_picked(target):
    class Interaction(nn.Module):
        def __init__(self):
            super().__init__()
            self.pairs, self.top = nn.Buffer(torch.triu_indices(6, 6, 1)), nn.Linear(16 + 15, 8)

        def forward(self, x):
            return self.top(torch.cat([x[:, 0], (x @ x.mT)[:, self.pairs[0], self.pairs[1]]], 1))

    compiled = check(target, Interaction(), [(torch.randn(batch, 6, 16),) for batch in (3, 50)], torch.half, ({0: D},))
    assert target == CPU or len(steps_of(compiled)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.usefixtures("matmul_tf32")
def test_large_products_with_rows_that_are_not_aligned(dtype):
    runs = [(torch.randn(rows, 136),) for rows in (2, 77, 3001)]
    model = nn.Sequential(nn.Linear(136, 2005), nn.GELU())
    check(CUDA, model, runs, dtype, ({0: D},), like=torch.half, disable_tf32=False)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [3, 91, 386, 1160])
def test_rows_that_are_not_aligned_in_a_wider_type_and_as_a_part(columns):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(columns, 128) / 16 for _ in range(2))

        def forward(self, x):
            wide, part = (F.linear(x, weight) for weight in self.weights)
            return wide.float(), torch.cat([x[:, :5], part.relu(), x[:, :2]], 1)

    runs = [(torch.randn(rows, 128).half(),) for rows in (70, 129, 20_003)]
    CUDA.check(Model().half(), *runs, dynamic_shapes=({0: D},), tolerance=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(7, 2, 3), (3, 2, 1), (5, 4, 1), (3, 1, 0)])
def test_large_stems(window):
    runs = [(torch.randn(size),) for size in ((2, 3, 64, 50), (1, 3, 37, 41), (40, 3, 96, 96))]
    check(CUDA, nn.Conv2d(3, 64, *window), runs, torch.half, ({0: D, 2: D, 3: D},))


def test_branches_that_run_side_by_side(target):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList(Block(64, hidden) for hidden in (32, 512, 128))

        def forward(self, x):
            for _ in range(2):
                x = sum(branch(x) for branch in self.branches).tanh()
            return x

    sizes = [5, 40] + [9000, 100] * 10 * (target.device == "cuda")
    model, runs = Branches().half(), [(torch.randn(rows, 64).half(),) for rows in sizes]
    compiled = target.check(model, *runs, dynamic_shapes=({0: D},), tolerance=1e-2)
    if target.device == "cuda" and (GPU_ARCHITECTURE or 10 * torch.cuda.get_device_capability()[0]) >= 90:
        assert any("#define KILN_RUNS_BESIDE true" in source for _, source in compiled._engines[0].kernel_sources())


def test_depthwise_convolution_of_many_windows(target):
    model = nn.Sequential(nn.Conv2d(16, 16, 5, 1, 2, groups=16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1, groups=16))
    runs = [(torch.randn(batch, 16, 12, 28),) for batch in (2, 2000 if target.device == "cuda" else 100)]
    check(target, model, runs, torch.half, ({0: D},))


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_a_pixel_that_is_not_finite_stays_inside_its_windows(target, dtype):
    def f(image, signal, weights):
        return [
            F.conv2d(image, weights[0], stride=2, padding=3),
            F.conv2d(image, weights[1], stride=2, padding=1),
            F.conv2d(image, weights[1], stride=(1, 4), dilation=2),
            F.conv1d(signal, weights[2], stride=5, padding=2),
        ]

    image, signal = torch.randn(2, 3, 30, 33), torch.randn(2, 1, 300)
    image[0, 1, 12, 14], image[1, 2, 15, 17], signal[1, 0, 99] = torch.nan, torch.inf, -torch.inf
    weights = [torch.randn(32, *window) / 8 for window in ((3, 7, 7), (3, 3, 3), (1, 10))]
    target.check(f, pytree.tree_map(lambda t: t.to(dtype), (image, signal, weights)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "columns", "window", "dtype"),
    [
        (64, 64, {"kernel_size": 3, "padding": 1}, torch.half),
        (32, 24, {"kernel_size": (3, 5), "padding": (0, 4), "stride": (2, 1), "dilation": 2}, torch.bfloat16),
        (200, 21, {"kernel_size": 3}, torch.half),
        (48, 3, {"kernel_size": 9, "padding": 4}, torch.half),
        (40, 36, {"kernel_size": 3, "padding": 1}, torch.float32),
    ],
)
def test_narrow_convolutions_whose_taps_share_their_loads(channels, columns, window, dtype):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(channels, columns, **window) for _ in range(2))

        def forward(self, x):
            return self.layers[0](x).relu(), self.layers[1](x).permute(0, 2, 3, 1).contiguous()

    runs = [(torch.randn(batch, channels, *size),) for batch, size in ((2, (9, 12)), (9, (70, 61)), (300, (9, 31)))]
    like = torch.half if dtype == torch.float32 else None
    check(CUDA, Model(), runs, dtype, ({0: D, 2: D, 3: D},), like=like, disable_tf32=False)
