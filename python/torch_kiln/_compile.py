"""The entry points."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_kiln._build import Build, assemble
from torch_kiln._errors import InputError
from torch_kiln._module import CompiledModule
from torch_kiln._program import from_exported
from torch_kiln._settings import parse_settings
from torch_kiln._trace import Tracer, dimensions_of, gather_inputs, tune_for
from torch_kiln._variants import chooser, cover


def compile_module(
    module: Callable[..., Any] | ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> torch.nn.Module:
    """Compiles a module or a function for inference.

    The inputs mirror the arguments of a call, with an example or an `Input` in the place of each tensor.
    """
    if isinstance(module, ExportedProgram):
        return compile_exported(module, inputs, arg_inputs=arg_inputs, kwarg_inputs=kwarg_inputs, **keywords)
    if inputs is None and arg_inputs is None and kwarg_inputs is None:
        raise InputError("compile needs inputs: an example tensor or a torch_kiln.Input for each argument")
    settings = parse_settings(keywords)
    tracer = Tracer(module, gather_inputs(inputs, arg_inputs, kwarg_inputs))
    variants = cover(tracer, settings)
    assemblies = assemble([variant.build for variant in variants])
    if settings.dryrun:
        return tracer.module
    runners = [assembly.runner for assembly in assemblies]
    return CompiledModule(assemblies, chooser(variants, runners, tracer.dimensions) if len(variants) > 1 else None)


def compile_exported(
    exported_program: ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> torch.nn.Module:
    """Compiles an exported program, for all the sizes that it was exported for. An `Input` names the usual ones."""
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(f"dynamo.compile takes an ExportedProgram, not a {type(exported_program)}: use compile")
    settings = parse_settings(keywords)
    program = from_exported(exported_program)
    leaves = pytree.tree_leaves(gather_inputs(inputs, arg_inputs, kwarg_inputs))
    if len(leaves) == len(program.leaves):
        tune_for(program, dimensions_of(leaves))
    assemblies = assemble([Build(program, settings)])
    return exported_program.module() if settings.dryrun else CompiledModule(assemblies)


def trace(
    mod: Callable[..., Any],
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> ExportedProgram:
    """Exports a module over the ranges of its inputs. Where it branches on a size, the program holds one side."""
    parse_settings(keywords)  # None of them affects the trace.
    tracer = Tracer(mod, gather_inputs(inputs, arg_inputs, kwarg_inputs))
    return tracer.export(tracer.usual_sizes())


def networks(exported_program: ExportedProgram, **keywords: Any) -> list[str]:
    """For work on converters: the network of each engine, printed, with nothing built."""
    return Build(from_exported(exported_program), parse_settings(keywords)).networks()
