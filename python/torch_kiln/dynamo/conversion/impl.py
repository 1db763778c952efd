"""Torch-TensorRT's operator builders, as `impl.family.name(ctx, target, source_ir, name, ...)`. Each emits ATen."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten

# Torch-TensorRT's names of the arguments that come first.
_LEADING = ("input", "input_val", "lhs_val", "rhs_val", "other", "weight")


def _builder(function: Callable[..., Any]) -> Callable[..., Any]:
    def build(ctx: Any, target: Any, source_ir: Any, name: str, *args: Any, **kwargs: Any) -> Any:  # noqa: ARG001
        first, *rest = *args, *(kwargs.pop(key) for key in _LEADING if key in kwargs)
        return function(
            ctx.net.constant(first) if isinstance(first, int | float | torch.SymInt) else first, *rest, **kwargs
        )

    return build


def _family(family: str, same_as_aten: str, **others: Callable[..., Any]) -> Any:
    """A module, so that `from ...impl.elementwise import add` works too."""
    module = sys.modules[f"{__name__}.{family}"] = types.ModuleType(f"{__name__}.{family}")
    for name, function in ({name: getattr(aten, name) for name in same_as_aten.split()} | others).items():
        setattr(module, name, _builder(function))
    return module


def _with_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(
        x, y if isinstance(y, torch.Tensor) else x.new_full((), y, dtype=torch.result_type(x, y))
    )


def _padding(mode: str) -> Callable[..., Any]:
    return lambda x, padding: functional.pad(x, padding, mode)


def _extreme(plain: Callable[..., Any], along: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, return_indices: bool = False) -> Any:  # noqa: FBT001, FBT002
        return tuple(along(x, dim, keepdim)) if return_indices else plain(x, [] if dim is None else dim, keepdim)

    return reduce


def _topk(x: Any, k: int, dim: int, largest: bool, sorted: bool = True, return_indices: bool = True) -> Any:  # noqa: A002, FBT001, FBT002
    values, indices = x.topk(k, dim, largest, sorted)
    return (values, indices) if return_indices else values


def _sort(x: Any, dim: int, descending: bool, return_indices: bool = True) -> Any:  # noqa: FBT001, FBT002
    values, indices = x.sort(dim=dim, descending=descending)
    return (values, indices) if return_indices else values


def _embedding_bag(
    weight: Any, indices: Any, offsets: Any, mode: int, per_sample_weights: Any, include_last_offset: Any
) -> Any:
    return aten._embedding_bag(weight, indices, offsets, False, mode, False, per_sample_weights, include_last_offset)


elementwise = _family(
    "elementwise",
    "add sub mul div pow floor_divide remainder fmod eq ne gt ge lt le clamp rsqrt bitwise_and bitwise_or bitwise_xor",
    trunc_div=lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    **{name: _with_tensors(getattr(aten, name)) for name in ("atan2", "logical_and", "logical_or", "logical_xor")},
    max=_with_tensors(aten.maximum),
    min=_with_tensors(aten.minimum),
)
unary = _family(
    "unary",
    "abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp expm1 floor isinf isnan log log10 log1p "
    "log2 logical_not neg nonzero round sign sin sinh sqrt tan trunc",
    recip=aten.reciprocal,
)
activation = _family(
    "activation",
    "relu sigmoid tanh selu softplus",
    leaky_relu=lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    elu=lambda x, alpha=1.0, beta=None: functional.elu(x, alpha),  # noqa: ARG005
    gelu=lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    clip=lambda x, alpha, beta: x.clamp(alpha, beta),
    hard_sigmoid=lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    softsign=functional.softsign,
)
embedding = _family(
    "embedding", "", embedding=lambda x, weight: aten.embedding(weight, x), embedding_bag=_embedding_bag
)
pad = _family(
    "pad",
    "pad",
    constant_padNd=aten.constant_pad_nd,
    reflection_padNd=_padding("reflect"),
    replication_padNd=_padding("replicate"),
    circular_padNd=_padding("circular"),
)
cat = _family("cat", "cat")
reduce = _family(
    "reduce", "amax amin sum prod mean any", max=_extreme(aten.amax, torch.max), min=_extreme(aten.amin, torch.min)
)
topk = _family("topk", "argmax argmin", topk=_topk, sort=_sort)
matmul = _family("matmul", "", matrix_multiply=aten.matmul)
shuffle = _family("shuffle", "reshape pixel_shuffle pixel_unshuffle")
