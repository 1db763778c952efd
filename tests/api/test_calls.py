"""What a compiled module takes and returns, and what it says of a bad call."""

import collections
import dataclasses
import threading

import pytest
import torch
from torch.export import Dim

import torch_kiln
from harness import CPU, assert_same

Pair = collections.namedtuple("Pair", ["low", "high"])
D = Dim.DYNAMIC


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    weights: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="test_calls.Batch")


def test_named_tuples_and_dataclasses():
    def model(batch, pair):
        return Pair(batch.weights + pair.low, Batch(batch.ids * 2, pair.high.relu())), "text", 3, None

    CPU.check(model, (Batch(torch.arange(3), torch.randn(3)), Pair(torch.randn(3), torch.randn(2))))


def test_arguments_by_name_or_position():
    x, y = torch.randn(2, 3)
    compiled = torch_kiln.compile(lambda x, y: x - y, arg_inputs=[x], kwarg_inputs={"y": y}, device="cpu")
    for result in (compiled(x, y), compiled(x, y=y), compiled(y=y, x=x)):
        assert_same(result, x - y)


class Undeclared(torch.nn.Module):
    def forward(self, x, *_more, **inputs):
        return x - inputs["y"] * inputs["not a name"].sum()


def test_keywords_that_forward_does_not_declare_have_ranges(tmp_path):
    rows = torch_kiln.Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(8, 4))
    model = Undeclared()
    compiled = torch_kiln.compile(model, arg_inputs=[rows], kwarg_inputs={"not a name": rows, "y": rows}, device="cpu")
    mutable = torch_kiln.MutableTorchTensorRTModule(model, device="cpu")
    mutable.set_expected_dynamic_shape_range(({0: Dim.AUTO},), {"y": {0: Dim.AUTO}, "not a name": {0: Dim.AUTO}})
    mutable(torch.randn(2, 4), y=torch.randn(2, 4), **{"not a name": torch.randn(3, 4)})
    torch_kiln.MutableTorchTensorRTModule.save(mutable, tmp_path / "mutable.kiln")
    for each in (compiled, torch_kiln.MutableTorchTensorRTModule.load(tmp_path / "mutable.kiln")):
        CPU.compare(each, model, [(torch.randn(5, 4),)], {"y": torch.randn(5, 4), "not a name": torch.randn(7, 4)})
    assert "forward" not in vars(model)


def test_a_keyword_that_forward_does_not_take_is_named():
    with pytest.raises(TypeError, match="'z'"):
        torch_kiln.compile(lambda x: x + 1, arg_inputs=[torch.ones(2)], kwarg_inputs={"z": torch.ones(2)}, device="cpu")


def test_integer_arguments_and_results(target):
    def model(x, count):
        return (
            x[:count] * count,
            x.shape[0] * count,
            x.shape[0] / 2,
            (x > 0).sum().item(),
            x.any().item(),
            x.sum().item(),
        )

    target.check(model, (torch.randn(9), 3), (torch.randn(20), 7), dynamic_shapes=({0: D}, D))


@pytest.fixture(scope="module")
def strict():
    def model(x, rest, scale):
        return x * scale + rest["b"][0]

    example = (torch.ones(4, 3), {"b": [torch.ones(4, 3)]}, 2)
    size = Dim("n", min=2, max=8)
    return CPU.compile(model, example, dynamic_shapes=({0: size}, {"b": [{0: size}]}, None))


