"""Compiles many programs into one engine, and compares each with eager PyTorch on the CPU."""

import io
import math
import re
import warnings
import zlib
from typing import NamedTuple

import torch
from torch.export import Dim

import torch_kiln
from fuzz.programs import Rule, memory_of

# An inexact value may be this many times as far from eager's as eager's moves when its roundings are disturbed.
_SPREADS = 3
_DISTURBED_RUNS = 24


class Verdict(NamedTuple):
    kind: str  # right, wrong, raised or untraceable
    detail: str = ""


RIGHT = Verdict("right")


class UntraceableError(Exception):
    """PyTorch cannot export the programs."""


class Batch(torch.nn.Module):
    """Takes a list of inputs for each program, and gives a list of results for each."""

    def __init__(self, programs, route):
        super().__init__()
        self.programs = programs
        self.passed = []  # For each program, the leaves that a call passes.
        self.held = torch.nn.ModuleList(torch.nn.Module() for _ in programs)
        for program, held in zip(programs, self.held, strict=True):
            # A loaded model has state of its own, which could be neither reset nor compared.
            passes_all = route == "file" and any(Rule.WRITES in statement.rule for statement in program.statements)
            self.passed.append([leaf for leaf in program.leaves if leaf.is_input or passes_all])
            for leaf in program.leaves:
                if leaf not in self.passed[-1]:
                    held.register_buffer(leaf.name, leaf.make({}))

    def inputs(self, chosen, device):
        return [[leaf.make(sizes).to(device) for leaf in own] for own, sizes in zip(self.passed, chosen, strict=True)]

    def leaves(self, position, inputs):
        given = {leaf.name: tensor for leaf, tensor in zip(self.passed[position], inputs, strict=True)}
        return given | {name: getattr(self.held[position], name) for name in self.held[position]._buffers}

    def forward(self, inputs):
        return [program.call(self.leaves(i, inputs[i])) for i, program in enumerate(self.programs)]


def _export(batch, device):
    example = batch.inputs([program.runs[0] for program in batch.programs], device)
    shapes = [
        [[Dim.AUTO if isinstance(size, str) else Dim.STATIC for size in leaf.shape] for leaf in own]
        for own in batch.passed
    ]
    is_dynamic = any(program.runs[0] for program in batch.programs)
    try:
        return torch.export.export(batch, (example,), dynamic_shapes=(shapes,) if is_dynamic else None)
    except Exception as error:
        raise UntraceableError(str(error)) from error


