"""The `target` fixture: a test that takes it runs on the CPU, on the GPU simulator, and on a GPU if there is one."""

import os
from pathlib import Path

import pytest
import torch

from harness import Target

SIMULATOR = os.environ.get("KILN_SIMULATOR", str(Path(__file__).parents[1] / "build/dev/tests/libkiln_simulator.so"))
TARGETS = {"cpu": Target("cpu"), "simulator": Target("cpu", simulator=SIMULATOR), "cuda": Target("cuda")}


@pytest.fixture(params=["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return TARGETS[request.param]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def matmul_tf32():
    """An export inside torch.backends.flags would leave TF32 on for the tests that follow."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and PyTorch sees none")
