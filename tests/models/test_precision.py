"""Mixed precision: what narrows, what must not, and graphs that were traced under autocast."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kiln
from benchmarks.accuracy import share_of_allowed_error
from harness import CPU, TOLERANCES, assert_same

AUTOCAST = {"enable_autocast": True}
HALF = TOLERANCES[torch.float16]
LOWEST = torch.finfo(torch.float32).min


def types_of(compiled, primitives="matmul|convolution|attention"):
    """The result types of these primitives, in order."""
    return re.findall(rf": (\w+)\[.*\] = (?:{primitives})\(", "".join(map(str, compiled._networks)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.norm, self.qkv, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 8)
        self.eval()

    def forward(self, image):
        x = self.stem(image).flatten(2).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1))[:, 0]
        return self.head(x).softmax(-1), x.transpose(1, 2)


def images(batch=2):
    return (torch.randn(batch, 3, 8, 8),)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_products_narrow_and_results_keep_their_types(target, dtype):
    settings = {**AUTOCAST, "autocast_low_precision_type": dtype, "dynamic_shapes": [{0: Dim.DYNAMIC}]}
    compiled = target.check(Block(), images(), images(5), tolerance=TOLERANCES[dtype], **settings)
    assert types_of(compiled) == [str(dtype).removeprefix("torch.")] * 4
    assert set(types_of(compiled, "rsqrt|exp")) == {"float32"}


@pytest.mark.parametrize(
    ("settings", "narrow"),
    [
        ({}, "...."),
        ({"enabled_precisions": {torch.float32, torch.float16}}, "hhhh"),
        ({"enabled_precisions": {torch.float16}, "use_explicit_typing": True}, "...."),
        ({**AUTOCAST, "autocast_excluded_nodes": {r"^stem\.0$", "^linear_1$"}}, ".hh."),
        ({**AUTOCAST, "autocast_excluded_ops": {torch.ops.aten.linear.default}}, "h.h."),
        ({**AUTOCAST, "autocast_max_depth_of_reduction": 16}, ".hhh"),
        ({**AUTOCAST, "autocast_max_output_threshold": 0.01}, "...."),
    ],
)
def test_settings(settings, narrow):
    compiled = CPU.check(Block(), images(), tolerance=HALF, **settings)
    assert types_of(compiled) == ["float16" if letter == "h" else "float32" for letter in narrow]


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, gain):
        return self.second(F.normalize(self.first(x * gain)))


@pytest.mark.parametrize("gain", [1e6, 1e-7])
@pytest.mark.parametrize("by_name", [False, True])
def test_what_leaves_the_range_on_any_batch_stays_in_float32(gain, by_name):
    model, x = Amplifier(), torch.randn(4, 16)
    gains = [torch.tensor(gain), torch.tensor(min(gain, 1.0))]
    batches = [{"gain": each, "x": x, "label": 0} if by_name else [x[:1], each, 0] for each in gains]
    rows = torch_kiln.Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(8, 16))
    settings = {**CPU.settings, **AUTOCAST, "autocast_calibration_dataloader": iter(batches)}
    compiled = torch_kiln.compile(model, [rows, torch.tensor(1.0)], **settings)
    CPU.compare(compiled, model, [(x, gains[0])], tolerance=HALF)
    assert types_of(compiled) == ["float32", "float16"]


def test_the_backend_calibrates_on_its_first_call(target):
    model, inputs = Amplifier().to(target.device), target.place((torch.randn(4, 16), torch.tensor(1e6)))
    torch._dynamo.reset()
    with torch.no_grad():
        result = torch.compile(model, backend="kiln", dynamic=True, options={**target.settings, **AUTOCAST})(*inputs)
        assert_same(result, model(*inputs), HALF)
        assert (result - model(*inputs)).abs().max() > 1e-5


def test_masks_and_integers_that_the_data_did_not_show_do_not_overflow():
    def model(x, seen, added, counts):
        scores = x @ x.T
        own = (scores + (1 - seen) * LOWEST).view(2, 4, 8).softmax(-1) @ x
        return own, (scores + added).softmax(-1), (scores * 1e-3 * counts) / 100

    x, masks = torch.randn(8, 8) / 2, (torch.ones(8, 8), torch.ones(8, 8).triu(1))
    runs = [(x, mask, (1 - mask) * LOWEST, torch.tensor(n)) for mask, n in zip(masks, (1, 100_000), strict=True)]
    assert types_of(CPU.check(model, *runs, tolerance=HALF, **AUTOCAST)) == ["float16"] * 2


@pytest.mark.parametrize("outer", [torch.matmul, lambda a, b: torch.einsum("...ik,kj->...ij", a, b)])
def test_rotary_angles_keep_their_bits(outer):
    runs = [(torch.arange(start, start + 4.0)[:, None], torch.linspace(0.1, 1, 8)[None]) for start in (0, 300)]
    CPU.check(lambda positions, rates: outer(positions, rates).cos(), *runs, **AUTOCAST)


def test_every_variant_narrows():
    def model(x):
        return x.T @ x if x.shape[0] > 9 else -(x.T @ x)

    rows = torch_kiln.Input(min_shape=(8, 8), opt_shape=(8, 8), max_shape=(12, 8))
    compiled = torch_kiln.compile(model, [rows], **CPU.settings, **AUTOCAST)
    CPU.compare(compiled, model, [(torch.rand(n, 8),) for n in (8, 12)], tolerance=HALF)
    assert types_of(compiled) == ["float16"] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"autocast_low_precision_type": torch.int8}, "float16 or torch.bfloat16, and got torch.int8"),
        ({"autocast_excluded_nodes": ["("]}, "no regular expression"),
        ({"autocast_calibration_dataloader": []}, "at least one batch"),
        ({"autocast_calibration_dataloader": [torch.ones(4, 16)]}, "no value for gain"),
        ({"autocast_calibration_dataloader": [(torch.ones(3, 16), torch.ones(()))]}, r"sizes .*\(3, 16\)"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(torch_kiln.InputError, match=message):
        CPU.compile(Amplifier(), (torch.ones(4, 16), torch.ones(())), **AUTOCAST, **settings)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_graph_exported_under_autocast(target, dtype):
    block = Block().to(target.device)

    def model(image):
        weights, x = block(image)
        x[:, 0] += 1
        return weights, torch.einsum("bij,bkj->bik", x, x.float()), torch.cdist(x, x + 1), F.mse_loss(x, x * 2)

    # Two runs in half precision each stray from float32, and comparing how far takes many samples.
    runs = [target.place(images()) for _ in range(32)]
    with torch.no_grad():
        exact = [model(*inputs) for inputs in runs]
        with torch.autocast(target.device, dtype):
            eager, program = [model(*inputs) for inputs in runs], target.export(model, runs[0])
    compiled = torch_kiln.dynamo.compile(program, require_full_compilation=True, **target.settings)
    assert share_of_allowed_error([compiled(*inputs) for inputs in runs], eager, exact) <= 1
    assert set(types_of(compiled, "convolution|attention")) == {str(dtype).removeprefix("torch.")}
