"""The backend of `torch.compile(model, backend="kiln")`."""

import functools
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import EntryPoint
from typing import Any

import torch
from torch._dynamo.backends import registry
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.utils import get_static_address_type
from torch.fx import GraphModule, Interpreter, Node
from torch.utils import _pytree as pytree

from torch_kiln._building.build import Build
from torch_kiln._capture.program import Parameter, Program, fake_mode_of
from torch_kiln._capture.shape_rules import exact_shape_rules
from torch_kiln._capture.wrappers import has_wrapper_tensors, on_plain_tensors
from torch_kiln._compile import finish
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import Error
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, Source
from torch_kiln._graph.sizes import Sizes

NAMES = ("kiln", "torch_kiln", "aot_torch_kiln_aten", "tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten")


def offer_names() -> None:
    """Offers the names as an installed package would, so that whoever else registers one, now or later, gets it."""
    registry._discover_entrypoint_backends()
    for name in NAMES:
        registry._BACKENDS.setdefault(name, EntryPoint(name, f"{__name__}:kiln_backend", "torch_dynamo_backends"))


def kiln_backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,  # noqa: ARG001
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `options` are the settings, and Inductor's `mode` changes nothing."""
    if has_wrapper_tensors(module):
        return on_plain_tensors(module, example_inputs, functools.partial(kiln_backend, options=options))
    start, settings = time.perf_counter(), CompilationSettings(**options or {})
    if settings.autocast_calibration_dataloader is not None or settings.calibration_dataloader is not None:
        warnings.warn("torch.compile calibrates each graph on its first call, not on the data loader", stacklevel=2)
        settings.autocast_calibration_dataloader = settings.calibration_dataloader = None
    try:
        program = _from_dynamo(module, example_inputs)
        kept = _fold_weights(program, module, example_inputs) if settings.immutable_weights else None
        if settings.device is not None:
            if settings.device.type != program.device().type:
                warnings.warn(f"torch.compile runs a graph where its tensors are, on {program.device()}", stacklevel=2)
            settings.device = program.device()
        compiled = finish([Build(program, settings)], start)
    except Error as error:
        if settings.pass_through_build_failures:
            raise
        warnings.warn(f"PyTorch runs this graph, since Kiln could not build it: {error}", stacklevel=2)
        compiled = None
    if compiled is None:
        return module.forward
    run = compiled.__call__ if compiled._forward_hooks else compiled.forward
    return run if kept is None else lambda *inputs: run(*[inputs[i] for i in kept])


def _from_dynamo(module: GraphModule, example_inputs: Sequence[Any]) -> Program:
    """Each call reads the model's tensors as they are then, whether Dynamo passes them or its graph holds them."""
    inputs = graphs.placeholders(module.graph)
    values = [node.meta["example_value"] for node in inputs]
    mode = fake_mode_of([*values, *(node.meta.get("example_value") for node in module.graph.nodes)])
    # Autocast's casts lie below the composite operators.
    autocasts = torch._C._is_any_autocast_enabled() or any(
        node.target is torch.amp.autocast_mode._enter_autocast for node in module.graph.nodes
    )
    with exact_shape_rules():
        graph = graphs.trace(Interpreter(module).run, values, mode, whole=not autocasts)
    leaves, held = graphs.placeholders(graph)[: len(inputs)], graphs.placeholders(graph)[len(inputs) :]
    for node, original, value, example in zip(leaves, inputs, values, example_inputs, strict=True):
        node._rename(original.name)
        is_state = isinstance(example, torch.nn.Parameter) or get_static_address_type(example) is not None
        node.meta.update({"val": value, SOURCE: Source("state" if is_state else "argument", node.name)})
    own = {id(tensor) for tensor in _tensors_of(module)}
    for source in (node.meta[SOURCE] for node in held):
        source.role = "state" if id(source.value) in own else source.role
    assert mode.shape_env is not None
    sizes = Sizes(mode.shape_env)
    sizes.name_inputs(leaves)
    return Program(
        graph,
        mode,
        sizes,
        parameters=_by_position([node.meta[SOURCE] for node in leaves]),
        leaves=[node.meta[SOURCE] for node in leaves],
        result_structure=pytree.tree_structure((0,) * len(graphs.outputs(graph))),
        takes_new_guards=True,
        examples=[each.node.hint if isinstance(each, torch.SymInt) else each for each in example_inputs],
    )


def _by_position(sources: list[Source]) -> list[Parameter]:
    return [Parameter(source.name, position, pytree.tree_structure(0)) for position, source in enumerate(sources)]


def _tensors_of(module: GraphModule) -> list[Any]:
    attributes = [value for each in module.modules() for value in vars(each).values()]
    return [*module.parameters(), *module.buffers(), *(each for each in attributes if isinstance(each, torch.Tensor))]


def _fold_weights(program: Program, module: GraphModule, example_inputs: Sequence[Any]) -> list[int]:
    """Makes weights of the parameters and of batch norm's statistics. Returns the positions of the other inputs."""
    nodes = program.inputs()
    given = dict(zip(program.leaves, zip(graphs.placeholders(module.graph), example_inputs, strict=True), strict=True))
    for source, node in nodes.items():
        original, tensor = given.get(source, (None, source.value))
        if source.role == "state" and _is_weight(node, tensor):
            source.role, source.value = "weight", tensor
            if original is not None:
                # Dynamo would use this graph for every module of the same class.
                install_guard(original._dynamo_source.make_guard(GuardBuilder.ID_MATCH))  # type: ignore[attr-defined]
    kept = [position for position, source in enumerate(program.leaves) if source.role != "weight"]
    program.leaves = [program.leaves[position] for position in kept]
    program.examples = program.examples and [program.examples[position] for position in kept]
    program.parameters = _by_position(program.leaves)
    return kept


def _is_weight(node: Node, tensor: torch.Tensor) -> bool:
    """Another buffer may be a cache, which another of Dynamo's graphs writes to."""
    is_statistic = all("batch_norm" in graphs.operator_name(user.target) for user in node.users)
    is_static = all(isinstance(size, int) for size in graphs.value_of(node).shape)
    return is_static and (isinstance(tensor, torch.nn.Parameter) or is_statistic)
