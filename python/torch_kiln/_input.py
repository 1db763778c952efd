"""The description of an input by its type and its range of sizes."""

import operator
from collections.abc import Sequence

import torch

from torch_kiln._errors import InputError


class Input:
    """A tensor of one `shape`, or of any shape from `min_shape` to `max_shape`, of which `opt_shape` is the usual."""

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        format: torch.memory_format = torch.contiguous_format,  # noqa: A002
        name: str = "",
    ) -> None:
        given = [each for each in (min_shape, opt_shape, max_shape) if each is not None]
        if len(given) != (0 if shape is not None else 3):
            raise InputError("an Input takes either shape, or all of min_shape, opt_shape and max_shape")
        shapes = [tuple(map(operator.index, each)) for each in ([shape] * 3 if shape is not None else given)]
        self.min_shape, self.opt_shape, self.max_shape = shapes
        self.dtype = dtype
        self.format = format
        self.name = name
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"an Input's dtype is a torch.dtype, and got {dtype!r}")
        if len({len(each) for each in shapes}) != 1:
            raise InputError(f"the shapes of {self} must have one rank")
        for axis, (low, usual, high) in enumerate(zip(*shapes, strict=True)):
            if not 0 <= low <= usual <= high:
                raise InputError(f"dimension {axis} of {self} must have 0 <= min <= opt <= max")

    def __repr__(self) -> str:
        """The call that makes it."""
        shapes = f"min_shape={self.min_shape}, opt_shape={self.opt_shape}, max_shape={self.max_shape}"
        is_static = self.min_shape == self.opt_shape == self.max_shape
        return f"Input({self.opt_shape if is_static else shapes}, dtype={self.dtype})"
