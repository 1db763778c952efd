"""The emitted CUDA builds for each family of GPUs. It takes NVRTC, but no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from harness import CPU


class EveryTemplate(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(100, 64)
        self.linear = nn.Linear(64, 192)
        self.convolutions = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32))

    def forward(self, indices, offsets, image):
        x = F.layer_norm(self.bags(indices, offsets), [64])
        q, k, v = F.gelu(self.linear(x))[None, None].chunk(3, -1)
        scores = F.scaled_dot_product_attention(q, k, v).flatten()
        counts = torch.zeros(100, dtype=x.dtype).index_add(0, offsets, x[:, 0])
        return scores.sort().indices, scores.softmax(0).cumsum(0), counts, self.convolutions(image).mean((2, 3))


@pytest.mark.parametrize(
    ("dtype", "architectures"),
    [(torch.float16, [80, 89, 90, 120]), (torch.bfloat16, [90]), (torch.float32, [90])],
    ids=str,
)
def test_kernels_build(dtype, architectures):
    inputs = torch.arange(20), torch.arange(5), torch.randn(2, 16, 12, 12, dtype=dtype)
    shapes = [{0: Dim.DYNAMIC}] * 3
    (network,) = CPU.compile(EveryTemplate().to(dtype), inputs, dynamic_shapes=shapes)._networks
    for architecture in architectures:
        assert {binary[:4] for binary in network.gpu_binaries(architecture)} == {b"\x7fELF"}
