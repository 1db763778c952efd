"""A use of every built-in converter, by family.

An entry's parameters name the inputs that it takes, from `inputs`. Their sizes a, b and c are all dynamic.
"""

import functools
import inspect
from collections import defaultdict

import torch
import torch.nn.functional as F

aten, prims = torch.ops.aten, torch.ops.prims
ROWS = 11
FAMILIES = defaultdict(list)


def inputs(a, b, c):
    """Maps each name to a tensor and to its dimensions, where a letter is a dynamic size."""
    sizes = {"a": a, "b": b, "c": c}

    def made(dimensions, make=torch.randn):
        return make([sizes.get(letter) or (0 if letter in sizes else int(letter)) for letter in dimensions]), dimensions

    def integers(low, high):
        return functools.partial(torch.randint, low, high)

    def sparse(shape):
        return torch.rand(shape) < 0.4

    def starts(shape):
        return torch.randint(c + 1, shape).sort().values * (torch.arange(shape[0]) > 0)

    return {
        "x": made("abc"),
        "y": made("abc"),
        "unit": made("abc", lambda shape: torch.rand(shape) * 0.9 + 0.05),
        "m": made("bc"),
        "v": made("c"),
        "w": made("b"),
        "n": made("abc", integers(-9, 10)),
        "k": made("abc", integers(1, 5)),
        "p": made("abc", sparse),
        "q": made("abc", sparse),
        "i": made("abc", integers(0, max(c, 1))),
        "j": made("b", integers(0, max(c, 1))),
        "ids": made("c", integers(0, ROWS)),
        "offsets": made("b", starts),
        "table": (torch.randn(ROWS, 6), ""),
        "line": made("a4c"),
        "image": made("a4bc"),
        "volume": made("a44bc"),
        "filters": made("44333"),
        "four": made("4", lambda shape: torch.rand(shape) + 0.5),
        "grid": made("acb3", lambda shape: torch.rand(shape) * 3 - 1.5),
        "queries": made("a4b8"),
        "keys": made("a4c8"),
        "sequence": made("6a4"),
    }


def find(name):
    """'add' and 'add.Tensor' are ATen's, and 'prims::add' is not."""
    return functools.reduce(
        getattr, (name.replace("::", ".") if "::" in name else f"aten.{name}").split("."), torch.ops
    )


def add(family, names, use):
    """Calls `use` with each of the operators, and then with the inputs that it names."""
    for name in names.split():
        FAMILIES[family].append((name, functools.partial(use, find(name)), list(inspect.signature(use).parameters)[1:]))


def with_prims(names):
    return " ".join(f"{name} prims::{name}" for name in names.split())


def fused_attention(options, f, queries, keys):
    """Eager has these operators only for CUDA."""
    if torch.compiler.is_exporting():
        return f(queries, keys, -keys, *options, is_causal=True)[0]
    shift = 0 if options else keys.shape[2] - queries.shape[2]
    return F.scaled_dot_product_attention(
        queries, keys, -keys, queries.new_ones(queries.shape[2], keys.shape[2]).tril(shift) > 0
    )


def cudnn_grid_sampler(f, image, grid):
    """Likewise."""
    if torch.compiler.is_exporting():
        return f(image, grid[..., :2])
    return F.grid_sample(image, grid[..., :2], align_corners=True)


@torch.library.register_fake("aten::cudnn_grid_sampler")
def _(image, grid):
    """Export needs a shape rule, and PyTorch has none."""
    return image.new_empty(*image.shape[:2], *grid.shape[1:3])


unary = functools.partial(add, "unary")
unary(with_prims("neg exp exp2 expm1 sin cos atan sinh cosh tanh asinh erf erfc abs sign"), lambda f, x: f(x))
unary(with_prims("sqrt rsqrt log log2 log10 log1p tan asin acos atanh lgamma reciprocal"), lambda f, unit: f(unit))
unary("erfinv prims::erf_inv", lambda f, unit: f(unit * 2 - 1))
unary(with_prims("acosh"), lambda f, unit: f(unit + 1))
unary(
    with_prims("floor ceil trunc round") + " fix frac negative square deg2rad rad2deg sgn signbit",
    lambda f, x: f(x * 4),
)
unary("round.decimals", lambda f, n: (f(n * 0.1234, decimals=2), f(n * 13.0 + 0.5, decimals=-1)))
unary(with_prims("bitwise_not") + " logical_not", lambda f, n, p: (f(n), f(p)))
unary(with_prims("isfinite") + " isnan isinf nan_to_num", lambda f, n, k: (f(n / (k - 1)), f(n)))

