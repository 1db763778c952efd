"""Holds products to the error of their rounding."""

import copy

import torch
from torch.utils import _pytree as pytree

from harness import as_module


def check(target, model, runs, dtype, dynamic_shapes=None, like=None, **settings):
    """Compares with the same weights and inputs in float64. Rounding errors are relative to the largest result."""

    def cast(values, to):
        return pytree.tree_map_only(torch.Tensor, lambda t: t.to(to) if t.is_floating_point() else t, values)

    model = as_module(model).eval().to(dtype)
    exact = copy.deepcopy(model).to(target.device, torch.float64)
    runs = cast(runs, dtype)
    compiled = target.compile(model, runs[0], dynamic_shapes=dynamic_shapes, separate_buffers=True, **settings)
    for args in runs:
        with torch.no_grad():
            placed = target.place(args)
            results = map(pytree.tree_leaves, (compiled(*placed), exact(*cast(placed, torch.float64))))
        for actual, expected in zip(*results, strict=True):
            limit = max(2 * torch.finfo(like or dtype).eps, 1e-5) * expected.abs().max().item()
            assert actual.dtype == dtype
            torch.testing.assert_close(actual.double(), expected, rtol=0, atol=limit)
    return compiled
