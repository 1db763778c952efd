"""The description of an input by its type and its range of sizes."""

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln._config import enums
from torch_kiln._errors import InputError
from torch_kiln._tensors import resized

Shape = tuple[int, ...]
FIELDS = ("min_shape", "opt_shape", "max_shape")
_RANK_OF_FORMAT = {torch.channels_last: 4, torch.channels_last_3d: 5}


class Input:
    """A tensor of one `shape`, or of any shape from `min_shape` to `max_shape`, of which `opt_shape` is the usual.

    With `profiles`, each a dict of those three, the range spans them all, and the first gives the usual shape. Axes
    that `shared_dims` or a named tuple gives one name have one size, also across inputs.
    """

    class _ShapeMode(enum.Enum):
        STATIC = enum.auto()
        DYNAMIC = enum.auto()

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        profiles: Sequence[Mapping[str, Sequence[int]]] | None = None,
        shared_dims: Mapping[int, str] | None = None,
        dtype: Any = None,
        format: Any = torch.contiguous_format,  # noqa: A002
        tensor_domain: Sequence[float] | None = None,
        torch_tensor: torch.Tensor | None = None,
        name: str = "",
        is_shape_tensor: bool = False,
    ) -> None:
        bounds = dict(zip(FIELDS, (min_shape, opt_shape, max_shape), strict=True))
        given = _given_profiles(shape, bounds, profiles)
        self.profiles = [{field: _sizes(profile[field]) for field in FIELDS} for profile in given]
        _check_profiles(self.profiles)
        self.min_shape, self.opt_shape, self.max_shape = _span(self.profiles)
        self.is_shape_tensor = is_shape_tensor
        if is_shape_tensor:
            # The ranges are those of its values, and an engine may read any value as a size.
            torch_tensor = torch.tensor(self.opt_shape, dtype=enums.torch_dtype(dtype or torch.int64))
            self.min_shape = self.opt_shape = self.max_shape = tuple(torch_tensor.shape)
        if dtype is None or dtype is enums.dtype.unknown:
            dtype = torch.float32 if torch_tensor is None else torch_tensor.dtype
        if not isinstance(dtype, torch.dtype) and enums.dtype.try_from(dtype) is None:
            raise InputError(f"an Input's dtype is one of PyTorch, NumPy or torch_kiln.dtype, and got {dtype!r}")
        self._dtype = enums.torch_dtype(dtype)
        self.format = enums.memory_format._from(format)
        if _RANK_OF_FORMAT.get(self.format.to(torch.memory_format), len(self.opt_shape)) != len(self.opt_shape):
            raise InputError(f"the format {format} needs rank {_RANK_OF_FORMAT[self.format.value]}, and {self} has not")
        self.shared_dims = self._named_axes(given, shared_dims or {})
        self.tensor_domain = _domain(tensor_domain)
        self.name = name
        self._given = self._example = torch_tensor

    def _named_axes(self, profiles: Sequence[Mapping[str, Any]], named: Mapping[int, str]) -> dict[int, str]:
        rank = len(self.opt_shape)
        varies = [low != high for low, high in zip(self.min_shape, self.max_shape, strict=True)]
        fields = {shape._fields for each in profiles for shape in each.values() if hasattr(shape, "_fields")}
        if len(fields) > 1:
            raise InputError(f"the shapes of {self} must name their axes alike, and have {sorted(fields)}")
        for axis, name in named.items():
            if not (isinstance(axis, int) and -rank <= axis < rank and isinstance(name, str) and name):
                raise InputError(f"shared_dims maps axes of {self} to names, and has {axis!r}: {name!r}")
        names = {axis: name for each in fields for axis, name in enumerate(each) if varies[axis]}
        return names | {axis % rank: name for axis, name in named.items()}

    @property
    def dtype(self) -> Any:
        """The type of the elements, as a `torch_kiln.dtype`, which equals PyTorch's."""
        return enums.dtype.try_from(self._dtype) or self._dtype

    @property
    def shape_mode(self) -> _ShapeMode:
        """Whether any size varies."""
        return self._ShapeMode.STATIC if self.min_shape == self.max_shape else self._ShapeMode.DYNAMIC

    @property
    def shape(self) -> Any:
        """The one shape, or a dict of the three."""
        return self.opt_shape if self.min_shape == self.max_shape else {each: getattr(self, each) for each in FIELDS}

    @property
    def torch_tensor(self) -> torch.Tensor:
        """The example that was given, or else a random one of the usual shape."""
        if self._example is None:
            self._example = self.example_tensor("opt_shape")
        return self._example

    @classmethod
    def from_tensor(cls, t: torch.Tensor, disable_memory_format_check: bool = False) -> "Input":  # noqa: ARG003, FBT001, FBT002
        """Describes a tensor. It may have any strides."""
        formats = (torch.contiguous_format, *_RANK_OF_FORMAT)
        layout = next((each for each in formats if t.is_contiguous(memory_format=each)), torch.contiguous_format)
        return cls(t.shape, format=layout, torch_tensor=t)

    @classmethod
    def from_tensors(cls, ts: Any, disable_memory_format_check: bool = False) -> Any:  # noqa: ARG003, FBT001, FBT002
        """Describes each of several tensors."""
        return pytree.tree_map_only(torch.Tensor, cls.from_tensor, list(ts))

    @staticmethod
    def equivalent_spec(a: "Input", b: "Input") -> bool:
        """Whether one engine would be built for both."""
        compared = operator.attrgetter(*FIELDS, "_dtype", "format", "shared_dims", "is_shape_tensor")
        return bool(compared(a) == compared(b))

    def example_tensor(self, optimization_profile_field: str | None = None) -> torch.Tensor:
        """A tensor on the CPU with values in `tensor_domain`, of the shape that is named, by default the usual one."""
        if optimization_profile_field not in (None, *FIELDS):
            raise InputError(f"an example has one of the shapes {FIELDS}, not {optimization_profile_field!r}")
        if self.is_shape_tensor:
            return torch.tensor(self.profiles[0][optimization_profile_field or "opt_shape"], dtype=self._dtype)
        return self._random(getattr(self, optimization_profile_field or "opt_shape"))

    def _example_of(self, shape: Sequence[int]) -> torch.Tensor:
        """To trace and to calibrate on: the tensor that was given, cut or repeated, or else random values."""
        if self._given is None or self._given.is_meta or self._given.dim() != len(shape):
            return self._random(shape)
        return self._empty(shape, self._given.device).copy_(resized(self._given.detach(), shape))

    def _empty(self, shape: Sequence[int], device: torch.device | str) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device=device, memory_format=self.format.value)

    def _random(self, shape: Sequence[int]) -> torch.Tensor:
        low, high = self.tensor_domain
        if self._dtype.is_floating_point or self._dtype.is_complex:
            return self._empty(shape, "cpu").uniform_(low, high)
        return self._empty(shape, "cpu").random_(math.ceil(low), math.ceil(high))

    def __repr__(self) -> str:
        """The call that makes it."""
        shapes = ", ".join(f"{field}={getattr(self, field)}" for field in FIELDS)
        return f"Input({self.opt_shape if self.min_shape == self.max_shape else shapes}, dtype={self._dtype})"


