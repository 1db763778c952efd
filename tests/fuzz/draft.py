"""A program under construction. It runs as it grows, at all of its sizes, which is how it knows its shapes."""

import dataclasses
import math
import random

import torch

from fuzz.programs import MOST_ELEMENTS, NAME, InvalidError, Leaf, Program, Rule, Run, Statement, memory_of

FLOATS = (torch.float32, torch.float32, torch.float16, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *FLOATS, *INTEGERS, torch.bool)
# Each kind meets other kernels: scalar loops, vectors and tiles, and rows that several blocks share.
_SHORT, _ALIGNED, _LONG = (1, 2, 3, 4, 5, 6, 7, 9), (8, 16, 16, 24, 32, 64, 96, 128), (33, 67, 257, 1030, 5000, 66000)


@dataclasses.dataclass(frozen=True)
class Value:
    """Its shape holds a number or a symbol for each size, and otherwise the size in each run."""

    name: str
    dtype: torch.dtype
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    def size(self, axis):
        return f"{self.name}.shape[{axis}]"

    def __str__(self):
        return self.name


class Draft(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.steps = []
        self.size_weights = self.choice([(8, 2, 0), (8, 2, 0), (3, 6, 0.3), (4, 2, 1.5)])
        self.symbols = ["n", "m"][: self.choice([0, 0, 0, 1, 1, 2])]
        usual = dict(zip(self.symbols, self.sample((3, 4, 5, 6, 8, 16), 2), strict=False))
        others = [(0, 1, 1, 2), (2, 3, 7, 13), (8, 16, 32, 33, 70), (1, 4, 64, 131, 600)] if self.symbols else []
        self.runs = [Run(usual)] + [Run({name: self.choice(pool) for name in self.symbols}) for pool in others]

    def chance(self, probability):
        return self.random() < probability

    def need(self, condition):
        if not condition:
            raise InvalidError("the step does not apply")

    def attempt(self, step):
        """Adds all of a step's statements, or none."""
        steps, sizes = list(self.steps), [run.sizes for run in self.runs]
        try:
            step(self)
        except InvalidError:
            if len(self.steps) > len(steps) or len(self.runs) < len(sizes):
                self._restart(steps, sizes)
            return False
        return True

    def _restart(self, steps, sizes):
        self.steps, self.runs = steps, [Run(each) for each in sizes]
        for run in self.runs:
            for step in steps:
                run.add(step)

    def _add(self, step):
        """A run is given up if the step fails there, as a maximum of no elements does."""
        self.steps.append(step)
        for run in list(self.runs):
            try:
                run.add(step)
            except InvalidError:
                if run is self.runs[0] or len(self.runs) <= 3:
                    raise
                self.runs.remove(run)
        return self.value(step.name)

    def value(self, name):
        tensors = [run.values[name] for run in self.runs]
        self.need(len({(tensor.dtype, tensor.dim()) for tensor in tensors}) == 1)
        symbols = {tuple(run.sizes[symbol] for run in self.runs): symbol for symbol in self.symbols}
        sizes = zip(*(tensor.shape for tensor in tensors), strict=True)
        shape = tuple(each[0] if len(set(each)) == 1 else symbols.get(each, each) for each in sizes)
        return Value(name, tensors[0].dtype, shape)

    def let(self, code, rule=Rule.EXACT):
        return self._add(Statement(f"v{len(self.steps)}", code, rule))

    def leaf(self, shape, dtype, fill=None, bound=0, weight=0.3):
        self.need(not any(isinstance(size, tuple) for size in (*shape, bound)))
        self.need(all(math.prod(run.sizes.get(size, size) for size in shape) <= MOST_ELEMENTS for run in self.runs))
        is_weight = all(isinstance(size, int) for size in (*shape, bound)) and self.chance(weight)
        if fill is None:
            fill = self.choices(["whole", "real", "special"], [20, 3, 1])[0] if dtype.is_floating_point else "whole"
        order = tuple(self.sample(range(len(shape)), len(shape))) if len(shape) > 1 and self.chance(0.2) else ()
        return self._add(Leaf(f"{'xw'[is_weight]}{len(self.steps)}", dtype, tuple(shape), fill, bound, order))

    def size(self, dynamic=0.4):
        if self.symbols and self.chance(dynamic):
            return self.choice(self.symbols)
        return 0 if self.chance(0.004) else self.choice(self.choices([_SHORT, _ALIGNED, _LONG], self.size_weights)[0])

    def fresh(self, rank=None, dtypes=DTYPES):
        rank = self.choices(range(6), [1, 6, 14, 12, 8, 1])[0] if rank is None else rank
        shape = [self.size() if axis < 2 or self.chance(0.6) else self.choice(_SHORT) for axis in range(rank)]
        self.shuffle(shape)
        return self.leaf(shape, self.choice(dtypes), weight=0.05)

    def values(self):
        return [self.value(step.name) for step in self.steps]

    def pick(self, ranks=range(1, 7), dtypes=DTYPES):
        """Mostly the latest value that fits, so that chains form."""
        fitting = [value for value in self.values() if value.rank in ranks and value.dtype in dtypes]
        if not fitting:
            return self.fresh(self.choice([rank for rank in ranks if rank <= max(4, min(ranks))]), dtypes)
        return fitting[-1] if self.chance(0.7) else self.choice(fitting)

    def like(self, shape, dtype, broadcasts=True):
        """An earlier value or a new leaf, of this shape or of one that broadcasts to it."""

        def fits(own):
            pairs = zip(reversed(own), reversed(shape), strict=False)
            return own == tuple(shape) or (broadcasts and len(own) <= len(shape) and all(a in (1, b) for a, b in pairs))

        known = [value for value in self.values() if fits(value.shape) and dtype in (None, value.dtype)]
        if known and self.chance(0.6):
            return self.choice(known)
        if broadcasts:
            shape = [1 if isinstance(size, tuple) or self.chance(0.2) else size for size in shape]
            shape = shape[self.randint(0, len(shape)) if self.chance(0.3) else 0 :]
        return self.leaf(shape, dtype or self.choice(DTYPES))

    def axis(self, x):
        return self.randrange(x.rank)

    def finish(self):
        """Returns what nothing reads, and now and then a value that something does."""
        used = {name for step in self.steps if isinstance(step, Statement) for name in step.reads}
        results = [step for step in self.steps if isinstance(step, Statement)]
        outputs, values = [], self.runs[0].values
        taken = {memory_of(values[step.name]) for step in self.steps if isinstance(step, Leaf)}
        for step in results:
            if step.name not in used or self.chance(0.1):
                # PyTorch itself takes a result that is a view of an input or of another result.
                shared = memory_of(values[step.name]) in taken and self.chance(0.85)
                taken.add(memory_of(values[step.name]))
                outputs.append(self.let(f"{step.name}.clone()").name if shared else step.name)
        statements = tuple(step for step in self.steps if isinstance(step, Statement))
        named = {name for statement in statements for name in NAME.findall(statement.code)}
        leaves = tuple(step for step in self.steps if isinstance(step, Leaf) and step.name in named)
        return Program(leaves, statements, tuple(outputs), tuple(run.sizes for run in self.runs))
