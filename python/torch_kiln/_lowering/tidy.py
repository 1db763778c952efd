"""Removes from a graph what only tracing or training needs."""

import warnings
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import cast_symbool_to_symint_guardless

from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SUBGRAPH, value_of
from torch_kiln._graph.mutation import updates_statistics

aten = torch.ops.aten

# The ranges that these state are checked where the sizes are read.
_NOTES = {
    "aten._assert_tensor_metadata.default",
    "aten.sym_constrain_range.default",
    "aten.sym_constrain_range_for_size.default",
    "python.set_grad_enabled",
}
_DROPOUTS = {
    getattr(aten, name + suffix).default
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
}


def tidy(graph: Graph, mode: FakeTensorMode) -> None:
    """Also opens the regions that switch gradients or autocast."""
    items: dict[Any, Node] = {}
    for node in graph.nodes:
        name = graphs.operator_name(node.target) if node.op == "call_function" else ""
        if name in _NOTES:
            graph.erase_node(node)
        elif node.target is aten.detach_.default or (node.target in _DROPOUTS and not graphs.is_random(node)):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif graphs.is_item(node) and items.setdefault(node.args, node) is not node:
            node.replace_all_uses_with(items[node.args])
            graph.erase_node(node)
        elif node.target is cast_symbool_to_symint_guardless:  # A later trace would not see it.
            node.target, node.args = torch.sym_ite, (*node.args, 1, 0)
        elif name == "higher_order.wrap_with_set_grad_enabled":
            _open(node, _subgraph(node.args[1]), node.args[2:], mode)
        elif name == "higher_order.wrap_with_autocast":
            _open(node, _with_explicit_casts(node, mode), node.args[5:], mode)


def remove_unread_draws(graph: Graph) -> None:
    """LayerDrop draws a number even in evaluation. Such a draw matters only to a later one that is read."""
    graphs.remove_dead_nodes(graph)
    for node in reversed(graph.nodes):
        if graphs.is_random(node) and not node.users:
            graph.erase_node(node)
        elif graphs.is_random(node) or SUBGRAPH in node.meta:
            return


def _subgraph(holder: Any) -> Graph:
    graph: Graph = holder.meta[SUBGRAPH]
    return graph


def _open(node: Node, body: Graph, inputs: Any, mode: FakeTensorMode) -> None:
    tidy(body, mode)
    graphs.inline(node, body, inputs)


def _with_explicit_casts(node: Node, mode: FakeTensorMode) -> Graph:
    device_type, dtype, enabled = node.args[:3]
    body = _subgraph(node.args[4])
    if not enabled:
        return body
    run = graphs.replaying(body)

    def cast_and_run(*inputs: Any) -> Any:
        with torch.autocast(device_type, dtype, cache_enabled=False):  # type: ignore[arg-type]
            return run(*inputs)

    return graphs.trace(cast_and_run, [value_of(each) for each in graphs.placeholders(body)], mode, whole=False)


def warn_of_training(graph: Graph) -> None:
    """Dropout and running statistics are compiled as they are, which is seldom meant."""
    names = {
        graphs.operator_name(node.target)
        for node in graph.nodes
        if updates_statistics(node)
        or (graphs.is_random(node) and graphs.arguments_of(node).keys() & {"train", "training", "dropout_p"})
    }
    if names:
        warnings.warn(
            f"the model runs {', '.join(sorted(names))} in training mode. Call eval() on it before compiling.",
            stacklevel=2,
        )
