"""When a result counts as PyTorch's."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Where eager is itself the exact model, float32 gets a share of the largest value.
FLOAT32_TOLERANCE = 2e-4


def share_of_allowed_error(actual: Iterable[Any], eager: Iterable[Any], exact: Iterable[Any]) -> float:
    """Compares the results of several calls, one at a time. Up to 1 passes, and what must be equal and is not raises.

    `exact` comes from the float32 model without TF32. The error against it may be twice that of `eager`.
    """
    errors: dict[int, list[list[float]]] = defaultdict(list)
    for call in zip(actual, eager, exact, strict=True):
        for position, (mine, theirs, truth) in enumerate(zip(*map(pytree.tree_leaves, call), strict=True)):
            if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
                raise ValueError(f"output {position} is {mine.dtype} {mine.shape}, not {theirs.dtype} {theirs.shape}")
            if mine.is_floating_point():
                floor = FLOAT32_TOLERANCE * _largest(truth) if mine.dtype == torch.float32 else 0
                errors[position].append([_largest(mine - truth), _largest(theirs - truth), floor])
            elif not torch.equal(mine, truth):
                raise ValueError(f"output {position} differs in {int((mine != truth).sum())} elements")
    worst = 0.0
    for per_call in errors.values():
        error, eager_error, tolerance = torch.tensor(per_call, dtype=torch.float64).amax(0)
        worst = max(worst, float(error / (2 * eager_error or tolerance)) if error > 0 else 0.0)
    return worst


def _largest(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, torch.inf).nan_to_num(torch.inf, torch.inf))


def smallest_cosine(actual: list[Any], exact: list[Any]) -> float:
    """Over the floating-point outputs of several calls, each taken as one vector. NaN counts as -1."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(exact), strict=True)
    cosines = [
        torch.cosine_similarity(a.double().flatten(), b.double().flatten(), 0)
        for a, b in pairs
        if b.is_floating_point()
    ]
    return float(torch.stack(cosines).nan_to_num(-1).min())
