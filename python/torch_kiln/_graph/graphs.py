"""Tools for the FX graphs that the front end works on.

Such a graph stands alone, with no module behind it. Every tensor that it does not compute is a placeholder with a
`Source`, and a `get_attr` node holds its subgraph. Each node's `meta["val"]` is a fake value with symbolic sizes.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops.effects import has_effects
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

SOURCE = "kiln_source"
SUBGRAPH = "kiln_subgraph"
INSIDE = "kiln_inside"  # The converters and decompositions that a node came out of.
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLACE = ("nn_module_stack", "stack_trace")
_ORIGIN = (*_PLACE, INSIDE)


@dataclasses.dataclass(eq=False)
class Source:
    """What a placeholder stands for: an argument, a tensor read on each call (state), or one copied at build."""

    role: Literal["argument", "state", "weight"]
    name: str
    value: Any = None  # None for what the caller passes.


def value_of(node: Node) -> Any:
    """The node's fake value."""
    return node.meta.get("val")


def placeholders(graph: Graph) -> list[Node]:
    """The graph's inputs, in order."""
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: Graph) -> list[Any]:
    """The graph's results, flat."""
    return list(pytree.tree_leaves(graph.output_node().args[0]))


def set_outputs(graph: Graph, values: Sequence[Any]) -> None:
    """Replaces the graph's results."""
    graph.output_node().args = (tuple(values),)


def operator_name(target: Any) -> str:
    """The name that the registry knows a call's target by."""
    if isinstance(target, OpOverload | torch._ops.OpOverloadPacket):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"python.{getattr(target, '__name__', str(target)).strip('_')}"


