"""Saving and loading compiled modules."""

import os
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from torch_kiln import _core
from torch_kiln._files import model_format
from torch_kiln._module import CompiledModule, model_of

File = str | os.PathLike[str] | IO[bytes]

# Where CMake finds the C++ package, which loads the same files.
cmake_prefix_path = str(Path(_core.__file__).parent)


def save(
    module: torch.nn.Module,
    file: File,
    *,
    extra_files: Mapping[str, str | bytes] | None = None,
    strip_weights: bool = False,
) -> None:
    """Writes a .kiln file."""
    model = model_of(module)
    module.check_errors()  # type: ignore[operator]
    destination = os.fsencode(file) if isinstance(file, str | os.PathLike) else file.write
    model_format.write(model, destination, extra_files, strip_weights=strip_weights)


def to_bytes(module: torch.nn.Module, *, strip_weights: bool = False) -> bytes:
    """The content of the module's .kiln file."""
    return model_format.to_bytes(model_of(module), strip_weights=strip_weights)


def load(
    file: File | bytes,
    extra_files: MutableMapping[str, Any] | None = None,
    *,
    device: Any = None,
    trust_binaries: bool = True,
    kernels: Sequence[str] = (),
    **settings: Any,
) -> CompiledModule:
    """Opens a .kiln file, by default on the kind of device that it was saved for.

    Its GPU binaries are code. With `trust_binaries=False` they are built again, from the checked network.
    """
    linked, extras = model_format.read(
        _open(file), device=device, trust_binaries=trust_binaries, kernels=kernels, **settings
    )
    if extra_files is not None:
        extra_files.update(extras)
    return CompiledModule(linked)


def describe(file: File | bytes) -> dict[str, Any]:
    """What a file holds, as plain data. It reads the header alone, and needs no device."""
    return model_format.summary_of_file(_open(file))


def _open(file: File | bytes) -> _core.ModelFile:
    if isinstance(file, str | os.PathLike):
        Path(file).stat()  # Callers expect Python's own error for a missing file.
        return _core.ModelFile(os.fsencode(file))
    return _core.ModelFile.from_bytes(bytes(file) if isinstance(file, bytes | bytearray | memoryview) else file.read())
