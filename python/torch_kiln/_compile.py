"""The entry points."""

import contextlib
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from logging import DEBUG
from typing import Any, TypeVar, cast

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from torch_kiln import logging
from torch_kiln._building.build import Build, assemble
from torch_kiln._building.engine_cache import through_custom_cache
from torch_kiln._building.report import report
from torch_kiln._building.variants import choice_between, cover
from torch_kiln._capture.program import Program, from_exported
from torch_kiln._capture.torchscript import in_precision_of_inputs
from torch_kiln._capture.trace import Dimension, Tracer, gather_inputs, tune_for
from torch_kiln._config.input import Input
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import InputError
from torch_kiln._graph.graphs import value_of
from torch_kiln._graph.sizes import expression_of
from torch_kiln._module import CompiledModule
from torch_kiln._precision.mixed import mix_precision

# Those of each module that was compiled in this process.
SETTINGS: weakref.WeakKeyDictionary[CompiledModule, CompilationSettings] = weakref.WeakKeyDictionary()
OBSERVERS: list[Callable[[CompiledModule], None]] = []  # Each is told of every module.

IRS = ("default", "dynamo", "torch_compile", "ts", "torchscript", "fx")

Function = TypeVar("Function", bound=Callable[..., Any])


def one_at_a_time(function: Function) -> Function:
    """Tracing changes PyTorch's global state, so threads take turns. The lock is Dynamo's, which traces too."""

    @functools.wraps(function)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with compile_lock:
            return function(*args, **kwargs)

    return cast("Function", locked)


@one_at_a_time
def compile_module(
    module: Callable[..., Any] | ExportedProgram,
    ir: Any = "default",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    enabled_precisions: Any = None,
    **keywords: Any,
) -> Any:
    """Compiles a module, a function, TorchScript or an exported program for inference.

    The inputs mirror the arguments of a call, with an example or an `Input` in the place of each tensor. They may also
    come second, in the place of `ir`, of which only "torch_compile" takes another way than the rest.
    """
    if not isinstance(ir, str) and inputs is None:
        ir, inputs = "default", ir
    if not isinstance(ir, str) or ir not in IRS:
        raise InputError(f"ir is one of {', '.join(IRS)}, and got {ir!r}")
    keywords["enabled_precisions"] = enabled_precisions
    if ir == "torch_compile":
        return _through_dynamo(module, keywords)
    if isinstance(module, ExportedProgram):
        return compile_exported(module, inputs, arg_inputs=arg_inputs, kwarg_inputs=kwarg_inputs, **keywords)
    inputs = keywords.pop("input_signature", None) if inputs is None else inputs
    if inputs is None and arg_inputs is None and kwarg_inputs is None:
        raise InputError("compile needs inputs: an example tensor or a torch_kiln.Input for each argument")
    start, settings = time.perf_counter(), CompilationSettings(**keywords)
    tracer = _tracer(module, gather_inputs(inputs, arg_inputs, kwarg_inputs), settings)
    variants = cover(tracer, settings)
    compiled = finish([variant.build for variant in variants], start, choice_between(variants, tracer.dimensions))
    if compiled is None:
        return module if isinstance(module, torch.nn.Module) else tracer.module
    if settings.offload_module_to_cpu and isinstance(module, torch.nn.Module):
        module.cpu()
    return compiled


def _tracer(module: Any, inputs: tuple[Any, Any], settings: CompilationSettings) -> Tracer:
    return Tracer(in_precision_of_inputs(module, inputs, settings.enabled_precisions), inputs, settings.device)


def _through_dynamo(module: Any, keywords: dict[str, Any]) -> Any:
    dynamic = keywords.pop("dynamic", False)
    CompilationSettings(**keywords)  # Dynamo would report a bad one only at the first call.
    model = module.module() if isinstance(module, ExportedProgram) else module
    return torch.compile(model, backend="kiln", dynamic=dynamic, options=keywords)


