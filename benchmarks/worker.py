"""One workload in a process of its own. It prepares beside the others, and then waits for its turn to be timed."""

import argparse
import contextlib
import copy
import itertools
import os
import statistics
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.accuracy import share_of_allowed_error, smallest_cosine
from benchmarks.catalog import build
from benchmarks.contenders import CONTENDERS, QUANTIZED, Function, Inputs, Subject
from benchmarks.workloads import Size, place
from torch_kiln._inspection.measure import call_seconds

INPUT_SETS = 4
CHANGING_INPUT_SETS = 48
LEAST_COSINE = 0.98  # Of a quantized model with random weights.
PROFILES = 5


def median_microseconds(function: Function, input_sets: list[Inputs], device: str, seconds: float) -> float:
    """The wall time of one call and of waiting for it, over inputs that take turns."""
    return statistics.median(call_seconds(function, input_sets, device, seconds)) * 1e6


def chosen_sizes(listed: dict[str, Size], kinds: list[str]) -> dict[str, Size]:
    """A medium size is the large one with an eighth of its batch."""
    by_kind = {
        "small": {label: size for label, size in listed.items() if label[0] != "+"},
        "medium": {
            f"{label} / 8": (max(size[0] // 8, 1), *size[1:]) for label, size in listed.items() if label[0] == "+"
        },
        "large": {label: size for label, size in listed.items() if label[0] == "+"},
    }
    return {label: size for kind in kinds for label, size in by_kind[kind].items()}


class Worker:
    """Sends each finding as a dict that names its workload, contender and size."""

    def __init__(self, name: str, options: argparse.Namespace, parent: Connection, *, checks: bool) -> None:
        self.name, self.options, self.parent = name, options, parent
        self.dtype = getattr(torch, options.dtype)
        self.workload = build(name, options.device)
        self.exact = self.workload.module
        self.model = (copy.deepcopy(self.exact) if checks and self.dtype != torch.float32 else self.exact).to(
            self.dtype
        )
        self.sizes = chosen_sizes(self.workload.sizes, options.sizes)
        self.input_sets = {label: self.draw([size] * INPUT_SETS) for label, size in self.sizes.items()}
        self.ready: list[tuple[str, str, Function]] = []

    def draw(self, sizes: list[Size]) -> list[Inputs]:
        return [place(self.workload.inputs(size), self.options.device, self.dtype) for size in sizes]

    @contextlib.contextmanager
    def finding(self, contender: str, size: str = "") -> Iterator[dict[str, Any]]:
        """A failure is a finding too, and the rest goes on."""
        found = {"workload": self.name, "contender": contender, "size": size}
        try:
            yield found
        except Exception:  # noqa: BLE001
            found["failure"] = traceback.format_exc(limit=-3)
        self.parent.send(found)

    def prepare(self, contender: str) -> None:
        with self.finding(contender) as found:
            start = time.perf_counter()
            for_size = CONTENDERS[contender](Subject(self.model, self.draw([self.workload.example])[0], self.workload))
            for label, (inputs, *_) in self.input_sets.items():
                with self.finding(contender, label):
                    function = for_size(inputs)
                    function(*inputs)
                    found.setdefault("compile_seconds", time.perf_counter() - start)
                    if contender.startswith("kiln"):
                        self.check(contender, label, function, self.input_sets[label])
                    self.ready.append((contender, label, function))
            for size in self.workload.other_sizes if contender == "kiln" else []:
                input_sets = self.draw([size] * INPUT_SETS)
                self.check(contender, str(size), for_size(input_sets[0]), input_sets)

    def check(self, contender: str, label: str, function: Function, input_sets: list[Inputs]) -> None:
        def result(model: Function, inputs: Inputs, dtype: torch.dtype) -> Any:
            return self.workload.comparable(model(*place(inputs, self.options.device, dtype)))

        def exact_result(inputs: Inputs) -> Any:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return result(self.exact, inputs, torch.float32)

        # The ratio of two errors needs several samples, and a fixed tolerance does not.
        is_exact = self.model is self.exact and self.options.device == "cpu"
        chosen = input_sets[:1] if is_exact else input_sets
        torch.cuda.empty_cache()  # Many processes share the GPU's memory.
        with self.finding(contender, label) as found:
            # Each comes before eager's, which would write the state that it should have written.
            actual = (result(function, inputs, self.dtype) for inputs in chosen)
            eager: Iterator[Any] = (result(self.model, inputs, self.dtype) for inputs in chosen)
            eager, exact = itertools.tee(eager) if is_exact else (eager, map(exact_result, chosen))
            if contender in QUANTIZED:
                found["cosine"] = smallest_cosine(list(actual), list(exact))
                found["error"] = (1 - found["cosine"]) / (1 - LEAST_COSINE)
            else:
                found["error"] = share_of_allowed_error(actual, eager, exact)
            if found["error"] > 1:
                found["failure"] = f"its error is {found['error']:.3g} times what is allowed"

    def measure(self) -> None:
        device, seconds = self.options.device, self.options.seconds
        for contender, label, function in self.ready:
            with self.finding(contender, label) as found:
                found["microseconds"] = median_microseconds(function, self.input_sets[label], device, seconds)
                if contender == "kiln" and self.options.new_sizes:
                    sizes = [self.workload.nearby(self.sizes[label]) for _ in range(CHANGING_INPUT_SETS)]
                    if len(set(sizes)) > 1 and self.workload.dynamic_shapes:
                        found["new_sizes"] = median_microseconds(function, self.draw(sizes), device, seconds)
                if contender == "kiln" and self.options.breakdown:
                    compiled: Any = function
                    runs = [compiled.profile(*self.input_sets[label][i % INPUT_SETS]) for i in range(PROFILES)]
                    steps = zip(*runs, strict=True)
                    found["steps"] = [(step[0][0], statistics.median(t for _, t in step)) for step in steps]


def serve(name: str, contenders: list[str], options: argparse.Namespace, parent: Connection) -> None:
    """Sends None when it is ready to be timed, and starts when it gets a message."""
    os.environ.update(options.environment)
    with torch.no_grad():
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // options.jobs) if options.device == "cuda" else threads)
        worker = Worker(name, options, parent, checks=contenders[0].startswith("kiln"))
        for contender in contenders if worker.sizes else []:
            worker.prepare(contender)
        if options.device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        parent.send(None)
        parent.recv()
        worker.measure()
        parent.send(None)
        # Ending now would disturb the next one's timing.
        parent.poll(None)
