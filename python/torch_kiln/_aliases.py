"""An engine's outputs are fresh tensors. Where eager's share memory, PyTorch takes the same views after the call."""

import collections
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_kiln import _graphs as graphs
from torch_kiln._graphs import SOURCE, value_of
from torch_kiln._mutation import functional_twin, mutates, view_chain, written_roots
from torch_kiln._program import Program

RESULT = "kiln_result"


def split_off_views(program: Program) -> Graph:
    """Returns the graph that makes the leaves of the result, and leaves the program giving only what that needs.

    Each of its placeholders has either a source, or the position of one of the program's outputs.
    """
    values = graphs.outputs(program.graph)
    count = len(values) - len(program.updated)
    chains = {value: view_chain(value) for value in values[:count] if isinstance(value, Node)}
    sharing = collections.Counter(chain[-1] for chain in chains.values())
    written = written_roots(program.graph)
    views = Graph()
    copies: dict[Node, Node] = {}
    results: list[Node] = []

    def is_visible(root: Node) -> bool:
        source = root.meta.get(SOURCE) if root.op == "placeholder" else None
        return source is not None and (source.role != "weight" or root in written or source in program.updated)

    def received(node: Node) -> Node:
        if node not in copies:
            copies[node] = views.placeholder(node.name)
            copies[node].meta["val"] = value_of(node)
            if is_visible(node):
                copies[node].meta[SOURCE] = node.meta[SOURCE]
            else:
                copies[node].meta[RESULT] = len(results)
                results.append(node)
        return copies[node]

    def replayed(chain: list[Node]) -> Node:
        current = received(chain[-1])
        for base, node in zip(chain[:0:-1], chain[-2::-1], strict=True):
            if node not in copies:
                copies[node] = _replay(node, lambda each, base=base, at=current: at if each is base else received(each))
            current = copies[node] = copies[node] or current
        return current

    def leaf(value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        root = chains[value][-1]
        return replayed(chains[value]) if is_visible(root) or sharing[root] > 1 else received(value)

    def _replay(node: Node, argument: Any) -> Any:
        call: Any = node.args[0] if graphs.is_item(node) else node
        if mutates(call) and torch.Tag.inplace_view not in call.target.tags:
            return None
        copy = views.node_copy(call, argument)
        copy.target = (mutates(call) and functional_twin(call.target)) or call.target
        return copy if call is node else views.node_copy(node, lambda _: copy)

    views.output(tuple(leaf(value) for value in values[:count]))
    graphs.set_outputs(program.graph, [*results, *values[count:]])
    return views
