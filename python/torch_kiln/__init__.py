"""Kiln compiles PyTorch models into inference engines."""

from torch_kiln import dynamo
from torch_kiln._errors import (
    Error,
    IndexOutOfRangeError,
    InputError,
    InternalError,
    ModelAssertionError,
    OutOfMemoryError,
    PlatformError,
    UnsupportedOperatorError,
)
from torch_kiln._module import CompiledModule

__all__ = [
    "CompiledModule",
    "Error",
    "IndexOutOfRangeError",
    "InputError",
    "InternalError",
    "ModelAssertionError",
    "OutOfMemoryError",
    "PlatformError",
    "UnsupportedOperatorError",
    "dynamo",
]
