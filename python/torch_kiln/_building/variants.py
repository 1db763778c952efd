"""One trace holds only where its guards do. This finds the traces that cover a module's ranges between them."""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from torch_kiln._building.build import Build
from torch_kiln._building.fingerprint import Fingerprints
from torch_kiln._capture.trace import Dimension, Tracer, size_at
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import MODEL_REFUSALS, Error, UnsupportedOperatorError
from torch_kiln._graph.graphs import value_of
from torch_kiln._graph.sizes import INT64_MAX, Size, evaluate, fold, keys_in

MOST_VARIANTS = 8
_MOST_TRACES = 3 * MOST_VARIANTS
_SAMPLES = 1 << 16
_COMPARED_SAMPLES = 256


def _substitute(size: Size, symbols: dict[str, Size]) -> Size:
    if isinstance(size, tuple):
        return (size[0], _substitute(size[1], symbols), _substitute(size[2], symbols))
    return symbols[size] if isinstance(size, str) else size


def _by_dimension(sizes: Iterable[Any]) -> dict[str, Any]:
    return {str(position): size for position, size in enumerate(sizes)}


def _verdicts(conditions: Sequence[Size], points: torch.Tensor) -> torch.Tensor:
    """A row for each condition, and a column for each point."""
    sizes = _by_dimension(points.T)
    return torch.stack([evaluate(condition, sizes) + points[:, 0] * 0 != 0 for condition in conditions])


class Variant:
    """One lowered trace, and the sizes that it holds for."""

    def __init__(self, tracer: Tracer, traced_at: Sequence[int], settings: CompilationSettings) -> None:
        program = tracer.program(traced_at)
        program.takes_new_guards = True
        self.build = Build(program, settings)
        self._dimensions = tracer.dimensions
        self.sizes = [program.sizes.encode(size_at(program, dimension)) for dimension in tracer.dimensions]
        self._symbols: dict[str, Size] = {
            size: key for key, size in _by_dimension(self.sizes).items() if isinstance(size, str)
        }
        conditions = [program.sizes.encode(guard) for guard in program.all_guards()]
        for key in self._symbols:
            low, high = program.sizes.range_of(program.sizes.expressions[key])
            conditions += [("<=", low, key), ("<=", key, high)]
        # Each is a condition on the dimensions, which are named by their positions.
        self._shape = [
            ("==", key, each) for key, size in _by_dimension(self.sizes).items() for each in self._restated([size])
        ]
        self.conditions = [*self._shape, *self._restated(conditions)]
        self.regions = [self.conditions]

    def _restated(self, sizes: list[Size]) -> list[Size]:
        return [_substitute(size, self._symbols) for size in sizes if self._symbols.keys() >= set(keys_in(size))]

    def absorbs(self, other: "Variant", points: torch.Tensor) -> bool:
        """Takes on the other's sizes, of which `points` are a sample, if it computes the same there."""
        prints = Fingerprints()
        if not _verdicts(self._shape, points).all() or self._fingerprint(prints, points) != other._fingerprint(
            prints, points
        ):
            return False
        self.regions.append(other.conditions)
        program, own = self.build.program, _by_dimension(self.sizes)
        program.domain = fold(
            "max", [fold("min", [_substitute(each, own) for each in region]) for region in self.regions]
        )
        for key, position in self._symbols.items():
            dimension = self._dimensions[int(str(position))]
            program.sizes.table[key].update(min=dimension.low, max=dimension.high)
        self.build.lowering.expansions.clear()
        return True

    def _fingerprint(self, prints: Fingerprints, points: torch.Tensor) -> Hashable:
        symbols = {key: _by_dimension(points.T)[str(position)] for key, position in self._symbols.items()}
        values = functools.cache(lambda size: tuple((evaluate(size, symbols) + points[:, 0] * 0).tolist()))
        return prints.of(self.build, lambda value: values(self.build.program.sizes.encode(value)))


