"""Every workload by its name."""

import random
from functools import partial

import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.workloads import WORKLOADS, Workload, from_timm

FROM_TIMM = {"convnext": "convnext_tiny", "efficientnet": "efficientnet_b0", "swin": "swin_tiny_patch4_window7_224"}
CATALOG = (
    WORKLOADS
    | {name: architecture.workload for name, architecture in ARCHITECTURES.items()}
    | {name: partial(from_timm, model) for name, model in FROM_TIMM.items()}
)


def build(name: str, device: str) -> Workload:
    """The workload in float32."""
    torch.manual_seed(0)
    random.seed(0)
    with torch.device(device):
        workload = CATALOG[name]()
    workload.module.eval().requires_grad_(False)
    return workload
