"""Runs PyTorch's OpInfo samples through Kiln, and compares each result with eager's on the CPU.

PYTHONPATH=tests python tests/operators/sweep.py --target cuda
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import os
import random
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torch_kiln
from conftest import TARGETS
from harness import CPU, assert_same

DTYPES = ("float32", "float16", "int64", "bool")
ENTRIES = {op.full_name: op for op in op_db}
BATCH = 24
# For the operators that order elements, where `dim` stands among the arguments after the tensor.
DIM_POSITIONS = {"sort": 0, "argsort": 0, "topk": 1, "kthvalue": 1}


@dataclasses.dataclass
class Outcome:
    """What became of the samples of one entry in one type."""

    name: str
    dtype: str
    compiled: int = 0
    fell_back: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)
    reason: str = ""  # Why the first sample fell back.

    @property
    def compiles_fully(self):
        return self.compiled > 0 and not self.fell_back and not self.failures


class Sample:
    """One call, as a function of its tensors."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def arguments(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def __call__(self, tensors, device="cpu"):
        first, args, kwargs = self.arguments(tensors)
        return pytree.tree_leaves(
            self.op(first, *args, **(kwargs | ({"device": device} if "device" in kwargs else {})))
        )

    def __str__(self):
        def short(leaf):
            return f"{str(leaf.dtype)[6:]}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

        return str(pytree.tree_unflatten([short(leaf) for leaf in self.leaves], self.structure))


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def samples_of(op, dtype, limit):
    """Those that eager can run, with what it gives."""
    torch.manual_seed(0)
    samples = [Sample(op, sample) for sample in op.sample_inputs("cpu", getattr(torch, dtype))]
    for sample in random.Random(0).sample(samples, min(limit or len(samples), len(samples))):
        if any(tensor.layout != torch.strided for tensor in sample.tensors):
            continue
        try:
            sample.expected = sample(CPU.place(sample.tensors))
        except (RuntimeError, TypeError, ValueError, AssertionError):
            continue
        yield sample


def verify_order(sample, actual):
    """The order of ties is open, so the indices need only be distinct and lead to the right values."""
    x, args, kwargs = sample.arguments(sample.tensors)
    dim = kwargs.get("dim", (*args, -1)[DIM_POSITIONS[sample.op.name]])
    mine, theirs = (
        each[-1] if each[-1].dim() == x.dim() else each[-1].unsqueeze(dim) for each in (actual, sample.expected)
    )
    assert_same([*actual[:-1], x.gather(dim, mine.cpu())], [*sample.expected[:-1], x.gather(dim, theirs.cpu())])
    assert mine.sort(dim).values.diff(dim=dim).all()


def verify(sample, actual):
    if "empty" in sample.op.name or sample.op.name.startswith("resize"):  # Their values are undefined.
        assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in sample.expected]
        return
    if sample.op.name in DIM_POSITIONS and sample.tensors[0].dim():
        verify_order(sample, actual)
        return
    try:
        assert_same(actual, sample.expected)
    except AssertionError:
        # Eager rounds to float16 between the steps of a composite, so a result may also be that of float32, rounded.
        if not any(tensor.dtype == torch.float16 for tensor in sample.tensors):
            raise
        wide = sample([tensor.float() if tensor.dtype == torch.float16 else tensor for tensor in sample.tensors])
        assert_same(actual, [each.to(like.dtype) for each, like in zip(wide, sample.expected, strict=True)])


def verify_on(target, sample, actual):
    """Where PyTorch's own devices disagree, as on the signs of eigenvectors, the target's own is as good."""
    try:
        verify(sample, actual)
    except AssertionError:
        if target.device == "cpu":
            raise
        assert_same(actual, sample(target.place(sample.tensors), target.device))


def runs_in_pytorch(program, args):
    """Export sometimes writes an assertion that its own example breaks."""
    try:
        program.module()(*args)
    except RuntimeError:
        return False
    return True


