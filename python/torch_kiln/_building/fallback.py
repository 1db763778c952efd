"""The parts of a program that PyTorch runs."""

import dataclasses
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SUBGRAPH, value_of

aten = torch.ops.aten


@dataclasses.dataclass
class Placement:
    """Where the model was traced, and where it runs. Tensors that it kept elsewhere stay there."""

    traced: torch.device
    device: torch.device

    def of(self, device: torch.device) -> torch.device:
        """Where a tensor that was traced on this device lies in a call."""
        is_main = device.type == self.traced.type and device.index in (None, self.traced.index)
        return self.device if is_main else device


def extract(
    nodes: Iterable[Node], results: Iterable[Node], placement: Placement, *, floats_as_tensors: bool = True
) -> tuple[Graph, list[Node]]:
    """A graph of some nodes of another, and the nodes that its inputs stand for.

    Between steps a float travels as a tensor, which is how engines take and give it, and a boolean as an integer.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    inputs: list[Node] = []

    def copy(node: Node) -> Node:
        if node in copies:
            return copies[node]
        value = value_of(node)
        if node.op == "get_attr" or graphs.is_arithmetic(node) or (graphs.is_item(node) and node.args[0] in copies):
            copies[node] = graph.node_copy(node, copy)
            return copies[node]
        inputs.append(node)
        copies[node] = graph.placeholder(node.name)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            copies[node] = graph.call_function(float if isinstance(value, torch.SymFloat) else bool, (copies[node],))
        return copies[node]

    def result(node: Node) -> Node:
        if isinstance(value_of(node), torch.Tensor) and value_of(node).is_neg():
            return graph.call_function(torch.resolve_neg, (copy(node),))
        if not floats_as_tensors or not isinstance(value_of(node), torch.SymFloat | float):
            return copy(node)
        return graph.call_function(torch.tensor, (copy(node),), {"dtype": torch.float64, "device": placement.device})

    for node in nodes:
        copies[node] = graph.node_copy(node, copy)
    graph.output(tuple(map(result, results)))
    return graph, inputs


def adapt(graph: Graph, placement: Placement) -> None:
    """Makes a traced graph fit the calls that it will serve."""
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda each: placement.of(each) if isinstance(each, torch.device) else each
        )
        # The strides of a call may differ from those of the trace.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target, node.args, node.kwargs = aten.reshape.default, tuple(graphs.arguments_of(node).values()), {}
        if isinstance(node.meta.get(SUBGRAPH), Graph):
            adapt(node.meta[SUBGRAPH], placement)