binary = functools.partial(add, "binary")
binary(with_prims("add sub mul div atan2 hypot minimum maximum fmin fmax"), lambda f, x, y: f(x, y))
binary(with_prims("eq ne lt le gt ge remainder fmod"), lambda f, n, k: (f(n, k), f(n * 0.5, k * -1.5)))
binary("subtract multiply divide true_divide floor_divide rsub copysign", lambda f, n, v: (f(n, v), f(n, -3)))
binary("not_equal less less_equal greater greater_equal", lambda f, n, v: (f(n, v), f(n, 2.5)))
binary("add sub rsub", lambda f, x, v: f(x, v, alpha=3))
binary("mul div", lambda f, x: f(x, x.shape[1]))
binary("div", lambda f, n, k: [f(t, k, rounding_mode=mode) for t in (n, n * 0.5) for mode in ("floor", "trunc")])
binary("pow", lambda f, unit, n, k: [f(n, k), f(2, unit), *(f(unit, e) for e in (0, 2, 3, 0.5, -0.5, -2, 1.7))])
binary("prims::pow min.other max.other", lambda f, unit, x: f(unit, x))
binary("lerp addcmul addcdiv", lambda f, x, v, unit: f(x, v, unit))
binary(
    with_prims("bitwise_and bitwise_or bitwise_xor") + " __and__ __or__ __xor__",
    lambda f, n, k, p, q: (f(n, k), f(p, q)),
)
binary("bitwise_left_shift __lshift__ prims::shift_left", lambda f, n, k: f(n, k))
binary("bitwise_right_shift __rshift__ prims::shift_right_arithmetic", lambda f, n, k: f(n, k))
binary("logical_and logical_or logical_xor", lambda f, n, p: f(n, p))
binary("clamp clip hardtanh", lambda f, x: f(x, -0.5, 0.25))
binary("clamp_min clamp_max", lambda f, n, v: (f(n, v), f(n, 0.5)))
binary("where.self prims::where", lambda f, p, x, y: f(p, x, y))
binary("where.ScalarSelf", lambda f, p, n: f(p, 0.5, n))
binary("where.ScalarOther", lambda f, p, v: f(p, v, -1))
binary("where.Scalar", lambda f, p: f(p, 2, 3))
binary("masked_fill", lambda f, x, m: f(x, m > 0, float("-inf")))

activation = functools.partial(add, "activation")
activation("relu relu6 leaky_relu gelu sigmoid silu mish hardsigmoid hardswish", lambda f, x: f(x * 5))
activation("elu celu selu softplus log_sigmoid", lambda f, x: f(x * 15))
activation("gelu", lambda f, x: f(x, approximate="tanh"))
activation("prelu", lambda f, image, four: f(image, four))
activation("_prelu_kernel", lambda f, x, v: f(x, v))
activation("threshold", lambda f, x: f(x, 0.3, -2))
activation("glu", lambda f, image: f(image, 1))
activation("dropout native_dropout", lambda f, x: f(x[None], 0.5, False)[0])
# PyTorch cannot trace these two with symbolic sizes.
activation("fake_quantize_per_tensor_affine", lambda f, table: f(table, 0.02, 3, -128, 127))
activation("fake_quantize_per_channel_affine", lambda f, filters, four: f(filters, four / 50, four.int(), 1, 0, 255))

