"""`torch.compile` and the mutable module answer from the model as it is now."""

import copy
import inspect

import pytest
import torch
from torch._dynamo.backends import registry
from torch._dynamo.utils import counters

import torch_kiln
from harness import CPU, assert_same
from torch_kiln import MutableTorchTensorRTModule


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
        self.offset = torch.randn(2)
        self.eval()

    def forward(self, x, gain=None):
        y = self.last(self.norm(self.first(x))) + self.offset
        return y if gain is None else y * gain


class LoRA(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, torch.nn.Linear(4, 1), torch.nn.Linear(1, 4)
        self.scaling = {"default": 1.0}

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * self.scaling["default"]


def add_through_data(model):
    model.first.weight.data += 0.5


def add_through_numpy(model):
    if model.last.bias.is_cpu:
        model.last.bias.detach().numpy()[:] += 1


WEIGHT_CHANGES = [
    lambda model: model.load_state_dict(Model().state_dict()),
    lambda model: model.load_state_dict(Model().to(model.offset.device).state_dict(), assign=True),
    add_through_data,
    add_through_numpy,
    lambda model: model.norm.running_mean.data.add_(1),
    lambda model: model.offset.data.mul_(2),
    lambda model: setattr(model.last.weight, "data", torch.randn_like(model.last.weight)),
    lambda model: setattr(model.last, "weight", torch.nn.Parameter(torch.randn_like(model.last.weight))),
    lambda model: setattr(model.norm, "running_var", model.norm.running_var * 3),
]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()


def compiles():
    return counters["stats"]["unique_graphs"]


def placed(target):
    model = Model().to(target.device)
    model.offset = model.offset.to(target.device)
    return model, torch.randn(3, 4, device=target.device)


def follow(compiled, model, x, changes):
    for change in [lambda _: None, *changes]:
        change(model)
        assert_same(compiled(x), model(x).detach())


def test_the_backend_follows_every_change_of_weights(target):
    model, x = placed(target)
    with torch.no_grad():
        follow(torch.compile(model, backend="torch_kiln", options=target.settings), model, x, WEIGHT_CHANGES)
    assert compiles() == 1


def test_the_backend_follows_weights_that_dynamo_keeps_in_its_graph():
    model, x = placed(CPU)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        follow(torch.compile(model, backend="kiln", options=CPU.settings), model, x, WEIGHT_CHANGES)


def test_the_backend_folds_immutable_weights_for_each_model_apart(target):
    options = {**target.settings, "immutable_weights": True}
    for model, x in (placed(target), placed(target)):
        compiled = torch.compile(model, backend="kiln", options=options)
        folded = model(x).detach()
        assert_same(compiled(x), folded)
        add_through_data(model)
        model.norm.running_mean += 1
        assert_same(compiled(x), folded)


def test_folding_leaves_a_buffer_that_another_graph_writes():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.count = torch.nn.Buffer(torch.zeros(2))

        def forward(self, x):
            self.count += 1
            torch._dynamo.graph_break()
            return x + self.count

    compiled = torch.compile(Counter(), backend="kiln", options={**CPU.settings, "immutable_weights": True})
    assert [compiled(torch.zeros(2))[0].item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("name", ["torch_kiln", "tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten"])
def test_backend_names_are_ours_unless_another_takes_them(name, monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    monkeypatch.setattr(registry, "_COMPILER_FNS", dict(registry._COMPILER_FNS))
    torch_kiln.offer_names()
    assert torch._dynamo.lookup_backend(name) is torch._dynamo.lookup_backend("kiln")
    del registry._COMPILER_FNS[name]

    other = torch._dynamo.register_backend(lambda graph, inputs: graph, name=name)
    torch_kiln.offer_names()
    assert torch._dynamo.lookup_backend(name) is other


def test_a_failed_build_raises_unless_told_otherwise():
    options, x = {**CPU.settings, "require_full_compilation": True}, torch.randn(4)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="fft"):
        torch.compile(lambda x: torch.fft.fft(x).real, backend="kiln", options=options)(x)
    options["pass_through_build_failures"] = False
    with pytest.warns(UserWarning, match="PyTorch runs this graph"):
        result = torch.compile(lambda x: torch.fft.fft(x).real, backend="kiln", options=options)(x)
    assert_same(result, torch.fft.fft(x).real)


def test_the_mutable_module_needs_no_compile_for_new_weights(target):
    model, x = placed(target)
    mutable = MutableTorchTensorRTModule(model, require_full_compilation=True, **target.settings)
    follow(mutable, model, x, WEIGHT_CHANGES)
    mutable.load_state_dict(Model().state_dict())
    assert_same(mutable(x), model(x).detach())
    assert compiles() == 1


def test_the_mutable_module_follows_a_lora():
    model, x = placed(CPU)
    mutable = MutableTorchTensorRTModule(model, **CPU.settings)
    changes = [
        lambda _: setattr(mutable, "first", LoRA(mutable.first)),
        lambda _: mutable.first.scaling.update(default=0.25),
        lambda _: model.last.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda _: setattr(model, "first", model.first.base),
    ]
    follow(mutable, model, x, changes)
    assert_same(mutable(x[:2], gain=x[0, :2]), model(x[:2], x[0, :2]).detach())


def test_the_mutable_module_stands_in_for_its_model():
    model, x = placed(CPU)
    mutable = MutableTorchTensorRTModule(model, **CPU.settings)
    assert isinstance(mutable, Model)
    assert isinstance(mutable, MutableTorchTensorRTModule)
    assert mutable.state_dict().keys() == model.state_dict().keys()
    assert list(inspect.signature(mutable.forward).parameters) == ["x", "gain"]
    twin, expected = copy.deepcopy(mutable), model(x).detach()
    add_through_data(model)
    assert_same(twin.forward(x), expected)


def test_expected_ranges_save_a_compile():
    model, _ = placed(CPU)
    mutable = MutableTorchTensorRTModule(model, **CPU.settings)
    rows = torch.export.Dim("rows", max=16)
    mutable.set_expected_dynamic_shape_range(({0: rows},), {"gain": {0: rows}})
    for n in (3, 7, 12):
        x, gain = torch.randn(n, 4), torch.randn(n, 2)
        assert_same(mutable(x, gain=gain), model(x, gain).detach())
    assert compiles() == 1
