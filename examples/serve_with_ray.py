"""Serves an image classifier from Ray Serve replicas. It is compiled once, and each replica gets a pickled copy.

serve run examples.serve_with_ray:build replicas=2
"""

from typing import Any

import torch
from ray import serve
from starlette.requests import Request
from torch import Tensor, nn

import torch_kiln

IMAGE, LARGEST_BATCH = (3, 16, 16), 32


@serve.deployment(max_ongoing_requests=LARGEST_BATCH)
class Classifier:
    def __init__(self, model: nn.Module, device: str) -> None:
        self.model, self.device = model, device

    @serve.batch(max_batch_size=LARGEST_BATCH, batch_wait_timeout_s=0.002)  # type: ignore[untyped-decorator]
    async def classify(self, images: list[Tensor]) -> list[list[float]]:
        """One engine serves a batch of any size in its range, so requests are neither padded nor held back."""
        scores: list[list[float]] = self.model(torch.stack(images).to(self.device)).tolist()
        return scores

    async def __call__(self, request: Request) -> Any:
        """Takes an image as nested JSON lists. A wrong shape fails here, before it can spoil a batch."""
        return await self.classify(torch.tensor(await request.json(), dtype=torch.float32).view(IMAGE))


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)).eval()


def build(arguments: dict[str, str]) -> Any:
    replicas = int(arguments.get("replicas", 2))
    device = arguments.get("device", "cuda" if torch.cuda.is_available() else "cpu")
    images = torch_kiln.Input(min_shape=(1, *IMAGE), opt_shape=(8, *IMAGE), max_shape=(LARGEST_BATCH, *IMAGE))
    compiled = torch_kiln.compile(make_model(), [images], device=device)
    resources = {"num_cpus": 0.5, "num_gpus": 1 / replicas if device == "cuda" else 0}
    return Classifier.options(num_replicas=replicas, ray_actor_options=resources).bind(compiled, device)  # type: ignore[attr-defined]
