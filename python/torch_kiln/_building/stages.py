"""Cuts a lowered program into the networks of its engines, and the graphs that PyTorch runs between them."""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_kiln import _core
from torch_kiln._building.fallback import Placement, extract
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, value_of
from torch_kiln._graph.mutation import view_chain
from torch_kiln._graph.sizes import keys_in
from torch_kiln._lowering.lower import Lowering
from torch_kiln._lowering.serialize import Ref, fits_an_engine


@dataclasses.dataclass
class Stage:
    """An engine, or a stretch of PyTorch."""

    body: _core.Network | Graph
    inputs: list[Ref]
    outputs: list[Ref]
    # The values that it writes into inputs, which later stages find there.
    updates: dict[Ref, Ref] = dataclasses.field(default_factory=dict)
    gives_numbers: bool = False  # Whether it only computes the results that are numbers.


class Division:
    """A program's partition, from which its stages follow."""

    def __init__(self, lowering: Lowering, placement: Placement) -> None:
        self.program = program = lowering.program
        self.placement = placement
        self._options = lowering.options
        serialized = lowering.serialize(program.graph)
        self.nodes, self.refs = serialized.nodes, serialized.refs
        self.holders = {ref: node for node, ref in self.refs.items()}  # The node that has each value.
        guards = {guard: program.sizes.encode(guard) for guard in program.all_guards()}
        checked = [size for size in guards.values() if serialized.known.issuperset(keys_in(size))]
        # An engine cannot check these.
        self.other_guards = [
            guard
            for guard, size in guards.items()
            if size not in checked and serialized.known.issuperset(map(str, guard.free_symbols))
        ]
        self._core = _core.Program(serialized.json(checked if program.domain is None else [program.domain]))
        refusals = [
            f"{reason}, and {lowering.notes[node]}" if reason and node in lowering.notes else reason
            for node, reason in zip(self.nodes, self._core.refusals(self._options), strict=True)
        ]
        self.partition = self._core.partition(self._with_bases(refusals), self._options)

    def _with_bases(self, refusals: list[str]) -> list[str]:
        """An operator that reads strides needs the memory that PyTorch's own views would give it."""
        for node, reason in zip(self.nodes, list(refusals), strict=True):
            if reason and "as_strided" in graphs.operator_name(node.target):
                for view in view_chain(node.all_input_nodes[0])[:-1]:
                    refusals[self.refs[view][0]] = f"{node.name}, which stays in PyTorch, reads its strides"
        return refusals

    def stages(self) -> tuple[list[Stage], list[Any], dict[Ref, Ref]]:
        """The stages, where the program's results are found after them, and the updates that are left to do."""
        values = graphs.outputs(self.program.graph)
        count = len(values) - len(self.program.updated)
        inputs = self.program.inputs()
        pending = {
            self.refs[value]: self.refs[inputs[source]]
            for source, value in zip(self.program.updated, values[count:], strict=True)
        }
        numbers = [value for value in values[:count] if _is_number(value)]
        stages = [self._numbers_stage(numbers)] if numbers else []
        results = [
            (-1, numbers.index(value)) if _is_number(value) else self.refs.get(value, value) for value in values[:count]
        ]
        needed = {*(ref for ref in results if isinstance(ref, tuple)), *(stages[0].inputs if stages else ())}
        segments = [(segment.in_engine, segment.nodes) for segment in self.partition.segments]
        if not segments or not segments[0][0]:
            segments.insert(0, (True, []))
        # PyTorch may hold a view of an input that it has read.
        viewed = {
            self.refs[each]
            for in_engine, members in segments
            for member in (() if in_engine else members)
            for each in self.nodes[member].all_input_nodes
            if each.op == "placeholder"
        }
        for position, (in_engine, members) in reversed(list(enumerate(segments))):
            own = set(members)
            updates = {
                value: target
                for value, target in pending.items()
                if in_engine
                and value[0] in own
                and self.is_on_device(target)
                and not (target in needed or target in viewed)
            }
            pending = {value: target for value, target in pending.items() if value not in updates}
            wanted = sorted(ref for ref in needed | pending.keys() if ref[0] in own and ref not in updates)
            if in_engine:
                stages.append(self._engine(members, wanted, updates, is_first=position == 0))
            else:
                stages.append(self._pytorch(members, wanted))
            needed.update(stages[-1].inputs)
        return stages[::-1], results, pending

    def is_on_device(self, ref: Ref) -> bool:
        """Whether the value lies where the engines run."""
        value = value_of(self.holders[ref])
        return not isinstance(value, torch.Tensor) or self.placement.of(value.device) == self.placement.device

    def _engine(self, members: list[int], outputs: list[Ref], updates: dict[Ref, Ref], *, is_first: bool) -> Stage:
        """The first engine checks all of the arguments."""
        taken: list[int] = []
        measured: list[int] = []
        for node in graphs.placeholders(self.program.graph) if is_first else ():
            value, ref = value_of(node), self.refs[node]
            if node.meta[SOURCE].role == "argument" and isinstance(value, torch.Tensor | torch.SymInt):
                fits = isinstance(value, torch.SymInt) or (fits_an_engine(value) and self.is_on_device(ref))
                (taken if fits else measured).append(ref[0])
        written = [(target[0], value) for value, target in updates.items()]
        network = self._core.convert(taken + members, measured, outputs, written, self._options)
        return Stage(network, [*network.inputs(), *(ref for ref, _ in network.size_inputs())], outputs, updates)

    def _pytorch(self, members: list[int], outputs: list[Ref]) -> Stage:
        graph, inputs = extract(
            [self.nodes[i] for i in members], [self.holders[ref] for ref in outputs], self.placement
        )
        return Stage(graph, [self.refs[node] for node in inputs], outputs)

    def _numbers_stage(self, numbers: list[Node]) -> Stage:
        """Python computes the results that are numbers."""
        graph, inputs = extract([], numbers, self.placement, floats_as_tensors=False)
        outputs = [(-1, i) for i in range(len(numbers))]
        return Stage(graph, [self.refs[node] for node in inputs], outputs, gives_numbers=True)


def _is_number(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value_of(value), (*graphs.SYMBOLIC, int, float))
