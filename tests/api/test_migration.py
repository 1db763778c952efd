"""What a script for Torch-TensorRT uses, and the page that lists it."""

import importlib
import json
import logging
import re
import warnings
from pathlib import Path

import pytest
import torch

import torch_kiln
from harness import CPU, Function, assert_same
from torch_kiln import Input, runtime
from torch_kiln._config import foreign_settings, settings
from torch_kiln.dynamo import CompilationSettings

DOCS = Path(__file__).parents[2] / "docs"
ROWS = re.findall(
    r"^\| `(\w+)` \|(.*?)\| (works|accepted|refused|renamed) \| (.*) \|$",
    (DOCS / "migration.md").read_text(),
    re.MULTILINE,
)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)).eval()


@pytest.fixture
def x():
    return torch.randn(3, 4)


@pytest.fixture
def compiled(model):
    return torch_kiln.compile(model, inputs=Input(min_shape=(1, 4), opt_shape=(3, 4), max_shape=(8, 4)), device="cpu")


def test_the_table_says_what_the_code_does():
    statuses = {
        "works": set(settings.WORKING_KEYWORDS) - {"simulator", "separate_buffers"},
        "accepted": set(foreign_settings.ACCEPTED),
        "refused": set(foreign_settings.REFUSED),
        "renamed": set(foreign_settings.RENAMED),
    }
    listed = sorted((name, status) for name, _, status, _ in ROWS)
    assert listed == sorted((name, status) for status, names in statuses.items() for name in names)
    for name, default, status, text in ROWS:
        if status == "renamed":
            assert f"`{foreign_settings.RENAMED[name][0]}`" in text
            continue
        value = getattr(CompilationSettings(), name)
        assert default.strip(" `") == getattr(value, "name", repr(value)), name
        if status == "refused":
            with pytest.raises(torch_kiln.UnsupportedOperatorError, match=f"(?i){name}=7 is refused: {text[:-1]}"):
                CompilationSettings(**{name: 7})


def test_every_setting_can_be_spelled_out(model, x, tmp_path):
    keywords = {name: getattr(CompilationSettings(), name) for name, _, status, _ in ROWS if status != "renamed"}
    keywords |= {name: not value for name, value in foreign_settings.ACCEPTED.items() if isinstance(value, bool)}
    keywords |= {
        "device": "cpu",
        "enabled_precisions": {torch_kiln.dtype.float},
        "engine_cache_dir": tmp_path / "cache",
    }
    assert_same(torch_kiln.compile(model, inputs=[x], **keywords)(x), model(x))
    assert any((tmp_path / "cache").iterdir())


def test_older_names_warn():
    with pytest.warns(DeprecationWarning, match="use truncate_double"):
        assert CompilationSettings(truncate_long_and_double=True).truncate_double
    with pytest.warns(DeprecationWarning, match="use immutable_weights"):
        assert not CompilationSettings(refit=False).immutable_weights


@pytest.mark.parametrize("ir", ["default", "dynamo", "torch_compile", "ts", "torchscript", "fx"])
def test_each_ir(ir, model, x):
    assert_same(torch_kiln.compile(model, ir, [x], device="cpu")(x), model(x))


def test_a_bad_ir_or_setting_is_refused_at_once(model, x):
    with pytest.raises(torch_kiln.InputError, match=r"ir is one of default, dynamo.* 'onnx'"):
        torch_kiln.compile(model, ir="onnx", inputs=[x])
    with pytest.raises(TypeError, match="did you mean 'truncate_double'"):
        torch_kiln.compile(model, ir="torch_compile", truncate_doubles=True)


def test_attention_can_be_decomposed():
    def attend(q, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, q[:, :1], q[:, :1], mask, enable_gqa=True)

    inputs = torch.randn(1, 2, 3, 8), torch.ones(3, 3, dtype=torch.bool).tril()
    program = CPU.export(attend, inputs)
    for decomposes in (False, True):
        (network,) = torch_kiln._compile.networks(program, device="cpu", decompose_attention=decomposes)
        assert (" attention(" in network.lower()) != decomposes
    CPU.check(attend, inputs, decompose_attention=True)


@pytest.mark.parametrize(
    "name",
    [
        "_Input.Input",
        "_Device.Device",
        "_enums.dtype",
        "logging.debug",
        "ts.compile",
        "dynamo._compiler.compile",
        "dynamo._defaults.TIMING_CACHE_PATH",
        "dynamo._defaults.MIN_BLOCK_SIZE",
        "dynamo._engine_cache.BaseEngineCache",
        "dynamo._refit.refit_module_weights",
        "dynamo._settings.CompilationSettings",
        "dynamo._SourceIR.SourceIR",
        "dynamo.conversion._ConverterRegistry.dynamo_tensorrt_converter",
        "dynamo.lowering.passes._aten_lowering_pass._aten_lowering_pass",
        "dynamo.lowering.passes.pass_utils.clean_up_graph_after_modifications",
        "dynamo.runtime._MutableTorchTensorRTModule.MutableTorchTensorRTModule",
        "dynamo.runtime.PythonTorchTensorRTModule",
        "dynamo.utils.cosine_similarity",
    ],
)
def test_submodule_paths(name):
    path, _, last = name.rpartition(".")
    assert hasattr(importlib.import_module(f"torch_kiln.{path}"), last)


