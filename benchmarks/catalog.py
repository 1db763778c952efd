"""Every workload by its name."""

import random

import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.workloads import WORKLOADS, Workload

CATALOG = WORKLOADS | {name: architecture.workload for name, architecture in ARCHITECTURES.items()}


def build(name: str, device: str) -> Workload:
    """The workload in float32."""
    torch.manual_seed(0)
    random.seed(0)
    with torch.device(device):
        workload = CATALOG[name]()
    workload.module.eval().requires_grad_(False)
    return workload
