"""Rewrites a program until each node has a converter, or cannot be given one."""

import contextlib
import contextvars
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from torch_kiln import _core
from torch_kiln._capture.assumptions import without_assumptions
from torch_kiln._capture.program import Program
from torch_kiln._capture.shape_rules import exact_shape_rules, with_true_results
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import INSIDE, SOURCE, SUBGRAPH, value_of
from torch_kiln._graph.mutation import functionalize, updates_statistics
from torch_kiln._lowering.aliases import RESULT, split_off_views
from torch_kiln._lowering.casts import spell_out_autocast
from torch_kiln._lowering.decompositions import decomposition_of
from torch_kiln._lowering.selection import Selection
from torch_kiln._lowering.serialize import Serializer
from torch_kiln._lowering.tidy import remove_unread_draws, tidy
from torch_kiln._lowering.zero_points import expose_zero_points

LoweringPass = Callable[[GraphModule, CompilationSettings], GraphModule]

USER_PASSES: list[LoweringPass] = []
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
    def run(self) -> Graph:
        """Lowers the program. Returns the graph that makes the leaves of the result from the program's outputs."""
        program = self.program
        tidy(program.graph, program.mode)
        spell_out_autocast(program.graph)
        program.graph = with_true_results(program.graph, program.mode)
        _warn_of_training(program.graph)
        views = split_off_views(program)
        program.graph, written = functionalize(program.graph, program.mode)
        program.updated += [node.meta[SOURCE] for node in written]
        for lowering_pass in USER_PASSES:
            self._apply(lowering_pass)
        remove_unread_draws(program.graph)
        expose_zero_points(program)
        self.simplify(program.graph)
        _make_outputs_fresh(program.graph)
        _put_in_constants(views, program.graph)
        return views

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
            return f"its decomposition fails: {str(error).partition(os.linesep)[0]}"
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

    def _apply(self, lowering_pass: LoweringPass) -> None:
        """Traces the pass's result again, so that it need not give its new nodes fake values."""
        program = self.program
        module = lowering_pass(graphs.to_module(program.graph), self.settings)
        changed = graphs.from_module(module, program.mode)
        program.graph = graphs.retrace(graphs.replaying(changed), changed, program.mode)


def _makers(node: Node) -> tuple[object, ...]:
    return node.meta.get(INSIDE) or ()


def _put_in_constants(views: Graph, graph: Graph) -> None:
    """Tracing again turns a size that export has fixed into a number, which no step of a call would then give."""
    results = graphs.outputs(graph)
    for node in graphs.placeholders(views):
        if RESULT in node.meta and not isinstance(results[node.meta[RESULT]], Node):
            graphs.replace_uses(node, results[node.meta[RESULT]])
            views.erase_node(node)


def _make_outputs_fresh(graph: Graph) -> None:
    """Lowering may leave an input, or one node twice, where the model gave tensors of their own."""
    fresh: list[Any] = []
    for value in graphs.outputs(graph):
        shared = isinstance(value, Node) and (value.op == "placeholder" or value in fresh)
        if shared and isinstance(value_of(value), torch.Tensor):
            fresh.append(graphs.insert_call(graph.output_node(), torch.ops.aten.clone.default, value, like=value))
        else:
            fresh.append(value)
    graphs.set_outputs(graph, fresh)


def _warn_of_training(graph: Graph) -> None:
    names = {
        graphs.operator_name(node.target)
        for node in graph.nodes
        if updates_statistics(node)
        or (graphs.is_random(node) and graphs.arguments_of(node).keys() & {"train", "training", "dropout_p"})
    }
    if names:
        warnings.warn(
            f"the model runs {', '.join(sorted(names))} in training mode. Call eval() on it before compiling.",
            stacklevel=2,
        )
