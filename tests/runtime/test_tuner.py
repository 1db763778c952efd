"""Timing kernels at the usual sizes, the cache of its verdicts, and progress on a terminal."""

import os
import pty

import pytest
import torch
from torch import nn
from torch.export import Dim

from harness import CPU, Target

on_gpus = pytest.mark.parametrize("target", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def shown_on_terminal(work):
    """What it writes to a terminal in the place of standard error."""
    reader, terminal = pty.openpty()
    saved = os.dup(2)
    os.dup2(terminal, 2)
    try:
        work()
        os.write(terminal, b".")
    finally:
        os.dup2(saved, 2)
    text = os.read(reader, 1 << 16).decode()
    for descriptor in (reader, terminal, saved):
        os.close(descriptor)
    return text


@on_gpus
def test_a_problem_is_timed_once_and_every_size_stays_right(target, tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()).half()
    runs = [(torch.randn(rows, 64).half(),) for rows in (48, 45, 1, 130)]

    def check():
        settings = {"optimization_level": 5, "engine_cache_dir": str(tmp_path)}
        target.check(model, *runs, dynamic_shapes=[{0: Dim("rows", max=200)}], **settings)

    assert "Kiln: timing" in shown_on_terminal(check)
    assert "Kiln" not in shown_on_terminal(check)


@pytest.mark.gpu
@pytest.mark.parametrize("level", [0, 3, 4])
@pytest.mark.parametrize("architecture", [0, 80])
def test_heavy_layers_are_right_at_each_level(level, architecture):
    model = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.SiLU(), nn.Flatten(2), nn.Linear(256, 1024), nn.GELU())
    runs = [(torch.randn(batch, 256, 16, 16).half(),) for batch in (64, 60, 2)]
    settings = {"optimization_level": level, "gpu_architecture": architecture, "workspace_size": 1 << 20}
    compiled = Target("cuda").compile(model.half(), runs[0], dynamic_shapes=[{0: Dim.DYNAMIC}], **settings)
    model.cuda()
    for (x,) in runs:
        torch.testing.assert_close(compiled(x.cuda()), model(x.cuda()), rtol=4e-3, atol=4e-3)


def test_progress_shows_on_a_terminal_alone(tmp_path, capfd):
    def compile_into(folder):
        CPU.compile(lambda x: x.sin(), (torch.randn(3),), engine_cache_dir=str(tmp_path / folder))

    assert "Kiln: compiling kernels, 1 of 1" in shown_on_terminal(lambda: compile_into("first"))
    compile_into("second")
    assert "Kiln" not in capfd.readouterr().err


def test_a_level_out_of_range_is_refused():
    with pytest.raises(RuntimeError, match=r"optimization_level is 6, but it must lie in \[0, 5\]"):
        CPU.compile(lambda x: x.sin(), (torch.randn(3),), optimization_level=6)
