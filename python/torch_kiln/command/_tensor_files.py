"""Tensors in .npy and .safetensors files, and the care that any output file needs."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from torch_kiln import _core
from torch_kiln._errors import InputError
from torch_kiln._running.ports import Port, varying

SUFFIXES = (".npy", ".safetensors")


def check_destinations(outputs: Sequence[Path], inputs: Iterable[str | Path]) -> None:
    """Refuses, before any work, an output that cannot be written or that would replace another file of the command."""
    others = [Path(each) for each in inputs]
    for output in outputs:
        if not output.parent.is_dir():
            raise InputError(f"cannot write {output}: no such folder")
        if output.exists() and not output.is_file():
            raise InputError(f"cannot write {output}: it is not a regular file")
        for other in others:
            if output.resolve() == other.resolve() or (output.exists() and other.exists() and output.samefile(other)):
                raise InputError(f"the output {output} would replace {other}, which this command also uses")
        others.append(output)


def write_whole(path: Path, content: bytes) -> None:
    """The file gets all of the content, or keeps what it had."""
    _core.write_file(os.fsencode(path), content)


def split_name(argument: str) -> tuple[str | None, Path]:
    """An argument is a file, or else NAME=FILE."""
    name, equals, path = argument.partition("=")
    return (name, Path(path)) if equals and not Path(argument).exists() else (None, Path(argument))


def read_leaves(arguments: Sequence[str], ports: Sequence[Port]) -> list[Any]:
    """A value for each input. Tensors with names go by those, and the others fill the rest in order."""
    wanted = varying(ports)
    names = [port["name"] for port in wanted]
    found = [each for argument in arguments for each in _read(*split_name(argument), names)]
    named: dict[str, torch.Tensor] = {}
    for name, tensor in found:
        if name is not None and name not in names:
            raise InputError(f"the model has no input named {name!r}: it takes {', '.join(names)}")
        if name is not None and named.setdefault(name, tensor) is not tensor:
            raise InputError(f"the input {name} is given twice")
    if len(found) != len(names):
        raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), and got {len(found)}")
    unnamed = (tensor for name, tensor in found if name is None)
    return [_as_input(named[port["name"]] if port["name"] in named else next(unnamed), port) for port in wanted]


def _as_input(tensor: torch.Tensor, port: Port) -> Any:
    if port["kind"] == "tensor":
        return tensor
    if tensor.numel() != 1:
        raise InputError(f"the input {port['name']} is one number, and got {tensor.numel()}")
    return tensor.item()


def _read(name: str | None, path: Path, names: list[str]) -> list[tuple[str | None, torch.Tensor]]:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is named as neither a .npy nor a .safetensors file")
    path.stat()
    try:
        if path.suffix.lower() == ".npy":
            # Mapping it checks the header's sizes against the file's, and refuses pickles.
            array = np.lib.format.open_memmap(path, mode="r")
            return [(name, torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C")))]
        tensors = safetensors.torch.load_file(path)
    except (ValueError, TypeError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read a tensor from {path}: {error}") from error
    if len(tensors) == 1 and (name is not None or tensors.keys().isdisjoint(names)):
        return [(name, tensor) for tensor in tensors.values()]
    if name is not None:
        raise InputError(f"{path} holds {len(tensors)} tensors, so it cannot be the one input {name}")
    return list(tensors.items())


def check_outputs(paths: Sequence[Path], ports: Sequence[Port]) -> None:
    """One .safetensors file takes all outputs. Otherwise each has a file."""
    outputs = varying(ports)
    for path in paths:
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"the output {path} is named as neither a .npy nor a .safetensors file")
    if not paths or _takes_all(paths):
        return
    if len(paths) != len(outputs):
        raise InputError(f"the model gives {len(outputs)} outputs: name a file for each, or one .safetensors file")
    for path, port in zip(paths, outputs, strict=True):
        if path.suffix.lower() == ".npy" and port["dtype"] == "bfloat16":
            raise InputError(f"{path} cannot hold {port['name']}, since .npy has no bfloat16: use .safetensors")


def _takes_all(paths: Sequence[Path]) -> bool:
    return len(paths) == 1 and paths[0].suffix.lower() == ".safetensors"


def write_outputs(paths: Sequence[Path], tensors: Mapping[str, torch.Tensor]) -> None:
    """Encodes all before it writes any."""
    dense = {name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    groups = [dense] if _takes_all(paths) else [{name: each} for name, each in dense.items()]
    for path, content in [(path, _encoded(path, group)) for path, group in zip(paths, groups, strict=True)]:
        write_whole(path, content)


def _encoded(path: Path, tensors: dict[str, torch.Tensor]) -> bytes:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.save(tensors)
    buffer = io.BytesIO()
    np.save(buffer, next(iter(tensors.values())).numpy())
    return buffer.getvalue()
