"""One trace holds only where its guards do. This finds the traces that cover a module's ranges between them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_kiln import _core
from torch_kiln._build import Build
from torch_kiln._errors import Error, UnsupportedOperatorError
from torch_kiln._module import Chooser
from torch_kiln._settings import CompilationSettings
from torch_kiln._sizes import Size, keys_in
from torch_kiln._trace import Dimension, Tracer, size_at, without_assumptions

MOST_VARIANTS = 8
_MOST_TRACES = 3 * MOST_VARIANTS
_SAMPLES = 1 << 16

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: (a // (b + (b == 0))) * (b != 0),
    "%": lambda a, b: a % (b + (b == 0)),
    "min": lambda a, b: a + (b - a) * (b < a),
    "max": lambda a, b: a + (b - a) * (b > a),
    "==": lambda a, b: (a == b) * 1,
    "!=": lambda a, b: (a != b) * 1,
    "<=": lambda a, b: (a <= b) * 1,
    "<": lambda a, b: (a < b) * 1,
}


def _evaluate(size: Size, symbols: dict[str, Any]) -> Any:
    """The symbols' values are integers, or tensors of them."""
    if isinstance(size, tuple):
        return _OPERATIONS[size[0]](_evaluate(size[1], symbols), _evaluate(size[2], symbols))
    return symbols[size] if isinstance(size, str) else size


class Variant:
    """One lowered trace, and the sizes that it holds for."""

    def __init__(self, tracer: Tracer, sizes: Sequence[int], settings: CompilationSettings) -> None:
        program = tracer.program(sizes)
        with without_assumptions():
            self.build = Build(program, settings)
        self.sizes = [program.sizes.encode(size_at(program, dimension)) for dimension in tracer.dimensions]
        self._symbols = {size: i for i, size in reversed(list(enumerate(self.sizes))) if isinstance(size, str)}
        self.guards = program.all_guards()
        conditions = [program.sizes.encode(guard) for guard in self.guards]
        for key in self._symbols:
            low, high = program.sizes.range_of(program.sizes.expressions[key])
            conditions += [("<=", low, key), ("<=", key, high)]
        self._conditions = [each for each in conditions if self._symbols.keys() >= set(keys_in(each))]

    def verdicts(self, sizes: Sequence[Any]) -> list[Any]:
        """Whether each of its conditions holds at these sizes of the dimensions."""
        symbols = {key: sizes[i] for key, i in self._symbols.items()}
        agreements = [
            actual == _evaluate(size, symbols)
            for size, actual in zip(self.sizes, sizes, strict=True)
            if symbols.keys() >= set(keys_in(size))
        ]
        return agreements + [_evaluate(condition, symbols) != 0 for condition in self._conditions]

    def constants(self) -> list[int]:
        """The numbers in its conditions, near which their verdicts change."""
        leaves = torch.utils._pytree.tree_leaves([self.sizes, self._conditions])
        return [abs(leaf) for leaf in leaves if isinstance(leaf, int) and abs(leaf) < 2**62]


def cover(tracer: Tracer, settings: CompilationSettings) -> list[Variant]:
    """Variants for all sizes in range that the module itself accepts. The first is that of the usual sizes."""
    variants = [Variant(tracer, tracer.usual_sizes(), settings)]
    if not tracer.dimensions:
        return variants
    points = _sample(tracer, variants[0])
    for _ in range(_MOST_TRACES):
        verdicts = torch.stack([torch.as_tensor(each).expand(len(points)) for each in variants[-1].verdicts(points.T)])
        uncovered = ~verdicts.all(0)
        points, verdicts = points[uncovered], verdicts[:, uncovered]
        if len(points) == 0:
            return variants
        if len(variants) == MOST_VARIANTS:
            break
        try:
            variants.append(Variant(tracer, points[0].tolist(), settings))
        except (Error, GuardOnDataDependentSymNode):
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError):
            # The module fails here, and is taken to fail wherever the same guards do. Such a call raises.
            every = torch.stack(
                [torch.as_tensor(v).expand(len(points)) for each in variants for v in each.verdicts(points.T)]
            )
            points = points[(every != every[:, :1]).any(0)]
        else:
            points = points[1:]
    program = variants[0].build.program
    names = {symbol: type(symbol)(name) for symbol, name in program.sizes.names.items() if symbol.is_Symbol}
    fixed = [
        f"dimension {d.axis} of input {d.leaf} is {size}"
        for d, size in zip(tracer.dimensions, variants[0].sizes, strict=True)
        if isinstance(size, int)
    ]
    assumed = fixed or [str(guard.xreplace(names)) for guard in variants[0].guards]
    raise UnsupportedOperatorError(
        f"the model takes more than {MOST_VARIANTS} different paths over the ranges of its inputs. The first holds only "
        f"where {' and '.join(assumed)}. Narrow the ranges, or keep the sizes symbolic: len(x) and int(n) fix them."
    )


def _sample(tracer: Tracer, first: Variant) -> torch.Tensor:
    """Rows of sizes, the nearest to the usual ones first. Dimensions with one range that the model ties stay tied."""
    groups = [
        (size, each.low, each.high) if isinstance(size, str) else i
        for i, (size, each) in enumerate(zip(first.sizes, tracer.dimensions, strict=True))
    ]
    free = dict(zip(groups, tracer.dimensions, strict=True))
    if functools.reduce(operator.mul, (each.high - each.low + 1 for each in free.values())) <= _SAMPLES:
        axes = [torch.arange(each.low, each.high + 1, device="cpu") for each in free.values()]
        columns = [grid.flatten() for grid in torch.meshgrid(axes, indexing="ij")]
    else:
        generator = torch.Generator().manual_seed(0)
        columns = [_draw(each, first.constants(), generator) for each in free.values()]
    points = torch.stack([columns[list(free).index(group)] for group in groups], 1)
    distances = (points.log1p() - points.new_tensor(tracer.usual_sizes()).log1p()).abs().sum(1)
    return points[(distances + 100 * (points <= 1).sum(1)).argsort(stable=True)]


def _draw(dimension: Dimension, constants: list[int], generator: torch.Generator) -> torch.Tensor:
    """Half are spread over the range, and half lie where a guard is likely to turn."""
    random = {"size": (_SAMPLES,), "generator": generator, "device": "cpu"}
    spread = torch.randint(dimension.low, dimension.high + 1, **random)  # type: ignore[call-overload]
    marks = spread.new_tensor([dimension.low, dimension.usual, dimension.high, *constants])
    near = marks[torch.randint(len(marks), **random)] + torch.randint(-2, 3, **random)  # type: ignore[call-overload]
    return torch.where(torch.randint(2, **random) == 0, spread, near.clamp(dimension.low, dimension.high))  # type: ignore[call-overload]


def chooser(variants: list[Variant], runners: list[_core.Runner], dimensions: list[Dimension]) -> Chooser:
    """Picks the variant for a call. A call that fits none goes to the first, which says what is wrong with it."""
    for variant in variants:
        del variant.build
    places = [(each.leaf, each.axis) for each in dimensions]

    @functools.lru_cache(maxsize=4096)
    def for_sizes(*sizes: int) -> _core.Runner:
        fitting = (runner for variant, runner in zip(variants, runners, strict=True) if all(variant.verdicts(sizes)))
        return next(fitting, runners[0])

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _core.Runner:
        leaves = runners[0].flatten(args, kwargs)
        try:
            return for_sizes(*[leaves[leaf].shape[axis] for leaf, axis in places])
        except (AttributeError, IndexError):
            return runners[0]

    return choose
