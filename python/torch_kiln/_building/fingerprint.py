"""Tells whether two traces of one module compute the same thing.

Many guards change nothing: `x.expand(n, 4)` asks whether n is 1 only to choose a stride.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_kiln._building.build import Build
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, SUBGRAPH, value_of
from torch_kiln._graph.sizes import expression_of
from torch_kiln._lowering.aliases import RESULT

# These give their first argument when they keep its shape.
_RESHAPES = {f"aten.{name}" for name in ("alias", "clone", "contiguous", "expand", "reshape", "slice", "view")}

_LARGEST_COMPARED = 4096


class Fingerprints:
    """Numbers values so that equal numbers mean equal computations, at the sizes that `sample` evaluates for."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, build: Build, sample: Callable[[Any], tuple[int, ...]]) -> Hashable:
        """`sample` gives the values of a symbolic integer, and raises KeyError if that depends on data."""
        program = build.program
        try:
            computed = self._graph(program.graph, sample), self._graph(build.lowering.views, sample)
        except KeyError:
            return object()
        return computed, tuple(source.name for source in program.updated), str(program.result_structure)

    def _graph(self, graph: Graph, sample: Callable[[Any], tuple[int, ...]]) -> Hashable:
        numbers: dict[Node, int] = {}

        def describe(value: Any) -> Hashable:
            if isinstance(value, Node):
                return describe(value_of(value)) if graphs.is_arithmetic(value) else numbers[value]
            if isinstance(value, list | tuple | dict):
                return tuple(map(describe, value.items() if isinstance(value, dict) else value))
            if isinstance(value, torch.Tensor):
                return value.dtype, describe(value.shape)
            if isinstance(value, torch.SymFloat):
                return repr(float(expression_of(value))) if expression_of(value).is_number else object()
            return sample(value) if isinstance(value, int | torch.SymInt | torch.SymBool) else repr(value)

        effects = []
        for node in graph.nodes:
            name = graphs.operator_name(node.target)
            result = describe(value_of(node)) if node.op != "output" and not graphs.is_arithmetic(node) else None
            if name.rpartition(".")[0] in _RESHAPES and result == describe(value_of(node.args[0])):
                numbers[node] = numbers[node.all_input_nodes[0]]
            elif name == "aten._assert_scalar.default":
                effects += [object()] if 0 in sample(value_of(node.args[0])) else []
            elif node.op == "placeholder":
                numbers[node] = self._number((_identity(node), result))
            elif node.op == "get_attr":
                numbers[node] = self._number(
                    self._graph(node.meta[SUBGRAPH], sample) if isinstance(node.meta[SUBGRAPH], Graph) else object()
                )
            elif not graphs.is_arithmetic(node):
                numbers[node] = self._number((name, describe(_arguments(node)), result))
                effects += [numbers[node]] if node.op == "output" or graphs.has_effect(node) else []
        return tuple(effects)

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))


def _arguments(node: Node) -> Any:
    """PyTorch spells the bounds of a slice otherwise once they are fixed. Its end follows from its shape."""
    if node.target is not torch.ops.aten.slice.Tensor:
        return node.args, node.kwargs
    arguments = graphs.arguments_of(node)
    return arguments | {"start": arguments["start"] or 0, "end": None}


def _identity(node: Node) -> Any:
    """A constant that the trace made, as torch.tensor([n]) does, is known by its contents."""
    source = node.meta.get(SOURCE)
    if source is None:
        return node.meta.get(RESULT, node.name)
    if not isinstance(source.value, torch.Tensor):
        return source.name
    return (
        source.value.data_ptr()
        if source.value.numel() > _LARGEST_COMPARED
        else (source.name, repr(source.value.tolist()))
    )
