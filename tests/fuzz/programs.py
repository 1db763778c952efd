"""A random program as data, and what eager PyTorch makes of it.

Most values are exact: any correct compiler gives the same bits, since they come from moves, from single IEEE
operations, or from sums of small whole numbers. The others never reach an operator that jumps, such as a comparison.
"""

import dataclasses
import enum
import functools
import re
import zlib

import torch
import torch.nn.functional as F

NAME = re.compile(r"\b[vwx]\d+\b")
_READ = re.compile(NAME.pattern + r"(?!\.shape)")
MOST_ELEMENTS = 150_000
_LARGEST_INEXACT = 1e4


class InvalidError(Exception):
    """The program has no single right result."""


class Rule(enum.Flag):
    """What a statement does to the certainty of values."""

    EXACT = 0
    SUMS = enum.auto()  # In any order, so it is exact only on small whole numbers.
    ROUNDS = enum.auto()  # In a way of its own, as exp does.
    JUMPS = enum.auto()  # Its operands must be exact.
    TAME = enum.auto()  # Its operands must be finite and small.
    WRITES = enum.auto()  # To its first operand.
    MAY_COPY = (
        enum.auto()
    )  # Whether it gives a view depends on strides, so neither tensor may be written to afterwards.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An input (x0, x1, ...) or a buffer (w0, w1, ...). A size is a number or the name of a symbol."""

    name: str
    dtype: torch.dtype
    shape: tuple
    fill: str = "whole"  # Or real, special, positive, indices or offsets.
    bound: int | str = 0  # Of indices and offsets.
    order: tuple = ()  # Of its dimensions in memory, if not row-major.

    @property
    def is_input(self):
        return self.name.startswith("x")

    def make(self, sizes):
        shape = [sizes.get(size, size) for size in self.shape]
        source = torch.Generator().manual_seed(zlib.crc32(f"{self.name}{shape}".encode()))
        values = self._draw(shape, sizes.get(self.bound, self.bound), source)
        return torch.empty_permuted(shape, self.order or [*range(len(shape))], dtype=self.dtype).copy_(values)

    def _draw(self, shape, bound, source):
        whole = functools.partial(torch.randint, size=shape, generator=source)
        if self.fill == "indices":
            if bound == 0 and 0 not in shape:
                raise InvalidError("no index is in range")
            return whole(0, max(bound, 1))
        if self.fill == "offsets":
            return whole(0, bound + 1).sort().values * (torch.arange(shape[0]) > 0)
        if self.fill == "real":
            return torch.randn(shape, generator=source)
        if self.fill == "special":
            return torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, *range(-6, 7)])[whole(0, 17)]
        if self.dtype == torch.bool:
            return whole(0, 2)
        return whole(1, 4) if self.fill == "positive" else whole(-3, 4) if self.is_input else whole(-1, 2)


@dataclasses.dataclass(frozen=True)
class Statement:
    name: str
    code: str
    rule: Rule = Rule.EXACT

    @functools.cached_property
    def reads(self):
        return _READ.findall(self.code)

    @functools.cached_property
    def _compiled(self):
        return compile(self.code, "<program>", "eval")

    def evaluate(self, values):
        return eval(self._compiled, {"torch": torch, "F": F}, values)


@dataclasses.dataclass(frozen=True)
class Program:
    leaves: tuple
    statements: tuple
    outputs: tuple
    runs: tuple  # The value of each symbol, for each call. The first is the example.

    def make_leaves(self, sizes):
        return {leaf.name: leaf.make(sizes) for leaf in self.leaves}

    def call(self, leaves):
        values = dict(leaves)
        for statement in self.statements:
            values[statement.name] = statement.evaluate(values)
        return [values[name] for name in self.outputs]

    def run(self, sizes):
        run = Run(sizes)
        for step in (*self.leaves, *self.statements):
            run.add(step)
        return run

    def __str__(self):
        lines = [
            f"{leaf.name}: {leaf.dtype}{list(leaf.shape)} {leaf.fill} {leaf.bound or ''} {leaf.order or ''}".rstrip()
            for leaf in self.leaves
        ]
        lines += [f"{statement.name} = {statement.code}" for statement in self.statements]
        return "\n".join([*lines, f"return {', '.join(self.outputs)}", f"at {list(self.runs)}"])


def memory_of(tensor):
    return tensor.untyped_storage()._cdata


def _largest(tensor):
    return tensor.double().abs().max().item() if tensor.numel() else 0


def _is_small_and_whole(tensor):
    """With a bit to spare, so that no order of summing rounds."""
    if not tensor.is_floating_point():
        return True
    return _largest(tensor) <= min(1 / torch.finfo(tensor.dtype).eps, 4096) and torch.equal(tensor, tensor.round())


class Run:
    """One eager run, which learns which values are exact and raises InvalidError where the rules are broken."""

    def __init__(self, sizes):
        self.sizes = sizes
        self.values = {}
        self.inexact = set()
        self._unwritable = set()

    def add(self, step):
        if isinstance(step, Leaf):
            self.values[step.name] = step.make(self.sizes)
            return
        try:
            operands = [self.values[name] for name in step.reads]
            self._check_operands(step, operands)
            result = step.evaluate(self.values)
        except (RuntimeError, LookupError, ValueError, TypeError, NameError, AssertionError) as error:
            raise InvalidError(str(error)) from error
        if result.numel() > MOST_ELEMENTS or result.dim() > 6:
            raise InvalidError("too large")
        exact = self.inexact.isdisjoint(step.reads) and Rule.ROUNDS not in step.rule
        if exact and Rule.SUMS in step.rule:
            exact = all(map(_is_small_and_whole, [*operands, result]))
        if not exact:
            if step.rule & (Rule.JUMPS | Rule.WRITES) or not result.is_floating_point():
                raise InvalidError("a rounding could change the result")
            if not all(_largest(each) < _LARGEST_INEXACT for each in [*operands, result]):
                raise InvalidError("a rounding could overflow")
            self.inexact.add(step.name)
        if Rule.MAY_COPY in step.rule:
            self._unwritable |= {memory_of(operands[0]), memory_of(result)}
        self.values[step.name] = result

    def _check_operands(self, step, operands):
        if Rule.TAME in step.rule and not all(_largest(operand) < 128 for operand in operands):
            raise InvalidError("an operand is too large")
        if Rule.WRITES in step.rule:
            written = memory_of(operands[0])
            if written in self._unwritable or written in map(memory_of, operands[1:]):
                raise InvalidError("the result would depend on how memory is shared")
