"""Which of PyTorch's decompositions stands in for an operator that no converter takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from torch_kiln._lowering.fused_layers import encoder_layer


@functools.cache
def _core_table() -> dict[Any, Callable[..., Any]]:
    own = {torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer}
    return {**torch._decomp._core_aten_decompositions_post_autograd(), **own}


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """A function of the operator's arguments, or None. It may decline a call by returning NotImplemented."""
    # Those that export itself uses come first, then eager's own definition, and then the reference versions.
    if op in _core_table():
        return _core_table()[op]
    return op.decompose if op._can_decompose() else torch._decomp.decomposition_table.get(op)
