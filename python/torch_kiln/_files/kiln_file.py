"""Opens what `save` wrote: a .kiln file, bare or inside one of PyTorch's archives."""

import io
import os
from collections.abc import MutableMapping, Sequence
from pathlib import Path
from typing import IO, Any

from torch_kiln import _core
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln._files import model_format
from torch_kiln._files.archives import ZIP_MAGIC, unpack
from torch_kiln._module import CompiledModule

File = str | os.PathLike[str] | IO[bytes]

# Where CMake finds the C++ package, which loads the same files.
cmake_prefix_path = str(Path(_core.__file__).parent)

_REFUSED_FORMATS = {
    "aot_inductor": "for C++, save a .kiln file, which needs no libtorch",
    "executorch": "Kiln has no ExecuTorch delegate",
}


def refuse_unsuited(file: Any, file_format: str | None) -> None:
    """What neither `save` nor `load` takes."""
    if file_format in _REFUSED_FORMATS:
        raise UnsupportedOperatorError(f"the format {file_format} is refused: {_REFUSED_FORMATS[file_format]}")
    if isinstance(file, io.TextIOBase):
        raise InputError('a model is binary, and the file is open for text: open it with "rb" or "wb"')
    if not isinstance(file, str | os.PathLike | bytes | bytearray | memoryview) and not (
        hasattr(file, "read") or hasattr(file, "write")
    ):
        raise TypeError(f"expected a path or an open file, and got a {type(file).__name__}")


def load(
    file_path: File | bytes,
    extra_files: MutableMapping[str, Any] | None = None,
    *,
    format: str | None = None,  # noqa: A002
    device: Any = None,
    trust_binaries: bool = True,
    kernels: Sequence[str] = (),
    **settings: Any,
) -> CompiledModule:
    """Opens what `save` wrote, by default on the kind of device that it was saved for. It runs no pickle.

    Its GPU binaries are code. With `trust_binaries=False` they are built again, from the checked network.
    """
    refuse_unsuited(file_path, format)
    file, beside = _open(file_path)
    linked, inside = model_format.read(file, device=device, trust_binaries=trust_binaries, kernels=kernels, **settings)
    if extra_files is not None:
        extra_files.update(inside | beside)
    return CompiledModule(linked)


def describe(file: File | bytes) -> dict[str, Any]:
    """What a saved model holds, as plain data. It reads the header alone, and needs no device."""
    return model_format.summary_of_file(_open(file)[0])


def _open(file: File | bytes) -> tuple[_core.ModelFile, dict[str, str]]:
    """The .kiln file itself, with the extra files of the archive that it was in, if it was in one."""
    if isinstance(file, str | os.PathLike):
        Path(file).stat()  # Callers expect Python's own error for a missing file.
        if not _is_archive(Path(file)):
            return _core.ModelFile(os.fsencode(file)), {}
        with Path(file).open("rb") as opened:
            content, extras = unpack(opened, os.fsdecode(file))
    else:
        content, extras = bytes(file) if isinstance(file, bytes | bytearray | memoryview) else file.read(), {}
        if content.startswith(ZIP_MAGIC):
            content, extras = unpack(io.BytesIO(content), "the data")
    return _core.ModelFile.from_bytes(content), extras


def _is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
