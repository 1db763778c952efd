"""What the machine lacks is named, and the process lives on."""

import pytest
import torch

import torch_kiln
from harness import CPU, assert_same


def test_no_compiler(monkeypatch):
    x = torch.randn(3)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(torch_kiln.PlatformError, match=r"needs a C\+\+20 compiler, but 'no-such-compiler'"):
            CPU.compile(lambda x: x + 1, [x])
    assert_same(CPU.compile(lambda x: x + 1, [x])(x), x + 1)


def test_no_such_gpu():
    program = CPU.export(lambda x: x + 1, [torch.randn(3)])
    with pytest.raises(torch_kiln.PlatformError, match="cuda:99"):
        torch_kiln.dynamo.compile(program, device="cuda:99")


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").write_text("kept")
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "file"))
    CPU.check(lambda x: x + 1, [torch.randn(3)])
    assert (tmp_path / "file").read_text() == "kept"


def test_running_out_of_memory(target):
    def model(x):
        return torch.outer(x, x).cumsum(1).amax()

    small = torch.arange(5)
    compiled = target.compile(model, [small], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    # Linux may promise terabytes that it does not have.
    length = 2**22 if target == CPU else 2**18
    with pytest.raises(torch_kiln.OutOfMemoryError, match="bytes"):
        compiled(torch.zeros(length, dtype=torch.int64, device=target.device))
    target.compare(compiled, model, [(small,)])


def test_a_full_gpu_takes_memory_back_from_pytorch(target, monkeypatch):
    compiled = target.compile(lambda x: x + 1, [torch.zeros(4)], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    calls, empty_cache = [], torch.cuda.empty_cache
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(empty_cache()))
    one = torch.zeros(1, device=target.device)
    # A dense copy of the second has more bytes than 64 bits can count.
    for length in (2**38, 2**62)[target == CPU :]:
        with pytest.raises(torch_kiln.OutOfMemoryError, match="bytes"):
            compiled(one.expand(length))
    assert len(calls) == (target != CPU)
    assert compiled(one.expand(3)).tolist() == [1, 1, 1]