def _given_profiles(shape: Any, bounds: dict[str, Any], profiles: Any) -> list[Mapping[str, Any]]:
    stated = sum(each is not None for each in bounds.values())
    if (shape is not None) + (stated > 0) + (profiles is not None) != 1 or stated not in (0, len(FIELDS)):
        raise InputError("an Input takes either shape, or all of min_shape, opt_shape and max_shape, or profiles")
    if profiles is None:
        return [bounds if shape is None else dict.fromkeys(FIELDS, shape)]
    if not profiles or not all(isinstance(each, Mapping) and each.keys() == set(FIELDS) for each in profiles):
        raise InputError(f"profiles is a list of dicts with the keys {FIELDS}, and got {profiles!r}")
    return list(profiles)


def _sizes(shape: Any) -> Shape:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(f"a shape is a sequence of integers, and got {shape!r}") from None


def _check_profiles(profiles: list[dict[str, Shape]]) -> None:
    if len({len(shape) for profile in profiles for shape in profile.values()}) != 1:
        raise InputError(f"the shapes of an Input must have one rank, and got {', '.join(map(str, profiles))}")
    for profile in profiles:
        for axis, (low, usual, high) in enumerate(zip(*profile.values(), strict=True)):
            if not 0 <= low <= usual <= high:
                raise InputError(f"dimension {axis} of an Input must have 0 <= min <= opt <= max, and got {profile}")


def _span(profiles: list[dict[str, Shape]]) -> tuple[Shape, Shape, Shape]:
    lows, highs = (zip(*(each[field] for each in profiles), strict=True) for field in ("min_shape", "max_shape"))
    return tuple(map(min, lows)), profiles[0]["opt_shape"], tuple(map(max, highs))


def _domain(domain: Sequence[float] | None) -> tuple[float, float]:
    match (0, 2) if domain is None else domain:
        case (int() | float() as low, int() | float() as high) if low < high:
            return float(low), float(high)
    raise InputError(f"tensor_domain is a pair of numbers with low < high, and got {domain!r}")
