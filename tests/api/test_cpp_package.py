"""The example programs, built against the installed package."""

import copy
import os
import subprocess
from pathlib import Path

import pytest
import torch
from test_files import ROWS, Branching, Counter, runs
from torch import nn
from torch.utils import _pytree as pytree

import torch_kiln
from benchmarks import native
from harness import CPU, Target, assert_same

IS_WHEEL = Path(torch_kiln.cmake_prefix_path, "lib/cmake").exists()
BUILD = Path(__file__).parents[2] / "build/dev"


def installed_by_cmake(folder):
    native.output_of("cmake", "--install", BUILD, "--prefix", folder)
    return next(folder.rglob("libkiln.so")).parents[1]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    prefix = torch_kiln.cmake_prefix_path if IS_WHEEL else installed_by_cmake(tmp_path_factory.mktemp("prefix"))
    return native.build_example(prefix, tmp_path_factory.mktemp("build"))


class Features(nn.Module):
    """It keeps state in another order of dimensions, and gives sizes that depend on data."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 4, 1)
        self.register_buffer("seen", torch.randn(4, 3).T)

    def forward(self, images, mode):
        y = self.convolution(images)
        self.seen.add_(y[0, :, 0].T)
        found = (images > 0).nonzero()
        return y, self.seen * 2, found, found.shape[0], images.flatten()[0].gt(0).item(), 1.5, mode


# One test, so that one worker builds the programs.
@pytest.mark.parametrize("target", [CPU, pytest.param(Target("cuda"), marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_the_programs_run_without_python(programs, target, tmp_path):
    path = tmp_path / "m.kiln"

    def compare(model, arguments, calls=1):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        outputs, _ = native.run_model(programs, path, tensors, calls)
        with torch.no_grad():
            expected = [model(*arguments) for _ in range(calls)][-1]
        leaves = (leaf for leaf in pytree.tree_leaves(expected) if not isinstance(leaf, str | None))
        assert_same(
            outputs, [torch.as_tensor(each, dtype=torch.float64 if type(each) is float else None) for each in leaves]
        )

    model = Counter()
    torch_kiln.save(target.check(model, *runs(5), dynamic_shapes=ROWS), path)
    compare(model, *runs(7), calls=3)
    with pytest.raises(RuntimeError, match=r"is 65, outside the range \[1, 64\]"):
        compare(model, *runs(65))

    model, images = Features(), torch.randn(2, 2, 3, 3)
    torch_kiln.save(target.compile(model, (images.to(memory_format=torch.channels_last), "fast")), path)
    compare(model, (images, "fast"), calls=2)

    model, rows = Branching(), torch_kiln.Input(min_shape=(2, 4), opt_shape=(8, 4), max_shape=(16, 4))
    torch_kiln.save(torch_kiln.compile(copy.deepcopy(model).to(target.device), inputs=[rows], **target.settings), path)
    for arguments in runs(3, 9):
        compare(model, arguments)

    torch_kiln.save(target.compile(lambda x: torch.fft.fft(x).abs(), *runs(2), require_full_compilation=False), path)
    with pytest.raises(RuntimeError, match=r"runs only from Python.*: aten.fft_fft.default, aten.abs.default"):
        native.run_model(programs, path, *runs(2))

    # A wheel's library finds OpenBLAS in the wheel beside it, and any other where it was when Kiln was built.
    clean = {name: value for name, value in os.environ.items() if not name.startswith("KILN_WHEEL")}
    done = subprocess.run(
        [programs / "build_network"], env=clean | {"LD_DEBUG": "files"}, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["1", "0", "2", "1", "7", "2"]
    assert "libkiln.so" in done.stderr
    assert not any(name in done.stderr for name in ("libpython", "libtorch", "libc10"))


@pytest.mark.skipif(not IS_WHEEL, reason="the test above has used a plain install")
def test_a_plain_install_serves_too(tmp_path):
    programs = native.build_example(installed_by_cmake(tmp_path / "prefix"), tmp_path / "build", "build_network")
    assert native.output_of(programs / "build_network").split() == ["1", "0", "2", "1", "7", "2"]