def arguments_of(node: Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, with defaults filled in."""
    if not isinstance(node.target, OpOverload):
        return {str(position): value for position, value in enumerate(node.args)} | dict(node.kwargs)
    return {
        parameter.name: node.args[i] if i < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
        for i, parameter in enumerate(node.target._schema.arguments)
    }


def signature(node: Node) -> str:
    """Equal for two calls that trace to the same graph."""

    def described(each: Node) -> Any:
        value = value_of(each)
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        layout = (value.device, value.stride(), value.storage_offset()) if is_dense else None
        # A trace may read the value of a small constant.
        return node.all_input_nodes.index(each), value, layout, getattr(value, "constant", None)

    return repr((node.target, map_arg((node.args, node.kwargs), described), value_of(node), node.meta.get(INSIDE)))


def is_item(node: Node) -> bool:
    """Whether the node picks one result of an operator that has several."""
    return node.target is operator.getitem and isinstance(node.args[0], Node) and isinstance(node.args[1], int)


def is_arithmetic(node: Node) -> bool:
    """Whether the node computes a number from sizes and other numbers. Such a node may be repeated anywhere."""
    if node.op != "call_function" or is_item(node) or not isinstance(value_of(node), (*SYMBOLIC, int, float)):
        return False
    return operator_name(node.target).startswith(("python.", "aten.sym_"))


def is_random(node: Node) -> bool:
    """Whether running the node advances a random number generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = arguments_of(node)
    return all(arguments.get(switch) not in (False, 0) for switch in ("train", "training", "dropout", "dropout_p"))


def has_effect(node: Node) -> bool:
    """Whether the node matters although nothing reads it."""
    if isinstance(node.target, OpOverload):
        # Every rank has to run the same collectives in the same order, whether it reads their results or not.
        is_collective = "c10d" in node.target.namespace
        return is_collective or not node.target._schema.returns or is_random(node) or has_effects(node.target)
    return node.op == "call_function" and not is_item(node) and not pytree.tree_leaves(value_of(node))


def remove_dead_nodes(graph: Graph) -> None:
    """Removes what no result or effect depends on, from a graph that does not mutate."""
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not has_effect(node):
            graph.erase_node(node)


def add_weight(graph: Graph, name: str, tensor: torch.Tensor, mode: FakeTensorMode) -> Node:
    """Adds a placeholder for a constant."""
    node = graph.placeholder(name)
    node.target = node.name
    node.meta.update({"val": mode.from_tensor(tensor, static_shapes=True), SOURCE: Source("weight", name, tensor)})
    return node


def from_module(module: GraphModule, mode: FakeTensorMode) -> Graph:
    """Copies a module's graph. Its tensor attributes become weights, after the other placeholders."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in sorted(module.graph.nodes, key=lambda node: node.op != "placeholder"):
        attribute: Any = operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else None
        if isinstance(attribute, torch.Tensor):
            copies[node] = add_weight(graph, node.name, attribute, mode)
            copies[node].meta[SOURCE] = node.meta.get(SOURCE, copies[node].meta[SOURCE])
            continue
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            is_graph = isinstance(attribute, GraphModule)
            copies[node].meta[SUBGRAPH] = from_module(attribute, mode) if is_graph else attribute
    return graph


def to_module(graph: Graph, *, bind_weights: bool = False) -> GraphModule:
    """A module that runs a copy of the graph."""
    runnable = Graph()
    attributes: dict[str, Any] = {}
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        is_weight = node.op == "placeholder" and SOURCE in node.meta and node.meta[SOURCE].role == "weight"
        if node.op == "get_attr" or (bind_weights and is_weight):
            held = node.meta[SOURCE].value if is_weight else node.meta[SUBGRAPH]
            attributes[f"_{node.name}"] = to_module(held, bind_weights=True) if isinstance(held, Graph) else held
            copies[node] = runnable.get_attr(f"_{node.name}")
        else:
            copies[node] = runnable.node_copy(node, copies.__getitem__)
            if node.op == "placeholder":
                copies[node].target = copies[node].name
    return GraphModule(attributes, runnable)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Runs operators on fake tensors, for inference, whatever the caller has switched on."""
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with torch.inference_mode(mode=False), torch.no_grad(), enable_python_dispatcher(), mode:
            yield
    finally:
        mode.allow_non_fake_inputs = allowed


def fake_call(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What a call on nodes would give. It leaves no guard and no symbol behind."""
    args, kwargs = map_arg((args, kwargs), lambda node: _fresh(value_of(node)))
    mode: Any = detect_fake_mode((args, kwargs))
    with faking(mode), mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols():
        return target(*args, **kwargs)


def natural_type(op: OpOverload, node: Node, known: dict[Any, Any]) -> Any:
    """The type of the operator's first result on the node's arguments, or None if it refuses them."""

    def kind(argument: Any) -> Any:
        value = value_of(argument) if isinstance(argument, Node) else argument
        return (value.dtype, value.dim() == 0) if isinstance(value, torch.Tensor) else repr(value)

    # A fake call takes milliseconds, and a model repeats the same few.
    call = (op, repr(map_aggregate((node.args, node.kwargs), kind)))
    if call not in known:
        try:
            known[call] = pytree.tree_leaves(fake_call(op, node.args, node.kwargs))[0].dtype
        except RuntimeError:
            known[call] = None
    return known[call]


def _fresh(value: Any) -> Any:
    """A second handle on a fake tensor: a tracer tells tensors apart by identity, and may change their shape."""
    if not isinstance(value, FakeTensor):
        return value
    handle: Any = value.detach()
    if value.item_memo is not None:  # Dynamo passes a float as a tensor, and knows its value through this.
        handle.item_memo = value.item_memo
    return handle


def trace(function: Callable[..., Any], values: Sequence[Any], mode: FakeTensorMode, *, whole: bool = True) -> Graph:
    """Records a function of fake values. With `whole`, composite operators such as `linear` stay as they are."""
    with faking(mode), preserve_node_meta():
        flat = lambda *inputs: tuple(pytree.tree_leaves(function(*inputs)))  # noqa: E731
        module = make_fx(flat, pre_dispatch=whole, _allow_non_fake_inputs=True)(*map(_fresh, values))
    return from_module(module, mode)


def replaying(graph: Graph) -> Callable[..., Any]:
    """The graph as a function which, when traced, keeps each node's place in the user's code."""
    return Interpreter(to_module(graph)).run


def retrace(function: Callable[..., Any], like: Graph, mode: FakeTensorMode) -> Graph:
    """Records a function of the inputs of another graph."""
    inputs = placeholders(like)
    graph = trace(function, [value_of(node) for node in inputs], mode)
    for old, new in zip(inputs, placeholders(graph), strict=False):
        new._rename(old.name)
        new.meta.update({key: old.meta[key] for key in (SOURCE, "val") if key in old.meta})
    return graph


def trace_call(function: Callable[..., Any], node: Node, mode: FakeTensorMode) -> Graph | None:
    """Records a function of a node's arguments, unless it declines by returning NotImplemented.

    The graph's first inputs are `node.all_input_nodes`.
    """
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        # The tracer's function mode would turn `op.decompose(x)` back into `op(x)`.
        with torch._C.DisableTorchFunction():
            result = function(*_plain(args), **_plain(kwargs))
        return () if result is NotImplemented else result

    graph = trace(call, [value_of(each) for each in inputs], mode)
    if not outputs(graph) and value_of(node) is not None:
        return None
    for inner in graph.nodes:
        inner.meta.update({key: node.meta.get(key) for key in _ORIGIN})
    return graph


def _plain(value: Any) -> Any:
    """FX's lists and dicts cannot be changed, which decompositions do."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def insert_call(before: Node, target: Callable[..., Any], *args: Any, like: Node) -> Node:
    """Adds a call whose value and place in the user's code are those of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta.update({key: like.meta.get(key) for key in ("val", *_ORIGIN)})
    return node


def inline(node: Node, body: Graph, inputs: Sequence[Any], *, keep_origins: bool = True) -> None:
    """Replaces a node by a graph, which gives one value for each of the node's results.

    Without `keep_origins` the new nodes are named after the node, and take its place in the user's code.
    """
    graph = node.graph
    prefix, origin = ("", {}) if keep_origins else (f"{node.name}_", {key: node.meta.get(key) for key in _PLACE})
    copies: dict[Node, Any] = dict(zip(placeholders(body), inputs, strict=False))
    with graph.inserting_before(node):
        for inner in body.nodes:
            if inner not in copies and inner.op != "output":
                args, kwargs = map_arg((inner.args, inner.kwargs), copies.__getitem__)
                copies[inner] = graph.create_node(inner.op, inner.target, args, kwargs, name=prefix + inner.name)
                copies[inner].meta.update(inner.meta | origin)
    results: Any = map_arg(outputs(body), copies.__getitem__)
    several = isinstance(value_of(node), list | tuple) or any(map(is_item, node.users))
    for reader in list(node.users) if several else [node]:
        if reader.users:
            replace_uses(reader, results[reader.args[1] if several else 0])
        graph.erase_node(reader)
    if several:
        graph.erase_node(node)


def replace_uses(node: Node, value: Any) -> None:
    """Makes the node's users read the value, which need not be a node."""
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: value if each is node else each)