creation = functools.partial(add, "creation")
creation("zeros ones", lambda f, x: f.default(x.shape[1:], device=x.device))
creation("zeros_like ones_like zero", lambda f, n: f(n))
creation("new_zeros new_ones", lambda f, n: f(n, [n.shape[2], 2]))
creation("empty", lambda f, x: f(x.shape, device=x.device).isnan() & False)
creation("empty_like", lambda f, n: f(n) * 0)
creation("new_empty", lambda f, n: f(n, n.shape[1:]) * 0)
creation("empty_strided", lambda f, j: f(j.shape, [1], dtype=j.dtype, device=j.device) * 0)
creation("empty_permuted", lambda f, n: f(n.shape, [2, 0, 1], dtype=n.dtype, device=n.device) * 0)
creation("new_empty_strided", lambda f, j: f(j, j.shape, [1]) * 0)
creation("full", lambda f, x: f.default(x.shape, x.shape[1], device=x.device))
creation("full_like fill", lambda f, x: f(x, 2.5))
creation("new_full", lambda f, n: f(n, n.shape[:1], 7))
creation("scalar_tensor", lambda f, x: f(x.shape[2], device=x.device))
creation("arange", lambda f, x: (f(x.shape[0], device=x.device), f(1, x.shape[2] + 9, 3, device=x.device)))
creation(
    "prims::iota", lambda f, j: f(j.shape[0], start=2, step=3, dtype=j.dtype, device=j.device, requires_grad=False)
)
creation("linspace", lambda f, x: f(-1, 2, 7, device=x.device) * x[..., None])
creation("eye", lambda f, m: f(*m.shape, device=m.device))
creation("triu tril", lambda f, x: (f(x), f(x, -1)))
creation(
    "to.dtype prims::convert_element_type", lambda f, x: [f(x * 9, t) for t in (torch.half, torch.int32, torch.bool)]
)
creation("_to_copy", lambda f, n: f(n, dtype=torch.float64))
creation("type_as copy", lambda f, x, n: f(x, n))
creation("clone alias alias_copy detach detach_copy lift_fresh_copy prims::view_of prims::clone", lambda f, x: f(x) + 1)
creation("contiguous positive resolve_conj resolve_neg", lambda f, x: f(x.transpose(0, 2)) + 1)
creation(
    "view.dtype view_copy.dtype", lambda f, keys: [f(keys + 1, t) for t in (torch.int32, torch.uint8, torch.int64)]
)

views = functools.partial(add, "views")
views(
    "view.default view_copy.default _unsafe_view reshape _reshape_copy",
    lambda f, x: f(x + 1, [x.shape[2], x.shape[1] * x.shape[0]]),
)
views("prims::reshape", lambda f, x: f(x, [x.numel()]))
views("_reshape_alias", lambda f, x: f(x + 1, [x.numel()], [1]))
views("view_as reshape_as", lambda f, x, y: f(x + 1, y.flatten(1)))
views("flatten prims::collapse_view", lambda f, x: f(x + 1, 1, 2))
views("unflatten", lambda f, image: f(image + 1, 1, [2, 2]))
views("prims::split_dim", lambda f, image: f(image + 1, 1, 2))
views("ravel mT numpy_T", lambda f, x: f(x + 1))
views("squeeze squeeze_copy prims::squeeze", lambda f, x: f(x[:, None] + 1, [1]))
views("unsqueeze unsqueeze_copy", lambda f, x: f(x + 1, -2))
views("permute permute_copy prims::transpose", lambda f, x: f(x + 1, [2, 0, 1]))
views("transpose transpose_copy swapaxes swapdims movedim moveaxis", lambda f, x: f(x + 1, 0, -1))
views("t t_copy", lambda f, m: f(m + 1))
views("expand expand_copy broadcast_to", lambda f, w, x: f(w[:, None] + 1, x.shape))
views("expand_as", lambda f, v, x: f(v + 1, x))
views("prims::broadcast_in_dim", lambda f, w, x: f(w + 1, x.shape, [1]))
views("broadcast_tensors", lambda f, w, v: f([w[:, None] + 1, v + 1]))
views("meshgrid", lambda f, w, v: f([w + 1, v + 1], indexing="xy"))
views("repeat tile", lambda f, m, x: f(m, [x.shape[0], 2, 3]))
views("flip prims::rev", lambda f, x: f(x, [0, 2]))
views("roll", lambda f, x: (f(x, [2, -1], [1, 2]), f(x, [3])))
views("unfold unfold_copy", lambda f, image: f(image + 1, 1, 2, 2))
views("pixel_shuffle", lambda f, image: f(image, 2))
views("pixel_unshuffle", lambda f, image: f(image.repeat(1, 1, 2, 2), 2))
views("resize", lambda f, image: f(image + 1, [image.shape[0], 2, image.shape[2]]))
views(
    "as_strided as_strided_copy",
    lambda f, line: f(line + 1, [line.shape[0], line.shape[2], 2], [4 * line.shape[2], 1, 2], 1),
)
views("as_strided_scatter", lambda f, line, v: f(torch.cat([v, v, v]), v * 2, v.shape, [2], 1))

