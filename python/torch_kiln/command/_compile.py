"""`kiln compile` and `kiln verify`."""

import argparse
from pathlib import Path

import torch

from torch_kiln._files.kiln_file import load
from torch_kiln._files.saving import save
from torch_kiln._inspection.verify import MismatchError, verify
from torch_kiln._module import CompiledModule
from torch_kiln.command import _flags as flags
from torch_kiln.command._models import Source, declare_inputs, example_arguments, input_paths, open_source
from torch_kiln.command._tensor_files import check_destinations

_SOURCE_HELP = "a file from torch.export.save or torch.jit.save"


def _declare_check(parser: argparse.ArgumentParser) -> None:
    declare_inputs(parser)
    parser.add_argument("--rtol", type=float, help="allowed error, as a share of a result's largest value")
    parser.add_argument("--atol", type=float, help="allowed error beyond that (default: 0)")


def declare_compile(parser: argparse.ArgumentParser) -> None:
    """The arguments of `kiln compile`."""
    parser.add_argument("model", type=Path, help=_SOURCE_HELP)
    parser.add_argument("output", type=Path, help="the .kiln file to write, or a .pt2 or .ts file that holds one")
    _declare_check(parser)
    parser.add_argument("--no-threshold-check", "--no-check", action="store_true", help="do not compare with PyTorch")
    parser.add_argument("--check-method-support", action="store_true", help="only say if all can run in an engine")
    flags.declare_settings(parser)


def compile_model(options: argparse.Namespace) -> None:
    """Compile a model, check it against PyTorch, and save it."""
    check_destinations([options.output], [options.model, *input_paths(options)])
    source = open_source(options.model, options.specs, flags.keywords_of(options))
    if options.check_method_support:
        source.check_support()
        print("Every operator can run in an engine.")
        return
    compiled = source.compile()
    if not isinstance(compiled, CompiledModule):  # A dry run.
        return
    if not options.no_threshold_check:
        try:
            _check(compiled, source, options)
        except MismatchError as error:
            raise MismatchError(f"{error} {options.output} was not written.") from error
    save(compiled, options.output)
    left = compiled.describe()["fallback"]
    print(f"Wrote {options.output}." + (f" PyTorch runs {', '.join(left)}." if left else ""))


def declare_verify(parser: argparse.ArgumentParser) -> None:
    """The arguments of `kiln verify`."""
    parser.add_argument("compiled", type=Path, help="a .kiln file")
    parser.add_argument("model", type=Path, help=_SOURCE_HELP)
    _declare_check(parser)
    flags.declare_device(parser)


def verify_model(options: argparse.Namespace) -> None:
    """Compare a compiled model with PyTorch, at the smallest, usual and largest sizes."""
    compiled = load(options.compiled, device=flags.prepare_device(options))
    description = compiled.describe()
    keywords = {"device": torch.device(description["device"])}
    _check(compiled, open_source(options.model, options.specs, keywords, like=description), options)


def _check(compiled: CompiledModule, source: Source, options: argparse.Namespace) -> None:
    args, kwargs = example_arguments(compiled, source, options)
    for check in verify(compiled, source.model, args, kwarg_inputs=kwargs, rtol=options.rtol, atol=options.atol):
        print(check)
