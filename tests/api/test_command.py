"""The `kiln` command."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import torch_kiln
from harness import CPU, assert_same
from torch_kiln import _core
from torch_kiln._capture.program import from_exported
from torch_kiln.command import main
from torch_kiln.command._models import _load

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
RANGE = "[(1,4);(3,4);(8,4)]"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(10, 4), torch.nn.Linear(4, 2)

    def forward(self, x, ids):
        y = self.layer(torch.sin(x) + self.table(ids))
        return y, y.sum(0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model, and a folder with it in each form and with inputs for it."""
    folder, model = tmp_path_factory.mktemp("models"), Model().eval()
    x, ids, rows = torch.randn(3, 4), torch.tensor([9, 0, 4]), torch.export.Dim("rows", min=1, max=8)
    program = torch.export.export(model, (x, ids), dynamic_shapes=({0: rows}, {0: rows}))
    torch.export.save(program, folder / "m.pt2")
    torch.jit.save(torch.jit.trace(model, (x, ids)), folder / "m.ts")
    torch.save(model.state_dict(), folder / "weights.pt")
    torch_kiln.save(torch_kiln.dynamo.compile(program, device="cpu"), folder / "m.kiln")
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "ids.npy", ids.numpy())
    safetensors.torch.save_file({"x": x, "ids": ids}, folder / "inputs.safetensors")
    return folder, model, (x, ids)


