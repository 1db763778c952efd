"""Rewrites a program until each node has a converter, or cannot be given one."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_kiln import _core
from torch_kiln._capture.assumptions import without_assumptions
from torch_kiln._capture.program import Program
from torch_kiln._capture.shape_rules import exact_shape_rules
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import UnsupportedOperatorError, first_line
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import INSIDE, SOURCE, SUBGRAPH
from torch_kiln._graph.mutation import functionalize
from torch_kiln._lowering.decompositions import decomposition_of
from torch_kiln._lowering.dumps import REQUESTS, Dumps
from torch_kiln._lowering.passes import graph_passes
from torch_kiln._lowering.selection import Selection
from torch_kiln._lowering.serialize import Serializer
from torch_kiln._lowering.tidy import tidy

USER_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# Python's converters are called from C++, and find their node here.
CURRENT: contextvars.ContextVar["Lowering"] = contextvars.ContextVar("lowering")

_CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop")


class Lowering:
    """The state of one program's lowering."""

    def __init__(self, program: Program, settings: CompilationSettings, options: _core.Options) -> None:
        self.program = program
        self.settings = settings
        self.options = options
        self.selection = Selection(settings, program.mode)
        self.nodes: dict[int, Node] = {}  # By the key that C++ knows them by.
        self.weights: dict[str, torch.Tensor] = {}  # Those that converters add.
        self._decomposed: dict[str, Graph | str] = {}
        self.notes: dict[Node, str] = {}  # Why a node was not decomposed.
        self.expansions: dict[Any, tuple[str, str]] = {}  # A converter runs once for each node.
        self.views = Graph()  # Makes the leaves of the result from the program's outputs.
        self._dumps = Dumps(REQUESTS[-1], "graph", self._text()) if REQUESTS else None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """For whatever may call a converter."""
        token = CURRENT.set(self)
        try:
            with torch._C._DisableAutocast(), without_assumptions():
                yield
        finally:
            CURRENT.reset(token)

    @exact_shape_rules()
    def run(self) -> None:
        """Lowers the program."""
        for each in graph_passes():
            if each.required or each.name not in self.settings.disabled_passes:
                with self.watched(each.name):
                    each.run(self)

    @contextlib.contextmanager
    def watched(self, name: str) -> Iterator[None]:
        """Shows a debugger the graph around a pass."""
        if self._dumps is not None:
            self._dumps.before(name)
        yield
        if self._dumps is not None:
            self._dumps.after(name, self._text())

    def dump_passes_of(self, network: _core.Network) -> None:
        """Runs the passes for a debugger alone, so that it sees them whatever the cache holds."""
        if self._dumps is not None:
            dumps = self._dumps.of_engine(str(network))
            network.watch_passes(self.options, dumps.before, dumps.after)

    def _text(self) -> str:
        return str(graphs.to_module(self.program.graph).print_readable(print_output=False))

    def serialize(self, graph: Graph) -> Serializer:
        """The graph in the engine's form."""

        def exclusion(node: Node) -> str:
            self.nodes[id(node)] = node
            return self.selection.exclusion(node)

        return Serializer(graph, self.program.sizes, exclusion)

    def simplify(self, graph: Graph) -> dict[Node, str]:
        """Decomposes what no converter takes. Returns the nodes that are left without one, and why."""
        tidy(graph, self.program.mode)
        graphs.remove_dead_nodes(graph)
        self.selection.respell(graph)
        for node in list(graph.nodes):
            if graphs.operator_name(node.target) in _CONTROL_FLOW:
                self._simplify_subgraphs(node)
            elif node.target in USER_DECOMPOSITIONS and not self.selection.exclusion(node):
                self._apply_decomposition(node, USER_DECOMPOSITIONS[node.target])
        serialized = self.serialize(graph)
        reasons = _core.Program(serialized.json()).refusals(self.options)
        refused = {
            node: reason
            for node, reason in zip(serialized.nodes, reasons, strict=True)
            if reason and not self._try_to_decompose(node)
        }
        graphs.remove_dead_nodes(graph)
        return refused

    def trace(self, function: Callable[..., Any], node: Node, maker: object) -> Graph | None:
        """A functional graph that computes the node through the function. None if the function declines."""
        body = graphs.trace_call(function, node, self.program.mode)
        return body and self._prepared(body, node, maker)

    def _prepared(self, body: Graph, node: Node, maker: object) -> Graph:
        tidy(body, self.program.mode)
        body, written = functionalize(body, self.program.mode)
        if written:
            raise UnsupportedOperatorError(f"what stands in for {node.target} writes to one of its arguments")
        self.program.sizes.keep_symbols(node, body)
        for inner in body.nodes:
            inner.meta[INSIDE] = (*_makers(node), maker)
        return body

    def _apply_decomposition(self, node: Node, function: Callable[..., Any]) -> None:
        """A user's decomposition may call the operator that it replaces."""
        body = None if function in _makers(node) else self.trace(function, node, function)
        if body is not None:
            self.simplify(body)
            graphs.inline(node, body, node.all_input_nodes, keep_origins=False)

    def _try_to_decompose(self, node: Node) -> bool:
        """Replaces the node if engines can take all that stands in for it. Otherwise PyTorch runs it better whole."""
        op = node.target
        if not isinstance(op, OpOverload) or self.selection.exclusion(node) or _makers(node).count(op) > 1:
            return False
        # Tracing takes tens of milliseconds, and a model repeats its layers.
        call = graphs.signature(node)
        body = self._decomposed.get(call) or self._decompose(node, op)
        if isinstance(body, str):
            self._decomposed[call] = self.notes[node] = body
            return False
        if not any(SOURCE in inner.meta or inner.meta.get("unbacked_bindings") for inner in body.nodes):
            self._decomposed[call] = body
        graphs.inline(node, body, node.all_input_nodes, keep_origins=False)
        return True

    def _decompose(self, node: Node, op: OpOverload) -> Graph | str:
        """What stands in for the node, or else why nothing does."""
        function = decomposition_of(op)
        # A decomposition that branches on a size would narrow an exported program, so PyTorch had better run it.
        may_narrow = self.program.takes_new_guards or self.settings.require_full_compilation
        try:
            with contextlib.nullcontext() if may_narrow else self.program.sizes.refusing_guards():
                body = function and graphs.trace_call(function, node, self.program.mode)
            body = body and self._prepared(body, node, op)
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
            # PyTorch's decompositions do not cover every call, above all with symbolic sizes.
            return f"its decomposition fails: {first_line(error)}"
        if body is None:
            return "it has no decomposition"
        needed = dict.fromkeys(graphs.operator_name(inner.target) for inner in self.simplify(body))
        return f"its decomposition needs {', '.join(needed)}" if needed else body

    def _simplify_subgraphs(self, node: Node) -> None:
        for holder in node.all_input_nodes:
            if isinstance(holder.meta.get(SUBGRAPH), Graph):
                tidy(holder.meta[SUBGRAPH], self.program.mode)
                holder.meta[SUBGRAPH], written = functionalize(holder.meta[SUBGRAPH], self.program.mode)
                if written:
                    raise UnsupportedOperatorError(f"a subgraph of {node.name} writes to its input {written[0].name}")
                self.simplify(holder.meta[SUBGRAPH])


def _makers(node: Node) -> tuple[object, ...]:
    return node.meta.get(INSIDE) or ()
