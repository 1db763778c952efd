"""Ranges, guards and variants: a compiled module is right at every size that it accepts."""

import math

import pytest
import torch
from torch.export import Dim

import torch_kiln
from harness import CPU, Function, assert_same
from torch_kiln import Input

D = Dim.DYNAMIC


def rows(low, usual, high):
    return Input(min_shape=(low, 3), opt_shape=(usual, 3), max_shape=(high, 3))


def by_remainder(x):
    return x * 2 if x.shape[0] % 4 == 0 else x + 1


@pytest.mark.parametrize(
    ("model", "variants"),
    [
        (lambda x: x.softmax(0)[:2].t().reshape(-1), 1),
        (lambda x: x + 1 if x.shape[0] > 1 else x.contiguous() + 1, 1),
        (lambda x: x + torch.tensor([True]) if x.shape[0] > 3 else x + torch.tensor([False]), 2),
        (by_remainder, 2),
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, 2),
        (lambda x: x.squeeze(0) + 1, 2),
        (lambda x: x + (1 if x.shape[0] > 16 else 2 if x.shape[0] > 4 else 3), 3),
    ],
)
def test_the_module_and_its_ranges_govern(model, variants):
    compiled = torch_kiln.compile(model, inputs=[rows(1, 8, 20)], device="cpu")
    CPU.compare(compiled, model, [(torch.randn(n, 3),) for n in range(1, 21)])
    assert len(compiled._engines) == variants
    for size in (0, 21):
        with pytest.raises(torch_kiln.InputError, match=f"is {size}"):
            compiled(torch.randn(size, 3))


def test_a_slice_that_may_be_clipped_waits_for_nothing():
    def model(x):
        parts = x[:4], x[-3:], x[2:-1], x[1::3], x.new_ones(6, 3).cumsum(0)[: x.shape[0]]
        return [part * 2 for part in parts]

    compiled = torch_kiln.compile(model, inputs=[rows(1, 8, 20)], device="cpu")
    CPU.compare(compiled, model, [(torch.randn(n, 3),) for n in range(1, 21)])
    assert not any("read_size" in str(network) for network in compiled._networks)


def test_too_many_variants_are_refused():
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="more than 8 different paths"):
        torch_kiln.compile(lambda x: x * int(x.shape[0]), inputs=[rows(1, 8, 64)], device="cpu")


def test_sizes_that_the_module_rejects_raise():
    compiled = torch_kiln.compile(lambda x: x.view(-1, 2, 3).sum(1), inputs=[rows(1, 8, 64)], device="cpu")
    assert_same(compiled(torch.ones(2, 3)), torch.full((1, 3), 2.0))
    with pytest.raises(torch_kiln.InputError, match="7"):
        compiled(torch.ones(7, 3))


def test_inputs_that_share_a_size(target):
    compiled = torch_kiln.compile(lambda x, y: x + y, inputs=[rows(1, 1, 9), rows(1, 1, 9)], **target.settings)
    target.compare(compiled, torch.add, [(torch.randn(n, 3), torch.randn(n, 3)) for n in (1, 2, 9)])
    assert len(compiled._engines) == 1


def test_variants_share_state():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            if x.shape[0] == 1:
                self.total.add_(x[0])
            return x + self.total

    compiled = torch_kiln.compile(Model(), inputs=[rows(1, 4, 8)], device="cpu")
    CPU.compare(compiled, Model(), [(torch.randn(n, 3),) for n in (1, 4, 1, 2)])


@pytest.mark.parametrize("route", ["exported", "loaded", "traced"])
def test_a_programs_guards_are_checked(route, tmp_path):
    program = CPU.export(by_remainder, (torch.ones(8, 3),), dynamic_shapes=({0: D},))
    if route == "loaded":
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    if route == "traced":
        program = torch_kiln.dynamo.trace(Function(by_remainder), [rows(1, 8, 20)])
    compiled = torch_kiln.dynamo.compile(program, device="cpu")
    CPU.compare(compiled, by_remainder, [(torch.randn(12, 3),)])
    with pytest.raises(torch_kiln.InputError, match=r"x.shape\[0\] % 4.* = 6"):
        compiled(torch.ones(6, 3))