slicing = functools.partial(add, "slicing")
slicing("slice slice_copy", lambda f, x: (f(x + 1, 2, 1), f(x + 1, 1, None, None, 2), f(x + 1, 1, -1)))
slicing("select select_copy", lambda f, x: (f(x + 1, 1, 0), f(x + 1, 2, -1)))
slicing("diagonal diagonal_copy", lambda f, v, w: f(torch.cat([v, w])[:, None, None] * w[:, None] - v, 1, 2, 0))
slicing("slice_scatter", lambda f, x, y: f(x, y[:, :, 1:], 2, 1))
slicing("select_scatter", lambda f, x, y: f(x, y[:, 0], 1, -1))
slicing("diagonal_scatter", lambda f, v: f(v[:, None] * v, v))
slicing("narrow.default narrow_copy", lambda f, x: f(x + 1, 2, 1, x.shape[2] - 1))
slicing("split split_copy unsafe_split chunk unsafe_chunk", lambda f, image: f(image + 1, 3, 1))
slicing("split_with_sizes split_with_sizes_copy", lambda f, v, w: f(torch.cat([v, w]), [w.shape[0], v.shape[0]]))
slicing("unbind unbind_copy", lambda f, image: f(image + 1, 1))
slicing("cat concat concatenate stack", lambda f, x, n: f([x, n, x], -2))
slicing("prims::cat", lambda f, x, y: f([x, y], 0))
slicing("constant_pad_nd", lambda f, x: f(x, [x.shape[1], -1, 2, 0], x.shape[0]))

padding = functools.partial(add, "padding")
padding(
    "pad", lambda f, x: [f(x, [2, x.shape[2] - 1], mode) for mode in ("constant", "reflect", "replicate", "circular")]
)
padding("reflection_pad1d replication_pad1d _pad_circular", lambda f, line: f(line, [2, -1]))
padding("reflection_pad2d replication_pad2d", lambda f, image: f(image, [2, 1, -1, 3]))
padding("reflection_pad3d replication_pad3d", lambda f, volume: f(volume, [2, 1, 0, 3, 1, 1]))

reduction = functools.partial(add, "reduction")
reduction("sum mean amax amin logsumexp any all", lambda f, x: (f(x, [1]), f(x, [1, 2], True)))
reduction("prims::sum prims::prod prims::amax prims::amin", lambda f, x: f(x, [2]))
reduction("sum any all prod", lambda f, n, p: (f(n), f(p)))
reduction("_is_any_true _is_all_true", lambda f, p: (f(p), f(p | ~p), f(p & ~p)))
reduction("prod argmax argmin max.dim min.dim", lambda f, n: (f(n, 1), f(n, -1, True)))
reduction("max.default min.default argmax argmin", lambda f, m: f(m))
reduction("aminmax", lambda f, x: f(x, dim=2))
reduction("var var_mean std std_mean", lambda f, x: f(x, [1, 2], correction=0))
reduction("prims::var", lambda f, x: f(x, [2], 0.5))
reduction("linalg_vector_norm norm", lambda f, x: [f(x, order, [2]) for order in (0, 1, 2, 2.5, float("inf"))])
reduction("cdist _cdist_forward", lambda f, queries, keys: f(queries, keys, 2.0, 2))
reduction("pdist _pdist_forward", lambda f, sequence: f(sequence.flatten(1), 1.0))
reduction("cumsum cumprod cummax cummin", lambda f, x, n: (f(x, 1), f(n, 2)))