@pytest.fixture
def kiln(saved, tmp_path, monkeypatch, capfd):
    """Runs a command in a copy of that folder. Gives what it prints, or its one line of error."""
    for path in saved[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        try:
            assert main(line.split()) == status, capfd.readouterr()
        except SystemExit as error:
            assert error.code == status
        out, err = capfd.readouterr()
        if status == 0:
            return out
        assert len(err.splitlines()) == 1, err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return err

    return run


def test_compile_checks_and_saves(kiln, saved):
    printed = kiln("compile m.pt2 out.kiln -d cpu --teo aten::sin --set optimization_level=1")
    assert printed.count("agrees") == 3
    assert "largest sizes (float32[8, 4], int64[8])" in printed
    assert "PyTorch runs aten.sin.default" in printed
    CPU.compare(torch_kiln.load("out.kiln"), saved[1], [saved[2]])


def test_a_module_can_be_imported_first(kiln, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "announcing.py").write_text("print('imported')")
    monkeypatch.syspath_prepend(folder)
    assert kiln("run m.kiln x.npy ids.npy --import announcing").startswith("imported")
    assert "No module named 'absent'" in kiln("run m.kiln x.npy ids.npy --import absent", 1)
    assert "absent.so" in kiln("compile m.pt2 out.kiln --custom-torch-ops absent.so", 1)
    assert "absent.so" in kiln("ops --custom-converters absent.so", 1)
    assert "does not go with" in kiln("compile m.pt2 out.kiln -d cpu --gpu-id 0", 1)


def test_compile_takes_torchtrtcs_command_line(kiln, saved):
    kiln(f"compile m.ts -p f16 out.kiln {RANGE}@f16%NCHW --truncate [(1);(3);(8)]@i64 --device-type cpu --save-engine")
    x, ids = torch.randn(7, 4), torch.arange(7)
    assert_same(torch_kiln.load("out.kiln")(x.half(), ids), tuple(each.half() for each in saved[1](x, ids)), 0.02)
    assert kiln("verify out.kiln m.ts").count("agrees") == 3


def test_a_spec_names_a_programs_usual_size_and_the_output_its_format(kiln, saved):
    kiln("compile m.pt2 out.pt2 (5,4) (5) -d cpu")
    assert json.loads(kiln("inspect out.pt2 --json"))["inputs"][0]["shape"][0]["usual"] == 5
    CPU.compare(torch.export.load("out.pt2").module(), saved[1], [saved[2]])
    assert "float32[3, 2]" in kiln("run out.pt2 x.npy ids.npy")


def test_a_wrong_result_is_not_written(kiln):
    wrong = torch_kiln.decomposition(torch.ops.aten.sin)(torch.cos)
    try:
        error = kiln("compile m.pt2 m.kiln -d cpu", 1)
        kiln("compile m.pt2 wrong.kiln -d cpu --no-threshold-check")
        assert "diverges is sin " in kiln("verify wrong.kiln m.pt2 -i inputs.safetensors", 1)
    finally:
        torch_kiln.unregister(wrong)
    assert "diverges is sin at test_command.py:" in error
    assert "m.kiln was not written" in error


def test_support_can_be_checked_without_a_compile(kiln):
    assert "Every operator" in kiln("compile m.pt2 out.kiln -d cpu --check-method-support")
    assert "aten.sin.default" in kiln("compile m.pt2 out.kiln -d cpu --check-method-support --teo aten.sin", 1)


def test_run_reads_and_writes_both_formats(kiln, saved):
    expected = saved[1](*saved[2])
    np.save("swapped.npy", np.asfortranarray(saved[2][0].numpy().astype(">f4")))
    kiln("run m.kiln ids=ids.npy swapped.npy -o a.npy -o b.npy")
    assert_same(tuple(torch.from_numpy(np.load(name)) for name in ("a.npy", "b.npy")), expected)
    kiln("run m.kiln inputs.safetensors -o all.safetensors")
    names = [port["name"] for port in json.loads(kiln("inspect m.kiln --json"))["outputs"]]
    assert_same(tuple(map(safetensors.torch.load_file("all.safetensors").get, names)), expected)
    assert "float32[3, 2]" in kiln("run m.kiln x.npy ids.npy")


def test_bench_in_each_format(kiln):
    report = json.loads(kiln("bench m.pt2 (8,4) (8) -d cpu --peers eager --seconds 0.01 --format json"))
    assert report["inputs"] == ["float32[8, 4]", "int64[8]"]
    assert [row["name"] for row in report["results"]] == ["kiln", "eager"]
    for row in report["results"]:
        assert 0 < row["p50_us"] <= row["p90_us"] <= row["p99_us"]
        assert row["items_per_second"] == pytest.approx(8 * row["calls_per_second"])
        assert row["memory_bytes"] >= 4 * (8 * 4 + 8 * 2)
    kiln("bench m.kiln -d cpu --seconds 0 -o times.csv")
    with open("times.csv") as file:  # noqa: PTH123
        assert [(row["name"], row["calls"]) for row in csv.DictReader(file)] == [("kiln", "3")]
    assert "p99 (us)" in kiln("bench m.ts (3,4) (3)@long -d cpu --peers eager --seconds 0")


@pytest.mark.gpu
def test_the_commands_on_the_gpu_beside_all_peers(kiln, saved):
    assert kiln("compile m.pt2 gpu.kiln").count("agrees") == 3
    assert kiln(f"compile m.ts script.kiln {RANGE} [(1);(3);(8)]@i64").count("agrees") == 3
    kiln("run gpu.kiln inputs.safetensors -o a.npy -o b.npy")
    assert_same(torch.from_numpy(np.load("a.npy")), saved[1](*saved[2])[0])
    kiln("inspect gpu.kiln --html gpu.html")
    rows = list(csv.DictReader(io.StringIO(kiln("bench m.pt2 --seconds 0.05 --format csv"))))
    assert [(row["name"], row["failure"]) for row in rows] == [
        (name, "") for name in ("kiln", "eager", "inductor", "aoti")
    ]


def test_moving_a_program_to_another_device_shuts_no_size_out(saved):
    program = _load(saved[0] / "m.pt2", torch.device("meta"))
    assert from_exported(program).all_guards() == []


def test_inspect_and_ops(kiln, tmp_path):
    assert "float32[1..8, 4]" in kiln("inspect m.kiln")
    assert "it is in torch_executed_ops" in kiln("inspect m.pt2 -d cpu --teo aten.sin")
    kiln("inspect m.kiln -d cpu --html page.html")
    assert "test_command.py:" in (tmp_path / "page.html").read_text()
    assert all("sigmoid" in line for line in kiln("ops SIGMOID").splitlines())
    assert len(kiln("ops").splitlines()) > 100


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile missing.pt2 out.kiln", "missing.pt2: No such file"),
        ("compile x.npy out.kiln", "neither torch.export.save nor torch.jit.save"),
        ("compile weights.pt out.kiln", "holds no program"),
        ("compile cut.pt2 out.kiln", "cannot open cut.pt2"),
        ("compile m.pt2 ./m.pt2", "would replace m.pt2"),
        ("compile m.pt2 nowhere/out.kiln", "no such folder"),
        ("compile m.ts out.kiln", "give a spec"),
        ("compile m.ts out.kiln (3,4)", "the module takes (x, ids), and got 1"),
        ("compile m.pt2 out.kiln (3,5) (3)", "does not fit"),
        ("compile m.pt2 out.kiln -d dla", "does not run on a DLA"),
        ("compile m.pt2 out.kiln --dla-core 1", "does not run on a DLA"),
        ("compile m.pt2 out.kiln --set min_blocksize=2", "did you mean 'min_block_size'"),
        ("run m.kiln x.npy", "takes 2 inputs (x, ids), and got 1"),
        ("run m.kiln y=x.npy ids.npy", "no input named 'y'"),
        ("run m.kiln x=x.npy inputs.safetensors", "x is given twice"),
        ("run m.kiln ids.npy x.npy", "has rank 1"),
        ("run m.kiln x.npy far.npy -o out.safetensors", "10"),
        ("run m.kiln x.npy pickled.npy", "cannot read a tensor from pickled.npy"),
        ("run m.kiln x.npy cut.npy", "cannot read a tensor from cut.npy"),
        ("run m.kiln x.npy ids.npy -o out.npy", "gives 2 outputs"),
        ("run m.kiln x.npy ids.npy -o out.npy -o x.npy", "would replace x.npy"),
        ("run m.pt2 x.npy ids.npy", "m.pt2"),
        ("bench m.kiln --peers eager", "holds no model that PyTorch can run"),
        ("inspect cut.kiln", "truncated"),
        ("ops nothing", "no converter's name holds"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(kiln, tmp_path, line, message):
    for name in ("m.pt2", "m.kiln", "ids.npy"):
        (tmp_path / name).with_stem("cut").write_bytes((tmp_path / name).read_bytes()[:-8])
    np.save("far.npy", np.array([0, 1, 10]))
    np.save("pickled.npy", np.array([{}]))
    assert message in kiln(line, 1)


@pytest.mark.parametrize("line", ["", "compile m.pt2", "bench m.kiln --seconds nan", "run m.kiln --outptu x.npy"])
def test_a_wrong_command_line(kiln, line):
    assert "--help" in kiln(line, 2)


def test_the_module_is_a_program(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "torch_kiln", "inspect", tmp_path / "m.kiln"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"kiln: error: {tmp_path / 'm.kiln'}: No such file or directory\n"


def test_input_specs():
    spec = _core.InputSpec(b" [ (1,3,8,8) ; (2, 3, 8, 8,) ; (4,3,8,9) ] @ FP16 % nhwc ")
    assert (spec.min_shape, spec.opt_shape, spec.max_shape) == ([1, 3, 8, 8], [2, 3, 8, 8], [4, 3, 8, 9])
    assert (spec.dtype, spec.channels_last) == ("float16", True)
    scalar = _core.InputSpec(b"()")
    assert (scalar.max_shape, scalar.dtype, scalar.channels_last) == ([], None, False)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (b"", r"needs '\(' at column 1"),
        (b"(1,,2)", "needs a size .* at column 4"),
        (b"(1 2)", r"needs ',' or '\)' at column 4"),
        (b"(-1)", "needs a size"),
        (b"(9223372036854775808)", "needs a size"),
        (b"(" + b"1," * 65 + b")", "after 64 sizes"),
        (b"[(1);(2)]", "the largest shape"),
        (b"[(1);(2,2);(3)]", "one rank, and have 1, 2 and 1"),
        (b"[(3);(2);(4)]", "has 3, 2 and 4"),
        (b"(1)@f17", "type 'f17' is none of"),
        (b"(1)%NHWC", "rank 1"),
        (b"(1)%NCHW@f16", "in this order"),
        (b"(1)@\xff\x00", r"type '\?\?'"),
    ],
)
def test_bad_input_specs(spec, message):
    with pytest.raises(torch_kiln.InputError, match=message):
        _core.InputSpec(spec)
