"""A captured model, whichever route it came by."""

import dataclasses
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from torch_kiln._capture.guards import read_guards
from torch_kiln._capture.needless_guards import needless_guards
from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph.graphs import (
    SOURCE,
    Source,
    from_module,
    insert_call,
    outputs,
    placeholders,
    set_outputs,
    value_of,
)
from torch_kiln._graph.sizes import INT64_MAX, Size, Sizes, limits_of
from torch_kiln._tensors import identity_of, main_device


@dataclasses.dataclass
class Parameter:
    """One argument of the model."""

    name: str
    position: int  # Negative if it is passed by name alone.
    structure: pytree.TreeSpec
    by_name: bool = False  # Whether the example call passed it so.


@dataclasses.dataclass
class Program:
    """A flat graph, and how a call's arguments and result map to it."""

    # It gives the leaves of the result, and then the new value of each of `updated`.
    graph: Graph
    mode: FakeTensorMode
    sizes: Sizes
    parameters: list[Parameter]
    leaves: list[Source]  # Those of the arguments.
    result_structure: pytree.TreeSpec
    updated: list[Source] = dataclasses.field(default_factory=list)
    # Conditions on the sizes of the inputs, beside the shape environment's. None where the caller checks them all.
    guards: list[Any] | None = None
    takes_new_guards: bool = False  # Whether another trace will serve the sizes that a new guard shuts out.
    domain: Size | None = None  # Replaces the guards, where the program is known to hold beyond them.
    examples: list[Any] | None = None  # A real value for each of `leaves`, to calibrate on.

    def inputs(self) -> dict[Source, Node]:
        """The placeholder of each source."""
        return {node.meta[SOURCE]: node for node in placeholders(self.graph)}

    def all_guards(self) -> list[Any]:
        """Lowering may add guards, so this is final only after it."""
        if self.guards is None:
            return []
        shape_env = self.sizes.shape_env
        found = [*self.guards, *(guard.expr for guard in shape_env.guards)]
        distinct = dict.fromkeys(map(shape_env.replace, found))
        needless = set() if self.takes_new_guards else needless_guards(self.graph, distinct)
        return [guard for guard in distinct if guard not in needless and not _always_holds(guard)]

    def device(self) -> torch.device:
        """Where the model is."""
        values = pytree.tree_leaves([value_of(node) for node in self.graph.nodes])
        return main_device(values) or torch.device("cpu")


def _always_holds(guard: Any) -> bool:
    """PyTorch guards against overflow by comparing with the limit of int64, which no tensor's size comes near."""
    is_inequality = isinstance(guard, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)
    return guard == sympy.true or (is_inequality and any(abs(n) >= INT64_MAX for n in guard.atoms(sympy.Integer)))


def fake_mode_of(values: list[Any]) -> FakeTensorMode:
    """The mode that made these fake values."""
    leaves = pytree.tree_leaves(values)
    mode = next((leaf.fake_mode for leaf in leaves if hasattr(leaf, "fake_mode")), None) or detect_fake_mode()
    shape_env = next((leaf.node.shape_env for leaf in leaves if isinstance(leaf, torch.SymInt)), None)
    return mode or FakeTensorMode(shape_env=shape_env or ShapeEnv())


def from_exported(exported: ExportedProgram) -> Program:
    """Reads an exported program, and leaves it as it is."""
    mode = fake_mode_of([value_of(node) for node in exported.graph.nodes])
    graph = from_module(exported.graph_module, mode)
    assert mode.shape_env is not None
    sizes = Sizes(mode.shape_env)
    arguments = _attach_sources(exported, graph)
    sizes.name_inputs(arguments)
    _read_ranges(exported, sizes)

    args, kwargs = exported.call_spec.in_spec.unflatten([value_of(node) for node in arguments])
    signature = exported.module_call_graph[0].signature
    recorded = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
    names = [*recorded[: len(args)], *kwargs]
    structures = [child for group in exported.call_spec.in_spec.children() for child in group.children()]
    return Program(
        graph,
        mode,
        sizes,
        parameters=[
            Parameter(name, i if i < len(args) else -1, structures[i], i >= len(args)) for i, name in enumerate(names)
        ],
        leaves=[node.meta[SOURCE] for node in arguments],
        result_structure=exported.call_spec.out_spec,
        updated=_sort_outputs(exported, graph),
        guards=read_guards(exported, names, [*args, *kwargs.values()]),
        examples=exported.example_inputs and pytree.tree_leaves(exported.example_inputs),
    )