normalization = functools.partial(add, "normalization")
normalization(
    "layer_norm native_layer_norm", lambda f, keys: f(keys, [8], keys.new_full([8], 2), keys.new_ones(8), 1e-3)
)
normalization("rms_norm _fused_rms_norm", lambda f, sequence, four: f(sequence, [4], four, None))
normalization("group_norm", lambda f, image, four: f(image, 2, four, -four))
normalization("native_group_norm", lambda f, line, four: f(line, four, None, line.shape[0], 4, line.shape[2], 2, 1e-3))
normalization("batch_norm", lambda f, image, four: f(image, four, -four, four * 2, four + 1, False, 0.1, 1e-3, False))
normalization("instance_norm", lambda f, image, four: f(image, four, -four, None, None, True, 0.1, 1e-3, False))
normalization("native_batch_norm", lambda f, image, four: f(image, four, None, None, None, True, 0.1, 1e-3))
normalization("_native_batch_norm_legit", lambda f, image, four: f(image, four, None, True, 0.1, 1e-3))
normalization(
    "_native_batch_norm_legit_functional", lambda f, image, four: f(image, four, four, -four, four, True, 0.1, 1e-3)
)
normalization(
    "_native_batch_norm_legit_no_training _batch_norm_no_update",
    lambda f, image, four: f(image, four, four, -four, four, 0.1, 1e-3)[0],
)
normalization("softmax log_softmax _safe_softmax", lambda f, x: (f(x * 30, 1), f(x, -1)))
normalization("_softmax _log_softmax", lambda f, x: f(x, 0, False))
normalization("_weight_norm _weight_norm_interface", lambda f, m, w: f(m, w[:, None], 0))

matmul = functools.partial(add, "matmul")
matmul("matmul linalg_matmul", lambda f, x, m, v, w: (f(x, m.T), f(x, v), f(w, x), f(m, x.mT)))
matmul("mm", lambda f, m, n: (f(m, m.T), f(m.double().T, m.double())))
matmul("bmm", lambda f, x, y: f(x, y.mT))
matmul("mv", lambda f, m, v: f(m, v))
matmul("dot vdot outer", lambda f, v: f(v, v + 1))
matmul("_int_mm", lambda f, n: f(n.flatten(0, 1).char(), n.flatten(0, 1).char().T))
matmul("linear", lambda f, x, m, v, w: (f(x, m, w), f(v, m)))
matmul("addmm", lambda f, m, w: (f(w, m, m.T), f(w[:, None], m, m.T, beta=2, alpha=0.5)))
matmul("addmv", lambda f, m, v, w: f(w, m, v))
matmul("baddbmm addbmm", lambda f, x, y, w: f(w, x, y.mT, alpha=2))
matmul("bilinear", lambda f, sequence, filters, four: f(sequence, sequence[..., 1:], filters[..., 0, 0], four))
matmul("linalg_cross", lambda f, grid: f(grid, grid * grid))
matmul(
    "einsum", lambda f, x, y, m, v: (f("abc,adc->bda", [x, y]), f("...c,bc,c", [x, m, v]), f("ii", [v[:, None] * v]))
)

attention = functools.partial(add, "attention")
attention("scaled_dot_product_attention", lambda f, queries, keys, m: f(queries, keys, -keys, m, scale=0.3))
attention(
    "scaled_dot_product_attention",
    lambda f, queries, keys, m: f(queries, keys[:, :2], keys[:, 2:], m > 0, enable_gqa=True),
)
attention("scaled_dot_product_attention", lambda f, x, y: f(x, y, y + 1, is_causal=True))
attention("_scaled_dot_product_flash_attention_for_cpu", lambda f, queries, keys: f(queries, keys, -keys)[0])
for name, options in {
    "_scaled_dot_product_flash_attention.default": (),
    "_scaled_dot_product_efficient_attention": (None, False),
    "_scaled_dot_product_cudnn_attention": (None, False),
}.items():
    attention(name, functools.partial(fused_attention, options))