def test_a_size_with_no_bound_may_be_0_or_1(target):
    target.check(lambda x: x.relu().sum(0), *[(torch.randn(n, 3),) for n in (4, 1, 0)], dynamic_shapes=({0: D},))


@pytest.mark.parametrize("factor", [0.5, 1.5, 0.29])
def test_sizes_that_come_of_floats(factor):
    def model(x):
        count = x.shape[0]
        return x[: math.trunc(count * factor / 2)] / count**0.5, x.new_ones(math.ceil(count * factor)) * (count / 3)

    CPU.check(model, *[(torch.randn(n),) for n in (40, 50, 100, 200, 57)], dynamic_shapes=({0: D},))


@pytest.mark.parametrize("select", [lambda x: x.new_ones((x > 0).sum().item()), lambda x: x[x > 0]])
@pytest.mark.parametrize("claim", [lambda n: n == 2, lambda n: n <= 2, lambda n: n % 2 == 0])
def test_assertions_on_sizes_from_data(select, claim):
    def model(x):
        kept = select(x)
        torch._check(claim(kept.shape[0]))
        return kept * 2

    compiled = CPU.check(model, (torch.tensor([1.0, -1, 2, -2]),))
    with pytest.raises(torch_kiln.ModelAssertionError, match="3"):
        compiled(torch.tensor([1.0, 1, 2, -2]))


@pytest.mark.parametrize(
    ("claim", "value"),
    [(lambda n: n == 2, 3), (lambda n: n <= 2, 3), (lambda n: n >= 1, -4), (lambda n: n % 2 == 0, 3)],
)
def test_a_failed_assertion_on_data_names_its_line(claim, value):
    class Model(torch.nn.Module):
        def forward(self, x, n):
            return x + (torch._check(claim(count := n.item())) or count)

    compiled = CPU.check(Model(), (torch.ones(3), torch.tensor(2)))
    line = Model.forward.__code__.co_firstlineno + 1
    with pytest.raises(torch_kiln.ModelAssertionError, match=rf"at test_sizes\.py:{line}\)"):
        compiled(torch.ones(3), torch.tensor(value))


def test_while_loop(target):
    def model(x, limit):
        def body(count, y):
            return count + 1, y * 2 + x

        return torch._higher_order_ops.while_loop(lambda count, _: count < limit, body, (limit * 0, x.clone()))

    runs = [(torch.randn(n), torch.tensor(limit)) for n, limit in ((4, 3), (9, 0), (2, 5))]
    target.check(model, *runs, dynamic_shapes=({0: D}, None))


def test_a_branch_on_a_size(target):
    def model(x):
        return torch.cond(x.shape[0] > 4, lambda t: (t * x.shape[0]).relu_(), lambda t: t.flip(0), (x,))

    target.check(model, (torch.randn(6),), (torch.randn(3),), dynamic_shapes=({0: D},))


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"shape": (1,), "max_shape": (2,)},
        {"min_shape": (3,), "opt_shape": (2,), "max_shape": (4,)},
        {"min_shape": (1,), "opt_shape": (2, 2), "max_shape": (4,)},
        {"shape": (1,), "dtype": "half"},
    ],
)
def test_a_bad_input_is_refused(keywords):
    with pytest.raises(torch_kiln.InputError, match="Input"):
        Input(**keywords)


def test_a_branch_on_attention_lengths_stays_a_guard(target):
    class Model(torch.nn.Module):
        def forward(self, q, k):
            gain = 2 if q.shape[2] != k.shape[2] else 1
            return torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True) * gain

    q, k = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 6, 8)
    compiled = target.check(Model(), (q, k), dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}] * 2)
    with pytest.raises(torch_kiln.InputError, match="guard"):
        compiled(*target.place((k, k.clone())))
