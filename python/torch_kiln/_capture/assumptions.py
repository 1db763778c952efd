"""Tracing that assumes nothing of a size that its range does not say."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn import functional

_ATTENTION = functional.scaled_dot_product_attention
_SLICE = torch.ops.aten.slice.Tensor
_SLICE_DEFAULTS = (0, None, None, 1)


@contextlib.contextmanager
def without_assumptions() -> Iterator[None]:
    """PyTorch assumes that a symbolic size is 2 or more, and so drops a branch on `n == 1`. Here it leaves a guard."""
    exact_slice = functools.partial(_slice, op_implementations_dict[_SLICE])
    # PyTorch builds these tables of its functions once, and they must not get the stand-in.
    torch.overrides.get_testing_overrides()
    torch.overrides.get_overridable_functions()
    with (
        fx_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        mock.patch.dict(op_implementations_dict, {_SLICE: exact_slice}),
        mock.patch.object(functional, "scaled_dot_product_attention", _attend),
    ):
        yield


def _attend(*args: Any, **kwargs: Any) -> Any:
    """`is_causal=length > 1` is no longer decided by assumption, and PyTorch takes only a plain bool there."""
    if "is_causal" in kwargs:
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    return _ATTENTION(*args, **kwargs)


def _slice(original: Callable[..., Any], mode: Any, op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would treat the length of `x[:2]` as data if x may be shorter, and an engine would wait for it."""
    dim, start, end, step = args + _SLICE_DEFAULTS[len(args) :]
    numbers = [each for each in (*x.shape, start, end, step) if isinstance(each, torch.SymInt)]
    if kwargs or not numbers or x.dim() == 0 or free_unbacked_symbols(numbers) or step <= 0:
        return original(mode, op, x, *args, **kwargs)
    sizes, strides = list(x.shape), list(x.stride())

    def clamped(index: Any) -> Any:
        if isinstance(index, int) and index == torch.iinfo(torch.int64).max:
            return sizes[dim]
        return _larger(index + sizes[dim], 0) if index < 0 else _smaller(index, sizes[dim])

    first, last = clamped(0 if start is None else start), sizes[dim] if end is None else clamped(end)
    offset = x.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (_larger(last - first, 0) + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _smaller(a: Any, b: Any) -> Any:
    return a if statically_known_true(a <= b) else b if statically_known_true(b <= a) else torch.sym_min(a, b)


def _larger(a: Any, b: Any) -> Any:
    return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else torch.sym_max(a, b)
