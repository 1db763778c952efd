"""Torch-TensorRT's enumerations. Wherever Kiln takes one of them, it takes PyTorch's own value too."""

import enum
import platform
from typing import Any, Self

import numpy as np
import torch

from torch_kiln._errors import InputError
from torch_kiln._names import qualified_name, short_name


class _Mirror(enum.Enum):
    """Each member stands for the PyTorch object that is its value, and equals it. A string marks one that has none."""

    @classmethod
    def _from(cls, value: Any) -> Self:
        member = cls.try_from(value)
        if member is None:
            raise InputError(f"{value!r} is no {cls.__name__} that Kiln knows: it takes one such as {next(iter(cls))}")
        return member

    @classmethod
    def try_from(cls, value: Any) -> Self | None:
        """The member that stands for a value, if there is one."""
        return next((member for member in cls if member == value), None)

    def to(self, kind: type) -> Any:
        """The same as a value of another library's type, such as `torch.dtype`."""
        converted = self.try_to(kind)
        if converted is None:
            raise InputError(f"{self} has no counterpart of the type {qualified_name(kind)}")
        return converted

    def try_to(self, kind: type) -> Any:
        """As `to`, but None where there is no counterpart."""
        return next((each for each in (self, *self._counterparts()) if isinstance(each, kind)), None)

    def _counterparts(self) -> tuple[Any, ...]:
        return () if isinstance(self.value, str) else (self.value,)

    def __eq__(self, other: object) -> bool:
        return other is self or any(type(each) is type(other) and each == other for each in self._counterparts())

    def __hash__(self) -> int:
        return hash(self.value)


class dtype(_Mirror):
    """The type of a tensor's elements."""

    f32 = float32 = fp32 = float = torch.float32
    f16 = float16 = fp16 = half = torch.float16
    bf16 = bfloat16 = torch.bfloat16
    f64 = float64 = fp64 = double = torch.float64
    f8 = float8 = fp8 = torch.float8_e4m3fn
    f4 = float4 = fp4 = torch.float4_e2m1fn_x2
    u8 = uint8 = torch.uint8
    i8 = int8 = torch.int8
    i16 = int16 = torch.int16
    i32 = int32 = int = torch.int32
    i64 = int64 = long = torch.int64
    b = bool = torch.bool
    unknown = "unknown"

    @classmethod
    def try_from(cls, value: Any, use_default: Any = False) -> Self | None:  # noqa: FBT002
        """The member for a type of PyTorch or NumPy. Failing that it is None, or float32 with `use_default`."""
        is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
        return super().try_from(np.dtype(value) if is_scalar_type else value) or (cls["f32"] if use_default else None)

    def to(self, kind: type, use_default: Any = False) -> Any:  # noqa: FBT002
        """The same as a `torch.dtype` or a `numpy.dtype`."""
        return self.try_to(kind, use_default) or super().to(kind)

    def try_to(self, kind: type, use_default: Any = False) -> Any:  # noqa: FBT002
        """As `to`, but where there is no counterpart it is None, or float32's with `use_default`."""
        converted = super().try_to(kind)
        return dtype.f32.try_to(kind) if converted is None and use_default else converted

    def _counterparts(self) -> tuple[Any, ...]:
        name = short_name(self.value)
        return (*super()._counterparts(), *([np.dtype(name)] if name in np.sctypeDict else []))


class memory_format(_Mirror):
    """The order of a tensor's dimensions in memory. Those that PyTorch cannot make are TensorRT's own, and refused."""

    linear = contiguous = torch.contiguous_format
    hwc = channels_last = torch.channels_last
    dhwc = channels_last_3d = torch.channels_last_3d
    chw2 = "chw2"
    chw4 = "chw4"
    chw16 = "chw16"
    chw32 = "chw32"
    cdhw32 = "cdhw32"
    hwc8 = "hwc8"
    hwc16 = "hwc16"
    dhwc8 = "dhwc8"
    dla_linear = "dla_linear"
    dla_hwc4 = "dla_hwc4"


class DeviceType(enum.Enum):
    """The kind of a `Device`."""

    UNKNOWN = enum.auto()
    GPU = enum.auto()
    DLA = enum.auto()


class EngineCapability(enum.Enum):
    """The runtime that an engine is built for. Kiln has the standard one alone."""

    STANDARD = enum.auto()
    SAFETY = enum.auto()
    DLA_STANDALONE = enum.auto()


class Platform(enum.Enum):
    """An operating system on a kind of processor."""

    LINUX_X86_64 = enum.auto()
    LINUX_AARCH64 = enum.auto()
    WIN_X86_64 = enum.auto()
    UNKNOWN = enum.auto()

    @classmethod
    def current_platform(cls) -> "Platform":
        """That of this machine."""
        return cls.__members__.get(f"{platform.system()}_{platform.machine()}".upper(), cls.UNKNOWN)


def torch_dtype(value: Any) -> torch.dtype:
    """PyTorch's name for a type that is given as Kiln's, PyTorch's or NumPy's."""
    converted: torch.dtype = value if isinstance(value, torch.dtype) else dtype._from(value).to(torch.dtype)
    return converted
