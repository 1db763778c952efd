"""Compiling from an exported program, under the names that Torch-TensorRT uses."""

from torch_kiln._compile import compile_exported as compile  # noqa: A004
from torch_kiln._compile import trace
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._files.saving import convert_exported_program_to_serialized_trt_engine, export
from torch_kiln._files.saving import refuse_windows as cross_compile_for_windows
from torch_kiln._lowering.net import SourceIR
from torch_kiln._refit import refit_module_weights
from torch_kiln.dynamo import _defaults, conversion, lowering, runtime, utils
from torch_kiln.dynamo.debug import Debugger

load_cross_compiled_exported_program = save_cross_compiled_exported_program = cross_compile_for_windows

__all__ = [
    "CompilationSettings",
    "Debugger",
    "SourceIR",
    "_defaults",
    "compile",
    "conversion",
    "convert_exported_program_to_serialized_trt_engine",
    "cross_compile_for_windows",
    "export",
    "load_cross_compiled_exported_program",
    "lowering",
    "refit_module_weights",
    "runtime",
    "save_cross_compiled_exported_program",
    "trace",
    "utils",
]