def cover(tracer: Tracer, settings: CompilationSettings) -> list[Variant]:
    """Variants for all sizes in range that the module itself accepts. The first is that of the usual sizes."""
    variants = [Variant(tracer, tracer.usual_sizes(), settings)]
    if not tracer.dimensions:
        return variants
    seen, groups = list(variants[0].conditions), _tied_groups(tracer.dimensions, variants[0])
    # Sizes are settled where some conditions give these verdicts.
    settled: list[tuple[list[Size], Any]] = [(variants[0].conditions, True)]

    def unsettled(points: torch.Tensor) -> torch.Tensor:
        for conditions, verdicts in settled:
            points = points[(_verdicts(conditions, points) != verdicts).any(0)]
        return points

    points = unsettled(_sample(tracer, variants[0], groups))
    for _ in range(_MOST_TRACES):
        if len(points) == 0 or len(variants) > MOST_VARIANTS:
            break
        try:
            variant = Variant(tracer, points[0].tolist(), settings)
        except (Error, GuardOnDataDependentSymNode):
            raise
        except MODEL_REFUSALS:
            # The module fails here, and is taken to fail wherever the same guards do. Such a call raises.
            settled.append((list(seen), _verdicts(seen, points[:1])))
            points = unsettled(points)
            continue
        seen += variant.conditions
        settled.append((variant.conditions, True))
        covered = _verdicts(variant.conditions, points).all(0)
        covered[0] = True
        sample = points[covered][:: 1 + int(covered.sum()) // _COMPARED_SAMPLES]
        if not any(host.absorbs(variant, sample) for host in variants):
            variants.append(variant)
        points = torch.cat([points[~covered], unsettled(_neighbours(points[0], tracer.dimensions, groups))])
    if len(points) > 0 or len(variants) > MOST_VARIANTS:
        raise UnsupportedOperatorError(
            f"the model takes more than {MOST_VARIANTS} different paths over the ranges of its inputs. The first holds "
            f"only where {_assumptions(tracer, variants[0])}. Narrow the ranges, or keep the sizes symbolic: len(x) "
            "and int(n) fix them."
        )
    return variants


def _assumptions(tracer: Tracer, variant: Variant) -> str:
    program = variant.build.program
    fixed = [
        f"{program.leaves[dimension.leaf].name}.shape[{dimension.axis}] is {size}"
        for dimension, size in zip(tracer.dimensions, variant.sizes, strict=True)
        if isinstance(size, int)
    ]
    return " and ".join(fixed or map(program.sizes.describe, program.all_guards()))


def _sample(tracer: Tracer, first: Variant, groups: list[int]) -> torch.Tensor:
    """Rows of sizes, the nearest to the usual ones first."""
    free = dict(zip(groups, tracer.dimensions, strict=True))
    if functools.reduce(operator.mul, (each.high - each.low + 1 for each in free.values())) <= _SAMPLES:
        axes = [torch.arange(each.low, each.high + 1, device="cpu") for each in free.values()]
        columns = [grid.flatten() for grid in torch.meshgrid(axes, indexing="ij")]
    else:
        generator = torch.Generator().manual_seed(0)
        numbers = [
            abs(n) for n in pytree.tree_leaves(first.conditions) if isinstance(n, int) and abs(n) < INT64_MAX // 2
        ]
        columns = []
        for each in free.values():
            columns.append(_draw(each, numbers, columns, generator))
    points = torch.stack([columns[list(free).index(group)] for group in groups], 1)
    distances = (points.log1p() - points.new_tensor(tracer.usual_sizes()).log1p()).abs().sum(1)
    return points[(distances + 100 * (points <= 1).sum(1)).argsort(stable=True)]


def _neighbours(point: torch.Tensor, dimensions: list[Dimension], groups: list[int]) -> torch.Tensor:
    """A path that few sizes take often lies beside another such path, which the sample may have missed."""
    steps = point.new_tensor([[step * (each == group) for each in groups] for group in set(groups) for step in (-1, 1)])
    lows, highs = point.new_tensor([(each.low, each.high) for each in dimensions]).T
    return (point + steps).clamp(lows, highs)


def _tied_groups(dimensions: list[Dimension], first: Variant) -> list[int]:
    """A number for each dimension. Those with the same number get the same size in every trace.

    Two with one range are tied if the model needs them equal, or if it compares them and one belongs to ids or a mask.
    Such a model may accept a mask that is longer than its ids, by paths that nobody wants an engine for.
    """
    program = first.build.program
    is_real = [value_of(program.inputs()[program.leaves[each.leaf]]).is_floating_point() for each in dimensions]
    compared = [set(keys_in(condition)) for condition in first.conditions]
    groups = list(range(len(dimensions)))
    for (i, a), (j, b) in itertools.combinations(enumerate(dimensions), 2):
        is_equal = isinstance(first.sizes[i], str) and first.sizes[i] == first.sizes[j]
        go_together = a.leaf != b.leaf and (a.axis, a.usual) == (b.axis, b.usual) and not (is_real[i] and is_real[j])
        is_tied = is_equal or (go_together and any(keys >= {str(i), str(j)} for keys in compared))
        if is_tied and (a.low, a.high) == (b.low, b.high):
            groups = [groups[i] if group == groups[j] else group for group in groups]
    return groups


def _draw(
    dimension: Dimension, constants: list[int], others: list[torch.Tensor], generator: torch.Generator
) -> torch.Tensor:
    """Sizes spread over the range, sizes where a guard is likely to turn, and the sizes of other dimensions."""

    def below(limit: int) -> torch.Tensor:
        return torch.randint(limit, (_SAMPLES,), generator=generator, device="cpu")

    def any_of(choices: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(choices).gather(0, below(len(choices))[None])[0]

    spread = dimension.low + below(dimension.high - dimension.low + 1)
    marks = spread.new_tensor([dimension.low, dimension.usual, dimension.high, *constants])
    near = marks[below(len(marks))] + below(5) - 2
    return any_of([spread, near, any_of(others) if others else spread]).clamp(dimension.low, dimension.high)


def choice_between(variants: list[Variant], dimensions: list[Dimension]) -> dict[str, Any]:
    """What picks the variant for a call, as data."""
    return {
        "dimensions": [(each.leaf, each.axis) for each in dimensions],
        "regions": [each.regions for each in variants],
    }
