"""Adds casts to a graph without tracing it again, which could add guards."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import value_of
from torch_kiln._graph.products import factors_of, is_product

HALVES = (torch.float16, torch.bfloat16)


def dtype_of(node: Node) -> Any:
    """The type of the node's first result, or None if that is no tensor."""
    return getattr(next(iter(pytree.tree_leaves(value_of(node))), None), "dtype", None)


def retyped(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A fake tensor with the same layout and another type."""
    mode: Any = value.fake_mode  # type: ignore[attr-defined]
    with graphs.faking(mode), mode.shape_env.suppress_guards():
        return value.new_empty_strided(value.shape, value.stride(), dtype=dtype)


class Casts:
    """Casts each value to each type once."""

    def __init__(self) -> None:
        self._made: dict[tuple[Node, torch.dtype], Node] = {}

    def apply(self, user: Node, operands: Iterable[Node], dtype: torch.dtype) -> None:
        """Makes the user read these operands in this type. Users must come in the graph's order."""
        for operand in operands:
            if dtype_of(operand) == dtype:
                continue
            if (operand, dtype) not in self._made:
                cast = graphs.insert_call(user, torch.ops.aten.to.dtype, operand, dtype, like=operand)
                cast.meta["val"] = retyped(value_of(operand), dtype)
                self._made[operand, dtype] = cast
            user.replace_input_with(operand, self._made[operand, dtype])


def spell_out_autocast(graph: Graph) -> None:
    """A model that was exported under torch.autocast has autocast's types in its graph, and none of its casts."""
    natural: dict[Any, Any] = {}
    for node in list(graph.nodes):
        dtype = dtype_of(node)
        if not isinstance(node.target, OpOverload) or dtype not in (*HALVES, torch.float32):
            continue
        operands = factors_of(node) if is_product(node) else node.all_input_nodes
        others = [each for each in operands if dtype_of(each) in {*HALVES, torch.float32} - {dtype}]
        if not others or node.target.namespace != "aten" or node.target._schema.is_mutable:
            continue
        if is_product(node) or graphs.natural_type(node.target, node, natural) != dtype:
            # A cast is not shared, since the graph may write to its operand in between.
            Casts().apply(node, others, dtype)
