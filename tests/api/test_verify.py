"""`verify` and `explain`."""

import html.parser
import inspect
import json
import math

import pytest
import torch

import torch_kiln
from harness import CPU
from torch_kiln import Input, MismatchError, verify
from torch_kiln._tolerance import Tolerance

ROWS = Input(min_shape=(1, 4), opt_shape=(3, 4), max_shape=(16, 4))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)
        self.calls = torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.first(x).relu()
        y = torch.sin(y)
        return self.last(y + self.calls).softmax(-1)


SINE = f"test_verify.py:{inspect.getsourcelines(Model.forward)[1] + 3}"


@pytest.fixture
def replace():
    """Gives an operator another converter."""
    added = []

    def add(op, function):
        register = torch_kiln.converter(op, priority=torch_kiln.ConverterPriority.HIGH, supports_dynamic_shapes=True)
        added.append(register(lambda ctx, target, args, kwargs, name: function(*args)))

    yield add
    for converter in added:
        torch_kiln.unregister(converter)


def test_a_right_model_passes_at_all_sizes_and_keeps_its_state(target):
    model = Model().to(target.device)
    compiled = torch_kiln.compile(model, inputs=[ROWS], **target.settings)
    checks = verify(compiled, model, [torch.randn(5, 4)])
    assert [(check.sizes, check.inputs) for check in checks] == [
        (sizes, f"float32[{rows}, 4]") for sizes, rows in (("given", 5), ("smallest", 1), ("usual", 3), ("largest", 16))
    ]
    assert all(check.error < 1 for check in checks)
    assert model.calls == 0


@pytest.mark.parametrize("exports", [False, True])
def test_the_first_node_that_diverges_is_named(replace, exports):
    replace(torch.ops.aten.sin.default, lambda x: torch.sin(x) + (torch.arange(x.shape[0]) == 15)[:, None])
    model = torch_kiln.dynamo.trace(Model(), [ROWS]) if exports else Model()
    compiled = torch_kiln.compile(model, inputs=[ROWS], **CPU.settings)
    message = rf"largest sizes \(float32\[16, 4\]\), result 0 differs .* 2 of 32 .* is sin at {SINE} \(aten.sin"
    with pytest.raises(MismatchError, match=message):
        verify(compiled, model, [torch.randn(3, 4)])
    assert len(verify(compiled, model, [torch.randn(3, 4)], atol=1)) == 3


def test_a_model_that_has_changed_is_told_from_a_fault():
    model = Model()
    compiled = torch_kiln.compile(model, inputs=[torch.ones(3, 4)], **CPU.settings)
    model.last.bias.data[0] += 1
    with pytest.raises(MismatchError, match="have changed since"):
        verify(compiled, model)


def test_a_file_in_mixed_precision_gets_that_tolerance(target, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv1d(16, 16, 3), torch.nn.Linear(14, 8)).to(target.device)
    x, precision = torch.randn(2, 16, 16), torch.backends.cudnn.conv.fp32_precision
    torch_kiln.save(torch_kiln.compile(model, [x], enable_autocast=True, **target.settings), tmp_path / "m.kiln")
    loaded = torch_kiln.load(tmp_path / "m.kiln", **target.settings)
    assert verify(loaded, model, [x])[0].error < 1
    with pytest.raises(MismatchError):
        verify(loaded, model, [x], rtol=1e-5)
    assert torch.backends.cudnn.conv.fp32_precision == precision
    assert verify(torch_kiln.compile(model, [x], device=target.device), model, [x])[0].error < 1


def test_a_wrong_write_to_an_input_is_found(replace):
    def model(x, y):
        y.copy_(torch.sin(x))
        return x * 2

    replace(torch.ops.aten.sin.default, torch.cos)
    inputs = [torch.ones(3), torch.zeros(3)]
    with pytest.raises(MismatchError, match=r"input 1, after the call, differs .* is sin "):
        verify(torch_kiln.compile(model, inputs=inputs, **CPU.settings), model, inputs)
    assert not inputs[1].any()


def test_a_near_tie_is_no_mismatch_and_hides_none(replace):
    def model(x):
        return torch.sin(x).topk(1).indices * 2, torch.cos(x)

    x = torch.tensor([1.0, 1.00001, 0.5])
    replace(torch.ops.aten.sin.default, lambda x: torch.sin(x) - torch.arange(3) * 2e-5)
    (check,) = verify(torch_kiln.compile(model, inputs=[x], **CPU.settings), model, [x])
    assert "near tie in topk" in str(check)
    replace(torch.ops.aten.cos.default, torch.exp)
    with pytest.raises(MismatchError, match="diverges is cos "):
        verify(torch_kiln.compile(model, inputs=[x], **CPU.settings), model, [x])


