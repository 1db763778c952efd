"""Measures what a server sees beside a call's time: the compile, the host's share, new sizes and memory."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import torch_kiln
from benchmarks.catalog import build
from benchmarks.contenders import Function, Inputs
from benchmarks.worker import median_microseconds
from benchmarks.workloads import WORKLOADS, Size, place
from torch_kiln._inspection.measure import allocator_peak
from torch_kiln.command.text import table

CHANGING_SETS = 128
CHANGING_CALLS = 10_000
MEGABYTE = 1 << 20


def seconds(work: Callable[[], object], *, wait: bool = True) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if wait:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def host_microseconds(function: Function, input_sets: list[Inputs]) -> float:
    """Until the call returns, with new addresses each time."""
    calls = [lambda inputs=inputs: function(*inputs) for inputs in input_sets]
    return 1e6 * statistics.median(seconds(call, wait=False) for call in calls * 50)


def memory_in_use() -> tuple[int, int]:
    """The bytes on the GPU and on the host."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free, int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(name: str) -> dict[str, str]:
    workload = build(name, "cuda")
    workload.module.half()

    def draw(size: Size) -> Inputs:
        inputs: Inputs = place(workload.inputs(size), "cuda", torch.float16)
        return inputs

    small, *_, large = [*workload.sizes.values()] * 2
    program = torch.export.export(workload.module, draw(workload.example), dynamic_shapes=workload.dynamic_shapes)
    repeated = [draw(small) for _ in range(4)]
    modules: list[Function] = []

    def compile_and_run() -> None:
        modules.append(torch_kiln.dynamo.compile(program, require_full_compilation=True))
        modules[-1](*repeated[0])

    with tempfile.TemporaryDirectory() as os.environ["KILN_CACHE_DIR"]:
        found = {f"Compile, {cache} cache (s)": f"{seconds(compile_and_run):.2f}" for cache in ("empty", "warm")}
        deferring = torch_kiln.dynamo.compile(program, defer_input_checks=True)
    compiled = modules[0]
    found["Until a call returns (us)"] = f"{host_microseconds(compiled, repeated):.1f}"
    found["The same, checks deferred (us)"] = f"{host_microseconds(deferring, repeated):.1f}"

    inputs = draw(large)
    torch.cuda.empty_cache()
    before = memory_in_use()[0]
    first = seconds(lambda: compiled(*inputs))
    found["Memory for the large size (MB)"] = f"{(memory_in_use()[0] - before) / MEGABYTE:.0f}"
    found["The same in eager (MB)"] = f"{allocator_peak(workload.module, inputs, 'cuda') / MEGABYTE:.0f}"
    found["First call at that size, extra (ms)"] = f"{1e3 * (first - seconds(lambda: compiled(*inputs))):.2f}"

    changing = [draw(workload.nearby(small)) for _ in range(CHANGING_SETS)]
    found["Repeated size (us)"] = f"{median_microseconds(compiled, repeated, 'cuda', 0.1):.1f}"
    found["New sizes on every call (us)"] = f"{median_microseconds(compiled, changing, 'cuda', 0.1):.1f}"
    settled = memory_in_use()
    for inputs in itertools.islice(itertools.cycle(changing), CHANGING_CALLS):
        compiled(*inputs)
    growth = (f"{(after - earlier) / MEGABYTE:.1f}" for earlier, after in zip(settled, memory_in_use(), strict=True))
    found[f"Growth over {CHANGING_CALLS:,} calls with new sizes, GPU / host (MB)"] = " / ".join(growth)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    names = parser.parse_args().workloads or list(WORKLOADS)
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    with torch.no_grad():
        columns = [measure(name) for name in names]
    print(table([["", *names], *([label, *(column[label] for column in columns)] for label in columns[0])]))


if __name__ == "__main__":
    main()
