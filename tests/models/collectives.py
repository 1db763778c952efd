"""Each of torchrun's processes runs this: the example, and models that call collectives themselves."""

import copy
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import torch_kiln

sys.argv[1:] = ["--device", "cpu"]
with mock.patch.object(dist, "destroy_process_group"):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/tensor_parallel.py"), run_name="__main__")
RANK = dist.get_rank()


class Share(nn.Linear):
    def forward(self, x):
        y = super().forward(x) * (RANK + 1)
        dist.all_reduce(y)
        total = functional.all_reduce(y.sum() + RANK, "sum", dist.group.WORLD)
        gathered = functional.all_gather_tensor(y.relu() + RANK, 0, dist.group.WORLD)
        return gathered * (total if RANK == 0 else 2)


model, x = Share(8, 8), torch.randn(4, 8)
exported = torch_kiln.compile(model, [x], device="cpu")
assert exported._engines
for compiled in (exported, torch.compile(model, backend="kiln", fullgraph=True)):
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))

whole = nn.Linear(8, 6)
split = parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (2,)), ColwiseParallel(use_local_output=False))
torch.testing.assert_close(torch.compile(split, backend="kiln")(x).full_tensor(), whole(x))
with pytest.raises(torch_kiln.UnsupportedOperatorError, match="DTensor"):
    torch_kiln.compile(split, [x])
dist.destroy_process_group()
