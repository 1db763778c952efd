"""Measures saving, loading, refitting and calls from C++, and checks the result after each."""

import argparse
import concurrent.futures
import copy
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torch_kiln
from benchmarks import native
from benchmarks.accuracy import share_of_allowed_error
from benchmarks.catalog import build
from benchmarks.contenders import Function, Inputs
from benchmarks.worker import INPUT_SETS, median_microseconds
from benchmarks.workloads import WORKLOADS, place
from torch_kiln.command.text import table
from torch_kiln.dynamo import refit_module_weights


def timed(device: str, work: Callable[[], Any]) -> tuple[Any, str]:
    """The result, and the seconds."""
    wait: Function = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, f"{time.perf_counter() - start:.3f}"


def load_and_call(path: Path, device: str, inputs_file: Path) -> dict[str, str]:
    """Runs in a process that has started CUDA and done nothing else. Its result replaces the inputs."""
    inputs = torch.load(inputs_file, map_location=device)
    with tempfile.TemporaryDirectory() as cache:
        # The CPU always rebuilds, through the user's cache. A GPU must leave an empty one empty.
        settings: dict[str, Any] = {"engine_cache_dir": cache} if device == "cuda" else {}
        module, load = timed(device, lambda: torch_kiln.load(path, **settings))
        compiled_kernels = len(list(Path(cache).rglob("*.kernel")))
    if compiled_kernels:
        raise RuntimeError(f"loading compiled {compiled_kernels} kernels")
    result, first_call = timed(device, lambda: module(*inputs))
    torch.save(result, inputs_file)
    return {"Load in a new process (s)": load, "Its first call (s)": first_call}


def check_equal(label: str, actual: Any, expected: Any) -> None:
    """The same kernels ran, but those that add atomically and the libraries' may differ in the last places."""
    for mine, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        allowed = 4 * torch.finfo(theirs.dtype).eps * float(theirs.abs().max()) if theirs.is_floating_point() else 0
        torch.testing.assert_close(
            mine.to(theirs.device), theirs, rtol=0, atol=allowed, msg=lambda text: f"{label}: {text}"
        )


class Measurement:
    """One workload, in half precision on a GPU."""

    def __init__(self, name: str, device: str) -> None:
        self.device, self.dtype = device, torch.float16 if device == "cuda" else torch.float32
        self.workload = build(name, device)
        self.exact = self.workload.module
        size = next(iter(self.workload.sizes.values()))
        self.input_sets: list[Inputs] = [
            place(self.workload.inputs(size), device, self.dtype) for _ in range(INPUT_SETS)
        ]
        self.found: dict[str, str] = {}

    def model(self) -> torch.nn.Module:
        return copy.deepcopy(self.exact).to(self.dtype)

    def check(self, label: str, module: Function, model: Function) -> None:
        def results(function: Function, dtype: torch.dtype) -> list[Any]:
            return [self.workload.comparable(function(*place(each, self.device, dtype))) for each in self.input_sets]

        actual, eager = results(module, self.dtype), results(model, self.dtype)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = eager if self.dtype == torch.float32 else results(self.exact, torch.float32)
        if (share := share_of_allowed_error(actual, eager, exact)) > 1:
            raise RuntimeError(f"{label}: the error is {share:.3g} times what is allowed")

    def time(self, label: str, work: Callable[[], Any]) -> Any:
        result, self.found[f"{label} (s)"] = timed(self.device, work)
        return result

    def files(
        self, path: Path, new_process: concurrent.futures.Executor, example: concurrent.futures.Future[Path]
    ) -> Any:
        model, inputs, exchange = self.model(), self.input_sets[0], path.with_suffix(".pt")
        traced = place(self.workload.inputs(self.workload.example), self.device, self.dtype)
        program = torch.export.export(model, traced, dynamic_shapes=self.workload.dynamic_shapes)
        compiled = torch_kiln.dynamo.compile(program, require_full_compilation=True, device=self.device)
        programs = example.result()
        self.time("Save", lambda: torch_kiln.save(compiled, path))
        self.found["File (MB)"] = f"{path.stat().st_size / 1e6:.0f}"
        expected = compiled(*inputs)
        self.check("compiled", compiled, model)

        torch.save(inputs, exchange)
        self.found |= new_process.submit(load_and_call, path, self.device, exchange).result()
        check_equal("loaded in a new process", torch.load(exchange), expected)
        outputs, times = native.run_model(
            programs, path, pytree.tree_leaves(inputs), 500 if self.device == "cuda" else 5
        )
        check_equal("called from C++", outputs, expected)
        self.found["Load from C++ (s)"] = f"{times['load_seconds']:.3f}"
        self.found["Call from C++ (us)"] = f"{times['call_seconds'] * 1e6:.1f}"
        self.found["Call from Python (us)"] = f"{median_microseconds(compiled, [inputs], self.device, 0.1):.1f}"

        loaded = self.time("Load again", lambda: torch_kiln.load(path))
        check_equal("loaded", loaded(*inputs), expected)
        return loaded

    def refits(self, loaded: Any) -> None:
        for label, in_place in (("Refit into a new module", False), ("Refit in place", True)):
            for parameter in self.exact.parameters():
                parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
            model = self.model()
            refitted = self.time(label, functools.partial(refit_module_weights, loaded, model, in_place=in_place))
            self.check(label, refitted, model)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["bert"], help=f"any of {', '.join(WORKLOADS)} (default: bert)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prefix", default=torch_kiln.cmake_prefix_path, help="where the C++ package is installed")
    options = parser.parse_args()
    columns = []
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as threads, torch.no_grad():
        example = threads.submit(native.build_example, options.prefix, Path(folder, "build"), "run_model")
        for name in options.workloads:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
                new_process.submit(os.getpid)  # It starts up while this one compiles.
                measurement = Measurement(name, options.device)
                measurement.refits(measurement.files(Path(folder, "model.kiln"), new_process, example))
            columns.append(measurement.found)
    print(table([["", *options.workloads], *([label, *(each[label] for each in columns)] for label in columns[0])]))


if __name__ == "__main__":
    main()
