"""Compiling from an exported program, under the names that Torch-TensorRT uses."""

from torch_kiln._compile import compile_exported as compile  # noqa: A004
from torch_kiln._compile import trace
from torch_kiln._net import SourceIR
from torch_kiln._settings import CompilationSettings
from torch_kiln.dynamo import conversion

__all__ = ["CompilationSettings", "SourceIR", "compile", "conversion", "trace"]