def test_features_can_be_asked_for():
    assert torch_kiln.ENABLED_FEATURES.refit
    assert not torch_kiln.ENABLED_FEATURES.tensorrt_rtx
    assert re.match(r"\d+\.\d+", torch_kiln.__version__)


def test_runtime_contexts(compiled, model, x):
    for context in (
        runtime.enable_pre_allocated_outputs(compiled),
        runtime.enable_output_allocator(compiled),
        runtime.set_multi_device_safe_mode(True),
        runtime.runtime_config(compiled, cuda_graph_strategy="whole_graph_capture"),
        runtime.runtime_cache(compiled, "unused.bin"),
        runtime.set_dynamic_shapes_kernel_strategy([compiled], "eager"),
    ):
        with context:
            assert_same(compiled(x), model(x))
    with runtime.enable_cudagraphs(compiled) as graphed:
        assert runtime.get_cudagraphs_mode()
        assert_same(graphed(x), model(x))
    assert not runtime.get_cudagraphs_mode()


def test_arenas_can_be_held_for_a_call_alone(compiled, model, x):
    with torch_kiln.dynamo.runtime.ResourceAllocationStrategy(compiled):
        assert_same(compiled(x), model(x))
        assert compiled.release_memory() == 0
    compiled(x)
    assert compiled.release_memory() > 0
    frugal = torch_kiln.compile(model, inputs=[x], device="cpu", dynamically_allocate_resources=True)
    assert_same(frugal(x), model(x))
    assert frugal.release_memory() == 0


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (runtime.weight_streaming, "keeps all weights"),
        (torch_kiln.cross_compile_for_windows, "no runtime for Windows"),
        (torch_kiln.load_cross_compiled_exported_program, "no runtime for Windows"),
        (torch_kiln.ts.TensorRTCompileSpec, "libtorch"),
        (lambda module: torch_kiln.save(module, "model.pte", output_format="executorch"), "ExecuTorch"),
    ],
)
def test_refusals_give_their_reason(call, reason):
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=reason):
        call(torch.nn.ReLU())


def test_logging_contexts(model, x, capsys):
    def said(context, **keywords):
        with context, warnings.catch_warnings(record=True) as caught:
            torch_kiln.compile(model, inputs=[x], device="cpu", torch_executed_ops=["aten.sin"], **keywords)
        text = capsys.readouterr().err
        return [bool(caught), *(each in text for each in ("Compiled for cpu", "run in 1 engines", "placeholder"))]

    names = ("errors", "warnings", "info", "debug", "graphs")
    for count, name in enumerate(names):
        assert said(getattr(torch_kiln.logging, name)()) == [True] * count + [False] * (4 - count)
    assert said(torch_kiln.logging.warnings(), debug=True) == [True, True, True, False]
    assert logging.getLogger("torch_kiln").level == logging.NOTSET


def test_the_debugger_leaves_its_files(model, x, tmp_path):
    with torch_kiln.dynamo.Debugger(logging_dir=tmp_path, save_layer_info=True, save_engine_profile=True):
        compiled = torch_kiln.compile(model, inputs=[x], device="cpu")
    compiled(x)
    layers = json.loads((tmp_path / "model_0/layers.json").read_text())["Layers"]
    assert len(layers) == len(json.loads((tmp_path / "model_0/trace.json").read_text())) == 2
    assert "run in 1 engines" in (tmp_path / "kiln.log").read_text()


@pytest.mark.parametrize(
    ("name", "opener"),
    [("m.ep", lambda path: torch.export.load(path).module()), ("m.ts", torch.jit.load), ("m.kiln", torch_kiln.load)],
)
def test_saving_with_torch_tensorrts_keywords(name, opener, compiled, model, x, tmp_path):
    torch_kiln.save(compiled, file_path=tmp_path / name, arg_inputs=[x], retrace=False, extra_files={"note": "hi"})
    extra_files = {}
    for loaded in (opener(tmp_path / name), torch_kiln.load(tmp_path / name, extra_files).module()):
        CPU.compare(loaded, model, [(torch.randn(n, 4),) for n in (2, 8)])
    assert extra_files == {"note": "hi"}


