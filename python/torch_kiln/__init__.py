"""Kiln compiles PyTorch models into inference engines."""

from torch_kiln import dynamo
from torch_kiln._compile import compile_module as compile  # noqa: A004
from torch_kiln._converters import (
    ConverterPriority,
    converter,
    decomposition,
    load_converters,
    lowering_pass,
    unregister,
)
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
from torch_kiln._input import Input
from torch_kiln._module import CompiledModule

__all__ = [
    "CompiledModule",
    "ConverterPriority",
    "Error",
    "IndexOutOfRangeError",
    "Input",
    "InputError",
    "InternalError",
    "ModelAssertionError",
    "OutOfMemoryError",
    "PlatformError",
    "UnsupportedOperatorError",
    "compile",
    "converter",
    "decomposition",
    "dynamo",
    "load_converters",
    "lowering_pass",
    "unregister",
]
