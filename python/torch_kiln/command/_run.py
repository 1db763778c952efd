"""`kiln run`."""

import argparse
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from torch_kiln._files.kiln_file import describe, load
from torch_kiln._names import kind_of
from torch_kiln._running.ports import number_type
from torch_kiln.command import _flags as flags
from torch_kiln.command import _tensor_files as files
from torch_kiln.command.text import table

_VALUES_SHOWN = 6


def declare(parser: argparse.ArgumentParser) -> None:
    """The arguments of `kiln run`."""
    parser.add_argument("model", type=Path, help="a .kiln file")
    parser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help=".npy or .safetensors files")
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="one .safetensors file for all outputs, or a file for each (default: print their beginnings)",
    )
    flags.declare_device(parser)


def run(options: argparse.Namespace) -> None:
    """Run a compiled model on tensors from files."""
    files.check_destinations(options.output, [options.model, *(files.split_name(each)[1] for each in options.inputs)])
    description = describe(options.model)
    files.check_outputs(options.output, description["outputs"])
    leaves = files.read_leaves(options.inputs, description["inputs"])

    compiled = load(options.model, device=flags.prepare_device(options))
    device = compiled.describe()["device"]
    args, kwargs = compiled.arguments(pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), leaves))
    results = pytree.tree_leaves(compiled(*args, **kwargs))
    compiled.check_errors()

    tensors = {
        port["name"]: torch.as_tensor(value, dtype=number_type(value))
        for port, value in zip(description["outputs"], results, strict=True)
        if port["kind"] != "constant"
    }
    if options.output:
        files.write_outputs(options.output, tensors)
    else:
        rows = [[name, kind_of(each), _beginning(each)] for name, each in tensors.items()]
        print(table([["Output", "Type", "Values"], *rows]))


def _beginning(tensor: torch.Tensor) -> str:
    values = tensor.flatten()[:_VALUES_SHOWN].tolist()
    shown = [f"{each:.6g}" if isinstance(each, float) else str(each) for each in values]
    return ", ".join(shown + ["..."] * (tensor.numel() > _VALUES_SHOWN))
