"""What a model keeps in Python, and what a caller changes through nn.Module's own means."""

import copy
import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torch_kiln
from harness import CPU, assert_same


class Remembering(nn.Module):
    def __init__(self, step, start, *, is_buffer=False):
        super().__init__()
        self.step, self.total = step, nn.Buffer(torch.zeros(3))
        self.expanded = nn.Buffer(torch.ones(1).expand(3))
        (self.register_buffer if is_buffer else self.__setattr__)("memory", start)

    def forward(self, x):
        return self.step(self, x) + self.total.add_(1)


def count(self, x):
    self.memory += 1
    return x * self.memory


def accumulate(self, x):
    self.memory = x.clone() if self.memory is None else self.memory + x
    return self.memory


def append(self, x):
    self.memory["past"].append(x)
    return sum(self.memory["past"])


def fill_once(self, x):
    if self.memory is None:
        self.memory = torch.arange(3.0)
    return x * self.memory + torch.rand(3) * 0


def keep_last(self, x):
    self.memory = x.sin()
    return self.memory


def compile_inside(module):
    return torch_kiln.compile(nn.Sequential(module).eval(), inputs=[torch.randn(3)], device="cpu")


@pytest.mark.parametrize(
    ("step", "start", "is_buffer"),
    [
        (count, 0, False),
        (accumulate, torch.zeros(3), False),
        (accumulate, None, False),
        (accumulate, None, True),
        (append, {"past": []}, False),
    ],
)
def test_state_that_is_no_buffer_is_refused_and_left_as_it_was(step, start, is_buffer):
    module, shown = Remembering(step, start, is_buffer=is_buffer), repr(start)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"carries 0\.memory.* from one call to the next"):
        compile_inside(module)
    assert module.memory is start
    assert repr(start) == shown
    assert not module.total.any()


@pytest.mark.parametrize(("step", "is_buffer"), [(fill_once, False), (fill_once, True), (keep_last, False)])
def test_an_attribute_that_changes_no_later_result_is_fine(step, is_buffer):
    module, twin = (Remembering(step, None, is_buffer=is_buffer) for _ in range(2))
    compiled = compile_inside(module)
    assert module.memory is None
    CPU.compare(compiled, twin, [(torch.randn(3),), (torch.randn(3),)])


def test_randomness_that_a_trace_would_lose_is_refused_where_it_matters():
    def compile_function(function):
        return torch_kiln.compile(function, inputs=[torch.ones(3)], device="cpu")

    for draw in (random.random, np.random.rand):
        with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"the state of (numpy\.)?random"):
            compile_function(lambda x, draw=draw: x * draw())
        # As LayerDrop does in evaluation.
        assert compile_function(lambda x, draw=draw: x * (2 if draw() < 1 else 0))(torch.ones(3)).sum() == 6
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"calls torch\.manual_seed"):
        compile_function(lambda x: (torch.manual_seed(0), x + torch.rand(3))[1])


def test_a_change_to_the_callers_container_must_be_returned():
    def step(state):
        state["sum"] = state["sum"] + 1
        return state

    state = {"sum": torch.ones(3)}
    assert_same(torch_kiln.compile(step, inputs=[state], device="cpu")(state), {"sum": torch.full((3,), 2.0)})
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"sets args\[0\]\['sum'\]"):
        torch_kiln.compile(lambda state: step(state)["sum"] * 2, inputs=[state], device="cpu")