def _compile(exported, target, route):
    if route == "pieces":
        names = {str(node.target) for node in exported.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
        kept = {name for name in names if zlib.crc32(name.encode()) % 3 == 0}
        with warnings.catch_warnings(action="ignore"):  # Lowering removes some of them.
            return torch_kiln.dynamo.compile(exported, torch_executed_ops=kept, **target.settings)
    compiled = torch_kiln.dynamo.compile(exported, require_full_compilation=True, **target.settings)
    if route == "file":
        torch_kiln.save(compiled, file := io.BytesIO())
        return torch_kiln.load(file.getvalue(), trust_binaries=False, **target.settings)
    return compiled


def _signs(tensor, source):
    """Half the time equal values get equal signs, as a real function errs. A sort would even out the other kind."""
    key, phase = torch.rand(2, generator=source, dtype=torch.float64)
    if key < 0.5:
        return torch.randint(2, tensor.shape, generator=source).double() * 2 - 1
    return ((tensor.double() * key * 1e9 + phase * math.tau).sin() > 0).double() * 2 - 1


def _disturbed_results(program, run, source):
    """Runs each inexact statement in float64, on operands that are one unit off, and rounds it either way."""
    values = program.make_leaves(run.sizes)
    for statement in program.statements:
        if statement.name not in run.inexact or run.values[statement.name].numel() == 0:
            values[statement.name] = statement.evaluate(values)
            continue
        seen = dict(values)
        for name in statement.reads if statement.rule & (Rule.SUMS | Rule.ROUNDS) else ():
            if (x := values[name]).is_floating_point():
                seen[name] = x.double() * (1 + torch.finfo(x.dtype).eps * _signs(x, source))
        result = values[statement.name] = statement.evaluate(seen).to(run.values[statement.name].dtype)
        if memory_of(result) in (memory_of(values[name]) for name in statement.reads):
            continue
        own, wide = torch.finfo(result.dtype), torch.finfo(torch.promote_types(result.dtype, torch.float32))
        # A sum's error grows with the root of its length, and a function such as 1 + erf(x) cancels against 1.
        terms = max(seen[name].numel() for name in statement.reads) if Rule.SUMS in statement.rule else 0
        error = result.double().abs() * (own.eps + wide.eps * math.sqrt(terms)) + own.smallest_normal * own.eps
        error += wide.eps * (Rule.ROUNDS in statement.rule)
        result.copy_(result + error * _signs(result, source))
    return [values[name] for name in program.outputs]


def _differs(actual, expected):
    return (actual != expected) & ~(actual.isnan() & expected.isnan())


def mismatch(program, run, results, leaves):
    """What is wrong with the results of one call, or with what it left in its inputs and buffers."""
    source, spreads = torch.Generator().manual_seed(0), {}
    for name, actual in [*zip(program.outputs, results, strict=True), *leaves.items()]:
        expected = run.values[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        wrong = _differs(actual, expected)
        for _ in range(_DISTURBED_RUNS if name in run.inexact else 0):
            wrong = ~((actual.double() - expected).abs() <= _SPREADS * spreads.get(name, 0))
            if not wrong.any():
                break
            for output, result in zip(program.outputs, _disturbed_results(program, run, source), strict=True):
                spreads[output] = (
                    (result.double() - run.values[output].double()).abs().clamp(min=spreads.get(output, 0))
                )
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return f"{name}{list(at)} is {actual[at]}, not {expected[at]}; {wrong.sum()} of {wrong.numel()} differ"
    return None


def _call(compiled, batch, target, chosen):
    inputs = batch.inputs(chosen, target.device)
    leaves = [batch.leaves(i, each) for i, each in enumerate(inputs)]
    for program, own in zip(batch.programs, leaves, strict=True):
        for leaf in program.leaves:
            if not leaf.is_input:
                own[leaf.name].copy_(leaf.make({}))
    return [
        ([x.to("cpu", copy=True) for x in results], {name: x.to("cpu", copy=True) for name, x in own.items()})
        for results, own in zip(compiled(inputs), leaves, strict=True)
    ]


def _rightly_refused(message, exported, chosen, inputs):
    """Which program has sizes that export has ruled out. It also records shapes as if no size were 0 or 1."""
    named = re.search(r"inputs_(\d+)_", message)
    if named is None:
        return None
    if "traced under" in message or min(chosen[int(named[1])].values(), default=2) < 2:
        return int(named[1])
    try:
        exported.module()(inputs)
    except (AssertionError, RuntimeError, ZeroDivisionError):  # A guard may divide by a size.
        return int(named[1])
    return None


def compare(programs, target, route):
    """What is wrong with each program, or None. Kiln's exceptions pass through."""
    batch = Batch(programs, route).to(target.device)
    exported = _export(batch, target.device)
    compiled = _compile(exported, target, route)
    waiting = [list(program.runs) for program in programs]
    faults, first = [None] * len(programs), None
    while any(waiting):
        chosen = [(runs or program.runs)[0] for runs, program in zip(waiting, programs, strict=True)]
        try:
            outcomes = _call(compiled, batch, target, chosen)
        except torch_kiln.InputError as error:
            refused = _rightly_refused(str(error), exported, chosen, batch.inputs(chosen, target.device))
            if first is None or refused is None or not waiting[refused]:
                raise
            waiting[refused].pop(0)
            continue
        first = first or outcomes
        for i, program in enumerate(programs):
            if waiting[i] and (fault := mismatch(program, program.run(waiting[i].pop(0)), *outcomes[i])):
                faults[i] = faults[i] or f"at {chosen[i]}, {fault}"
    for i, (again, _) in enumerate(_call(compiled, batch, target, [program.runs[0] for program in programs])):
        if not faults[i] and any(_differs(*pair).any() for pair in zip(again, first[i][0], strict=True)):
            faults[i] = "a second call on the same inputs gives other bits"
    return faults


def judge(programs, target, route="whole"):
    """A verdict on each program. The one behind an exception is found by halving."""
    try:
        return [Verdict("wrong", fault) if fault else RIGHT for fault in compare(programs, target, route)]
    except Exception as error:  # noqa: BLE001
        failure = Verdict("untraceable" if isinstance(error, UntraceableError) else "raised", repr(error))
    if len(programs) == 1:
        return [failure]
    half = len(programs) // 2
    verdicts = judge(programs[:half], target, route) + judge(programs[half:], target, route)
    if set(verdicts) == {RIGHT}:
        verdicts[0] = Verdict(failure.kind, f"in one engine with the next {len(programs) - 1}, {failure.detail}")
    return verdicts
