"""Helpers for a converter's arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_kiln._lowering.net import ConversionContext

# A tensor of the network. Weights are such tensors too, since no kernel may depend on their values.
TRTTensor = torch.Tensor


def args_bounds_check(args: Sequence[Any], i: int, replacement: Any = None) -> Any:
    """An argument that the node may leave out."""
    return args[i] if i < len(args) and args[i] is not None else replacement


def get_trt_tensor(ctx: ConversionContext, input_val: Any, name: str = "", dtype: torch.dtype | None = None) -> Any:  # noqa: ARG001
    """The value as a tensor of the network."""
    return input_val if isinstance(input_val, torch.Tensor) else ctx.net.constant(input_val, dtype)


def get_positive_dim(dim: int | Sequence[int], dim_size: int) -> int | tuple[int, ...]:
    """Counts dimensions from the first."""
    return dim % dim_size if isinstance(dim, int) else tuple(each % dim_size for each in dim)


def enforce_tensor_types(
    type_dictionary: Mapping[int | str, Sequence[type]],
    promote: bool = True,  # noqa: FBT001, FBT002
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Holds arguments, by position or keyword, to types. With `promote`, a number becomes a tensor or an array."""

    def enforced(ctx: ConversionContext, key: int | str, value: Any) -> Any:
        kinds = tuple(type_dictionary.get(key, ()))
        if not kinds or value is None or isinstance(value, kinds):
            return value
        for kind in kinds if promote else ():
            if kind is torch.Tensor:
                return ctx.net.constant(value)
            if kind.__name__ == "ndarray" and not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
                import numpy as np

                return np.asarray(value)
        names = " or ".join(kind.__name__ for kind in kinds)
        raise AssertionError(f"argument {key!r} must be a {names}, and is a {type(value).__name__}")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def convert(ctx: ConversionContext, target: Any, args: Any, kwargs: Any, name: str) -> Any:
            args = tuple(enforced(ctx, position, value) for position, value in enumerate(args))
            return function(ctx, target, args, {key: enforced(ctx, key, kwargs[key]) for key in kwargs}, name)

        return convert

    return decorate
