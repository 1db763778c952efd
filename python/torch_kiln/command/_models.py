"""The model files that commands take, and the inputs that go with them."""

import argparse
import contextlib
import dataclasses
import logging
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from torch_kiln import _core
from torch_kiln._capture.program import fake_mode_of
from torch_kiln._capture.torchscript import in_precision_of_inputs
from torch_kiln._compile import check_support, compile_module
from torch_kiln._config.input import Input
from torch_kiln._errors import FileError, InputError, first_line
from torch_kiln._files.archives import is_pytorchs
from torch_kiln._inspection.samples import described, random_leaves
from torch_kiln._module import CompiledModule
from torch_kiln._tensors import resized, seeded
from torch_kiln.command._tensor_files import read_leaves, split_name


def declare_inputs(parser: argparse.ArgumentParser) -> None:
    """The specs come last among the plain arguments."""
    example = "'(1,3,224,224)' or '[(1,128);(8,128);(32,512)]@i64'"
    parser.add_argument("specs", nargs="*", metavar="SPEC", help=f"each input of TorchScript, as {example}")
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="inputs from .npy or .safetensors (default: the program's examples, or random ones)",
    )


def input_paths(options: argparse.Namespace) -> list[Path]:
    """The files that `--input` names."""
    return [split_name(each)[1] for each in options.input]


@dataclasses.dataclass
class Source:
    """A model as PyTorch runs it, with an `Input` for each spec."""

    model: Any
    inputs: list[Input]
    keywords: dict[str, Any]

    def compile(self, **keywords: Any) -> Any:
        """Compiles it with the command's settings."""
        return compile_module(self.model, **self._arguments(), **self.keywords | keywords)

    def check_support(self) -> None:
        """Raises, and names each operator, unless all can run in an engine."""
        check_support(self.model, **self._arguments(), **self.keywords)

    def _arguments(self) -> dict[str, Any]:
        if isinstance(self.model, ExportedProgram):
            args, kwargs = _nested(self.model, self.inputs) if self.inputs else (None, None)
            return {"inputs": args, "kwarg_inputs": kwargs}
        if not self.inputs:
            raise InputError("TorchScript does not say what it takes: give a spec such as '(1,3)' for each input")
        return {"inputs": self.inputs}


def open_source(path: Path, specs: list[str], keywords: dict[str, Any], like: dict[str, Any] | None = None) -> Source:
    """Opens an exported program or TorchScript on the settings' device. `like` describes what was compiled from it."""
    parsed = [_core.InputSpec(os.fsencode(spec)) for spec in specs]
    model = _load(path, keywords["device"])
    if isinstance(model, ExportedProgram):
        examples = [each for each in _user_inputs(model) if isinstance(each, torch.Tensor)]
        if parsed and len(parsed) != len(examples):
            raise InputError(f"{path} takes {len(examples)} tensors, and got {len(parsed)} specs")
        return Source(model, [_fitted(*each) for each in zip(parsed, examples, strict=False)], keywords)
    floats = list({each.dtype for each in model.parameters() if each.is_floating_point()})
    inputs = [_input(spec, floats[0] if len(floats) == 1 else torch.float32) for spec in parsed]
    allowed = keywords.get("enabled_precisions", ())
    if like is not None:
        inputs = [described(port) for port in like["inputs"] if port["kind"] == "tensor"]
        allowed = [getattr(torch, each["dtype"]) for each in like["weights"].values()]
    return Source(in_precision_of_inputs(model.eval(), inputs, allowed), inputs, keywords)


def _load_program(path: Path) -> ExportedProgram:
    """PyTorch logs why it cannot, and then raises an error that points to the log."""
    records: list[logging.LogRecord] = []
    log = logging.getLogger("torch.export")
    log.addFilter(records.append)  # type: ignore[arg-type]
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.export.load(file)
    except (RuntimeError, KeyError, AssertionError) as error:
        cause = next((each.exc_info[1] for each in records if each.exc_info), error)
        hint = "If the model's own code defines a type or an operator that is missing, pass --import MODULE."
        raise ValueError(f"{first_line(cause)} {hint}") from error
    finally:
        log.removeFilter(records.append)  # type: ignore[arg-type]


