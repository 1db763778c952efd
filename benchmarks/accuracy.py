"""When a result counts as PyTorch's."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

# Where eager is itself the exact model, float32 gets a share of the largest value.
FLOAT32_TOLERANCE = 2e-4


def share_of_allowed_error(actual: list[Any], eager: list[Any], exact: list[Any]) -> float:
    """Compares the results of several calls. Up to 1 passes, and anything that must be equal and is not raises.

    `exact` comes from the float32 model without TF32. The error against it may be twice that of `eager`.
    """
    worst = 0.0
    outputs = (zip(*map(pytree.tree_leaves, calls), strict=True) for calls in (actual, eager, exact))
    for position, per_call in enumerate(zip(*outputs, strict=True)):
        mine, theirs, truth = (torch.stack(tensors) for tensors in per_call)
        if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
            raise ValueError(f"output {position} is {mine.dtype} {mine.shape}, not {theirs.dtype} {theirs.shape}")
        if not mine.is_floating_point():
            if not torch.equal(mine, truth):
                raise ValueError(f"output {position} differs in {int((mine != truth).sum())} elements")
            continue
        allowed = 2 * (theirs - truth).abs().max()
        if mine.dtype == torch.float32 and not (theirs - truth).any():
            allowed = FLOAT32_TOLERANCE * truth.abs().max()
        error = (mine - truth).abs().max().nan_to_num(torch.inf)
        worst = max(worst, float(error / allowed) if error > 0 else 0.0)
    return worst


def smallest_cosine(actual: list[Any], exact: list[Any]) -> float:
    """Over the floating-point outputs of several calls, each taken as one vector. NaN counts as -1."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(exact), strict=True)
    cosines = [
        torch.cosine_similarity(a.double().flatten(), b.double().flatten(), 0)
        for a, b in pairs
        if b.is_floating_point()
    ]
    return float(torch.stack(cosines).nan_to_num(-1).min())
