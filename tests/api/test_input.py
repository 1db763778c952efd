"""`Input` in all its forms, and the enumerations and devices that go with it."""

import collections

import numpy as np
import pytest
import torch

import torch_kiln
from harness import CPU, assert_same
from torch_kiln import Device, Input, dtype, memory_format

ROWS = {"min_shape": (1, 3), "opt_shape": (4, 3), "max_shape": (8, 3)}


def test_an_input_may_come_bare_or_by_keyword():
    x = torch.randn(2, 3)
    assert_same(torch_kiln.compile(torch.nn.ReLU(), inputs=Input((2, 3)), **CPU.settings)(x), x.relu())
    named = {"b": Input(shape=[2, 3], dtype=dtype.half)}
    compiled = torch_kiln.compile(lambda a, b: a + b, arg_inputs=[x], kwarg_inputs=named, **CPU.settings)
    assert_same(compiled(x, b=x.half()), x + x.half())


def test_one_engine_spans_all_profiles():
    decode = {"min_shape": (1, 3), "opt_shape": (1, 3), "max_shape": (1, 3)}
    prefill = {"min_shape": (16, 3), "opt_shape": (32, 3), "max_shape": (64, 3)}
    spec = Input(profiles=[prefill, decode])
    assert spec.shape == {"min_shape": (1, 3), "opt_shape": (32, 3), "max_shape": (64, 3)}
    compiled = torch_kiln.compile(lambda x: x.sum(0), inputs=[spec], **CPU.settings)
    for profile, rows in ((0, 64), (1, 1), ("auto", 20), (None, 16)):
        x = torch.randn(rows, 3)
        with torch_kiln.runtime.optimization_profile(compiled, profile):
            assert_same(compiled(x), x.sum(0))
    with pytest.raises(torch_kiln.InputError, match="65"):
        compiled(torch.ones(65, 3))


Named = collections.namedtuple("Named", ["batch", "width"])


@pytest.mark.parametrize(
    "spec", [Input(**ROWS, shared_dims={0: "batch"}), Input(**{key: Named(*shape) for key, shape in ROWS.items()})]
)
def test_axes_of_one_name_have_one_size(spec):
    def model(a, b):
        return a.sum(0) + b.sum(0)

    program = torch_kiln.dynamo.trace(model, [spec, spec], device="cpu")
    assert len(program.range_constraints) == 1
    compiled = torch_kiln.compile(model, inputs=[spec, spec], **CPU.settings)
    CPU.compare(compiled, model, [(torch.randn(n, 3), torch.randn(n, 3)) for n in (1, 8)])
    with pytest.raises(torch_kiln.InputError, match="must equal"):
        compiled(torch.ones(2, 3), torch.ones(3, 3))


def test_axes_of_one_name_need_one_range():
    other = Input(**{**ROWS, "max_shape": (9, 3)}, shared_dims={0: "n"})
    with pytest.raises(torch_kiln.InputError, match=r"'n' must have one .* \(1, 4, 8\) and \(1, 4, 9\)"):
        torch_kiln.compile(torch.add, inputs=[Input(**ROWS, shared_dims={-2: "n"}), other])


def test_a_shape_tensor_gives_sizes():
    def model(x, size):
        return x.new_ones(size[0].item()) * x.sum()

    size = Input(min_shape=[1], opt_shape=[3], max_shape=[5], dtype=torch.int64, is_shape_tensor=True)
    assert size.example_tensor("max_shape").tolist() == [5]
    compiled = torch_kiln.compile(model, inputs=[Input((2,)), size], **CPU.settings)
    CPU.compare(compiled, model, [(torch.randn(2), torch.tensor([n])) for n in (1, 5)])


