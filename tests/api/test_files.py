import ast
import collections
import copy
import dataclasses
import io
import pickle
import resource
import signal

import pytest
import safetensors.torch
import torch
from saving import in_new_process, no_compiles, reloaded, saved
from torch import nn
from torch.export import Dim

import torch_kiln
from harness import CPU, SEPARATE_BUFFERS, assert_same
from torch_kiln._files.kiln_file import describe

Pair = collections.namedtuple("Pair", ["total", "rows"])
ROWS = ({0: Dim("rows", min=1, max=64)},)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    pair: Pair


torch.export.register_dataclass(Batch, serialized_type_name="test_files.Batch")
torch.export.register_dataclass(Answer, serialized_type_name="test_files.Answer")


class Counter(nn.Module):
    """It has weights, state, and results that are views and numbers."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = self.layer(x).relu()
        self.total.add_(y.sum(0))
        return {"y": y, "first": y[0], "total": self.total, "rows": x.shape[0] * 2, "nothing": None}


class Spectral(nn.Module):
    """PyTorch runs its middle, with a complex weight."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("filter", torch.randn(3, dtype=torch.complex64))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, *, gain):
        self.calls.add_(1)
        y = torch.fft.irfft(torch.fft.rfft(self.layer(batch.x), norm="ortho") * self.filter) * gain + self.calls
        return Answer(y, Pair(y.sum(), batch.x.shape[0]))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).relu() if x.shape[0] > 4 else -self.layer(x)


def runs(*rows):
    return [(torch.randn(count, 4),) for count in rows]


def test_state_and_aliases_come_back(target, tmp_path):
    model = Counter()
    compiled = target.check(model, *runs(5), dynamic_shapes=ROWS)
    torch_kiln.save(compiled, tmp_path / "m.kiln")
    loaded = torch_kiln.load(tmp_path / "m.kiln", **target.settings).module()
    target.compare(loaded, model, runs(1, 64))
    result = loaded(*target.place(runs(3)[0]))
    assert result["total"] is loaded.total is not compiled.total
    assert result["first"].data_ptr() == result["y"].data_ptr()
    with pytest.raises(torch_kiln.InputError, match=r"is 65, outside the range \[1, 64\]"):
        loaded(*target.place(runs(65)[0]))


def test_variants_share_their_weights_in_the_file(target):
    model = Branching()
    rows = torch_kiln.Input(min_shape=(3, 4), opt_shape=(8, 4), max_shape=(16, 4))
    compiled = torch_kiln.compile(copy.deepcopy(model).to(target.device), inputs=[rows], **target.settings)
    target.compare(reloaded(compiled, target), model, runs(3, 4, 5, 16))
    found = describe(saved(compiled))
    assert (found["variants"], list(found["weights"])) == (2, ["layer.weight", "layer.bias"])
    assert found["inputs"][0]["shape"] == [{"name": "x.shape[0]", "min": 3, "max": 16, "usual": 8}, 4]


LOAD_WITHOUT_SOURCE = """
import pickle, sys, torch, torch_kiln
sys.addaudithook(lambda event, _: event != "pickle.find_class" or sys.exit("a pickle ran"))
x = torch.arange(12.0).view(3, 4)
answer = torch_kiln.load(sys.argv[1])({"x": x}, gain=0.5)
assert type(answer.pair).__name__ == "Pair" and answer.pair.rows == 3 and answer[1] is answer["pair"]
print(answer.scores.tolist())
"""
LOAD_PROGRAM = """
module = torch.export.load(sys.argv[2]).module()
print([module(x[:rows])["total"].tolist() for rows in (3, 1)])
"""


