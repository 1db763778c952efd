"""Compares seeded random programs with PyTorch, in several processes. It fails if any program does."""

# ruff: noqa: T201
import argparse
import collections
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import warnings


def parse():
    parser = argparse.ArgumentParser(prog="python -m fuzz.hunt", description=__doc__)
    parser.add_argument("--target", choices=["cpu", "simulator", "cuda"], default="cpu")
    routes = "whole: in one engine; pieces: a third of the operators stay in PyTorch; file: saved and loaded"
    parser.add_argument("--route", choices=["whole", "pieces", "file"], default="whole", help=routes)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--containing", default="", metavar="TEXT", help="skip programs without it, such as softmax")
    parser.add_argument("--together", type=int, default=12, help="seeds for each engine")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=1e6, help="stop after this long, with the count so far")
    parser.add_argument("--shrink", type=int, nargs="+", metavar="SEED", help="show the least part of each that fails")
    return parser.parse_args()


def load(options):
    """Only workers import PyTorch."""
    os.environ["OMP_WAIT_POLICY"] = "passive"  # There are more threads than cores.
    import torch

    from conftest import TARGETS
    from fuzz.judge import judge
    from fuzz.steps import generate

    torch.set_num_threads(3 if options.target == "cpu" else 1)  # CPU kernels split their work by the threads.
    warnings.simplefilter("ignore", UserWarning)  # Such as the variance of one element.
    return generate, lambda programs: judge(programs, TARGETS[options.target], options.route)


def work(options, pipe):
    generate, judge = load(options)
    while seeds := pipe.recv():
        programs = {seed: program for seed in seeds if options.containing in str(program := generate(seed))}
        verdicts = judge(list(programs.values())) if programs else []
        pipe.send([(seed, *verdict) for seed, verdict in zip(programs, verdicts, strict=True)])


def show_shrunk(options):
    from fuzz.shrink import shrink

    generate, judge = load(options)
    for seed in options.shrink:
        program = generate(seed)
        kind = judge([program])[0].kind
        if kind != "right":
            program = shrink(program, lambda smaller, kind=kind: judge([smaller])[0].kind == kind)
        print(f"\nseed {seed}\n{program}\n{judge([program])[0]}", flush=True)


class Hunt:
    """Hands out seeds. A worker that crashes is replaced, and so is one that raises on a GPU, where errors stick."""

    def __init__(self, options):
        self.options = options
        seeds = range(options.first, options.first + options.programs)
        self.waiting = collections.deque(
            seeds[i : i + options.together] for i in range(0, len(seeds), options.together)
        )
        self.busy = {}
        self.counts = collections.Counter()

    def start_worker(self):
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(self.options, theirs), daemon=True)
        worker.start()
        theirs.close()
        self.assign(ours, worker)

    def assign(self, pipe, worker):
        seeds = self.waiting.popleft() if self.waiting else None
        pipe.send(seeds)
        if seeds:
            self.busy[pipe] = worker, seeds

    def collect(self, pipe):
        worker, seeds = self.busy.pop(pipe)
        try:
            verdicts = pipe.recv()
        except (EOFError, ConnectionError):
            verdicts = [(seed, "crashed", "or another in its engine did") for seed in seeds]
        for seed, kind, detail in verdicts:
            self.counts[kind] += 1
            if kind != "right":
                print(f"seed {seed} {kind}: {detail.strip()[:400]}", flush=True)
        fatal = {"crashed", "raised"} if self.options.target == "cuda" else {"crashed"}
        if fatal.isdisjoint(kind for _, kind, _ in verdicts):
            self.assign(pipe, worker)
        else:
            worker.kill()
            if self.waiting:
                self.start_worker()

    def run(self):
        end = time.monotonic() + self.options.seconds
        for _ in range(min(self.options.jobs, len(self.waiting))):
            self.start_worker()
        while self.busy and (left := end - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(self.busy), left):
                self.collect(pipe)


def main():
    options = parse()
    if options.shrink:
        return show_shrunk(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    hunt = Hunt(options)
    try:
        hunt.run()
    finally:
        print(f"{options.target}, {options.route}, from seed {options.first}: {dict(hunt.counts)}", flush=True)
    return int(not hunt.counts.keys() <= {"right", "untraceable"})


if __name__ == "__main__":
    sys.exit(main())
