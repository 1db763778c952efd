"""The time and the memory of calls, for `kiln bench` and for the project's benchmarks."""

import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import profiler_legacy
from torch.export import ExportedProgram

Function = Callable[..., Any]

_LEAST_CALLS = 3


def call_seconds(function: Function, input_sets: Sequence[Sequence[Any]], device: str, seconds: float) -> list[float]:
    """The wall time of each call and of waiting for it, after a warm-up, over inputs that take turns."""
    wait: Function = torch.cuda.synchronize if device == "cuda" else lambda: None
    rotation = itertools.cycle(input_sets)

    def times(duration: float, least: int) -> list[float]:
        found: list[float] = []
        end = time.perf_counter() + duration
        while len(found) < least or time.perf_counter() < end:
            inputs = next(rotation)
            start = time.perf_counter()
            function(*inputs)
            wait()
            found.append(time.perf_counter() - start)
        return found

    times(seconds / 4, len(input_sets) if device == "cuda" else 0)
    return times(seconds, _LEAST_CALLS)


def allocator_peak(function: Function, inputs: Sequence[Any], device: str) -> int:
    """The most bytes that a call, other than the first, takes from PyTorch's allocator at once."""
    function(*inputs)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*inputs)
        return torch.cuda.max_memory_allocated() - before
    # The newer profiler writes to the terminal.
    autograd: Any = torch.autograd
    autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    try:
        function(*inputs)
    finally:
        threads = autograd._disable_profiler_legacy()
    changes = [event.cpu_memory_usage() for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return int(max(itertools.accumulate(changes, initial=0)))


def through_aoti(program: ExportedProgram) -> Function:
    """The program as AOTInductor compiles it."""
    with tempfile.TemporaryDirectory() as folder:
        package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        compiled: Function = torch._inductor.aoti_load_package(package)
    return compiled