def test_a_new_process_needs_no_source(tmp_path):
    model, counter, x = Spectral(), Counter(), torch.arange(12.0).view(3, 4)
    shapes = ([{0: Dim.DYNAMIC}], None)
    compiled = CPU.compile(model, (Batch(x),), {"gain": 0.5}, shapes, require_full_compilation=False)
    torch_kiln.save(compiled, tmp_path / "m.kiln")
    torch_kiln.save(CPU.compile(counter, (x,), dynamic_shapes=ROWS), tmp_path / "m.pt2")
    printed = in_new_process(LOAD_WITHOUT_SOURCE + LOAD_PROGRAM, tmp_path / "m.kiln", tmp_path / "m.pt2")
    scores, totals = map(torch.tensor, map(ast.literal_eval, printed.splitlines()))
    CPU.compare(torch_kiln.load(tmp_path / "m.kiln"), copy.deepcopy(model), [(Batch(x[:2]),)], {"gain": 0.5})
    with torch.no_grad():
        assert_same(scores, model(Batch(x), gain=0.5).scores)
        assert_same(totals, torch.stack([counter(x[:rows])["total"].clone() for rows in (3, 1)]))
    assert "aten.fft_rfft.default" in describe(tmp_path / "m.kiln")["fallback"]


def test_an_exported_program_writes_to_its_arguments(target, tmp_path):
    def model(x, count, *, cache):
        cache["k"].add_(x.sum(0))
        return x.nonzero() + count, [x.shape[0], None]

    def run(rows, count):
        return torch.randn(rows, 4).relu(), count

    kwargs, shapes = {"cache": {"k": torch.zeros(4)}}, ({0: Dim.DYNAMIC}, Dim.DYNAMIC, {"k": None})
    compiled = target.compile(model, run(3, 5), kwargs, shapes)
    torch_kiln.save(compiled, tmp_path / "m.ep", extra_files={"note": "text"})
    extra_files = {"note": ""}
    with (tmp_path / "m.ep").open("rb") as file:
        module = torch.export.load(file, extra_files=extra_files).module()
    target.compare(module, model, [run(1, 2), run(7, 9)], kwargs)
    cache = target.place({"k": torch.zeros(4)})
    module(target.place(torch.ones(2, 4)), 3, cache=cache)
    assert (cache["k"].tolist(), extra_files) == ([2.0] * 4, {"note": "text"})


def test_control_flow_and_guards_in_pytorch_come_back():
    def model(x):
        spectrum = torch.cond(x.sum() > 0, lambda y: torch.fft.fft(y).real + 0, lambda y: y - float("inf"), (x,))
        return spectrum if x.shape[0] ** 0.5 < 3 else x

    shapes = ({0: Dim.DYNAMIC},)
    loaded = reloaded(CPU.compile(model, (torch.ones(4),), dynamic_shapes=shapes, require_full_compilation=False), CPU)
    CPU.compare(loaded, model, [(torch.ones(3),), (-torch.ones(8),)])
    with pytest.raises(torch_kiln.InputError, match=r"guard .* x.shape\[0\] is 9"):
        loaded(torch.ones(9))


@torch.library.custom_op("test_files::bump", mutates_args=("x",))
def bump(x: torch.Tensor, by: float) -> None:
    x.add_(by)


def test_operators_and_tensors_that_only_pytorch_has_come_back():
    class Unusual(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse())
            self.register_buffer("scale", torch.rand(4).to(torch.float8_e4m3fn))
            self.register_buffer("nothing", torch.zeros(0, 4))

        def forward(self, x):
            bump(x, 2.0)
            return torch.cat([torch.sparse.mm(self.edges, x) * self.scale.float(), self.nothing])

    model = Unusual()
    with torch.inference_mode():
        loaded = reloaded(CPU.compile(model, *runs(4), require_full_compilation=False), CPU)
    CPU.compare(loaded, model, runs(4))


def test_a_file_runs_on_every_target(target, tmp_path):
    model = Counter()
    compiled = target.compile(model, *runs(5), dynamic_shapes=ROWS)
    CPU.compare(reloaded(compiled, CPU), copy.deepcopy(model), runs(2))
    target.compare(reloaded(CPU.compile(model, *runs(5), dynamic_shapes=ROWS), target), copy.deepcopy(model), runs(2))
    if target == CPU:
        assert b"\x7fELF" not in saved(compiled)
        return
    with no_compiles(tmp_path) as settings:
        target.compare(
            reloaded(reloaded(compiled, target, **settings), target, **settings), copy.deepcopy(model), runs(2)
        )
    for name, change in {
        "untrusted": {"trust_binaries": False},
        "another": {"separate_buffers": not SEPARATE_BUFFERS},
    }.items():
        rebuilt = reloaded(compiled, target, engine_cache_dir=tmp_path / name, **change)
        target.compare(rebuilt, copy.deepcopy(model), runs(2))
        assert list((tmp_path / name).rglob("*.kernel"))


