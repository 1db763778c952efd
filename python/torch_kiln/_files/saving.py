"""Saving under Torch-TensorRT's names and keywords."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from torch_kiln import _core
from torch_kiln._compile import SETTINGS, compile_module
from torch_kiln._config.foreign_settings import NO_WINDOWS
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln._files import model_format
from torch_kiln._files.archives import archive
from torch_kiln._files.exported import as_exported_program
from torch_kiln._files.kiln_file import File, refuse_unsuited
from torch_kiln._module import CompiledModule, model_of

_FORMAT_OF_SUFFIX = {".kiln": "kiln", ".ep": "exported_program", ".pt2": "exported_program", ".ts": "torchscript"}
# These steer a second trace of the compiled module, and a Kiln module knows its own inputs.
_TRACE_KEYWORDS = (
    *("inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "retrace"),
    *("use_legacy_exporter", "pickle_protocol", "cross_compile_module"),
)


def _refuse_unknown(function: str, keywords: Mapping[str, Any]) -> None:
    if unknown := sorted(keywords.keys() - set(_TRACE_KEYWORDS)):
        raise TypeError(f"{function} takes no keyword {unknown[0]!r}")


def _strips(module: Any) -> bool:
    return isinstance(module, CompiledModule) and module in SETTINGS and SETTINGS[module].strip_engine_weights


def save(
    module: Any,
    file_path: File,
    *,
    extra_files: Mapping[str, str | bytes] | None = None,
    output_format: str | None = None,
    strip_weights: bool | None = None,
    **keywords: Any,
) -> None:
    """Writes a .kiln file, or for a name in .ep, .pt2 or .ts an exported program or TorchScript that holds one.

    A path gets all of the new file or keeps its old one. State is saved with the values that it has now.
    """
    _refuse_unknown("save", keywords)
    path = Path(file_path) if isinstance(file_path, str | os.PathLike) else None
    output_format = output_format or _FORMAT_OF_SUFFIX.get(path.suffix.lower() if path else "", "kiln")
    refuse_unsuited(file_path, output_format)
    if output_format not in _FORMAT_OF_SUFFIX.values():
        raise InputError(f"output_format is kiln, exported_program or torchscript, and cannot be {output_format!r}")
    for name, extra in (extra_files or {}).items():
        if not isinstance(name, str) or not isinstance(extra, str | bytes | bytearray):
            raise TypeError(
                f"extra_files maps names to text or bytes, not {name!r} to a value of type {type(extra).__name__}"
            )
    strips = _strips(module) if strip_weights is None else strip_weights
    if isinstance(module, ExportedProgram):
        if output_format != "exported_program":
            raise InputError("an ExportedProgram is saved under a name in .ep or .pt2: compile it for a .kiln file")
        torch.export.save(module, buffer := io.BytesIO(), extra_files=dict(extra_files or {}))
        content = buffer.getvalue()
    elif output_format == "kiln":
        model = model_of(module)
        module.check_errors()
        destination = file_path.write if path is None else os.fsencode(path)  # type: ignore[union-attr]
        model_format.write(model, destination, extra_files, strip_weights=strips)
        return
    else:
        content = archive(module, output_format, extra_files or {}, strip_weights=strips)
    if path is None:
        file_path.write(content)  # type: ignore[union-attr]
    else:
        _core.write_file(os.fsencode(path), content)


def export(gm: Any, **keywords: Any) -> ExportedProgram:
    """The compiled module as an exported program with one operator."""
    _refuse_unknown("export", keywords)
    return as_exported_program(gm, strip_weights=_strips(gm))


def convert_method_to_trt_engine(
    module: Any,
    method_name: str = "forward",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    ir: str = "default",
    enabled_precisions: Any = None,
    **keywords: Any,
) -> bytes:
    """The bytes of a .kiln file with no PyTorch step."""
    if ir == "torch_compile":
        raise InputError('ir="torch_compile" builds engines during calls, so it has none to give')
    if method_name != "forward" and isinstance(module, torch.jit.ScriptModule | ExportedProgram):
        raise UnsupportedOperatorError(f"only forward converts from a {type(module).__name__}, not {method_name}")
    model = module if method_name == "forward" else getattr(module, method_name)
    keywords |= {"require_full_compilation": True, "dryrun": False}
    compiled = compile_module(model, ir, inputs, arg_inputs, kwarg_inputs, enabled_precisions, **keywords)
    return model_format.to_bytes(model_of(compiled), strip_weights=_strips(compiled))


def convert_exported_program_to_serialized_trt_engine(
    exported_program: ExportedProgram, inputs: Any = None, **keywords: Any
) -> bytes:
    """The same from a program. Its tensors go by position, so names for bindings change nothing."""
    for name in ("arg_input_binding_names", "kwarg_input_binding_names", "output_binding_names"):
        keywords.pop(name, None)
    if keywords.pop("lift_mutable_buffers", False):
        raise UnsupportedOperatorError("lift_mutable_buffers=True is refused: a .kiln file keeps its own state")
    return convert_method_to_trt_engine(exported_program, inputs=inputs, **keywords)


def refuse_windows(*_args: Any, **_kwargs: Any) -> NoReturn:
    """Stands for the calls that build for Windows, and that load there."""
    raise UnsupportedOperatorError(f"cross-compiling is refused: {NO_WINDOWS}")
