"""A .kiln file inside one of PyTorch's archives: an exported program or TorchScript, whose one operator runs it."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln._errors import FileError, UnsupportedOperatorError
from torch_kiln._files.exported import _Wrapper, as_exported_program
from torch_kiln._files.model_format import to_bytes
from torch_kiln._module import model_of
from torch_kiln._running.ports import varying

ZIP_MAGIC = b"PK\3\4"
# The archive's comment, which says that it holds nothing but the one operator.
_MARK = b"Kiln model"
_TENSOR_ENTRY = re.compile(r"[^/]+/data/(weights/weight_)?0")
_EXTRA_ENTRY = re.compile(r"[^/]+/extra/(.+)")


def archive(module: Any, output_format: str, extra_files: Mapping[str, Any], *, strip_weights: bool) -> bytes:
    """What `torch.export.load` or `torch.jit.load` opens, once Kiln is imported."""
    model = model_of(module)
    module.check_errors()
    buffer, extras = io.BytesIO(), dict(extra_files)
    if output_format == "torchscript":
        torch.jit.save(_as_torchscript(module, to_bytes(model, strip_weights=strip_weights)), buffer, extras)
    else:
        torch.export.save(as_exported_program(module, strip_weights=strip_weights), buffer, extra_files=extras)
    with zipfile.ZipFile(buffer, "a") as written:
        written.comment = _MARK
    return buffer.getvalue()


def as_one_operator(module: Any) -> Callable[..., Any]:
    """For `torch.jit.trace`, which would see an engine's outputs being allocated, and not being filled."""
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return _Wrapper(model_of(module), to_bytes(model_of(module))).forward
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


class _Holder(torch.nn.Module):
    def __init__(self, content: bytes, outputs: str) -> None:
        super().__init__()
        self.register_buffer("file", torch.frombuffer(bytearray(content), dtype=torch.uint8))
        self.outputs = outputs


class _Code(str):
    """Stands in a container's `repr` as it is."""

    __slots__ = ()
    __repr__ = str.__str__


def _as_torchscript(module: Any, content: bytes) -> torch.jit.ScriptModule:
    """No text of the model's goes into the source: it has numbered names, tuples and lists alone."""
    model = model_of(module)
    structure = model.variants[0].result_structure
    args, kwargs = module.arguments(_Code(f"x{i}") for i in range(len(varying(model.inputs))))
    is_plain = all(port["kind"] == "tensor" for port in (*model.inputs, *model.outputs))
    if not is_plain or kwargs or not all(isinstance(each, _Code) for each in args) or not _is_sequences(structure):
        raise UnsupportedOperatorError(
            "as TorchScript a model takes tensors by position, and gives tensors in tuples or lists: save a .kiln file"
        )
    result = structure.unflatten(_Code(f"results[{i}]") for i in range(structure.num_leaves))
    # TorchScript shares methods between the instances of a class.
    holder = type("CompiledModule", (_Holder,), {})(content, json.dumps(model.outputs))
    script: torch.jit.ScriptModule = torch.jit.script(holder)
    script.define(
        f"def forward(self, {', '.join(args)}):\n"
        f"    results = torch.ops.kiln.run(self.file, [{', '.join(args)}], [0][:0], self.outputs)\n"
        f"    return {result!r}\n"
    )
    return script


def _is_sequences(structure: pytree.TreeSpec) -> bool:
    return structure.is_leaf() or (structure.type in (tuple, list) and all(map(_is_sequences, structure.children())))


def is_pytorchs(path: Path) -> bool:
    """Whether the file is an archive, and not one that holds a .kiln file."""
    with path.open("rb") as file:
        if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            return False
        file.seek(max(0, path.stat().st_size - len(_MARK)))
        return file.read() != _MARK


def unpack(file: IO[bytes], name: str) -> tuple[bytes, dict[str, str]]:
    """The .kiln file in an archive, and the archive's extra files. It runs none of the archive's pickles."""
    try:
        with zipfile.ZipFile(file) as opened:
            # PyTorch stores these as they are. Compressed ones could grow without bound.
            entries = [each for each in opened.infolist() if each.compress_type == zipfile.ZIP_STORED]
            extras = {found[1]: each for each in entries if (found := _EXTRA_ENTRY.fullmatch(each.filename))}
            tensors = [each for each in entries if _TENSOR_ENTRY.fullmatch(each.filename)]
            if opened.comment != _MARK or len(tensors) != 1:
                raise FileError(
                    f"{name} is a zip archive that torch_kiln.save did not write. If it is PyTorch's and you trust it, "
                    "open it with torch.export.load or torch.jit.load, which run pickles."
                )
            texts = {key: opened.read(each).decode(errors="surrogateescape") for key, each in extras.items()}
            return opened.read(tensors[0]), texts
    except FileError:
        raise
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError) as error:
        raise FileError(f"{name} is a truncated or corrupt archive: {error}") from error
