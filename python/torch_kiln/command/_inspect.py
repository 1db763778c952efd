"""`kiln inspect` and `kiln ops`."""

import argparse
import json
from pathlib import Path
from typing import Any

from torch_kiln import _core
from torch_kiln._errors import InputError
from torch_kiln._files.archives import is_pytorchs
from torch_kiln._files.kiln_file import describe, load
from torch_kiln._inspection.explain import explain
from torch_kiln._inspection.samples import type_of
from torch_kiln._lowering.converters import load_converters
from torch_kiln._lowering.selection import registry_name
from torch_kiln._names import printable
from torch_kiln.command import _flags as flags
from torch_kiln.command._models import declare_inputs, example_arguments, input_paths, open_source
from torch_kiln.command._tensor_files import check_destinations
from torch_kiln.command.text import table


def declare_inspect(parser: argparse.ArgumentParser) -> None:
    """The arguments of `kiln inspect`."""
    parser.add_argument("model", type=Path, help="a .kiln file, or a file from torch.export.save or torch.jit.save")
    declare_inputs(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print all that a .kiln file says of itself")
    forms.add_argument("--html", type=Path, metavar="FILE", help="run the model, and write a page on its kernels")
    flags.declare_settings(parser)


def inspect(options: argparse.Namespace) -> None:
    """Say what a model takes and gives, and what runs in engines."""
    check_destinations([options.html] if options.html else [], [options.model, *input_paths(options)])
    keywords = flags.keywords_of(options)
    if is_pytorchs(options.model) and options.json:
        raise InputError(f"--json describes a .kiln file, and {options.model} is one of PyTorch's")
    source = open_source(options.model, options.specs, keywords) if is_pytorchs(options.model) else None
    if options.html:
        compiled = source.compile(dryrun=False) if source else load(options.model, **keywords)
        args, kwargs = example_arguments(compiled, source, options)
        explain(compiled, options.html, args, kwarg_inputs=kwargs, title=options.model.name)
        print(f"Wrote {options.html}.")
    elif source:
        source.compile(dryrun=True)
    else:
        description = describe(options.model)
        print(json.dumps(description, indent=1) if options.json else _summary(description))


def _summary(description: dict[str, Any]) -> str:
    def held(kind: str) -> str:
        tensors = description[kind].values()
        return f"{len(tensors)} tensors, {sum(each['bytes'] for each in tensors):,} bytes"

    facts = {
        "Format": f"version {description['version']}, written by {description['written_by']}",
        "Device": description["device"] + (f" ({description['built_for']})" if description["built_for"] else ""),
        "Engines": description["engines"],
        "Weights": held("weights"),
        "State": held("state"),
        "Left in PyTorch": ", ".join(description["fallback"]) or "nothing",
    }
    ports = [[kind, port["name"], type_of(port)] for kind in ("input", "output") for port in description[f"{kind}s"]]
    lines = [printable(f"{name}: {fact}") for name, fact in facts.items()]
    return "\n".join([*lines, "", table([["", "Name", "Type"], *ports])])


def declare_ops(parser: argparse.ArgumentParser) -> None:
    """The arguments of `kiln ops`."""
    parser.add_argument("text", nargs="?", default="", help="list only the names that hold this")
    parser.add_argument("--custom-converters", action="append", default=[], metavar="LIBRARY", help="load converters")


def list_operators(options: argparse.Namespace) -> None:
    """List the operators that have a converter. Many others are decomposed into these."""
    for library in options.custom_converters:
        load_converters(library)
    names = sorted({name for name in _core.operators() if registry_name(options.text).lower() in name.lower()})
    if not names:
        raise InputError(f"no converter's name holds {options.text!r}. `kiln inspect` says what a model would need.")
    print("\n".join(names))