ONES = torch.ones(4, 3)
REST = {"b": [ONES]}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((ONES, REST), r"arguments \(x, rest, scale\), and got 2 by position"),
        ((ONES, {"c": [ONES]}, 2), r"rest must be a dict with the keys \['b'\], and is a dict with the keys \['c'\]"),
        ((ONES, {"b": [ONES, ONES]}, 2), r"rest\['b'\] must be a list or tuple of 1, and is a list of 2"),
        ((ONES, REST, 3), "scale was fixed at 2 when the model was traced, and is 3"),
        ((ONES, REST, 2.0), "scale was fixed at 2"),
        ((ONES.numpy(), REST, 2), "x must be a tensor, and is a ndarray"),
        ((ONES.to_sparse(), REST, 2), "x is not a dense tensor"),
        ((ONES.to("meta"), REST, 2), "input x"),
        ((ONES.cfloat(), REST, 2), "x has the dtype torch.complex64"),
        ((ONES.cfloat().conj().imag, REST, 2), "x is a negated view"),
        ((ONES.half(), REST, 2), "'x' has dtype float16"),
        ((ONES[0], REST, 2), "'x' has rank 1"),
        ((ONES[:1], {"b": [ONES[:1]]}, 2), r"is 1, outside the range \[2, 8\]"),
        ((ONES[:3], REST, 2), "is 4, but it must equal dimension 0 of input 'x', which is 3"),
    ],
)
def test_a_bad_call_is_named_and_the_next_one_works(strict, args, message):
    with pytest.raises(torch_kiln.InputError, match=message):
        strict(*args)
    assert_same(strict(ONES, REST, 2), ONES * 3)


def test_an_index_out_of_range_raises(target):
    table, good = target.place((torch.randn(5, 2), torch.tensor([4, 0])))
    compiled = target.compile(lambda table, ids: table[ids], (table, good))
    with pytest.raises(IndexError, match="5"):
        compiled(table, good + 1)
    assert_same(compiled(table, good), table[good])


def test_deferred_checks_surface_in_check_errors(target):
    table, ids = target.place((torch.randn(5, 2), torch.tensor([9, 0])))
    compiled = target.compile(lambda table, ids: table[ids], (table, ids), defer_input_checks=True)
    with pytest.raises(IndexError, match="9"):
        compiled(table, ids)
        compiled.check_errors()
    compiled.check_errors()


def test_outputs_have_eagers_strides(target):
    def model(x):
        return x + 1, (x * 2).transpose(0, 3), x.sum(1)

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    results = target.check(model, (x,))(*target.place((x,)))
    assert [each.stride() for each in results] == [each.stride() for each in model(x)]
    results[0].resize_(1000)


def test_hooks_run():
    compiled = CPU.compile(lambda x: x * 2, (ONES,))
    compiled.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    compiled.register_forward_hook(lambda _, __, result: result + 1)
    assert_same(compiled(ONES), ONES * 5)


def test_a_compiled_module_keeps_its_types():
    compiled = CPU.compile(lambda x: x * 2, (ONES,))
    assert compiled.to("cpu").float().eval() is compiled
    with pytest.raises(RuntimeError, match="keeps its device and its types"):
        compiled.half()


def test_profile_names_each_step(target):
    compiled = target.compile(lambda x: (x @ x.T).softmax(1), (ONES,))
    steps = compiled.profile(*target.place((ONES,)))
    assert len(steps) == len(compiled._engines[0].step_names()) > 0
    assert all(name and microseconds >= 0 for name, microseconds in steps)


@pytest.mark.gpu
def test_pytorchs_profiler_shows_the_kernels_by_name():
    x = torch.randn(4, 8, device="cuda")
    compiled = torch_kiln.compile(lambda x: x.softmax(1), inputs=[x])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            compiled(x)
        torch.cuda.synchronize()
    ((step, _),) = compiled.profile(x)
    seen = {event.name for event in profile.events() if event.name.startswith("kiln_")}
    assert step.startswith("softmax")
    assert any(name in step for name in seen)


def test_threads_share_a_module():
    compiled = CPU.compile(lambda x: (x * 2).cumsum(0), (torch.arange(4),), dynamic_shapes=({0: D},))
    wrong = []

    def work(size):
        x = torch.arange(size)
        wrong.extend(size for _ in range(200) if not torch.equal(compiled(x), (x * 2).cumsum(0)))

    threads = [threading.Thread(target=work, args=(size,)) for size in (3, 70, 1000, 5000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