def _load(path: Path, device: torch.device) -> Any:
    if not is_pytorchs(path):
        raise FileError(f"{path} was written by neither torch.export.save nor torch.jit.save")
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            return torch.jit.load(path, map_location=device)
        if "data.pkl" in names:
            raise ValueError("it comes from torch.save, and holds no program: use torch.export.save")
        program = _load_program(path)
    except (zipfile.BadZipFile, RuntimeError, ValueError) as error:
        raise FileError(f"cannot open {path}: {first_line(error)}") from error
    tensors = [*program.state_dict.values(), *_user_inputs(program)]
    is_there = any(isinstance(each, torch.Tensor) and each.device == device for each in tensors)
    # Moving a fake tensor asks whether its sizes are 1, which must not shut those sizes out.
    shape_env = fake_mode_of([node.meta.get("val") for node in program.graph.nodes]).shape_env
    with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
        return program if is_there else move_to_device_pass(program, device)


def _user_inputs(program: ExportedProgram) -> list[Any]:
    specs = program.graph_signature.input_specs
    pairs = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [node.meta.get("val") for spec, node in pairs if spec.kind.name == "USER_INPUT"]


def _nested(program: ExportedProgram, inputs: list[Input]) -> Any:
    rest = iter(inputs)
    leaves = [next(rest) if isinstance(each, torch.Tensor) else None for each in _user_inputs(program)]
    return program.call_spec.in_spec.unflatten(leaves)


def _input(spec: _core.InputSpec, default_type: torch.dtype) -> Input:
    channels_last = torch.channels_last if len(spec.opt_shape) == len("NCHW") else torch.channels_last_3d
    return Input(
        min_shape=spec.min_shape,
        opt_shape=spec.opt_shape,
        max_shape=spec.max_shape,
        dtype=getattr(torch, spec.dtype) if spec.dtype else default_type,
        format=channels_last if spec.channels_last else torch.contiguous_format,
    )


def _fitted(spec: _core.InputSpec, example: torch.Tensor) -> Input:
    """A spec cannot change a program. It names the usual sizes."""
    given = _input(spec, example.dtype)
    sizes = zip(example.shape, given.min_shape, given.max_shape, strict=False)
    fits = all(not isinstance(size, int) or size == low == high for size, low, high in sizes)
    if not fits or given.dtype != example.dtype or len(given.opt_shape) != example.dim():
        raise InputError(f"the program takes {example.dtype}{list(example.shape)}, which {given} does not fit")
    return given


def example_arguments(compiled: CompiledModule, source: Source | None, options: argparse.Namespace) -> Any:
    """The arguments of one call, on the module's device: from files, from the specs, from the program, or random."""
    description = compiled.describe()
    with seeded():
        own = getattr(source.model, "example_inputs", None) if source else None
        if options.input:
            arguments = compiled.arguments(read_leaves(options.input, description["inputs"]))
        elif options.specs:
            arguments = compiled.arguments(_from_specs(options.specs, description["inputs"], own))
        else:
            arguments = own or compiled.arguments(random_leaves(description["inputs"]))
    return pytree.tree_map_only(torch.Tensor, lambda each: each.detach().to(description["device"]), arguments)


def _from_specs(specs: list[str], ports: list[Any], own: Any) -> list[Any]:
    """At their usual sizes. A program's own examples are resized, since they hold valid indices."""
    leaves = random_leaves(ports)
    tensors = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if len(specs) != len(tensors):
        raise InputError(f"the model takes {len(tensors)} tensors, and got {len(specs)} specs")
    examples = [each for each in pytree.tree_leaves(own) if isinstance(each, torch.Tensor)]
    for number, (position, spec) in enumerate(zip(tensors, specs, strict=True)):
        given = _input(_core.InputSpec(os.fsencode(spec)), leaves[position].dtype)
        leaves[position] = resized(examples[number], given.opt_shape) if examples else given.torch_tensor
    return leaves