@one_at_a_time
def compile_exported(
    exported_program: ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Compiles an exported program, for all the sizes that it was exported for. An `Input` names the usual ones."""
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(f"dynamo.compile takes an ExportedProgram, not a {type(exported_program)}: use compile")
    start, settings = time.perf_counter(), CompilationSettings(**keywords)
    program = from_exported(exported_program)
    names = [parameter.name for parameter in program.parameters]
    leaves = pytree.tree_leaves(_ordered_inputs(names, *gather_inputs(inputs, arg_inputs, kwarg_inputs)))
    if len(leaves) == len(program.leaves):
        _tune_for(program, leaves)
    compiled = finish([Build(program, settings)], start)
    if compiled is None:
        return exported_program.module()
    if settings.offload_module_to_cpu:
        for parameter in exported_program.parameters():
            parameter.data = parameter.data.cpu()
    return compiled


def _ordered_inputs(names: Sequence[str], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments, with the keywords in the order of the model's parameters."""
    return args, {name: kwargs[name] for name in names if name in kwargs} | kwargs


def _tune_for(program: Program, leaves: list[Any]) -> None:
    """Takes the usual sizes from examples and `Input`s, where the program's sizes vary."""
    nodes = program.inputs()
    for position, (source, leaf) in enumerate(zip(program.leaves, leaves, strict=True)):
        given = Input.from_tensor(leaf) if isinstance(leaf, torch.Tensor) else leaf
        if not isinstance(given, Input):
            continue
        shape = getattr(value_of(nodes[source]), "shape", None)
        if shape is None or len(shape) != len(given.opt_shape):
            takes = "no tensor" if shape is None else f"rank {len(shape)}"
            raise InputError(f"the program takes {takes} as {source.name}, which {given} does not fit")
        for axis, (size, least, usual, most) in enumerate(
            zip(shape, given.min_shape, given.opt_shape, given.max_shape, strict=True)
        ):
            low, high = program.sizes.range_of(expression_of(size))
            if low == high and least != most:
                problem = f"dimension {axis} of {source.name} has a range, but the program was exported for {low} alone"
                warnings.warn(f"{problem}. Export with dynamic_shapes, or compile the module.", stacklevel=4)
            elif low < high and low <= usual <= high:
                tune_for(program, [Dimension(position, axis, least, usual, most)])


def finish(builds: list[Build], start: float, choice: dict[str, Any] | None = None) -> CompiledModule | None:
    """Builds the variants of one model into a module. A dry run gives none."""
    settings = builds[0].lowering.settings
    is_too_quiet = settings.debug and not logging.LOGGER.isEnabledFor(DEBUG)
    with logging.debug() if is_too_quiet else contextlib.nullcontext():
        mix_precision([build.lowering for build in builds])
        _log(builds)
        with through_custom_cache(builds):
            linked = assemble(builds, choice)
        if linked is None:
            return None
        compiled = CompiledModule(linked)
        logging.LOGGER.info("Compiled for %s in %.1f s.", builds[0].placement.device, time.perf_counter() - start)
    SETTINGS[compiled] = settings.without_data()
    if settings.dynamically_allocate_resources:
        releasing_memory(compiled)
    for observer in OBSERVERS:
        observer(compiled)
    return compiled


def releasing_memory(compiled: CompiledModule) -> RemovableHandle:
    """Until the handle is removed, each call ends by freeing its arenas."""
    return compiled.register_forward_hook(_release_memory)


def _release_memory(compiled: Any, *_: Any) -> None:
    compiled.release_memory()


@one_at_a_time
def check_support(module: Any, inputs: Any = None, kwarg_inputs: Any = None, **keywords: Any) -> None:
    """Raises, and names each operator, unless all can run in an engine. It builds nothing."""
    settings = CompilationSettings(**keywords | {"require_full_compilation": True, "dryrun": False})
    if isinstance(module, ExportedProgram):
        builds = [Build(from_exported(module), settings)]
    else:
        builds = [
            each.build for each in cover(_tracer(module, gather_inputs(inputs, None, kwarg_inputs), settings), settings)
        ]
    for build in builds:
        build.divide()


def _log(builds: Sequence[Build]) -> None:
    for build in builds:
        if logging.LOGGER.isEnabledFor(DEBUG):
            logging.LOGGER.debug("%s", report(build.divide()))
        if logging.LOGGER.isEnabledFor(logging.GRAPHS):
            logging.LOGGER.log(logging.GRAPHS, "%s", "\n\n".join([str(build.program.graph), *build.networks()]))


@one_at_a_time
def trace(
    mod: Callable[..., Any],
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> ExportedProgram:
    """Exports a module over the ranges of its inputs. Where it branches on a size, the program holds one side."""
    tracer = _tracer(mod, gather_inputs(inputs, arg_inputs, kwarg_inputs), CompilationSettings(**keywords))
    return tracer.export(tracer.usual_sizes())


@one_at_a_time
def networks(exported_program: ExportedProgram, **keywords: Any) -> list[str]:
    """For work on converters: the network of each engine, printed, with nothing built."""
    return Build(from_exported(exported_program), CompilationSettings(**keywords)).networks()
