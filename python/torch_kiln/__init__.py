"""Kiln compiles PyTorch models into inference engines."""

from torch_kiln import dynamo, logging, runtime, ts
from torch_kiln._backend import offer_names
from torch_kiln._capture.caches import register_caches
from torch_kiln._compile import compile_module as compile  # noqa: A004
from torch_kiln._config.device import Device, set_device
from torch_kiln._config.enums import DeviceType, EngineCapability, Platform, dtype, memory_format
from torch_kiln._config.input import Input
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
from torch_kiln._features import ENABLED_FEATURES, dump_build_info, get_build_info
from torch_kiln._features import VERSION as __version__
from torch_kiln._files.kiln_file import cmake_prefix_path, load
from torch_kiln._files.saving import convert_method_to_trt_engine, save
from torch_kiln._inspection.explain import explain
from torch_kiln._inspection.verify import MismatchError, verify
from torch_kiln._lowering.converters import (
    ConverterPriority,
    converter,
    decomposition,
    load_converters,
    lowering_pass,
    unregister,
)
from torch_kiln._module import CompiledModule
from torch_kiln._mutable import MutableTorchTensorRTModule
from torch_kiln._paths import add_paths
from torch_kiln._refit import refit_module_weights
from torch_kiln.dynamo import cross_compile_for_windows, load_cross_compiled_exported_program

add_paths()
offer_names()

__all__ = [
    "ENABLED_FEATURES",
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
    "MismatchError",
    "ModelAssertionError",
    "MutableTorchTensorRTModule",
    "OutOfMemoryError",
    "Platform",
    "PlatformError",
    "UnsupportedOperatorError",
    "__version__",
    "cmake_prefix_path",
    "compile",
    "convert_method_to_trt_engine",
    "converter",
    "cross_compile_for_windows",
    "decomposition",
    "dtype",
    "dump_build_info",
    "dynamo",
    "explain",
    "get_build_info",
    "load",
    "load_converters",
    "load_cross_compiled_exported_program",
    "logging",
    "lowering_pass",
    "memory_format",
    "refit_module_weights",
    "register_caches",
    "runtime",
    "save",
    "set_device",
    "ts",
    "unregister",
    "verify",
]
