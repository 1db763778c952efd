"""Branches of a model on its sizes that are easy to miss."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attend

import torch_kiln
from harness import CPU
from torch_kiln._capture.needless_guards import decides_nothing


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


def test_a_branch_on_ratios_gets_its_variants():
    def model(x):
        height, width = x.shape
        return x * (2 if height / width > 0.7 else 3) + (1 if 12 / height < 9 / width else 0)

    sizes = torch_kiln.Input(min_shape=(2, 2), opt_shape=(4, 5), max_shape=(20, 20))
    compiled = torch_kiln.compile(model, [sizes], **CPU.settings)
    CPU.compare(compiled, model, [(torch.ones(height, width),) for height in range(2, 21) for width in range(2, 21)])


def test_a_rare_square_size_gets_its_variant():
    def model(x):
        return -x if x.shape[0] // 3 * (x.shape[1] // 3) == 37 * 37 and x.shape[0] == x.shape[1] else x + 1

    sizes = torch_kiln.Input(min_shape=(3, 3), opt_shape=(50, 60), max_shape=(3000, 3000))
    runs = [(torch.ones(shape),) for shape in [(112, 112), (112, 111), (5, 5)]]
    CPU.compare(torch_kiln.compile(model, [sizes], **CPU.settings), model, runs)


def test_tracing_leaves_pytorchs_tables_as_they_were():
    def model(x):
        return torch.cond(
            x.sum() > 0, lambda y: functional.scaled_dot_product_attention(y, y, y), lambda y: y * -2, (x,)
        )

    torch.overrides.get_testing_overrides.cache_clear()
    x = torch.rand(1, 1, 4, 8)
    CPU.compare(torch_kiln.compile(model, [x], **CPU.settings), model, [(x,), (-x,)])
    assert attend in torch.overrides.get_testing_overrides()


def differ(a, b):
    return a.shape[2] != b.shape[2]


class Straight(torch.nn.Module):
    def forward(self, q, k):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(q, k, k, is_causal=True).relu()


class Compares(Straight):
    def forward(self, q, k):
        return super().forward(q, k) * (q.shape[2] != k.shape[2])


class AsksAnother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Straight()

    def forward(self, q, k):
        return self.inner(q, k) * [1, 2][differ(q, k)]


@pytest.mark.parametrize("model", [Straight(), Compares(), AsksAnother()])
def test_the_guard_is_needless_only_where_the_source_shows_no_branch(model):
    arguments = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 6, 8)
    assert decides_nothing(torch.export.export(model, arguments).graph) == (type(model) is Straight)


def test_the_guard_goes_from_a_model_with_no_branch_whatever_is_added_to_its_graph(target):
    class Projected(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16)

        def forward(self, q, k):
            return torch.nn.functional.scaled_dot_product_attention(self.layer(q), k, k, is_causal=True)

    q, k = torch.randn(1, 2, 4, 16), torch.randn(1, 2, 6, 16)
    model = Projected()
    program = target.export(model, (q, k), dynamic_shapes=[{2: Dim.DYNAMIC}] * 2)
    # The question that CUDA's attention asks.
    first, second = (node.meta["val"].shape[2] for node in program.graph.find_nodes(op="placeholder")[-2:])
    assert first != second
    compiled = torch_kiln.dynamo.compile(program, quantize="int8", **target.settings)
    target.compare(compiled, model, [(q, k), (k, k.clone())], tolerance=3e-2)
