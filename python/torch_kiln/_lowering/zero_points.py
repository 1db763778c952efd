"""Symmetric quantization still passes its zero points, as a tensor of zeros. Products are quick only without them."""

import torch
from torch.fx import Node

from torch_kiln._capture.program import Program
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE

_DECODERS = ("quantized_decomposed.dequantize_per_", "aten.fake_quantize_per_")


def expose_zero_points(program: Program) -> None:
    """Replaces each such weight by a literal, and by a check that fails a refit to other values."""
    for node in list(program.graph.nodes):
        if not graphs.operator_name(node.target).startswith(_DECODERS):
            continue
        points = list(graphs.arguments_of(node).values())[2]
        source = points.meta.get(SOURCE) if isinstance(points, Node) else None
        if source is None or source.role != "weight" or source in program.updated or source.value.any():
            continue

        def checked_zeros(given: torch.Tensor, name: str = source.name) -> torch.Tensor:
            torch._assert_async((given == 0).all(), f"the engine was built for zeros in {name}")
            return torch.zeros_like(given)

        zeros = graphs.insert_call(node, torch.ops.aten.alias.default, points, like=points)
        node.replace_input_with(points, zeros)
        graphs.inline(
            zeros, graphs.trace(checked_zeros, [graphs.value_of(points)], program.mode), [points], keep_origins=False
        )