def test_copies_have_state_of_their_own(target):
    model = Counter()
    compiled = target.check(model, *runs(5), dynamic_shapes=ROWS)
    compiled.label = "kept"
    for twin in (copy.deepcopy(nn.Sequential(compiled))[0], pickle.loads(pickle.dumps(compiled))):
        target.compare(twin, copy.deepcopy(model), runs(3))
        assert (twin.label, twin.training) == ("kept", False)
    target.compare(compiled, model, runs(2))


@pytest.fixture(scope="module")
def linear():
    model = nn.Linear(4, 300)
    return model, CPU.compile(model, *runs(2))


def test_a_file_is_safetensors_with_the_weights_of_the_compile(tmp_path):
    model = nn.Linear(4, 3)
    compiled = torch_kiln.compile(model, inputs=runs(2)[0], device="cpu")
    original = copy.deepcopy(model.state_dict())
    model.weight.data += 1
    torch_kiln.save(compiled, tmp_path / "m.kiln", extra_files={"vocabulary": "ä b", "empty": b""})
    tensors = safetensors.torch.load_file(tmp_path / "m.kiln")
    assert_same({name: tensors[name] for name in original}, dict(original))
    extra_files = {}
    torch_kiln.load(io.BytesIO((tmp_path / "m.kiln").read_bytes()), extra_files)
    assert extra_files == {"vocabulary": "ä b", "empty": b""}


def test_a_failed_save_leaves_the_old_file(linear, tmp_path):
    path, link = tmp_path / "m.kiln", tmp_path / "link.kiln"
    path.write_bytes(b"old")
    path.chmod(0o600)
    link.symlink_to(path)
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(torch_kiln.FileError, match=r"cannot write .*link.kiln: File too large"):
            torch_kiln.save(linear[1], link)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (b"old", [link, path])

    torch_kiln.save(linear[1], link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    loaded = torch_kiln.load(path)
    path.write_bytes(b"")
    CPU.compare(reloaded(loaded, CPU), linear[0], runs(2))


def test_bad_arguments_are_named(linear, tmp_path):
    with pytest.raises(TypeError, match="a module that Kiln compiled or loaded, and got a Linear"):
        torch_kiln.save(linear[0], tmp_path / "m.kiln")
    with pytest.raises(torch_kiln.FileError, match=r"cannot write .*missing/m.kiln: No such file"):
        torch_kiln.save(linear[1], tmp_path / "missing/m.kiln")
    with pytest.raises(torch_kiln.FileError, match="not a regular file"):
        torch_kiln.save(linear[1], tmp_path)
    with pytest.raises(torch_kiln.FileError, match="not a regular file"):
        torch_kiln.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        torch_kiln.load(tmp_path / "m.kiln")


KERNEL = 'extern "C" __global__ void negate(const float* x, float* y) { y[threadIdx.x] = -x[threadIdx.x]; }'


def test_the_loading_process_gives_custom_kernels(target):
    if target == CPU:
        pytest.skip("the CPU runs no CUDA kernel")

    @torch_kiln.converter(torch.ops.aten.neg.default, priority=torch_kiln.ConverterPriority.HIGH)
    def negate(ctx, _target, args, _kwargs, _name):
        return ctx.net.cuda_kernel(KERNEL, "negate", inputs=args, results_like=args, blocks=1, threads=8)[0]

    try:
        compiled = target.compile(lambda x: -x, *runs(2))
    finally:
        torch_kiln.unregister(negate)
    assert b"y[threadIdx.x]" not in saved(compiled)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r'custom kernel "negate".* in `kernels`'):
        reloaded(compiled, target, trust_binaries=False, kernels=[KERNEL + " "])
    target.compare(reloaded(compiled, target, trust_binaries=False, kernels=[KERNEL]), torch.neg, runs(2))
