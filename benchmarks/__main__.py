"""Compiles each workload once, checks it against PyTorch, and times it beside its peers."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.catalog import CATALOG
from benchmarks.contenders import CONTENDERS
from benchmarks.report import Finding, report
from benchmarks.worker import serve
from benchmarks.workloads import WORKLOADS

# These compile nothing, so they share Kiln's process.
PLAIN_PEERS = ("eager", "graph")
# These compile for one size, so each size has a process of its own.
FIXED_SIZE_PEERS = ("kiln-backend", "reduce-overhead", "tuned", "tuned-pdl", "tuned-max")
EXIT_SECONDS = 10


def parse_options() -> argparse.Namespace:
    peers = [name for name in CONTENDERS if name != "kiln"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(CATALOG)} (default: the first {len(WORKLOADS)})")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float16", "bfloat16", "float32"], help="default: float16 on cuda, float32 on cpu")
    add("--peers", nargs="*", choices=peers, help="default: graph on cuda, and eager")
    add(
        "--sizes", nargs="+", choices=["small", "medium", "large"], default=["small", "large"], help="+ marks the large"
    )
    add("--breakdown", type=int, nargs="?", const=12, default=0, metavar="LINES", help="show the costliest kernels")
    add("--new-sizes", action="store_true", help="also time Kiln with other sizes on every call")
    add("--compile-time", action="store_true", help="time the compiles, with empty caches and by default one at a time")
    add("--jobs", type=int, help="processes that prepare at once (default: one for each core on cuda, 1 on cpu)")
    add("--seconds", type=float, default=0.25, help="how long to time each figure")
    add("--timeout", type=float, default=1800, help="seconds that a process may take to prepare, and again to time")
    add("--json", type=Path, help="a file for all findings, with every step of the breakdown")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(CATALOG):
        parser.error(f"no workload is named {', '.join(unknown)}")
    on_gpu = options.device == "cuda"
    options.workloads = options.workloads or list(WORKLOADS)
    options.dtype = options.dtype or ("float16" if on_gpu else "float32")
    if options.peers is None:
        options.peers = list(PLAIN_PEERS) if on_gpu else ["eager"]
    options.jobs = options.jobs or (len(os.sched_getaffinity(0)) if on_gpu and not options.compile_time else 1)
    return options


class Job:
    """A worker's process. One that dies or hangs is a failure of its own workload alone."""

    def __init__(self, workload: str, contenders: list[str], options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch_kiln", "torch._dynamo", "timm", "transformers.modeling_utils"])
        self.identity = {"workload": workload, "contender": contenders[0], "size": ""}
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(workload, contenders, options, theirs))
        self.process.start()
        theirs.close()

    def findings(self, deadline: float) -> Iterator[Finding]:
        try:
            while self.connection.poll(max(0, deadline - time.monotonic())):
                if (found := self.connection.recv()) is None:
                    return
                yield found
            failure = "it ran out of time"
        except (EOFError, ConnectionError):
            self.process.join()
            failure = f"its process ended with code {self.process.exitcode}"
        self.stop()
        yield {**self.identity, "failure": failure}

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run(options: argparse.Namespace) -> Iterator[Finding]:
    plain = [peer for peer in options.peers if peer in PLAIN_PEERS]
    groups = [["kiln", *plain], *([peer] for peer in options.peers if peer not in plain)]
    tasks = [
        (workload, group, sizes)
        for group in groups
        for sizes in ([[size] for size in options.sizes] if group[0] in FIXED_SIZE_PEERS else [options.sizes])
        for workload in options.workloads
    ]
    for first in range(0, len(tasks), options.jobs):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            caches = ["KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"] * options.compile_time
            shared = vars(options) | {"environment": dict.fromkeys(caches, empty)}
            jobs = [
                Job(workload, group, argparse.Namespace(**shared | {"sizes": sizes}))
                for workload, group, sizes in tasks[first : first + options.jobs]
            ]
            try:
                deadline = time.monotonic() + options.timeout
                for job in jobs:
                    yield from job.findings(deadline)
                for job in filter(lambda job: job.process.is_alive(), jobs):
                    job.connection.send("your turn")
                    yield from job.findings(time.monotonic() + options.timeout)
                for job in jobs:
                    job.connection.close()
                for job in jobs:
                    job.process.join(EXIT_SECONDS)
            finally:
                for job in jobs:
                    job.stop()


def main() -> int:
    options = parse_options()
    findings = []
    for found in run(options):
        findings.append(found)
        if "failure" in found:
            print("FAILED: {workload} {size} with {contender}: {failure:.1500}".format(**found), flush=True)
    if options.json:
        options.json.write_text(json.dumps(findings, indent=1))
    machine = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, {options.dtype}, PyTorch {torch.__version__}\n\n{report(findings, options)}")
    return int(any("failure" in found for found in findings))


if __name__ == "__main__":
    sys.exit(main())
