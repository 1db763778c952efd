"""Compiles many programs into one engine, and compares each with eager PyTorch on the CPU."""

import math
import re
from typing import NamedTuple

import torch
from torch.export import Dim

import torch_kiln
from fuzz.programs import Rule, memory_of

# An inexact value may be this many times as far from eager's as eager's moves when its roundings are disturbed.
_SPREADS = 3
_DISTURBED_RUNS = 24
# Export ties some sizes to the example's, and Kiln rightly refuses the others. The group is the program's position.
_REFUSAL = re.compile(r"(?=.*(?:traced under|exported for|built for|must equal|must have the form)).*?inputs_(\d+)_")


class Verdict(NamedTuple):
    kind: str  # right, wrong, raised or untraceable
    detail: str = ""


RIGHT = Verdict("right")


class UntraceableError(Exception):
    """PyTorch cannot export the programs."""


class Batch(torch.nn.Module):
    """Takes a list of inputs for each program, and gives a list of results for each."""

    def __init__(self, programs):
        super().__init__()
        self.programs = programs
        self.held = torch.nn.ModuleList(torch.nn.Module() for _ in programs)
        for program, held in zip(programs, self.held, strict=True):
            for leaf in program.leaves:
                if not leaf.is_input:
                    held.register_buffer(leaf.name, leaf.make({}))

    def leaves(self, position, inputs):
        given, held = iter(inputs), self.held[position]
        return {x.name: next(given) if x.is_input else getattr(held, x.name) for x in self.programs[position].leaves}

    def forward(self, inputs):
        return [program.call(self.leaves(i, inputs[i])) for i, program in enumerate(self.programs)]


def _inputs(program):
    return [leaf for leaf in program.leaves if leaf.is_input]


def _export(batch, device):
    example = [[leaf.make(program.runs[0]).to(device) for leaf in _inputs(program)] for program in batch.programs]
    shapes = [
        [[Dim.AUTO if isinstance(size, str) else Dim.STATIC for size in leaf.shape] for leaf in _inputs(program)]
        for program in batch.programs
    ]
    is_dynamic = any(program.runs[0] for program in batch.programs)
    try:
        return torch.export.export(batch, (example,), dynamic_shapes=(shapes,) if is_dynamic else None)
    except Exception as error:
        raise UntraceableError(str(error)) from error


def _disturb(tensor, units, source):
    """Moves each element by about this many units in its last place."""
    return tensor * (
        1
        + torch.finfo(tensor.dtype).eps * units * (torch.randint(2, tensor.shape, generator=source) * 2.0 - 1).double()
    )


def _disturbed_results(program, run, source):
    """As if each inexact statement had seen operands one unit off, and had rounded the other way."""
    values = program.make_leaves(run.sizes)
    for statement in program.statements:
        if statement.name not in run.inexact:
            values[statement.name] = statement.evaluate(values)
            continue
        seen = dict(values)
        for name in statement.reads if statement.rule & (Rule.SUMS | Rule.ROUNDS) else ():
            if seen[name].is_floating_point():
                seen[name] = _disturb(seen[name], 1, source).to(seen[name].dtype)
        result = values[statement.name] = statement.evaluate(seen)
        if memory_of(result) in (memory_of(seen[name]) for name in statement.reads):
            continue
        own, wide = torch.finfo(result.dtype), torch.finfo(torch.promote_types(result.dtype, torch.float32))
        # A sum's error grows with the root of its length, and a function such as 1 + erf(x) cancels against 1.
        terms = max(seen[name].numel() for name in statement.reads) if Rule.SUMS in statement.rule else 0
        error = result.double().abs() * (own.eps + wide.eps * math.sqrt(terms)) + own.smallest_normal * own.eps
        error += wide.eps * (Rule.ROUNDS in statement.rule)
        result.copy_(result + error * (torch.randint(2, result.shape, generator=source) * 2 - 1))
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
    inputs = [
        [leaf.make(sizes).to(target.device) for leaf in _inputs(program)]
        for program, sizes in zip(batch.programs, chosen, strict=True)
    ]
    leaves = [batch.leaves(i, each) for i, each in enumerate(inputs)]
    for program, own in zip(batch.programs, leaves, strict=True):
        for leaf in program.leaves:
            if not leaf.is_input:
                own[leaf.name].copy_(leaf.make({}))
    return [
        ([x.to("cpu", copy=True) for x in results], {name: x.to("cpu", copy=True) for name, x in own.items()})
        for results, own in zip(compiled(inputs), leaves, strict=True)
    ]


def compare(programs, target):
    """What is wrong with each program, or None. Kiln's exceptions pass through."""
    batch = Batch(programs).to(target.device)
    exported = _export(batch, target.device)
    settings = target.settings | {"require_full_compilation": True}
    compiled = torch_kiln.dynamo.compile(exported, **settings)
    waiting = [list(program.runs) for program in programs]
    faults, first = [None] * len(programs), None
    while any(waiting):
        chosen = [(runs or program.runs)[0] for runs, program in zip(waiting, programs, strict=True)]
        try:
            outcomes = _call(compiled, batch, target, chosen)
        except torch_kiln.InputError as error:
            refusal = _REFUSAL.match(str(error))
            if not (first and refusal and waiting[int(refusal[1])]):
                raise
            waiting[int(refusal[1])].pop(0)
            continue
        first = first or outcomes
        for i, program in enumerate(programs):
            if waiting[i] and (fault := mismatch(program, program.run(waiting[i].pop(0)), *outcomes[i])):
                faults[i] = faults[i] or f"at {chosen[i]}, {fault}"
    for i, (again, _) in enumerate(_call(compiled, batch, target, [program.runs[0] for program in programs])):
        if not faults[i] and any(_differs(*pair).any() for pair in zip(again, first[i][0], strict=True)):
            faults[i] = "a second call on the same inputs gives other bits"
    return faults


def judge(programs, target):
    """A verdict on each program. The one behind an exception is found by halving."""
    try:
        return [Verdict("wrong", fault) if fault else RIGHT for fault in compare(programs, target)]
    except Exception as error:  # noqa: BLE001
        failure = Verdict("untraceable" if isinstance(error, UntraceableError) else "raised", repr(error))
    if len(programs) == 1:
        return [failure]
    half = len(programs) // 2
    verdicts = judge(programs[:half], target) + judge(programs[half:], target)
    if set(verdicts) == {RIGHT}:
        verdicts[0] = Verdict(failure.kind, f"in one engine with the next {len(programs) - 1}, {failure.detail}")
    return verdicts