def test_examples_follow_the_description():
    ids = Input(**ROWS, dtype=torch.int32, tensor_domain=(5, 8)).example_tensor("max_shape")
    assert (ids.shape, ids.dtype, set(ids.flatten().tolist())) == ((8, 3), torch.int32, {5, 6, 7})
    images = Input((2, 3, 4, 4), format=memory_format.channels_last).torch_tensor
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert 0 <= images.min() < images.max() < 2
    (described,) = Input.from_tensors([images.half()])
    assert Input.equivalent_spec(described, Input((2, 3, 4, 4), dtype=np.float16, format=torch.channels_last))
    assert not Input.equivalent_spec(described, Input((2, 3, 4, 4), dtype=torch.half))
    assert (described.shape, described.shape_mode) == ((2, 3, 4, 4), Input._ShapeMode.STATIC)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either shape"),
        ({"shape": (2, 3), **ROWS}, "either shape"),
        ({"profiles": [ROWS], **ROWS}, "either shape"),
        ({"profiles": [{"min_shape": (1,)}]}, "dicts with the keys"),
        ({"profiles": [ROWS, dict.fromkeys(ROWS, (1,))]}, "one rank"),
        ({"shape": (2.5,)}, "sequence of integers"),
        ({"shape": (-1, 3)}, "0 <= min"),
        ({"shape": (2,), "dtype": "float16"}, "dtype is one of PyTorch"),
        ({"shape": (2,), "format": torch.channels_last}, "needs rank 4"),
        ({"shape": (2,), "format": memory_format.chw4}, "chw4 has no counterpart"),
        ({"shape": (2,), "tensor_domain": (1, 1)}, "low < high"),
        ({**ROWS, "shared_dims": {2: "n"}}, "shared_dims maps axes"),
    ],
)
def test_a_bad_input_is_refused(keywords, message):
    with pytest.raises(torch_kiln.InputError, match=message):
        Input(**keywords)


def test_a_range_that_the_program_lacks_is_said():
    program = CPU.export(torch.nn.ReLU(), (torch.ones(4, 3),))
    with pytest.warns(UserWarning, match="exported for 4 alone"):
        torch_kiln.dynamo.compile(program, inputs=[Input(**ROWS)], **CPU.settings)


def test_types_map_to_pytorch_and_numpy():
    assert dtype.half is dtype.float16 is dtype.try_from(torch.half) is dtype.try_from(np.float16)
    assert (dtype.long.to(torch.dtype), dtype.bool.to(np.dtype)) == (torch.int64, np.dtype("bool"))
    assert dtype.fp8 == torch.float8_e4m3fn != dtype.f32
    assert torch.half in {dtype.f16}
    assert dtype.try_from(torch.complex64) is dtype.bf16.try_to(np.dtype) is None
    assert dtype.unknown.to(torch.dtype, use_default=True) is torch.float32


def test_devices():
    assert {Device("cuda:1").to(torch.device), Device("gpu:1").to(torch.device)} == {torch.device("cuda:1")}
    assert Device(gpu_id=0, dla_core=1, allow_gpu_fallback=True).device_type is torch_kiln.DeviceType.DLA
    with pytest.raises(torch_kiln.PlatformError, match="cannot compile for cuda:99"):
        torch_kiln.compile(torch.nn.ReLU(), inputs=[torch.ones(2)], device=Device(gpu_id=99))
    for device in (Device("dla:0"), "dla:1", {"dla_core": 0}):
        with pytest.raises(torch_kiln.UnsupportedOperatorError, match="does not run on a DLA"):
            torch_kiln.compile(torch.nn.ReLU(), inputs=[torch.ones(2)], device=device)
    with pytest.raises(torch_kiln.InputError, match="got 'tpu'"):
        Device("tpu")


@pytest.mark.gpu
def test_a_model_without_weights_runs_on_the_gpu_by_default():
    x = torch.randn(2, 3, device="cuda")
    assert_same(torch_kiln.compile(torch.nn.ReLU(), inputs=[Input(**ROWS)])(x), x.relu())
    assert_same(torch_kiln.compile(torch.nn.ReLU(), inputs=[Input(**ROWS)], device=Device("cuda:0"))(x), x.relu())
