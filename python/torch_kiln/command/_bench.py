"""`kiln bench`."""

import argparse
import csv
import io
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_kiln._compile import trace
from torch_kiln._errors import InputError, first_line
from torch_kiln._files.archives import is_pytorchs
from torch_kiln._files.kiln_file import load
from torch_kiln._inspection.measure import Function, allocator_peak, call_seconds, through_aoti
from torch_kiln._module import CompiledModule
from torch_kiln._names import kind_of
from torch_kiln.command import _flags as flags
from torch_kiln.command._models import Source, declare_inputs, example_arguments, input_paths, open_source
from torch_kiln.command._tensor_files import check_destinations, write_whole
from torch_kiln.command.text import table

Row = dict[str, Any]

_INPUT_SETS = 4
_PERCENTILES = (50, 90, 99)
# Each field, with its heading and its form in a table.
_COLUMNS = {
    "name": ("", "{}"),
    **{f"p{each}_us": (f"p{each} (us)", "{:,.1f}") for each in _PERCENTILES},
    "calls": ("Calls", "{:,}"),
    "calls_per_second": ("Calls/s", "{:,.1f}"),
    "items_per_second": ("Items/s", "{:,.1f}"),
    "memory_bytes": ("Memory (bytes)", "{:,}"),
    "setup_seconds": ("Setup (s)", "{:.2f}"),
    "failure": ("Failure", "{:.100}"),
}


def _program(source: Source) -> ExportedProgram:
    return source.model if isinstance(source.model, ExportedProgram) else trace(source.model, source.inputs)


def _unchecked(program: ExportedProgram) -> Any:
    """The model itself would spend no time on checking its inputs."""
    module: Any = program.module(check_guards=False)
    module.validate_inputs = False
    return module


_PEERS: dict[str, Callable[[Source], Function]] = {
    "eager": lambda source: _unchecked(source.model) if isinstance(source.model, ExportedProgram) else source.model,
    "inductor": lambda source: torch.compile(_unchecked(_program(source)), dynamic=False),
    "aoti": lambda source: through_aoti(_program(source)),
}


def declare(parser: argparse.ArgumentParser) -> None:
    """The arguments of `kiln bench`."""
    add = parser.add_argument
    add("model", type=Path, help="a .kiln file, or for a comparison a file from torch.export.save or torch.jit.save")
    declare_inputs(parser)
    add("--peers", type=_peers, metavar="LIST", help=f"some of {','.join(_PEERS)}, or none (default: all)")
    add("--seconds", type=_duration, default=1.0, help="how long to time each (default: 1)")
    add("--format", choices=["table", "csv", "json"], help="default: by the output's name, or else table")
    add("-o", "--output", type=Path, metavar="FILE", help="write the result there")
    flags.declare_settings(parser)


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else list(dict.fromkeys(name.strip() for name in text.split(",")))
    if not _PEERS.keys() >= set(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not none, or some of {','.join(_PEERS)}")
    return names


def _duration(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is no length of time")
    return float(text)


def bench(options: argparse.Namespace) -> None:
    """Time a model, beside eager PyTorch, Inductor and AOTInductor."""
    check_destinations([options.output] if options.output else [], [options.model, *input_paths(options)])
    keywords = flags.keywords_of(options)
    source = open_source(options.model, options.specs, keywords) if is_pytorchs(options.model) else None
    if source is None and options.peers:
        raise InputError(f"{options.model} holds no model that PyTorch can run: for peers, name the file it came from")
    device = keywords["device"]
    with torch.cuda.device(device if device.type == "cuda" else -1):
        start = time.perf_counter()
        compiled = source.compile(dryrun=False) if source else load(options.model, **keywords)
        setup = time.perf_counter() - start
        timer = _Timer(example_arguments(compiled, source, options), device.type, options.seconds)
        rows = [timer.measure("kiln", lambda: compiled, setup)]
        for name in (_PEERS if options.peers is None else options.peers) if source else ():
            rows.append(_measure_peer(timer, name, source))  # noqa: PERF401
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    report = {"machine": machine, "pytorch": torch.__version__, "inputs": timer.inputs, "results": rows}
    text = _formatted(report, options.format or (options.output.suffix[1:].lower() if options.output else "table"))
    if options.output:
        write_whole(options.output, text.encode())
    else:
        sys.stdout.write(text)


def _measure_peer(timer: "_Timer", name: str, source: Any) -> Row:
    """A peer that fails does not cost the others' figures."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return timer.measure(name, lambda: _PEERS[name](source))
    except Exception as error:  # noqa: BLE001
        failure = f"{type(error).__name__}: {first_line(error)}"
        warnings.warn(f"{name} failed: {failure}", stacklevel=1)
        return dict.fromkeys(_COLUMNS) | {"name": name, "failure": failure}


class _Timer:
    def __init__(self, arguments: Any, device: str, seconds: float) -> None:
        self._arguments, self._device, self._seconds = arguments, device, seconds
        tensors = [each for each in pytree.tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        self.inputs = list(map(kind_of, tensors))
        self._items = len(tensors[0]) if tensors and tensors[0].dim() else 1

    def measure(self, name: str, make: Callable[[], Function], setup: float = 0) -> Row:
        """The setup lasts until the first result."""
        input_sets = [pytree.tree_map_only(torch.Tensor, torch.clone, self._arguments) for _ in range(_INPUT_SETS)]
        start = time.perf_counter()
        function = make()

        def call(args: Any, kwargs: Any) -> Any:
            return function(*args, **kwargs)

        call(*input_sets[0])
        setup += time.perf_counter() - start
        times = call_seconds(call, input_sets, self._device, self._seconds)
        memory = allocator_peak(call, input_sets[0], self._device)
        if isinstance(function, CompiledModule):
            function.check_errors()
            memory += function.release_memory()
        return {
            "name": name,
            **{f"p{each}_us": float(np.percentile(times, each)) * 1e6 for each in _PERCENTILES},
            "calls": len(times),
            "calls_per_second": 1 / statistics.fmean(times),
            "items_per_second": self._items / statistics.fmean(times),
            "memory_bytes": memory,
            "setup_seconds": setup,
            "failure": None,
        }


def _formatted(report: dict[str, Any], form: str) -> str:
    rows = report["results"]
    if form == "json":
        return json.dumps(report, indent=1) + "\n"
    if form == "csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()
    used = {field: column for field, column in _COLUMNS.items() if any(row[field] is not None for row in rows)}
    cells = [
        ["" if row[field] is None else shape.format(row[field]) for field, (_, shape) in used.items()] for row in rows
    ]
    heading = f"{report['machine']}, PyTorch {report['pytorch']}, inputs {', '.join(report['inputs'])}"
    return f"{heading}\n\n{table([[title for title, _ in used.values()], *cells])}\n"
