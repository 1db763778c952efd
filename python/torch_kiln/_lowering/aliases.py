"""An engine's outputs are fresh tensors. Where eager's share memory, PyTorch takes the same views after the call."""

import collections
import itertools
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_kiln._capture.program import Program
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, value_of
from torch_kiln._graph.mutation import mutates, view_chain, written_roots

RESULT = "kiln_result"


def split_off_views(program: Program) -> Graph:
    """Returns the graph that makes the leaves of the result, and leaves the program giving only what that needs.

    Each of its placeholders has either a source, or the position of one of the program's outputs.
    """
    values = graphs.outputs(program.graph)
    count = len(values) - len(program.updated)
    chains = {value: _chain(value) for value in values[:count] if isinstance(value, Node)}
    sharing = collections.Counter(chain[-1] for chain in chains.values())
    views = _Views(program)
    leaves = {
        value: views.replay(chain) if views.is_visible(chain[-1]) or sharing[chain[-1]] > 1 else views.receive(value)
        for value, chain in chains.items()
    }
    views.graph.output(map_arg(tuple(values[:count]), leaves.__getitem__))
    graphs.set_outputs(program.graph, [*views.results, *values[count:]])
    return views.graph


def _chain(node: Node) -> list[Node]:
    """After `t_()` and the like, the tensor that the chain would lead to no longer has its old shape."""
    chain = view_chain(node)
    reshaped = (i for i, each in enumerate(chain) if torch.Tag.inplace_view in getattr(each.target, "tags", ()))
    return chain[: next(reshaped, len(chain)) + 1]


class _Views:
    def __init__(self, program: Program) -> None:
        self.graph = Graph()
        self.results: list[Node] = []  # What the program has to give.
        self._copies: dict[Node, Node] = {}
        self._written = {*program.updated, *(root.meta.get(SOURCE) for root in written_roots(program.graph))}

    def is_visible(self, node: Node) -> bool:
        """Whether the caller can reach the tensor. A weight is only a snapshot, unless the model writes to it."""
        source = node.meta.get(SOURCE) if node.op == "placeholder" else None
        return source is not None and (source.role != "weight" or source in self._written)

    def receive(self, node: Node) -> Node:
        if node not in self._copies:
            copy = self._copies[node] = self.graph.placeholder(node.name)
            copy.meta["val"] = value_of(node)
            if self.is_visible(node):
                copy.meta[SOURCE] = node.meta[SOURCE]
            else:
                copy.meta[RESULT] = len(self.results)
                self.results.append(node)
        return self._copies[node]

    def replay(self, chain: list[Node]) -> Node:
        self.receive(chain[-1])
        for base, node in itertools.pairwise(reversed(chain)):
            if node not in self._copies:
                self._copies[node] = self._view(node, base)
        return self._copies[chain[0]]

    def _view(self, node: Node, base: Node) -> Node:
        call: Any = node.args[0] if graphs.is_item(node) else node
        if mutates(call):
            return self._copies[base]
        copy = self.graph.node_copy(call, self.receive)
        return copy if call is node else self.graph.node_copy(node, lambda _: copy)


def put_in_constants(views: Graph, graph: Graph) -> None:
    """Tracing again turns a size that export has fixed into a number, which no step of a call would then give."""
    results = graphs.outputs(graph)
    for node in graphs.placeholders(views):
        if RESULT in node.meta and not isinstance(results[node.meta[RESULT]], Node):
            graphs.replace_uses(node, results[node.meta[RESULT]])
            views.erase_node(node)
