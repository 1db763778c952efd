"""Users' converters, decompositions and lowering passes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim

import torch_kiln
from conftest import SIMULATOR
from harness import CPU, assert_same
from torch_kiln import ConverterPriority
from torch_kiln.dynamo import SourceIR, lowering
from torch_kiln.dynamo.conversion import (
    TRTTensor,
    args_bounds_check,
    dynamo_tensorrt_converter,
    enforce_tensor_types,
    impl,
)

aten = torch.ops.aten
DYNAMIC = ({0: Dim.DYNAMIC},)
X = torch.tensor([[-1.0, 2.0], [3.0, -4.0], [0.5, 0.25]])


@torch.library.custom_op("demo::squared_relu", mutates_args=())
def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return x.relu() ** 2


@torch.library.custom_op("converter_test::shift", mutates_args=())
def shift(x: torch.Tensor, amount: int = 1) -> torch.Tensor:
    return x + amount


@torch.library.custom_op("converter_test::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


squared_relu.register_fake(torch.empty_like)
shift.register_fake(lambda x, amount=1: torch.empty_like(x))
positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
SHIFT = torch.ops.converter_test.shift.default


def shifted(x):
    return shift(x)


@pytest.fixture
def register():
    """Applies a registering decorator to a function for one test."""
    functions = []
    yield lambda decorator, function: functions.append(decorator(function))
    for function in functions:
        torch_kiln.unregister(function)


def test_a_converter_with_dynamic_sizes(target, register):
    @enforce_tensor_types({0: (TRTTensor,), 1: (TRTTensor,)})
    def convert(ctx, op, args, kwargs, name):
        zeros = ctx.net.constant(np.zeros(2, dtype=np.float32))
        moved = impl.elementwise.add(ctx, op, SourceIR.ATEN, name, args[0], args_bounds_check(args, 1, 1))
        return ctx.net.add(moved, zeros)

    register(torch_kiln.converter(SHIFT, supports_dynamic_shapes=True), convert)
    runs = [(X,), (torch.randn(9, 2),)]
    compiled = target.check(lambda x: shift(shift(x), x.shape[0]), *runs, dynamic_shapes=DYNAMIC)
    assert "shift_1_add" in str(compiled._networks[0])


def test_a_converter_whose_sizes_depend_on_data(register):
    convert = torch_kiln.converter(torch.ops.converter_test.positives, supports_dynamic_shapes=True)
    register(convert, lambda ctx, op, args, kwargs, name: ctx.net.masked_select(args[0], args[0] > 0))
    CPU.check(lambda x: positives(x).cumsum(0), (X,), (-X,))


def test_priorities_and_calling_the_replaced_converter(register):
    def adding(amount):
        return lambda ctx, op, args, kwargs, name: ctx.call_replaced(*args) * 2 + amount

    register(torch_kiln.converter(aten.relu.default), adding(100))
    assert_same(CPU.compile(torch.nn.ReLU(), (X,))(X), X.relu())
    register(torch_kiln.converter(aten.relu.default, priority=ConverterPriority.HIGH), adding(1))
    register(torch_kiln.converter(aten.relu, priority=ConverterPriority.HIGH), adding(3))
    register(torch_kiln.converter(aten.relu, priority=ConverterPriority.HIGH, enabled=False), adding(100))
    assert_same(CPU.compile(torch.nn.ReLU(), (X,))(X), (X.relu() * 2 + 1) * 2 + 3)


def test_validators_and_the_dynamic_flag(register):
    def has_rank_two(node, settings):
        return node.args[0].meta["val"].dim() == 2 and settings.min_block_size == 1

    register(torch_kiln.converter(SHIFT, capability_validator=has_rank_two), lambda ctx, op, args, *_: args[0] + 1)
    CPU.check(shifted, (X,))
    CPU.check(shifted, (X,), dynamic_shapes=DYNAMIC, assume_dynamic_shape_support=True)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="validator refuses it"):
        CPU.compile(shifted, (X[0],))
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="supports_dynamic_shapes"):
        CPU.compile(shifted, (X,), dynamic_shapes=DYNAMIC)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("op", [aten.linear.default, aten.addmm.default], ids=str)
def test_a_converter_applies_under_either_spelling(register, op, decomposed):
    register(torch_kiln.converter(op, priority=ConverterPriority.HIGH), lambda ctx, op, args, *_: op(*args) + 1)
    model = torch.nn.Linear(2, 3).requires_grad_(requires_grad=False)
    program = CPU.export(model, (X,))
    compiled = torch_kiln.dynamo.compile(program.run_decompositions() if decomposed else program, device="cpu")
    assert_same(compiled(X), model(X) + 1)


@pytest.mark.parametrize(
    ("convert", "error", "message"),
    [
        (lambda ctx, *_: ctx.net.add_elementwise(), AttributeError, "is TensorRT's(?s:.*)while converting node shift"),
        (lambda ctx, op, args, *_: args[0].half(), torch_kiln.InternalError, "node shift .* gave .*16"),
        (lambda ctx, op, args, *_: args[0][:2], torch_kiln.InputError, "node shift .* must agree"),
        (lambda ctx, op, args, *_: args[0].add_(1), torch_kiln.UnsupportedOperatorError, "writes to"),
        (lambda ctx, op, args, *_: positives(args[0]), torch_kiln.UnsupportedOperatorError, "emits .*positives"),
    ],
)
def test_a_faulty_converter_is_named(register, convert, error, message):
    register(torch_kiln.converter(SHIFT), convert)
    with pytest.raises(error, match=message):
        CPU.compile(shifted, (X,))


def test_a_misspelt_operator_draws_a_warning(register):
    with pytest.warns(UserWarning, match="matches no operator"):
        register(torch_kiln.converter("aten::rellu"), lambda *_: None)


def test_a_users_cuda_kernel(target, register):
    source = """extern "C" __global__ void add_one(const float* x, float* y, long long count) {
      const long long i = blockIdx.x * 64LL + threadIdx.x;
      if (i < count) y[i] = x[i] + 1;
    }"""

    def convert(ctx, op, args, kwargs, name):
        x, count = args[0], args[0].numel()
        return ctx.net.cuda_kernel(
            source, "add_one", inputs=[x], results_like=[x], sizes=[count], blocks=(count + 63) // 64, threads=64
        )

    register(torch_kiln.converter(SHIFT, supports_dynamic_shapes=True), convert)
    runs = [(X,), (torch.randn(99, 2),)]
    full = target != CPU
    target.check(lambda x: shift(x.t() * 2) * 3, *runs, dynamic_shapes=DYNAMIC, require_full_compilation=full)


def test_a_converter_in_cpp():
    with pytest.raises(torch_kiln.PlatformError, match=r"missing\.so"):
        torch_kiln.load_converters("missing.so")
    torch_kiln.load_converters(Path(SIMULATOR).with_name("libexample_converter.so"))
    CPU.check(lambda x: squared_relu(x + 1), (X,), (torch.randn(7, 2),), dynamic_shapes=DYNAMIC)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="takes floats, not int64"):
        CPU.compile(lambda x: squared_relu(x + 1), (X.long(),))


def test_decompositions_and_lowering_passes(register):
    def sines_to_cosines(module, settings):
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            with module.graph.inserting_before(node):
                node.args = (module.graph.call_function(aten.cos.default, node.args),)
        return module

    register(torch_kiln.lowering_pass, sines_to_cosines)
    register(torch_kiln.decomposition(torch.ops.converter_test.shift), lambda x, amount=1: x + amount)
    register(torch_kiln.decomposition(aten.exp.default), lambda x: x.exp() * 2)
    assert_same(CPU.compile(lambda x: shift(x.sin()).exp(), (X,))(X), (X.cos().sin() + 1).exp() * 2)


IDS = torch.tensor([2, 0, 1])


@pytest.mark.parametrize(
    ("builder", "arguments", "expected"),
    [
        (impl.elementwise.sub, lambda x, ids: (2, x), 2 - X),
        (impl.elementwise.max, lambda x, ids: (x, 1), X.clamp(min=1)),
        (impl.elementwise.trunc_div, lambda x, ids: (x, 0.75), (X / 0.75).trunc()),
        (impl.unary.recip, lambda x, ids: (x,), 1 / X),
        (impl.activation.leaky_relu, lambda x, ids: (x, 0.5), X.maximum(X / 2)),
        (impl.embedding.embedding, lambda x, ids: (ids, x), X[IDS]),
        (impl.pad.constant_padNd, lambda x, ids: (x, [1, -1], 7), torch.stack([X[:, 0] * 0 + 7, X[:, 0]], 1)),
        (impl.cat.cat, lambda x, ids: ([x[1:], x[:1]], 0), X.roll(-1, 0)),
        (impl.reduce.max, lambda x, ids: (x, 0, True), X.amax(0).expand(3, 2)),
        (impl.topk.sort, lambda x, ids: (x, 0, True, False), X.sort(0, descending=True).values),
        (impl.matmul.matrix_multiply, lambda x, ids: (x, x[:2]), X @ X[:2]),
        (impl.shuffle.reshape, lambda x, ids: (x.t(), [3, 2]), X.t().reshape(3, 2)),
    ],
)
def test_impl_builders(register, builder, arguments, expected):
    def convert(ctx, op, args, kwargs, name):
        return builder(ctx, op, SourceIR.ATEN, name, *arguments(args[0], ctx.net.constant(IDS)))

    register(torch_kiln.converter(SHIFT), convert)
    assert_same(CPU.compile(shifted, (X,))(X), expected)


def test_torch_tensorrts_names_are_the_same_registry():
    def convert(ctx, op, args, kwargs, name):
        return args[0] + 1

    def doubled(module, settings):
        module.graph.find_nodes(op="call_function", target=aten.mul.Tensor)[0].update_arg(1, 6)
        return lowering.clean_up_graph_after_modifications(module)

    assert dynamo_tensorrt_converter is torch_kiln.converter
    dynamo_tensorrt_converter(SHIFT, requires_output_allocator=True, requires_native_multidevice=False)(convert)
    lowering.register_torch_trt_decomposition(aten.sin.default)(torch.cos)
    lowering._aten_lowering_pass(index=0)(doubled)
    try:
        assert lowering.dump_lowering_passes() == "0: doubled"
        assert_same(CPU.compile(lambda x: shift(x.sin()) * 3, (X,))(X), (X.cos() + 1) * 6)
    finally:
        lowering._remove_lowering_pass(index=0)
        torch_kiln.unregister(convert)
        torch_kiln.unregister(torch.cos)
    assert lowering.dump_lowering_passes() == ""
