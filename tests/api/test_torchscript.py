"""Scripted and traced modules."""

import io

import pytest
import torch

import torch_kiln
from harness import CPU, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(True))
        self.head = torch.nn.Linear(16, 2)

    def forward(self, x):
        rows = x.size(0)
        flat = self.features(x).view(rows, -1)
        return self.head(flat) / rows, (flat.reshape(rows * 2, flat.size(1) // 2) + 1,)


def batches(*rest, most=9):
    return torch_kiln.Input(min_shape=(1, *rest), opt_shape=(1, *rest), max_shape=(most, *rest))


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def check(script, model, inputs, runs):
    compiled = torch_kiln.compile(script, ir="ts", inputs=inputs, require_full_compilation=True, **CPU.settings)
    CPU.compare(compiled, model, runs)
    return compiled


@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(1, 3, 4, 4))])
def test_sizes_stay_symbolic(convert):
    model = Classifier().eval()
    runs = [(torch.randn(n, 3, 4, 4),) for n in (1, 2, 9)]
    compiled = check(reloaded(convert(model)), model, [batches(3, 4, 4)], runs)
    assert len(compiled._engines) == 1


def test_branches_on_sizes_and_on_data_and_fixed_loops():
    def model(x, gain: float = 2.0):
        if x.size(0) > 4:
            x = x + len(x)
        for i in range(3):
            x = x + i
        if x.sum() > 0:
            return x * gain
        return x - 1

    runs = [(torch.full((n, 2), value),) for n in (1, 4, 5) for value in (1.0, -100.0)]
    check(torch.jit.script(model), model, [batches(2)], runs)


def test_containers_and_keywords():
    def model(pair: tuple[torch.Tensor, torch.Tensor], rest: list[torch.Tensor], bias: torch.Tensor):
        return {"sum": pair[0] + pair[1] + rest[0] + bias}

    x = torch.randn(3)
    compiled = torch_kiln.compile(torch.jit.script(model), inputs=[(x, x), [x]], kwarg_inputs={"bias": x}, device="cpu")
    assert_same(compiled((x, x * 2), [x * 3], bias=x * 4), {"sum": x * 10})


class Upsampler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Upsample(scale_factor=2.0))

    def forward(self, x, mask: torch.Tensor | None = None):
        y = torch.nn.functional.interpolate(self.layers(x), size=x.shape[-2:], mode="bilinear")
        return y if mask is None else y * mask


def test_loops_over_ranks_and_optional_arguments():
    model = Upsampler().eval()
    images = torch_kiln.Input(min_shape=(2, 2, 6, 6), opt_shape=(2, 2, 8, 8), max_shape=(2, 2, 12, 12))
    check(torch.jit.script(model), model, [images], [(torch.randn(2, 2, 7, 11),)])


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_number_that_changes_between_calls_is_refused():
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="prim::SetAttr"):
        torch_kiln.compile(torch.jit.script(Counter()), inputs=[torch.ones(3)], device="cpu")


def over_rows(x):
    for i in range(x.size(0)):
        x = x + i
    return x


def until_large(x):
    while x.sum() < 10:
        x = x * 2
    return x


@pytest.mark.parametrize("model", [over_rows, until_large])
def test_a_loop_that_cannot_be_taken_is_named(model):
    line = model.__code__.co_firstlineno + 1
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=rf"a loop .* at .*test_torchscript.py:{line}"):
        torch_kiln.compile(torch.jit.script(model), inputs=[torch.ones(3)], device="cpu")


def test_the_wrong_number_of_inputs_is_said():
    with pytest.raises(torch_kiln.InputError, match=r"takes \(x\), and got 2"):
        torch_kiln.compile(torch.jit.script(over_rows), inputs=[torch.ones(3)] * 2, device="cpu")


def test_a_scripted_part_of_a_plain_module_is_named():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.jit.script(torch.nn.Linear(3, 3)))
    x = torch.randn(2, 3)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="scripted submodule '1'"):
        torch_kiln.compile(model, inputs=[x])
    torch.testing.assert_close(torch_kiln.compile(torch.jit.script(model), inputs=[x])(x), model(x))
