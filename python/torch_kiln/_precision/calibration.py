"""Runs lowered programs in PyTorch on real data, to learn how large their values get."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Graph, Interpreter, Node
from torch.utils import _pytree as pytree

from torch_kiln._capture.program import Program
from torch_kiln._errors import InputError
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, value_of
from torch_kiln._graph.places import module_path
from torch_kiln._graph.sizes import evaluate, keys_in

aten = torch.ops.aten
_MEASURED = (torch.float32, torch.float16, torch.bfloat16)


@dataclasses.dataclass(frozen=True)
class Extent:
    """The magnitudes of the finite values in some tensors. The default is that of no tensor."""

    largest: float = 0
    typical: float = math.inf  # The least root mean square.

    def __or__(self, other: "Extent") -> "Extent":
        return Extent(max(self.largest, other.largest), min(self.typical, other.typical))


def measure(programs: Sequence[Program], batches: Iterable[Any] | None) -> dict[Node, Extent]:
    """The extent of each node's real results, over the batches or else in the example.

    The programs are variants of one model. Each batch runs on one of them, and counts for all where they match.
    """
    extents: dict[Hashable, Extent] = collections.defaultdict(Extent)
    places = [_places(program.graph) for program in programs]
    example = programs[0].examples
    examples = [] if example is None or any(map(is_fake, example)) else [example]
    for leaves in examples if batches is None else (_leaves_of(programs[0], batch) for batch in batches):
        index = next((i for i, program in enumerate(programs) if _fits(program, leaves)), None)
        if index is None:
            raise InputError(
                f"a calibration batch must have types and sizes that the model is compiled for, and has "
                f"{[(leaf.dtype, tuple(leaf.shape)) for leaf in leaves if isinstance(leaf, torch.Tensor)]}"
            )
        for node, value in _Measurement(programs[index]).of(leaves).items():
            extents[places[index][node]] |= value
    if not extents:
        raise InputError("there is no data to calibrate on: pass calibration_dataloader, with at least one batch")
    return {node: extents[place] for each in places for node, place in each.items() if place in extents}


def _places(graph: Graph) -> dict[Node, Hashable]:
    """Names each node in a way that another trace of the model shares."""
    alike = collections.defaultdict(list)
    for node in graph.nodes:
        source = node.meta.get(SOURCE) if node.op == "placeholder" else None
        alike[source.name if source else (module_path(node), graphs.operator_name(node.target))].append(node)
    return {node: (kind, i, len(nodes)) for kind, nodes in alike.items() for i, node in enumerate(nodes)}


def _leaves_of(program: Program, batch: Any) -> list[Any]:
    """A batch has the arguments by name or in order. What else it holds, such as labels, is left out."""
    parameters, inputs = program.parameters, program.inputs()
    if isinstance(batch, Mapping) and any(each.name in batch for each in parameters):
        given = dict(batch)
    else:
        names = [each.name for each in sorted(parameters, key=lambda each: (each.position < 0, each.position))]
        given = dict(zip(names, batch if isinstance(batch, list | tuple) else [batch], strict=False))
    traced = iter([value_of(inputs[source]) for source in program.leaves])
    leaves: list[Any] = []
    for parameter in parameters:
        found = dict(pytree.tree_leaves_with_path(given.get(parameter.name, ())))
        for path, _ in pytree.tree_leaves_with_path(
            parameter.structure.unflatten(range(parameter.structure.num_leaves))
        ):
            own = next(traced)
            if isinstance(own, (torch.Tensor, *graphs.SYMBOLIC)) and path not in found:
                raise InputError(f"a calibration batch has no value for {parameter.name}{pytree.keystr(path)}")
            leaves.append(found.get(path, own))
    return leaves


def _fits(program: Program, leaves: list[Any]) -> bool:
    inputs = program.inputs()
    pairs: list[tuple[Any, int]] = []
    for source, leaf in zip(program.leaves, leaves, strict=True):
        value = value_of(inputs[source])
        if isinstance(value, torch.Tensor):
            if not isinstance(leaf, torch.Tensor) or (leaf.dtype, leaf.dim()) != (value.dtype, value.dim()):
                return False
            pairs += zip(map(program.sizes.encode, value.shape), leaf.shape, strict=True)
        elif isinstance(value, torch.SymInt):
            pairs.append((program.sizes.encode(value), leaf))
    symbols = {size: actual for size, actual in pairs if isinstance(size, str)}
    guards = map(program.sizes.encode, program.all_guards()) if program.domain is None else [program.domain]
    conditions = [*guards, *(("==", *pair) for pair in pairs)]
    return all(evaluate(each, symbols) for each in conditions if symbols.keys() >= set(keys_in(each)))


class _Measurement(Interpreter):
    def __init__(self, program: Program) -> None:
        super().__init__(graphs.to_module(program.graph))
        self._program = program
        self._originals = dict(zip(self.graph.nodes, program.graph.nodes, strict=True))
        self._extents: dict[Node, Extent] = {}

    def of(self, leaves: list[Any]) -> dict[Node, Extent]:
        given = dict(zip(self._program.leaves, leaves, strict=True))
        inputs = []
        for source, node in self._program.inputs().items():
            value = given.get(source, source.value)
            inputs.append(value.to(value_of(node).device) if isinstance(value, torch.Tensor) else value)
        with torch.no_grad(), torch._C._DisableAutocast():
            self.run(*inputs)
        return self._extents

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # The strides of a batch may differ from those of the trace.
        is_view = target in (aten.view.default, aten._unsafe_view.default)
        return (aten.reshape.default if is_view else target)(*args, **kwargs)

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        extent = Extent()
        for each in pytree.tree_leaves(result):
            if getattr(each, "dtype", None) in _MEASURED and each.layout == torch.strided and each.numel():
                sizes = each.abs().nan_to_num_(0, 0)
                length = torch.linalg.vector_norm(sizes, dtype=torch.float32)
                extent |= Extent(float(sizes.max()), float(length) / math.sqrt(each.numel()))
        self._extents[self._originals[n]] = extent
        return result