def test_a_wrong_choice_is_a_mismatch(replace):
    replace(torch.ops.aten.argmax.default, torch.argmin)
    x = torch.tensor([1.0, 2.0])
    with pytest.raises(MismatchError, match="diverges is argmax "):
        verify(torch_kiln.compile(lambda x: x.argmax(), inputs=[x], **CPU.settings), lambda x: x.argmax(), [x])


def test_sizes_that_the_model_refuses_are_skipped_and_indices_stay_valid():
    table = torch.nn.Embedding(5, 2)

    def model(ids, *, scale):
        return table(ids).amax(0) * scale

    ids = torch.tensor([4, 3, 0])
    shapes = {"ids": {0: torch.export.Dim.DYNAMIC}, "scale": None}
    program = torch.export.export(Holder(model, table), (ids,), {"scale": 2.0}, dynamic_shapes=shapes)
    checks = verify(torch_kiln.dynamo.compile(program, **CPU.settings), program)
    assert [(check.inputs, check.error is None) for check in checks] == [
        (f"int64[{size}]", size == 0) for size in (3, 0, 1, 2, 6)
    ]


def test_offsets_stay_in_order_as_they_grow(target):
    bags, inputs = torch.nn.EmbeddingBag(9, 2).to(target.device), (torch.randint(9, (6,)), torch.tensor([0, 2, 5]))
    program = target.export(bags, inputs, dynamic_shapes=[{0: torch.export.Dim(name, min=3, max=20)} for name in "ab"])
    *_, smallest, largest = verify(torch_kiln.dynamo.compile(program, **target.settings), program)
    assert "Kiln refuses them" in smallest.note
    assert largest.error < 1


class Holder(torch.nn.Module):
    def __init__(self, function, held):
        super().__init__()
        self.forward, self.held = function, held


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([math.nan, math.inf, 100.01], [math.nan, math.inf, 100], True),
        ([1.0, 2.0], [math.nan, 2.0], False),
        ([math.nan, 2.0], [1.0, 2.0], False),
        ([-math.inf], [math.inf], False),
        ([-1e30, 2.0], [-1e30, 1.0], False),
        ([1e-30], [0.0], False),
        ([2**60 + 1], [2**60], False),
        ([1.0], [[1.0]], False),
        ([], [], True),
    ],
)
def test_what_counts_as_the_same(actual, expected, agrees):
    share, problem = Tolerance.for_types([torch.float32]).compare(torch.tensor(actual), torch.tensor(expected))
    assert (share <= 1) == (not problem) == agrees


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_of_a_model_and_of_its_file(target, tmp_path):
    name = "<img src=x>"
    model = torch.nn.Sequential()
    model.add_module(name, Model())
    compiled = torch_kiln.compile(
        model.to(target.device), inputs=[ROWS], torch_executed_ops=["aten.sin"], **target.settings
    )
    torch_kiln.save(compiled, tmp_path / "m.kiln")
    for module in (compiled, torch_kiln.load(tmp_path / "m.kiln", **target.settings)):
        torch_kiln.explain(module, tmp_path / "m.html", title="</title><script>\u202e")
        page = Page((tmp_path / "m.html").read_text())
        for part in (f"linear_1 in {name}.last", "torch_executed_ops", SINE, "float32[1..16, 4]", "namespace kiln"):
            assert part in page.text
        assert r"</title><script>\u202e" in page.text
        assert page.text.count("not timed") == 1
        assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
        places = {"#" + attributes["id"] for _, attributes in page.tags if "id" in attributes}
        assert {attributes["href"] for tag, attributes in page.tags if tag == "a"} <= places
    assert model[0].calls == 0


def test_a_steps_floor_counts_what_it_must_touch():
    table, layer = torch.nn.EmbeddingBag(1000, 8, mode="sum"), torch.nn.Linear(8, 64, bias=False)
    inputs = [torch.randint(1000, (20,)), torch.tensor([0, 5, 10, 15])]
    model = Holder(lambda ids, offsets: layer(table(ids, offsets)), torch.nn.ModuleList([table, layer]))
    engine = torch_kiln.convert_method_to_trt_engine(model, inputs=inputs, device="cpu")
    *_, bags, product = json.loads(torch_kiln.runtime.TorchTensorRTModule(engine).get_layer_info())["Layers"]
    assert (product["operations"], product["bytes"]) == (2 * 4 * 8 * 64, 4 * (4 * 8 + 8 * 64 + 4 * 64))
    assert 20 * 8 * 4 < bags["bytes"] < 2 * 20 * 8 * 4
