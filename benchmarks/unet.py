"""A denoising U-Net with cross-attention to a prompt, in the shape of a small latent diffusion model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS, GROUPS, HEAD = 4, 32, 32


class Residual(nn.Module):
    def __init__(self, given: int, width: int, time_width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(GROUPS, n), nn.SiLU(), nn.Conv2d(n, width, 3, padding=1)) for n in (given, width)
        )
        self.time = nn.Linear(time_width, width)
        self.shortcut = nn.Identity() if given == width else nn.Conv2d(given, width, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return torch.add(self.shortcut(x), self.second(self.first(x) + self.time(F.silu(time))[:, :, None, None]))


class Attention(nn.Module):
    def __init__(self, width: int, context_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v = (nn.Linear(n, width, bias=False) for n in (width, context_width, context_width))
        self.o = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        h = self.norm(x)
        context = h if context is None else context
        q, k, v = (t.unflatten(2, (-1, HEAD)).transpose(1, 2) for t in (self.q(h), self.k(context), self.v(context)))
        return torch.add(x, self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


class Transformer(nn.Module):
    def __init__(self, width: int, prompt_width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(GROUPS, width), nn.Conv2d(width, width, 1))
        self.to_self, self.to_prompt = Attention(width, width), Attention(width, prompt_width)
        self.up = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.down = nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        h = self.to_prompt(self.to_self(self.enter(x).flatten(2).transpose(1, 2)), prompt)
        value, gate = self.up(h).chunk(2, -1)
        h = h + self.down(value * F.gelu(gate))
        return torch.add(x, self.leave(h.transpose(1, 2).reshape(x.shape)))


class Level(nn.Module):
    """One resolution, with all the coarser ones inside it. The finest has no attention."""

    def __init__(self, widths: list[int], depth: int, prompt_width: int) -> None:
        super().__init__()
        given, width, time_width = widths[max(depth - 1, 0)], widths[depth], 4 * widths[0]
        self.descend = Residual(given, width, time_width)
        self.transformers = nn.ModuleList(Transformer(width, prompt_width) for _ in range(2 if depth else 0))
        self.inner = Level(widths, depth + 1, prompt_width) if depth + 1 < len(widths) else None
        if self.inner:
            self.shrink = nn.Conv2d(width, width, 3, stride=2, padding=1)
            self.grow = nn.Conv2d(widths[depth + 1], width, 3, padding=1)
        self.ascend = Residual(2 * width if self.inner else width, width, time_width)

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = self.descend(x, time)
        x = self.transformers[0](x, prompt) if self.transformers else x
        if self.inner:
            coarse = self.inner(self.shrink(x), time, prompt)
            x = torch.cat([x, self.grow(F.interpolate(coarse, size=x.shape[2:]))], 1)
        x = self.ascend(x, time)
        result: Tensor = self.transformers[1](x, prompt) if self.transformers else x
        return result


class UNet(nn.Module):
    def __init__(self, widths: list[int], prompt_width: int) -> None:
        super().__init__()
        self.width, self.prompt_width = widths[0], prompt_width
        self.time = nn.Sequential(
            nn.Linear(self.width, 4 * self.width), nn.SiLU(), nn.Linear(4 * self.width, 4 * self.width)
        )
        self.enter = nn.Conv2d(CHANNELS, self.width, 3, padding=1)
        self.levels = Level(widths, 0, prompt_width)
        self.leave = nn.Sequential(
            nn.GroupNorm(GROUPS, self.width), nn.SiLU(), nn.Conv2d(self.width, CHANNELS, 3, padding=1)
        )

    def forward(self, sample: Tensor, timestep: Tensor, prompt: Tensor) -> Tensor:
        angles = timestep[:, None] * 10_000.0 ** -(torch.arange(0, self.width, 2, device=sample.device) / self.width)
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(sample.dtype))
        noise: Tensor = self.leave(self.levels(self.enter(sample), time, prompt))
        return noise
