"""Types, special values and ties."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln
from harness import CPU, assert_same

T, D = torch.tensor, Dim.DYNAMIC
INF, NAN = torch.inf, torch.nan
SPECIAL = T([-2.5, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 1.5, 2.5, 100.0, -100.0, 3e9, -1e30, INF, -INF, NAN])
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
UNARY = """
abs neg sign signbit ceil floor trunc round reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv sigmoid square logical_not bitwise_not isnan isinf
isfinite nan_to_num deg2rad relu
"""


def accepted(functions, *args):
    """Those that eager has for these arguments."""

    def accepts(function):
        try:
            function(*args)
        except (RuntimeError, NotImplementedError):
            return False
        return True

    return [function for function in functions if accepts(function)]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32], ids=str
)
def test_unary_operators(target, dtype):
    x = (SPECIAL if dtype.is_floating_point else T([0, 1, -1, 2, -7, 20, 127, -128])).to(dtype)
    functions = accepted([getattr(torch, name) for name in UNARY.split()], x)
    target.check(lambda x: {each.__name__: each(x) for each in functions}, (x,), (x[:3],), dynamic_shapes=({0: D},))


def test_activations(target):
    functions = (F.silu, F.mish, F.elu, F.softplus, F.logsigmoid, F.hardswish, F.hardsigmoid, F.relu6, F.leaky_relu)
    target.check(lambda x: {each.__name__: each(x) for each in functions}, (SPECIAL,))


def test_trunc_keeps_every_type_and_the_sign_of_zero(target):
    def truncated(x, n):
        floats = [x.to(dtype).trunc() for dtype in FLOATS]
        return floats, [each[:-1].signbit() for each in floats], [n.to(dtype).trunc() for dtype in INTEGERS]

    target.check(truncated, (SPECIAL, T([0, -3, 2**53 + 1])))


def test_promotion_between_tensors_and_numbers(target):
    dtypes = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16)

    def mixed(x):
        tensors = [x.to(dtype) for dtype in dtypes]
        others = [*tensors, *(x[3].to(dtype) for dtype in (torch.int64, torch.float64)), True, 3, 2.5]
        return torch.stack([(a < b) for a, b in itertools.product(tensors, others)]), [tensors[1] * b for b in others]

    target.check(mixed, (T([0, 1, 2, 3, -1, 127, 200, 2049]),))


def test_a_number_is_not_rounded_to_half_precision(target):
    target.check(lambda x: (x * 1e5, x / 1e5 * 3e4, x * T(1e5)), (T([1e-3, 0.5, 300.0]).half(),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_division_rounds_as_pytorch_does(target, dtype):
    def divided(a, b):
        return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc")

    numbers = T([-7.0, -2, -1, 0.1, 1, 3, 7, 0, INF, NAN]) if dtype.is_floating_point else T([-7, -2, -1, 3, 2**62 + 1])
    target.check(divided, (numbers[:, None].clone(), numbers))


def test_integer_division_by_zero_gives_zero(target):
    args = T([5, -5, 0]), T([0, 0, 0])
    for result in target.compile(lambda a, b: (a // b, a % b, torch.fmod(a, b)), args)(*target.place(args)):
        assert result.tolist() == [0, 0, 0]


def test_any_and_all(target):
    def reduced(x):
        tensors = (x, x != 0, (x != 0).to(torch.uint8))
        forms = ({}, {"dim": 1}, {"dim": -1, "keepdim": True}, {"dim": (0, 1)}, {"dim": ()})
        return [torch.any(each, **form) for each in tensors for form in forms], x.all(1), x.sum().any(0)

    runs = [T([[0.0, -0.0, 0], [0, NAN, 0], [1e-30, 1, 1]]), torch.zeros(2, 0), torch.zeros(0, 3), torch.eye(3, 2000)]
    target.check(reduced, *((x,) for x in runs), dynamic_shapes=({0: D, 1: D},))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int64], ids=str)
def test_extremes_take_the_first_of_ties_and_prefer_nan(target, dtype):
    def extremes(x):
        return x.argmax(1), x.argmin(1), x.argmax(), x.argmin(0, keepdim=True), *x.max(1), *x.min(0), *x.cummax(1)

    ties = T([[1.0, 3, 3, 1], [-INF, -INF, -INF, -INF], [0, NAN, INF, NAN], [-0.0, 0, -0.0, 0]])
    runs = [ties, ties[:1, :1], torch.randint(5, (3, 3000))]
    target.check(extremes, *((x.to(dtype),) for x in runs), dynamic_shapes=({0: D, 1: D},))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32, torch.uint8], ids=str)
def test_sort_and_topk_are_stable_and_put_nan_last(target, dtype):
    def ordered(x, k):
        return *x.sort(), x.argsort(descending=True), *x.topk(k.shape[0]), *x.topk(k.shape[0], largest=False)

    def reference(x, k):
        up, down = (x.sort(stable=True, descending=descending) for descending in (False, True))
        return *up, down.indices, *(part[:, : len(k)] for part in (*down, *up))

    special = torch.stack([SPECIAL, -SPECIAL]).repeat(1, 2)
    lengths = [(special, 9), (special[:, :1], 1), (special, 0), (torch.randint(50, (2, 4100)), 4000)]
    runs = [(x.to(dtype), torch.empty(k)) for x, k in lengths]
    target.compare(target.compile(ordered, runs[0], dynamic_shapes=({1: D}, {0: D})), reference, runs)


def test_max_pool_with_infinities_and_nan(target):
    x = T([[[-INF, -INF, -INF, 1.0, 1, NAN, NAN, 2, -INF]]])
    target.check(lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True), (x,))


def test_rows_that_are_masked_whole(target):
    def masked(x, mask):
        hidden = x.masked_fill(~mask, -INF)
        return hidden.softmax(-1), hidden.logsumexp(-1), F.scaled_dot_product_attention(x, x, x, mask)

    target.check(masked, (torch.randn(1, 2, 3, 3), T([[1, 0, 1], [0, 0, 0], [1, 1, 1]]).bool()))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_by_symbolic_amounts_of_either_sign(target, mode):
    def padded(x, y):
        return F.pad(x, (y.shape[0] - 4, 2, -1, 5 - y.shape[0]), mode)

    # Export guards on the sign of each amount, so each engine keeps to one pair of signs.
    for first, second in ((2, 3), (7, 6)):
        runs = (torch.randn(2, 3, 9, 8), torch.empty(first)), (torch.randn(2, 3, 11, 12), torch.empty(second))
        target.check(padded, *runs, dynamic_shapes=({2: D, 3: D}, {0: D}))


def test_new_memory_is_zero(target):
    def fresh(x):
        return x.new_empty(3), torch.ops.aten.resize(x, [4])

    assert_same(
        target.compile(fresh, (torch.ones(2),))(target.place(torch.ones(2))), (torch.zeros(3), T([1.0, 1, 0, 0]))
    )


def test_whole_powers_survive_a_cast_to_integers(target):
    bases, exponents = torch.arange(-9.0, 10.0).double()[:, None], torch.arange(12.0).double()
    target.check(lambda a, b: (a**b).long(), (bases, exponents))


def test_batch_norm_returns_the_statistics_that_eager_does(target):
    def normalize(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 1e-3)

    args = (torch.randn(3, 4, 5), torch.randn(4), torch.rand(4) + 1)
    program = target.export(normalize, args)
    compiled = torch_kiln.dynamo.compile(program, require_full_compilation=True, **target.settings)
    assert_same(compiled(*target.place(args)), normalize(*target.place(args)))


def test_a_search_in_sorted_data_that_ends_in_nan(target):
    def searched(boundaries, x):
        return torch.searchsorted(boundaries, x), torch.bucketize(x, boundaries, right=True)

    x = T([-INF, 0.5, 1, 1.5, 2, 6.5, INF, NAN])
    sequences = [T([1, 2, 3, NAN]), T([1, 1, 2, 4, 5, 6, 7, NAN, NAN]), T([1.0]), T([]), torch.arange(-99.0, 99) / 16]
    target.check(searched, *((each, x) for each in sequences), dynamic_shapes=({0: D}, None))
    target.check(searched, (sequences[0], x))


def test_the_nearest_pixel(target):
    def resized(line, image):
        return F.interpolate(line, size=77), F.interpolate(image, scale_factor=(1.05, 1.5))

    def reference(line, image):
        return resized(line.float(), image)[0].double(), resized(line, image)[1]

    runs = [(torch.arange(42.0).double().view(1, 1, 42), torch.randn(1, 2, height, 5)) for height in (10, 30)]
    target.compare(target.compile(resized, runs[0], dynamic_shapes=(None, {2: D})), reference, runs)


def test_conversions_come_before_the_arithmetic(target):
    def converted(x, n):
        steps = torch.arange(0.5, 5, 1.5, dtype=torch.int32, device=x.device)
        return steps, x.softmax(0, dtype=torch.float16), n.view(torch.bool).long()

    target.check(converted, (T(1e5), T([0, 1, 2, 200], dtype=torch.uint8)))


@pytest.mark.parametrize(
    "store",
    [
        lambda x, number: x.clamp(max=number),
        lambda x, number: x.masked_fill(x > 1, number),
        lambda x, number: torch.where(x > 1, x, int(number)),
        lambda x, number: F.threshold(x, 1, number),
        lambda x, number: F.pad(x, (1, 1), value=number),
        lambda x, number: x.scatter(0, x.long(), number),
        lambda x, number: x.index_fill(0, x.long(), number),
    ],
)
def test_a_number_that_an_integer_type_cannot_hold(store):
    x = T([0, 1, 2], dtype=torch.uint8)
    with pytest.raises(torch_kiln.InputError, match="uint8 cannot hold the number 256"):
        CPU.compile(lambda x: store(x, 256), [x])
    CPU.check(lambda x: store(x, 255), (x,))


def test_a_size_that_an_integer_type_cannot_hold():
    def model(x):
        return torch.full_like(x, x.shape[0])

    x = torch.zeros(128, dtype=torch.int8)
    compiled = CPU.check(model, (x[:5],), (x[:127],), dynamic_shapes=({0: D},))
    with pytest.raises(torch_kiln.InputError, match=r"int8 cannot hold.*128"):
        compiled(x)


def test_a_transposed_convolution_that_is_cropped_to_nothing(target):
    def model(x, weight):
        return F.conv_transpose2d(x, weight, padding=1, groups=16)

    def reference(x, weight):
        return F.conv_transpose2d(x, weight, groups=16)[..., 1:-1, 1:-1]

    runs = [(torch.randn(2, 16, 24, width), torch.randn(16, 1, 2, 2)) for width in (5, 1)]
    target.compare(target.compile(model, runs[0], dynamic_shapes=({3: D}, None)), reference, runs)


def test_a_fixed_zero_keeps_its_sign():
    x = torch.ones(2)
    compiled = CPU.check(lambda x, zero: x.copysign(zero), (x, -0.0))
    with pytest.raises(torch_kiln.InputError, match=r"fixed at -0\.0 .* and is 0\.0"):
        compiled(x, 0.0)


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (2, 3, 1), (3, 2, 2), (3, 3, 2)])
def test_a_transposed_convolution_spreads_no_nan(target, taps, stride, dilation):
    def model(x, weight, bias):
        return torch.conv_transpose2d(x, weight, bias, stride, 1, 1, 2, dilation)

    x, weight, bias = torch.randn(2, 16, 5, 6), torch.randn(16, 8, taps, taps), torch.randn(16)
    x[0, 0, 2, 3], x[1, 9, 4, 0] = torch.nan, torch.inf
    # The plain definition, since PyTorch's own kernels differ in where they multiply by zero.
    expected = torch.zeros(2, 2, 8, 40, 40)
    for i, j in itertools.product(range(taps), repeat=2):
        products = (x.view(2, 2, 8, 1, 5, 6) * weight[:, :, i, j].view(2, 8, 8, 1, 1)).sum(2)
        expected[..., i * dilation :: stride, j * dilation :: stride][..., :5, :6] += products
    actual = target.compile(model, (x, weight, bias))(*target.place((x, weight, bias)))
    height, width = model(x, weight, bias).shape[2:]
    assert_same(actual, expected.flatten(1, 2)[..., 1 : 1 + height, 1 : 1 + width] + bias[:, None, None])


def test_a_factor_of_zero_ignores_the_product(target):
    def model(x, y):
        return torch.addmm(x, y, x, alpha=0), torch.addmv(x[0], y, x[0], alpha=0, beta=2)

    target.check(model, (torch.randn(4, 4), torch.full((4, 4), INF)))


def test_a_distance_of_order_zero_keeps_nan(target):
    target.check(lambda x: (torch.cdist(x, x, 0), F.pdist(x, 0)), (T([[NAN, 1], [0, 1], [2, 3]]),))
