"""Compiling from an exported program."""

from torch_kiln._compile import compile_exported as compile  # noqa: A004
from torch_kiln._settings import CompilationSettings

__all__ = ["CompilationSettings", "compile"]
