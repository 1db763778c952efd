"""The flags that become settings. They are torchtrtc's, with `--device` and `--set` for the rest."""

import argparse
import importlib
import json
import os
from typing import Any

import torch

from torch_kiln import _core
from torch_kiln._config.device import NO_DLA, torch_device
from torch_kiln._config.settings import CompilationSettings, choose_device
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln._lowering.converters import load_converters

_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_LIST: dict[str, Any] = {"action": "append", "metavar": "NAME"}


def _precision(name: str) -> Any:
    return getattr(torch, _core.type_name(os.fsencode(name)))


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, getattr(torch, value) if isinstance(vars(torch).get(value), torch.dtype) else value


# Each setting's flags. One with no help is only accepted, or is refused, as its setting is.
_SETTINGS: dict[str, tuple[list[str], dict[str, Any], str]] = {
    "require_full_compilation": (
        ["--require-full-compilation", "--save-engine"],
        _SWITCH,
        "fail if an operator would stay in PyTorch, which a C++ program cannot run",
    ),
    "torch_executed_ops": (["--teo", "--torch-executed-op"], _LIST, "keep an operator in PyTorch"),
    "torch_executed_modules": (["--tem", "--torch-executed-mod"], _LIST, "keep a module in PyTorch"),
    "min_block_size": (["--mbs", "--min-block-size"], _NUMBER, "the fewest operators that earn an engine"),
    "disable_tf32": (["--disable-tf32"], _SWITCH, "use full float32 in products"),
    "enabled_precisions": (["-p", "--enable-precision"], _LIST, "allow a type such as f16"),
    "optimization_level": (["--optimization-level"], _NUMBER, "from 0 to 5: compile time against speed"),
    "workspace_size": (["--workspace-size"], _NUMBER, "the most bytes of scratch memory for a library call"),
    "truncate_double": (["--truncate", "--truncate-long-double", "--truncate-64bit"], _SWITCH, ""),
    "sparse_weights": (["--sparse-weights"], _SWITCH, ""),
    "allow_shape_tensors": (["--allow-shape-tensors"], _SWITCH, ""),
    "num_avg_timing_iters": (["--num-avg-timing-iters"], _NUMBER, ""),
    "dla_sram_size": (["--dla-sram-size"], _NUMBER, ""),
    "dla_local_dram_size": (["--dla-local-dram-size"], _NUMBER, ""),
    "dla_global_dram_size": (["--dla-global-dram-size"], _NUMBER, ""),
}
_REFUSED = {
    "--dla-core": NO_DLA,
    "--calibration-cache-file": "the file is TensorRT's",
    "--embed-engine": "Kiln cannot run TensorRT's engines",
}


def declare_device(parser: argparse.ArgumentParser) -> None:
    """Where the model runs, and what it needs loaded."""
    add = parser.add_argument
    add("-d", "--device", "--device-type", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--gpu-id", **_NUMBER, help="the same as --device cuda:N")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="import what the model needs")
    add("--custom-torch-ops", action="append", default=[], metavar="LIBRARY", help="load PyTorch operators")
    add("--custom-converters", action="append", default=[], metavar="LIBRARY", help="load converters")


def declare_settings(parser: argparse.ArgumentParser) -> None:
    """All flags of a compile."""
    declare_device(parser)
    add = parser.add_argument
    for name, (flags, form, meaning) in _SETTINGS.items():
        add(*flags, dest=name, help=meaning or argparse.SUPPRESS, **form)
    add("--set", action="append", default=[], type=_setting, metavar="NAME=VALUE", help="any setting of compile")
    add("--engine-capability", default="standard", help=argparse.SUPPRESS)
    add("--allow-gpu-fallback", "--build-debuggable-engine", action="store_true", help=argparse.SUPPRESS)
    for flag in _REFUSED:
        add(flag, dest=flag, nargs="?", const=True, help=argparse.SUPPRESS)


def prepare_device(options: argparse.Namespace) -> torch.device | None:
    """Loads the libraries, and returns the device that was asked for, if one was."""
    for name in options.imports:
        importlib.import_module(name)
    for library in options.custom_torch_ops:
        torch.ops.load_library(library)
    for library in options.custom_converters:
        load_converters(library)
    if options.gpu_id is not None and options.device not in (None, "gpu", "cuda"):
        raise InputError(f"--gpu-id {options.gpu_id} does not go with --device {options.device}")
    name = options.device if options.gpu_id is None else f"cuda:{options.gpu_id}"
    return None if name is None else torch_device(name)


def keywords_of(options: argparse.Namespace) -> dict[str, Any]:
    """The settings, checked, with the device settled."""
    for flag, reason in _REFUSED.items():
        if getattr(options, flag) is not None:
            raise UnsupportedOperatorError(f"{flag} is refused: {reason}")
    keywords = {name: getattr(options, name) for name in _SETTINGS if getattr(options, name) is not None}
    keywords["enabled_precisions"] = [_precision(name) for name in options.enabled_precisions or ()]
    keywords["engine_capability"] = None if options.engine_capability == "standard" else options.engine_capability
    keywords["device"] = prepare_device(options) or ("cuda" if torch.cuda.is_available() else "cpu")
    keywords |= dict(options.set)
    return keywords | {"device": choose_device(CompilationSettings(**keywords), torch.device("cpu"))}