windows = functools.partial(add, "windows")
windows("conv1d conv_transpose1d", lambda f, line, filters, four: f(line, filters[..., 0, 0], four, [2], [1]))
windows("conv2d conv_transpose2d", lambda f, image, filters: f(image, filters[..., 0], None, [3, 1], [1, 0]))
windows("conv3d conv_transpose3d", lambda f, volume, filters, four: f(volume, filters, four))
windows("conv2d", lambda f, image, filters: f(image, filters[:, :1, :2, :, 0], None, [1, 1], "same", [1, 2], 4))
windows(
    "convolution", lambda f, image, filters: f(image, filters[:, :3, 0], None, [3, 1], [1, 0], [2, 2], True, [2, 1], 2)
)
windows("im2col", lambda f, image: f(image, [2, 3], [2, 1], [1, 0], [1, 2]))
windows(
    "col2im",
    lambda f, image: f(image.flatten(2), [image.shape[2] + 1, image.shape[3] - 1], [2, 2], [1, 1], [0, 1], [1, 1]),
)
windows("max_pool1d max_pool1d_with_indices avg_pool1d", lambda f, line: f(line, [3], [2], [1]))
windows("max_pool2d max_pool2d_with_indices", lambda f, image: f(image, [3, 2], [2, 1], [1, 1], [1, 2]))
windows("avg_pool2d", lambda f, image: f(image, [3, 2], [2, 1], [1, 1], False, False))
windows("max_pool3d max_pool3d_with_indices avg_pool3d", lambda f, volume: f(volume, [2, 2, 2]))
windows("adaptive_max_pool1d adaptive_avg_pool1d", lambda f, line: f(line, [3]))
windows(
    "adaptive_max_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d",
    lambda f, image: (f(image, [3, 7]), f(image, [1, 1])),
)
windows("adaptive_max_pool3d adaptive_avg_pool3d _adaptive_avg_pool3d", lambda f, volume: f(volume, [2, 3, 1]))

resampling = functools.partial(add, "resampling")
resampling("upsample_nearest1d _upsample_nearest_exact1d", lambda f, line: (f(line, [7]), f(line, None, [2.0])))
resampling("upsample_nearest2d _upsample_nearest_exact2d", lambda f, image: f(image, None, [3.0, 1.5]))
resampling("upsample_nearest3d _upsample_nearest_exact3d", lambda f, volume: f(volume, [3, 8, 4]))
resampling("upsample_linear1d", lambda f, line, w: f(line, w.shape, True))
resampling(
    "upsample_bilinear2d upsample_bicubic2d",
    lambda f, image: (f(image, [5, 9], True), f(image, None, False, [2.0, 0.5])),
)
resampling("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", lambda f, image: f(image, [9, 3], False))
resampling("upsample_trilinear3d", lambda f, volume: f(volume, [3, 8, 4], False))
resampling(
    "grid_sampler grid_sampler_2d",
    lambda f, image, grid: [f(image, grid[..., :2], t, (t + 2) % 3, t == 1) for t in range(3)],
)
resampling("cudnn_grid_sampler", cudnn_grid_sampler)
resampling("grid_sampler_3d", lambda f, volume, grid: f(volume, grid[:, None], 0, 0, False))
resampling("affine_grid_generator", lambda f, queries: f(queries[:, :2, 0, :3], [queries.shape[0], 1, 5, 4], False))

indexing = functools.partial(add, "indexing")
indexing(
    "index.Tensor _unsafe_index",
    lambda f, x, j: (f(x, [None, None, -1 - j]), f(x.transpose(0, 2), [j[:, None], j * 0])),
)
indexing("gather", lambda f, x, i: f(x, 2, i))
indexing("index_select", lambda f, x, j: f(x, -1, j))
indexing("take", lambda f, m, i: f(m, i))
indexing("index_put _unsafe_index_put", lambda f, m, j, w: f(m, [None, j], w, True))
indexing("index_put", lambda f, x, p: f(x, [p], x.new_full([], 3)))
indexing("scatter", lambda f, x, y, i: (f(x, 2, i, 1.5), f(x, 2, y.argsort(), y)))
indexing("scatter_add", lambda f, x, i, y: f(x, 2, i, y))
indexing(
    "scatter_reduce", lambda f, x, i, y: [f(x, 2, i, y, r, include_self=r == "prod") for r in ("prod", "mean", "amax")]
)
indexing("index_copy index_add", lambda f, x, y, w: f(x, 1, w.argsort(), y))
indexing("index_fill", lambda f, x, j: f(x, 2, j, -1))
indexing("index_reduce", lambda f, v, j, w: f(v, 0, j, w, "amin"))
indexing("masked_scatter", lambda f, x, p, y: f(x, p, y))
indexing("embedding", lambda f, table, k: f(table, k))
indexing(
    "embedding_bag _embedding_bag _embedding_bag_forward_only",
    lambda f, table, ids, offsets: f(table, ids, offsets, False, 1)[0],
)
indexing("one_hot", lambda f, k: f(k, 5))

