"""Splits a transformer block over several processes, each of which compiles its own share.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_kiln  # noqa: F401

WIDTH, HEAD = 256, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first_norm(x)
        # Each process sees only its own heads.
        q, k, v = (each(h).unflatten(2, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.second_norm(x)))))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    whole = Block().to(device).eval()
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    share = parallelize_module(copy.deepcopy(whole), mesh, plan | {name: RowwiseParallel() for name in ("o", "down")})

    compiled = torch.compile(share, backend="kiln", options={"debug": dist.get_rank() == 0})
    for length in (16, 40, 7):
        x = torch.randn(2, length, WIDTH).to(device)
        torch.testing.assert_close(compiled(x), whole(x), rtol=1e-4, atol=1e-4)
    print(f"Rank {dist.get_rank()} matches the whole model.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
