"""Kiln compiles PyTorch models into inference engines."""

from torch_kiln import dynamo, logging, runtime
from torch_kiln._backend import offer_names
from torch_kiln._caches import register_caches
from torch_kiln._compile import compile_module as compile  # noqa: A004
from torch_kiln._converters import (
    ConverterPriority,
    converter,
    decomposition,
    load_converters,
    lowering_pass,
    unregister,
)
from torch_kiln._device import Device, set_device
from torch_kiln._enums import DeviceType, EngineCapability, Platform, dtype, memory_format
from torch_kiln._errors import (
    Error,
    FileError,
    IndexOutOfRangeError,
    InputError,
    InternalError,
    ModelAssertionError,
    OutOfMemoryError,
    PlatformError,
    UnsupportedOperatorError,
)
from torch_kiln._files import cmake_prefix_path, load, save
from torch_kiln._input import Input
from torch_kiln._module import CompiledModule
from torch_kiln._mutable import MutableTorchTensorRTModule

offer_names()

__all__ = [
    "CompiledModule",
    "ConverterPriority",
    "Device",
    "DeviceType",
    "EngineCapability",
    "Error",
    "FileError",
    "IndexOutOfRangeError",
    "Input",
    "InputError",
    "InternalError",
    "ModelAssertionError",
    "MutableTorchTensorRTModule",
    "OutOfMemoryError",
    "Platform",
    "PlatformError",
    "UnsupportedOperatorError",
    "cmake_prefix_path",
    "compile",
    "converter",
    "decomposition",
    "dtype",
    "dynamo",
    "load",
    "load_converters",
    "logging",
    "lowering_pass",
    "memory_format",
    "register_caches",
    "runtime",
    "save",
    "set_device",
    "unregister",
]