class Summing(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.total = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        return super().forward(self.total.add_(x))


class Wrapped(nn.Module):
    """Its submodule has the name of one of a compiled module's methods."""

    def __init__(self):
        super().__init__()
        self.module = Summing()

    def forward(self, x):
        return self.module(x)


def test_assigning_to_a_buffer_reaches_the_engines(target):
    model, x = Summing(), torch.randn(3)
    compiled = target.check(model, (x,))
    compiled.total, model.total = torch.ones(3), torch.ones(3)
    target.compare(compiled, model, [(x,)])
    with pytest.raises(torch_kiln.InputError, match=r"compiled as float32\[3\], and cannot become float32\[1\]"):
        compiled.total = torch.ones(1)


@pytest.mark.parametrize("how", [{}, {"strict": False}, {"assign": True}])
def test_load_state_dict_reaches_the_engines(how):
    x, other = torch.randn(3), nn.Sequential(Wrapped())
    other(x)
    outer = nn.Sequential(CPU.compile(Wrapped(), (x,)))
    outer.load_state_dict({name: each.clone() for name, each in other.state_dict().items()}, **how)
    CPU.compare(outer, other, [(x,), (x,)])


def test_the_state_dict_holds_the_weights():
    x, model = torch.randn(3), Wrapped()
    first, second = CPU.check(model, (x,)), CPU.compile(Wrapped(), (x,))
    assert_same(dict(sorted(first.state_dict().items())), dict(sorted(model.state_dict().items())))
    first.state_dict()["module.bias"].zero_()
    second.load_state_dict(first.state_dict())
    CPU.compare(second, model, [(x,)])
    with pytest.raises(RuntimeError, match=r'Missing key.*"module.weight"'):
        second.load_state_dict({"module.total": x})


def test_an_exported_program_follows_its_state_dict():
    x, models = torch.randn(2, 3), [nn.Linear(3, 3) for _ in range(2)]
    first, second = (torch_kiln.dynamo.export(CPU.compile(model, (x,))).module() for model in models)
    CPU.compare(first, models[0], [(x,)])
    first.load_state_dict(second.state_dict())
    CPU.compare(first, models[1], [(x,)])


AROUND = [
    lambda module: module.forward,
    lambda module: lambda x: module(x),  # noqa: PLW0108
    lambda module: torch.no_grad()(lambda x: module(x)),  # noqa: PLW0108
    lambda module: functools.partial(lambda inner, x: inner(x), module),
]


@pytest.mark.parametrize("around", AROUND)
def test_the_state_of_a_functions_module_is_seen(around):
    module, twin = (Remembering(accumulate, torch.zeros(3), is_buffer=True) for _ in range(2))
    compiled = torch_kiln.compile(around(module), inputs=[torch.randn(3)], device="cpu")
    CPU.compare(compiled, twin, [(torch.randn(3),), (torch.randn(3),)])
    assert_same(module.memory, twin.memory)


def test_a_functions_submodule_goes_by_its_path():
    model = nn.Sequential(nn.Tanh(), nn.ReLU())
    compiled = torch_kiln.compile(lambda x: model(x) + 1, [torch.ones(3)], device="cpu", torch_executed_modules=["0"])
    assert compiled.describe()["fallback"] == ["aten.tanh.default"]


def test_what_a_caller_adds_to_a_compiled_module_is_copied():
    compiled = CPU.compile(Wrapped(), (torch.randn(3),))
    compiled.head, compiled.mean, compiled.labels = nn.Linear(3, 2), nn.Buffer(torch.randn(3)), ["a", "b"]
    other = copy.deepcopy(compiled)
    assert_same(dict(sorted(other.state_dict().items())), dict(sorted(compiled.state_dict().items())))
    assert other.labels == ["a", "b"]


@pytest.mark.parametrize("around", AROUND)
def test_a_function_is_refitted_under_its_modules_names(around):
    x, old, new = torch.randn(2, 3), nn.Linear(3, 3), nn.Linear(3, 3)
    compiled = torch_kiln.compile(around(old), inputs=[x], device="cpu")
    CPU.compare(torch_kiln.refit_module_weights(compiled, new), new, [(x,)])


def test_a_conjugate_is_not_tied_to_its_base():
    model = nn.Module()
    model.plain = nn.Buffer(torch.randn(3, dtype=torch.complex64))
    model.conjugate = nn.Buffer(model.plain.conj())
    model.forward = lambda x: (x * model.plain + 2 * model.conjugate).imag
    x = torch.randn(3)
    CPU.compare(torch_kiln.compile(model, inputs=[x], device="cpu"), model, [(x,)])


def test_the_calibration_data_are_not_kept():
    batch = torch.randn(2, 16)
    compiled = CPU.compile(nn.Linear(16, 4), (batch,), enable_autocast=True, calibration_dataloader=[batch])
    alive = weakref.ref(batch)
    del batch
    gc.collect()
    assert alive() is None
    assert compiled.describe()["engines"] == 1
