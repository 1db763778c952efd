"""Torch-TensorRT's second place for run-time names."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_kiln._compile import releasing_memory
from torch_kiln._mutable import MutableTorchTensorRTModule
from torch_kiln.runtime import PythonTorchTensorRTModule, TorchTensorRTModule

__all__ = [
    "MutableTorchTensorRTModule",
    "PythonTorchTensorRTModule",
    "ResourceAllocationStrategy",
    "TorchTensorRTModule",
]


@contextlib.contextmanager
def ResourceAllocationStrategy(compiled_module: Any, dynamically_allocate_resources: bool = True) -> Iterator[Any]:  # noqa: FBT001, FBT002
    """Inside it, the module holds its arenas only during a call."""
    with releasing_memory(compiled_module) if dynamically_allocate_resources else contextlib.nullcontext():
        yield compiled_module
