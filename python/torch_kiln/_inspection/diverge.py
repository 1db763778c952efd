"""Finds the first node at which an engine leaves PyTorch, by compiling ever shorter beginnings of the model.

A beginning gives only the values that the rest needs, so it fuses much as the whole does.
"""

import bisect
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from torch_kiln._building.build import Build
from torch_kiln._capture.program import Program, from_exported
from torch_kiln._compile import finish
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._graph import graphs
from torch_kiln._graph.mutation import mutates
from torch_kiln._graph.places import place_of
from torch_kiln._tolerance import Tolerance

# Calls a function on fresh copies of the leaves of the arguments, for Kiln or not, and puts the model's state back.
Run = Callable[[Callable[..., Any], bool], Any]

_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign")
_SORTS = ("sort", "argsort", "topk")


@dataclasses.dataclass
class Divergence:
    """What the search found."""

    fault: str = ""  # The first node that is wrong, if any is.
    # Decisions that went the other way by rounding. What follows from them cannot be compared.
    close_calls: list[str] = dataclasses.field(default_factory=list)


class Search:
    """One search, at one set of inputs."""

    def __init__(
        self, exported: ExportedProgram, settings: CompilationSettings, tolerance: Tolerance, run: Run
    ) -> None:
        self._exported = exported
        self._settings = settings
        self._tolerance = tolerance
        self._run = run
        self._nodes = [node for node in from_exported(exported).graph.nodes if node.op == "call_function"]
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._excused: set[Node] = set()

    def find(self) -> Divergence:
        """Goes on past each close call."""
        found, count = Divergence(), len(self._nodes)
        ends = [end for end in range(1, count + 1) if end == count or not graphs.is_item(self._nodes[end])]
        while ends and self._problem(ends[-1]):
            first = bisect.bisect_left(ends, True, hi=len(ends) - 1, key=lambda end: bool(self._problem(end)))
            node = next(each for each in reversed(self._nodes[: ends[first]]) if not graphs.is_item(each))
            name = f"{place_of(node)} ({graphs.operator_name(node.target)})"
            if node in self._excused or not self._is_close_call(node, ends[first]):
                found.fault = f"{name}: {self._problem(ends[first])}"
                break
            found.close_calls.append(name)
            self._excused.add(node)
            for each in self._nodes:
                if self._excused.intersection(each.all_input_nodes):
                    self._excused.add(each)
        return found

    def _problem(self, end: int) -> str:
        """What is wrong with the values that the first nodes hand on."""
        needed = [node for node in self._nodes[:end] if node is self._nodes[end - 1] or self._outlives(node, end)]
        compared = [node for node in needed if _is_tensor(node) and node not in self._excused]
        if not compared:
            return ""
        pairs = zip(self._kilns(end, compared), self._pytorchs(end, compared), strict=True)
        problems = ((node, self._tolerance.compare(*pair)[1]) for node, pair in zip(compared, pairs, strict=True))
        return next((f"{node.name} {problem}" for node, problem in problems if problem), "")

    def _outlives(self, node: Node, end: int) -> bool:
        """A write that nothing reads is one to an input or a buffer."""
        return any(self._positions.get(user, end) >= end for user in node.users) or (mutates(node) and not node.users)

    def _beginning(self, end: int, results: Sequence[Node]) -> Program:
        program = from_exported(self._exported)
        by_name = {node.name: node for node in program.graph.nodes}
        graphs.set_outputs(program.graph, [by_name[node.name] for node in results])
        for node in reversed(self._nodes[end:]):
            program.graph.erase_node(by_name[node.name])
        program.updated, program.result_structure = [], pytree.tree_structure((0,) * len(results))
        return program

    def _kilns(self, end: int, results: Sequence[Node]) -> Any:
        compiled = finish([Build(self._beginning(end, results), self._settings)], time.perf_counter())
        assert compiled is not None
        return self._run(compiled, True)

    def _pytorchs(self, end: int, results: Sequence[Node]) -> Any:
        program = self._beginning(end, results)

        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(program.leaves, pytree.tree_leaves((args, kwargs)), strict=True))
            return graphs.replaying(program.graph)(*(given.get(each, each.value) for each in program.inputs()))

        return self._run(call, False)

    def _is_close_call(self, node: Node, end: int) -> bool:
        """Whether the node makes a choice, and PyTorch makes the same one from the engine's own operands."""
        name = graphs.operator_name(node.target).split(".")[1]
        is_choice = name in _ROUNDINGS or not all(map(_is_float, pytree.tree_leaves(graphs.value_of(node))))
        operands = node.all_input_nodes
        if not is_choice or not any(_is_float(graphs.value_of(each)) for each in operands):
            return False
        results = [node] if _is_tensor(node) else list(node.users)
        values = dict(zip([*operands, *results], self._kilns(end, [*operands, *results]), strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        keys: Any = args[0]
        expected = node.target(*args, **kwargs)  # type: ignore[operator]
        for result in results:
            pair = [values[result], expected if result is node else expected[result.args[1]]]
            if name in _SORTS and not pair[0].is_floating_point():
                # Equal keys may come in any order.
                pair = [keys.gather(graphs.arguments_of(node)["dim"], indices) for indices in pair]
            if Tolerance(0).compare(*pair)[1]:
                return False
        return True


def _is_tensor(node: Node) -> bool:
    return isinstance(graphs.value_of(node), torch.Tensor)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
