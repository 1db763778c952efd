"""A guard that PyTorch adds for itself can hide a branch of the model's."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import torch_kiln


def branch_after_attention(q, k):
    """On CUDA, attention has already compared the two lengths to choose its kernel."""
    return attend(q, k, k, is_causal=True) * (2 if q.shape[2] != k.shape[2] else 1)


def test_a_program_refuses_the_side_that_it_was_not_traced_on(target):
    q, k = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 6, 8)
    compiled = target.check(branch_after_attention, (q, k), dynamic_shapes=[{2: Dim.DYNAMIC}] * 2)
    with pytest.raises(torch_kiln.InputError, match="guard"):
        compiled(*target.place((k, k.clone())))


def test_a_module_serves_both_sides(target):
    inputs = [torch_kiln.Input(min_shape=(1, 2, 2, 8), opt_shape=(1, 2, n, 8), max_shape=(1, 2, 9, 8)) for n in (4, 6)]
    compiled = torch_kiln.compile(branch_after_attention, inputs, **target.settings)
    runs = [(torch.randn(1, 2, n, 8), torch.randn(1, 2, 6, 8)) for n in (4, 6)]
    target.compare(compiled, branch_after_attention, runs)
