"""Seeded chains of operators, which meet each other in more ways than written tests do."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln

# For a longer hunt: KILN_RANDOM_PROGRAMS=500.
PROGRAMS = int(os.environ.get("KILN_RANDOM_PROGRAMS", "8"))


def update_slice(x, y, _axis):
    z = x.clone()
    z[..., :1] += y.sum(-1, keepdim=True)
    return z


def window_sum(x, y, _axis):
    images = x.permute(0, 2, 1)[:, :, None]
    weight = y[0, :1].t()[:, :, None, None].expand(-1, 1, 1, 3)
    return F.conv2d(images, weight, padding=(0, 1), groups=x.shape[2])[:, :, 0].permute(0, 2, 1)


# Each takes two tensors of one shape and an axis, and gives that shape again. On small integers all are exact.
STEPS = [
    lambda x, y, _axis: x + y,
    lambda x, y, _axis: torch.where(x > y, x, -y),
    lambda x, y, _axis: (x * y).relu(),
    lambda x, y, axis: x - y.sum(axis, keepdim=True),
    lambda x, y, axis: x * (y == y.amax(axis, keepdim=True)),
    lambda x, y, axis: x + y.amin((axis, axis - 1), keepdim=True),
    lambda x, y, _axis: x - y.amax(),
    lambda x, y, axis: x.flip(axis) + y.roll(1, axis),
    lambda x, y, axis: x.cumsum(axis) - y,
    lambda x, y, axis: x.gather(axis, y.argsort(dim=axis, stable=True)),
    lambda x, y, axis: x.sort(axis, descending=True).values + y.argmax(axis, keepdim=True),
    lambda x, y, axis: x.scatter_add(axis, y.abs().long() % x.shape[axis], y),
    lambda x, y, axis: torch.cat([x, y.relu()], axis).narrow(axis, 1, x.shape[axis]),
    lambda x, y, axis: torch.stack([x, y, x * 2, y + 1, x - y], axis).amax(axis),
    lambda x, y, _axis: F.pad(x, (1, 0, 2, 0), value=3)[:, :-2, :-1] + y,
    lambda x, y, _axis: x.transpose(0, 2).reshape(y.shape) + y,
    lambda x, y, _axis: (x @ y.mT).clamp(-3, 3) @ y,
    lambda x, y, _axis: (x @ (y.mT @ x).sign()[0] + y).relu(),
    lambda x, y, _axis: torch.cat([(x @ y[0, :1].expand(x.shape[2], -1)).relu(), y], 2)[..., ::2],
    lambda x, y, _axis: F.max_pool1d(x.mT, 3, 1, 1).mT + y[:1],
    update_slice,
    window_sum,
]


class Program(torch.nn.Module):
    def __init__(self, seed, width):
        super().__init__()
        draw = random.Random(seed)
        self.weight = torch.nn.Parameter(torch.randint(-1, 2, (width, width)).float())
        self.steps = [
            (
                draw.choice([*STEPS, self.project]),
                -draw.randint(1, min(2, count)),
                draw.randrange(count),
                draw.randrange(3),
            )
            for count in range(2, 10)
        ]
        self.kept, self.updates = draw.randrange(2, 9), draw.random() < 0.4

    def project(self, x, y, _axis):
        return F.linear(x, self.weight, self.weight[0]) + y

    def forward(self, x, y):
        values = [x, y]
        for step, first, second, axis in self.steps:
            values.append(step(values[first], values[second], axis).clamp(-4, 4))
        if self.updates:
            x.copy_(values[-2])
        return values[-1], values[self.kept]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(target, seed):
    width, dtype = (8, 5, 16)[seed % 3], (torch.float32, torch.float16)[seed % 2]
    sizes = [(3, 7), (2, 16), (5, 19)] if seed % 4 else [(4, 8)]
    runs = [tuple(torch.randint(-3, 4, (*size, width)).to(dtype) for _ in range(2)) for size in sizes]
    shapes = [{0: Dim.AUTO, 1: Dim.AUTO}] * 2 if len(sizes) > 1 else None
    model = Program(seed, width).to(dtype).requires_grad_(False)
    program = target.export(model, runs[0], dynamic_shapes=shapes)
    compiled = torch_kiln.dynamo.compile(program, require_full_compilation=True, **target.settings)
    target.compare(compiled, model, [run for run in runs if accepts(program, target.place(run))])


def accepts(program, args):
    """Export may tie sizes to the example's."""
    try:
        program.module()(*args)
    except (AssertionError, RuntimeError):
        return False
    return True
