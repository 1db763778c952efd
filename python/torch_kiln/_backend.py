"""The backend of `torch.compile(model, backend="kiln")`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_static_address_type
from torch.fx import GraphModule, Interpreter
from torch.utils import _pytree as pytree

from torch_kiln import _graphs as graphs
from torch_kiln._build import Build, assemble
from torch_kiln._graphs import SOURCE, Source
from torch_kiln._module import CompiledModule
from torch_kiln._program import Parameter, Program, fake_mode_of
from torch_kiln._settings import parse_settings
from torch_kiln._shape_rules import exact_shape_rules
from torch_kiln._sizes import Sizes


def kiln_backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,  # noqa: ARG001
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `options` are the settings, and Inductor's `mode` changes nothing."""
    settings = parse_settings(options or {})
    program = _from_dynamo(module, example_inputs)
    if settings.device is not None:
        if torch.device(settings.device).type != program.device().type:
            warnings.warn(f"torch.compile runs a graph where its tensors are, on {program.device()}", stacklevel=2)
        settings.device = program.device()
    assemblies = assemble([Build(program, settings)])
    return module.forward if settings.dryrun else CompiledModule(assemblies).forward


def _from_dynamo(module: GraphModule, example_inputs: Sequence[Any]) -> Program:
    """Dynamo passes parameters and buffers as inputs, so each call reads them as they are then."""
    inputs = graphs.placeholders(module.graph)
    values = [node.meta["example_value"] for node in inputs]
    mode = fake_mode_of([*values, *(node.meta.get("example_value") for node in module.graph.nodes)])
    # Autocast's casts lie below the composite operators.
    autocasts = torch._C._is_any_autocast_enabled() or any(
        node.target is torch.amp.autocast_mode._enter_autocast for node in module.graph.nodes
    )
    with exact_shape_rules():
        graph = graphs.trace(Interpreter(module).run, values, mode, whole=not autocasts)
    leaves = graphs.placeholders(graph)[: len(inputs)]
    for node, original, value, example in zip(leaves, inputs, values, example_inputs, strict=True):
        node._rename(original.name)
        is_state = isinstance(example, torch.nn.Parameter) or get_static_address_type(example) is not None
        node.meta.update({"val": value, SOURCE: Source("state" if is_state else "argument", node.name)})
    assert mode.shape_env is not None
    sizes = Sizes(mode.shape_env)
    sizes.name_inputs(leaves)
    return Program(
        graph,
        mode,
        sizes,
        parameters=[Parameter(node.name, i, pytree.tree_structure(0)) for i, node in enumerate(leaves)],
        leaves=[node.meta[SOURCE] for node in leaves],
        result_structure=pytree.tree_structure((0,) * len(graphs.outputs(graph))),
        takes_new_guards=True,
    )
