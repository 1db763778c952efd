"""PyTorch makes the results that are views or numbers. For callers without it, one more engine copies them out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_kiln import _core
from torch_kiln._errors import Error
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import value_of
from torch_kiln._lowering.lower import Lowering
from torch_kiln._running.ports import number_type

aten = torch.ops.aten


def copying_network(
    lowering: Lowering, values: Sequence[Any], source_of: Callable[[Node], Any], is_given: Callable[[Node], bool]
) -> tuple[_core.Network, list[Node]] | None:
    """A network that gives a new tensor for each node or number, and the given nodes that its references stand for.

    It is None if an engine cannot make one of them.
    """
    graph = Graph()
    given: list[Node] = []
    copies: dict[Node, Node] = {}

    def copy(value: Any) -> Any:
        node = source_of(value) if isinstance(value, Node) else value
        if not isinstance(node, Node):
            return node
        if node not in copies and is_given(node):
            with graph.inserting_after(copies[given[-1]]) if given else graph.inserting_before(None):
                copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = value_of(node)
            given.append(node)
        elif node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    def fresh(value: Any) -> Node:
        source = copy(value)
        fake = value_of(source) if isinstance(source, Node) else source
        dtype = number_type(fake)
        if dtype is None:
            node = graph.call_function(aten.clone.default, (source,))
        else:
            node = graph.call_function(aten.full.default, ([], source), {"dtype": dtype})
        with graphs.faking(lowering.program.mode):
            node.meta["val"] = torch.empty((), dtype=dtype) if dtype else fake.new_empty(fake.shape)
        return node

    results = [fresh(value) for value in values]
    graph.output(tuple(results))
    serialized = lowering.serialize(graph)
    program = _core.Program(serialized.json())
    if any(program.refusals(lowering.options)):
        return None
    outputs = [serialized.refs[node] for node in results]
    try:
        return program.convert(list(range(len(serialized.nodes))), [], outputs, [], lowering.options), given
    except Error:
        return None