def test_pytorchs_own_savers(compiled, model, x, tmp_path):
    torch.jit.save(compiled, tmp_path / "m.pt")
    assert_same(torch.jit.load(tmp_path / "m.pt")(x), model(x))
    torch.export.save(torch_kiln.dynamo.export(compiled, arg_inputs=[x]), tmp_path / "m.pt2")
    assert_same(torch.export.load(tmp_path / "m.pt2").module()(x), model(x))
    with pytest.raises(torch_kiln.FileError, match=r"torch_kiln\.save did not write"):
        torch_kiln.load(tmp_path / "m.pt2")
    with pytest.raises(torch_kiln.FileError, match="truncated"):
        torch_kiln.load((tmp_path / "m.pt").read_bytes()[:-100])


def test_a_compiled_module_can_be_traced_inside_another(compiled, model, x, tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Sequential(compiled, torch.nn.ReLU()), x), tmp_path / "m.ts")
    other = torch.randn(5, 4)
    assert_same(torch.jit.load(tmp_path / "m.ts")(other), model(other).relu())
    assert_same(torch.jit.trace(compiled, x)(other), model(other))


def test_serialized_engines(model, x, tmp_path):
    engine = torch_kiln.convert_method_to_trt_engine(model, "forward", inputs=[x], device="cpu")
    module = runtime.TorchTensorRTModule(engine, ["input"], ["output"], name="small")
    module.enable_profiling(tmp_path)
    assert_same(module(x), model(x))
    steps = json.loads((tmp_path / "small.trace.json").read_text())
    assert len(steps) == len(json.loads(module.get_layer_info())["Layers"])

    convert = torch_kiln.dynamo.convert_exported_program_to_serialized_trt_engine
    engine = convert(CPU.export(model, (x,)), [x], device="cpu", output_binding_names=["y"])
    assert_same(torch_kiln.ts.embed_engine_in_new_module(engine)(x), model(x))
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="fft"):
        convert(CPU.export(lambda x: torch.fft.fft(x).real, (x,)), device="cpu")


def test_stripped_weights_need_a_refit(model, x):
    engine = torch_kiln.convert_method_to_trt_engine(model, inputs=[x], device="cpu", strip_engine_weights=True)
    assert model[0].weight.detach().numpy().tobytes() not in engine
    with pytest.raises(torch_kiln.InputError, match="without its weights"):
        torch_kiln.load(engine)(x)
    assert_same(torch_kiln.dynamo.refit_module_weights(torch_kiln.load(engine), model)(x), model(x))


def test_a_custom_engine_cache(model, x, monkeypatch):
    from torch_kiln.dynamo._engine_cache import BaseEngineCache

    class InMemory(BaseEngineCache):
        def save(self, key, blob):
            saved.append((key, blob))

        def load(self, key):
            return dict(saved).get(key)

    saved = []
    for _ in range(2):
        torch.nn.init.normal_(model[0].weight)
        assert_same(torch_kiln.compile(model, inputs=[x], device="cpu", custom_engine_cache=InMemory())(x), model(x))
        assert len(saved) == 1
    saved[0] = (saved[0][0], b"not a blob")
    assert_same(torch_kiln.compile(model, inputs=[x], device="cpu", custom_engine_cache=InMemory())(x), model(x))
    assert len(saved) == 2


def test_the_torchscript_front_end(model, x):
    script = torch.jit.script(model)
    assert torch_kiln.ts.check_method_op_support(script)
    assert not torch_kiln.ts.check_method_op_support(torch.jit.trace(Function(lambda x: torch.fft.fft(x).real), x))
    halves = [Input((3, 4), dtype=torch.half)]
    compiled = torch_kiln.ts.compile(script, halves, enabled_precisions={torch.float, torch.half}, device="cpu")
    assert_same(compiled(x.half()), model(x).half())
    assert model[0].weight.dtype == torch.float32


def test_a_mutable_module_is_saved_as_it_is_now(model, x, tmp_path):
    mutable = torch_kiln.MutableTorchTensorRTModule(model, device="cpu")
    mutable.set_expected_dynamic_shape_range(({0: torch.export.Dim("rows", max=9)},), {})
    mutable(x)
    model[0].weight.data += 1
    torch_kiln.MutableTorchTensorRTModule.save(mutable, tmp_path / "mutable.pkl")
    CPU.compare(torch_kiln.MutableTorchTensorRTModule.load(tmp_path / "mutable.pkl"), model, [(torch.randn(9, 4),)])


@pytest.mark.gpu
def test_the_model_can_be_offloaded(model, x):
    compiled = torch_kiln.compile(model.cuda(), inputs=[x.cuda()], offload_module_to_cpu=True, disable_tf32=True)
    assert all(each.is_cpu for each in model.parameters())
    assert_same(compiled(x.cuda()), model(x))