sorting = functools.partial(add, "sorting")
sorting("sort argsort", lambda f, n: f(n, stable=True, dim=1, descending=True))
sorting("topk kthvalue", lambda f, x: f(x, (x.shape[2] + 1) // 2))
sorting("median nanmedian", lambda f, x, m: (f(x, 1), f(m)))
sorting("searchsorted", lambda f, n, k: f(n.sort().values, k, right=True))
sorting("bucketize", lambda f, x, v: f(x, v.sort().values))

compaction = functools.partial(add, "compaction")
compaction("nonzero argwhere nonzero_numpy where.default", lambda f, p: f(p))
compaction("nonzero_static", lambda f, p: f(p, size=9))
compaction("masked_select", lambda f, x, m: f(x, m > 0))
compaction("index.Tensor", lambda f, x, w: f(x, [None, w > 0]))
compaction("index_put", lambda f, x, y, q: f(x, [q], y[q]))
compaction("_unique2", lambda f, k: f(k, True, True, True))
compaction("unique_consecutive", lambda f, k: f(k, True, True))
compaction(
    "unique_dim", lambda f, m: f(torch.stack([m.flatten() > 0, m.flatten().abs() > 1], 1).long(), 0, True, True, True)
)
compaction("repeat_interleave.Tensor bincount", lambda f, j: f(j))
compaction("histc", lambda f, n, x: (f(n.float(), 7, -3, 5), f(x, 3)))
compaction("repeat_interleave.self_Tensor", lambda f, x, j: f(x, j, 1))
compaction("repeat_interleave.self_int", lambda f, x: f(x, x.shape[1], 2))
compaction("item _local_scalar_dense", lambda f, x, k, p: x * f(k.sum()) + f(x.sum()))
compaction("_assert_async", lambda f, x, k: (f((k > 0).all(), "k is positive"), x + 1)[1])


def recurrent_layers(f, sequence, filters, gates, states):
    weights = [filters.flatten()[start : start + gates * 16].view(-1, 4) * 0.3 for start in (0, 64, 128, 192)]
    first = torch.stack([sequence[0], sequence[1]])
    return f(sequence, [first, -first] if states == 2 else first, weights, False, 1, 0.0, False, True, False)


def recurrent_cell(f, sequence, filters, gates, states):
    weight = filters.flatten()[: gates * 16].view(-1, 4)
    hidden = [sequence[1], sequence[2]] if states == 2 else sequence[1]
    return f(sequence[0], hidden, weight, -weight, weight[:, 0], weight[:, 1])


recurrent = functools.partial(add, "recurrent")
recurrent("lstm.input", lambda f, sequence, filters: recurrent_layers(f, sequence, filters, 4, 2))
recurrent("gru.input", lambda f, sequence, filters: recurrent_layers(f, sequence, filters, 3, 1))
recurrent("rnn_tanh.input rnn_relu.input", lambda f, sequence, filters: recurrent_layers(f, sequence, filters, 1, 1))
recurrent("lstm_cell", lambda f, sequence, filters: recurrent_cell(f, sequence, filters, 4, 2))
recurrent("gru_cell", lambda f, sequence, filters: recurrent_cell(f, sequence, filters, 3, 1))
recurrent("rnn_tanh_cell rnn_relu_cell", lambda f, sequence, filters: recurrent_cell(f, sequence, filters, 1, 1))