def _attach_sources(exported: ExportedProgram, graph: Graph) -> list[Node]:
    """Gives each placeholder its source, and returns those of the user's arguments."""
    held = {**exported.state_dict, **exported.constants}
    arguments, tokens = [], []
    first_holders: dict[Any, Node] = {}
    for spec, node in zip(exported.graph_signature.input_specs, placeholders(graph), strict=False):
        if spec.kind == InputKind.TOKEN:
            tokens.append(node)
            continue
        if spec.kind == InputKind.USER_INPUT:
            node.meta[SOURCE] = Source("argument", node.name)
            node.meta["val"] = getattr(spec.arg, "value", value_of(node))
            arguments.append(node)
            continue
        value = held[str(spec.target)]
        node.meta[SOURCE] = Source("weight", str(spec.target), value)
        if isinstance(value, torch.Tensor):
            # Tied weights are one tensor.
            first = first_holders.setdefault(identity_of(value), node)
            if first is not node:
                node.replace_all_uses_with(first)
    for token in tokens:
        _remove_token(token)
    return arguments


def _remove_token(token: Node) -> None:
    """A decomposed program threads a token through its effects. Their order in the graph says the same."""
    graph = token.graph
    for wrapped in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        _, op, *args = wrapped.args
        results = list(value_of(wrapped)[1:])
        wrapped.target, wrapped.args = op, tuple(args)
        wrapped.meta["val"] = results[0] if len(results) == 1 else results
        for item in list(wrapped.users):
            if item.args[1] > 0 and len(results) > 1:
                item.args = (wrapped, item.args[1] - 1)
            else:
                item.replace_all_uses_with(wrapped if item.args[1] > 0 else token)
                graph.erase_node(item)
    set_outputs(graph, [None if value is token else value for value in outputs(graph)])
    graph.erase_node(token)


def _read_ranges(exported: ExportedProgram, sizes: Sizes) -> None:
    shape_env = sizes.shape_env
    if not shape_env.specialize_zero_one:
        return
    for symbol in exported.range_constraints.keys() & shape_env.backed_var_to_val.keys():
        low, high = limits_of(exported.range_constraints[symbol])
        sources = shape_env.var_to_sources.get(symbol, ())
        named = any(source.name in shape_env.source_name_to_debug_name for source in sources)
        # Export assumes 2 or more of a size that the user gave no bound, and does not enforce it.
        sizes.ranges[symbol] = (0 if low == 2 and not named else low, high)  # noqa: PLR2004


def _sort_outputs(exported: ExportedProgram, graph: Graph) -> list[Source]:
    """Puts last the mutations that a functionalized program returns."""
    inputs = {node.meta[SOURCE].name: node for node in placeholders(graph)}
    results, updates = [], {}
    for spec, value in zip(exported.graph_signature.output_specs, outputs(graph), strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.target in inputs and spec.kind.name.endswith("MUTATION"):
            old = inputs[spec.target]
            copy = insert_call(graph.output_node(), torch.ops.aten.copy.default, old, value, like=old)
            updates[old.meta[SOURCE]] = copy
        elif spec.kind != OutputKind.TOKEN:
            raise UnsupportedOperatorError(f"Kiln compiles for inference, and the program returns a {spec.kind.name}")
    set_outputs(graph, [*results, *updates.values()])
    return list(updates)
