"""The ways into the compiler, and its settings."""

import gc
import importlib.metadata
import weakref

import pytest
import torch

import torch_kiln
from harness import CPU, assert_same
from torch_kiln._backend import kiln_backend
from torch_kiln._config.settings import CompilationSettings, engine_options


def small_network():
    layers = (torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(inplace=True), torch.nn.Dropout())
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(16, 2)).eval()


@pytest.fixture
def dynamo(target):
    """Compiles through torch.compile, and keeps the modules that the backend makes."""

    def backend(*args, **kwargs):
        forward = kiln_backend(*args, **kwargs)
        through_dynamo.modules.append(forward.__self__)
        return forward

    def through_dynamo(model, **keywords):
        options = {**target.settings, "require_full_compilation": True}
        return torch.compile(model, backend=backend, options=options, **keywords)

    torch._dynamo.reset()
    through_dynamo.modules = []
    return through_dynamo


def test_compile_with_ranges(target):
    model = small_network()
    images = torch_kiln.Input(min_shape=(1, 3, 4, 4), opt_shape=(8, 3, 4, 4), max_shape=(64, 3, 4, 4))
    compiled = torch_kiln.compile(
        torch.compile(model), inputs=[images], require_full_compilation=True, **target.settings
    )
    target.compare(compiled, model, [(torch.randn(n, 3, 4, 4),) for n in (1, 5, 64)])
    assert len(compiled._engines) == 1
    assert not compiled(*target.place((torch.randn(2, 3, 4, 4, requires_grad=True),))).requires_grad


def test_the_models_weights_are_not_kept():
    model = torch.nn.Linear(3, 2)
    weight = weakref.ref(model.weight.untyped_storage())
    compiled = torch_kiln.compile(model, inputs=[torch.ones(3)], device="cpu")
    expected = model(torch.ones(3)).detach()
    del model
    gc.collect()
    assert weight() is None
    assert_same(compiled(torch.ones(3)), expected)


def test_one_example_given_twice_is_two_inputs():
    x = torch.ones(3)
    with torch.inference_mode():
        compiled = torch_kiln.compile(torch.compile(lambda a, b: a - b), inputs=[x, x], device="cpu")
    assert_same(compiled(x, x * 3), x * -2)


def test_the_backend_reads_live_weights(target, dynamo):
    model = small_network().to(target.device)
    compiled = dynamo(model)
    for size in (2, 2, 5, 7):
        x = torch.randn(size, 3, 4, 4, device=target.device)
        model[0].weight.data += 0.25
        model[1].running_mean.data -= 1
        with torch.backends.cudnn.flags(allow_tf32=False):
            expected = model(x).detach()
        assert_same(compiled(x), expected)
    assert len(dynamo.modules) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_backend_takes_numbers_and_mutation(target, dynamo, mode):
    def model(x, count, gain):
        x[0] += gain
        with torch.no_grad():
            return x[:count] * gain, x.shape[0] + count, torch.nn.functional.leaky_relu(x, gain)

    with mode():
        runs = [(torch.randn(n, 3), n - 2, n / 8) for n in (4, 6, 9, 11)]
        target.compare(dynamo(model, dynamic=True, fullgraph=True), model, runs)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_backend_opens_pytorchs_fused_encoder_layer(norm_first, activation):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first)
    layer.eval()
    padding, causal = torch.arange(5) >= torch.tensor([[3], [5]]), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def model(x):
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, causal), layer(x, causal, padding)

    options = {**CPU.settings, "require_full_compilation": True}
    CPU.compare(torch.compile(model, backend=kiln_backend, options=options), model, [(torch.randn(2, 5, 8),)])


def test_the_backend_follows_autocast(target, dynamo):
    model, x = torch.nn.Linear(4, 4).to(target.device), torch.randn(2, 4, device=target.device)
    with torch.autocast(target.device, torch.bfloat16):
        assert_same(dynamo(model)(x), model(x).detach())


def test_an_autocast_region():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ x
            with torch.autocast("cpu", enabled=False):
                z = x @ x
        return y, z, y.float() + 1

    CPU.check(model, (torch.randn(4, 4),))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"min_blocksize": 3}, TypeError, "did you mean 'min_block_size'"),
        ({"disable_tf32": "yes"}, TypeError, "disable_tf32 takes a bool"),
        ({"device": "meta"}, torch_kiln.InputError, "cpu and cuda"),
        ({"device": "cuda:99"}, torch_kiln.PlatformError, "cannot compile for cuda:99"),
    ],
)
def test_bad_settings(keywords, error, message):
    with pytest.raises(error, match=message):
        torch_kiln.compile(torch.nn.ReLU(), inputs=[torch.ones(2)], **keywords)


def test_choosing_the_cpu_beside_a_gpu_is_said(monkeypatch):
    program = CPU.export(torch.nn.ReLU(), (torch.ones(2),))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="compiling for the CPU"):
        torch_kiln.dynamo.compile(program)


@pytest.mark.parametrize(
    ("precision", "disabled", "expected"), [("highest", False, False), ("high", False, True), ("high", True, False)]
)
def test_tf32_follows_pytorch(precision, disabled, expected):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        options = engine_options(CompilationSettings(disable_tf32=disabled), torch.device("cpu"))
    finally:
        torch.set_float32_matmul_precision(before)
    assert options._matmul_tf32 == expected
    assert options._convolution_tf32 == (not disabled)


@pytest.mark.gpu
def test_a_model_on_the_cpu_compiles_for_the_gpu():
    def model(x, lengths):
        return x + torch.arange(3).to(x.device) + lengths.to(x.device), lengths * 2

    x, lengths = torch.randn(3), torch.arange(3)
    moved = torch_kiln.compile(model, inputs=[x, lengths], device="cuda")
    assert_same(moved(x.cuda(), lengths.cuda()), model(x, lengths))
    mixed = torch_kiln.compile(model, inputs=[x.cuda(), lengths])(x.cuda(), lengths)
    assert [each.device.type for each in mixed] == ["cuda", "cpu"]
    assert_same(mixed, model(x, lengths))


@pytest.mark.skipif(not importlib.metadata.entry_points(name="kiln"), reason="needs the package to be installed")
def test_torch_compile_finds_the_backend_by_name():
    model, x = small_network(), torch.randn(2, 3, 4, 4)
    result = torch.compile(model, backend="kiln", options=CPU.settings)(x)
    assert not result.requires_grad
    assert_same(result, model(x))