def run_batch(target, dynamic, samples, outcome):
    """Puts the samples in one program, since export and the kernel compiler cost most. Halves it to find a fault."""

    def halve_or(alone):
        if len(samples) == 1:
            return alone()
        run_batch(target, dynamic, samples[: len(samples) // 2], outcome)
        return run_batch(target, dynamic, samples[len(samples) // 2 :], outcome)

    def model(groups):
        return [sample(tensors, target.device) for sample, tensors in zip(samples, groups, strict=True)]

    args = ([CPU.place(sample.tensors) for sample in samples],)
    try:
        sizes = pytree.tree_map(lambda tensor: dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO), args)
        program = target.export(model, args, dynamic_shapes=sizes if dynamic else None)
    except Exception:  # noqa: BLE001
        return halve_or(lambda: None)  # What PyTorch cannot export says nothing about Kiln.
    try:
        try:
            compiled, refusal = torch_kiln.dynamo.compile(program, require_full_compilation=True, **target.settings), ""
        except torch_kiln.UnsupportedOperatorError as error:
            compiled, refusal = torch_kiln.dynamo.compile(program, **target.settings), brief(error)
        results = compiled(*target.place(args))
    except Exception as error:  # noqa: BLE001
        failure = f"{samples[0]}: {brief(error)}"
        return halve_or(lambda: runs_in_pytorch(program, target.place(args)) and outcome.failures.append(failure))
    outcome.reason = outcome.reason or refusal
    outcome.fell_back += len(samples) if refusal else 0
    outcome.compiled += 0 if refusal else len(samples)
    is_random = any(
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in program.graph.nodes
    )
    for sample, actual in zip(samples, results, strict=True):
        try:
            if refusal:  # PyTorch's devices differ, for instance in the signs of singular vectors.
                sample.expected = sample(target.place(sample.tensors), target.device)
            if not (is_random and refusal):
                verify_on(target, sample, actual)
        except (AssertionError, RuntimeError) as error:
            outcome.failures.append(f"{sample}: {brief(error)}")
    return None


def run_entry(target, name, dtype, limit=0, dynamic=False):
    outcome = Outcome(name, dtype)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = list(samples_of(ENTRIES[name], dtype, limit))
        for start in range(0, len(samples), BATCH):
            run_batch(target, dynamic, samples[start : start + BATCH], outcome)
    return outcome


def all_cases():
    return [(name, dtype) for dtype in DTYPES for name, op in ENTRIES.items() if getattr(torch, dtype) in op.dtypes]


def quiet_worker():
    torch.set_num_threads(1)
    logging.disable()
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123


def run_isolated(pools, workers, options, case):
    """Runs a case in this thread's own process, so that a crash is one case's failure."""
    if not hasattr(workers, "pool"):
        workers.pool = pools.enter_context(
            ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), quiet_worker)
        )
    try:
        return workers.pool.submit(run_entry, TARGETS[options.target], *case, options.samples, options.dynamic).result()
    except BrokenProcessPool:
        del workers.pool
        return Outcome(*case, failures=["the process died"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run, by default all")
    parser.add_argument("--target", choices=TARGETS, default="cpu")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--samples", type=int, default=0, help="the most for each entry and type, by default all")
    parser.add_argument("--dynamic", action="store_true", help="export with symbolic sizes")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--fallbacks", action="store_true", help="also say what stays in PyTorch, and why")
    options = parser.parse_args()
    cases = [case for case in all_cases() if case[1] in options.dtypes and case[0] in (options.names or ENTRIES)]
    os.environ["OMP_NUM_THREADS"] = "1"
    totals = collections.defaultdict(collections.Counter)
    with contextlib.ExitStack() as pools, ThreadPoolExecutor(options.jobs) as threads:
        run = functools.partial(run_isolated, pools, threading.local(), options)
        for outcome in threads.map(run, cases):
            for failure in outcome.failures[:2]:
                print(f"FAILED {outcome.name} {outcome.dtype} {failure}", flush=True)
            if outcome.fell_back and options.fallbacks:
                print(f"FELL BACK {outcome.name} {outcome.dtype} {outcome.reason}", flush=True)
            totals[outcome.dtype].update(
                {
                    "entries": 1,
                    "compile fully": outcome.compiles_fully,
                    "fail": bool(outcome.failures),
                    "samples run": outcome.compiled + outcome.fell_back,
                }
            )
    for dtype, counts in totals.items():
        print(f"{dtype}: " + ", ".join(f"{count:d} {label}" for label, count in counts.items()))
    return int(any(counts["fail"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
