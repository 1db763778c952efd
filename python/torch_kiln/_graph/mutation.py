"""Which tensors share memory, and the functional form of a graph that writes to them."""

import collections
import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph, Node

from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import value_of

aten = torch.ops.aten

# These may return a view although their schemas do not say so.
_UNDECLARED_VIEWS = {
    aten.atleast_1d,
    aten.atleast_2d,
    aten.atleast_3d,
    aten.broadcast_tensors,
    aten.cartesian_prod,
    aten.einsum,
    aten.meshgrid,
    aten.sum_to_size,
    aten.type_as,
}
# These update running statistics although their schemas do not say so.
_STATISTICS: dict[Any, str] = {
    aten.batch_norm: "training",
    aten.native_batch_norm: "training",
    aten.instance_norm: "use_input_stats",
}


def storage_of(value: Any) -> int | None:
    """What tensors that share memory have in common."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_dense else None


def _declares_a_view(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def _declared_base(call: Any, result: Any) -> Node | None:
    schema = call.target._schema
    alias = schema.returns[result if len(schema.returns) > 1 else 0].alias_info
    # In the schema of a list of views, such as split's, the mark is on the elements and Python sees no name.
    for parameter, argument in zip(schema.arguments, graphs.arguments_of(call).values(), strict=True) if alias else ():
        if parameter.alias_info and alias.before_set <= parameter.alias_info.before_set and isinstance(argument, Node):
            return argument
    return None


def base_of(node: Node) -> Node | None:
    """The argument whose memory the node's tensor shares, if there is one."""
    call: Any = node.args[0] if graphs.is_item(node) else node
    op = call.target
    if not isinstance(op, OpOverload) or not isinstance(value_of(node), torch.Tensor):
        return None
    if op._schema.is_mutable or not op._can_decompose():
        return _declared_base(call, 0 if call is node else node.args[1])
    tensors: dict[int | None, Node] = {storage_of(value_of(each)): each for each in reversed(call.all_input_nodes)}
    tensors.pop(None, None)
    if storage_of(value_of(node)) in tensors:
        return tensors[storage_of(value_of(node))]
    if not _declares_a_view(op) and op.overloadpacket not in _UNDECLARED_VIEWS:
        return None
    # Whether `reshape` copies depends on strides, and the fake tensors of a loaded program share nothing.
    again = graphs.fake_call(call.target, call.args, call.kwargs)
    return tensors.get(storage_of(again if call is node else again[node.args[1]]))


def view_chain(node: Node) -> list[Node]:
    """The node, its base, that one's base, and so on to the tensor that owns the memory."""
    chain = [node]
    while (base := base_of(chain[-1])) is not None:
        chain.append(base)
    return chain


def written_roots(graph: Graph) -> set[Node]:
    """The tensors that the graph writes to, directly or through a view."""
    roots: dict[Node, Node] = {}
    for write in filter(mutates, graph.nodes):
        node = write
        while node not in roots and (base := base_of(node)) is not None:
            node = base
        roots[write] = roots.get(node, node)
    return set(roots.values())


def updates_statistics(node: Node) -> bool:
    """Whether the node is a normalization in training mode."""
    switch = _STATISTICS.get(getattr(node.target, "overloadpacket", None))
    arguments = graphs.arguments_of(node) if switch else {}
    return bool(switch and arguments[switch] and arguments["running_mean"] is not None)


def mutates(node: Node) -> bool:
    """Whether the node writes to an argument."""
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable or updates_statistics(node)
    return graphs.operator_name(node.target) == "higher_order.triton_kernel_wrapper_mutation"


@functools.cache
def _functional_twin(target: Any) -> OpOverload | None:
    """The operator that returns what this one writes to its first argument."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    name = target.overloadpacket.__name__
    twin_name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    written = [bool(each.alias_info and each.alias_info.is_write) for each in target._schema.arguments]
    if twin_name == name or not hasattr(aten, twin_name) or any(written[1:]):
        return None

    def signature(op: OpOverload) -> list[Any]:
        return [(each.name, str(each.type), each.default_value) for each in op._schema.arguments]

    packet = getattr(aten, twin_name)
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((op for op in overloads if signature(op) == signature(target) and not op._schema.is_mutable), None)


def functionalize(graph: Graph, mode: FakeTensorMode) -> tuple[Graph, list[Node]]:
    """The graph without mutation, and the placeholders that it wrote to, whose new values follow its outputs."""
    if not any(map(mutates, graph.nodes)):
        return graph, []
    updates = _rename_writes(graph)
    if updates is None:
        graph, updates = _retrace(graph, mode)
    graphs.set_outputs(graph, [*graphs.outputs(graph), *updates.values()])
    return graph, list(updates)


def _rename_writes(graph: Graph) -> dict[Node, Node] | None:
    """Where no write is seen through a view, each just gives its tensor a new value. That takes no tracing."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    roots: dict[Node, Node] = {}
    # For each root, the nodes that share its memory, and whether each is the whole of it.
    sharers: dict[Node, dict[Node, bool]] = collections.defaultdict(dict)
    writes = []
    known: dict[Any, Any] = {}
    for node in graph.nodes:
        base = base_of(node)
        root = roots[node] = node if base is None else roots[base]
        if mutates(node):
            twin = _functional_twin(node.target)
            if twin is None or base is None or not _keeps_type(node, twin, known):
                return None
            group = sharers[root]
            later = [each for each in group if any(position[user] > position[node] for user in each.users)]
            must_be_whole = [*later, base] if later or root.op == "placeholder" else []
            if not all(group.get(each) for each in must_be_whole):
                return None
            writes.append((node, twin, root, later))
            sharers[root] = {node: group.get(base, False), **dict.fromkeys(later, True)}
        else:
            sharers[root][node] = base is None
    current: dict[Node, Node] = {}
    for node, twin, root, later in writes:
        node.target = twin
        for stale in [*later, current.get(root)] if later else []:
            if stale is not None:
                stale.replace_all_uses_with(node, lambda user, node=node: position[user] > position[node])  # type: ignore[misc]
        current[root] = node
    return {root: node for root, node in current.items() if root.op == "placeholder"}


def _keeps_type(node: Node, twin: OpOverload, known: dict[Any, Any]) -> bool:
    """`half.add_(single)` and `x.lt_(y)` cast their results, and `x.t_()` changes what x is."""
    is_reshaped = torch.Tag.inplace_view in node.target.tags  # type: ignore[union-attr]
    return not is_reshaped and graphs.natural_type(twin, node, known) == value_of(node).dtype


def _escapes_its_schema(node: Node) -> bool:
    """PyTorch's functionalization goes by schemas, so a view or a write that none declares has to be spelled out."""
    if node.target is aten.instance_norm.default:
        return updates_statistics(node)
    results = [node, *filter(graphs.is_item, node.users)]
    return isinstance(node.target, OpOverload) and not _declares_a_view(node.target) and any(map(base_of, results))


def _retrace(graph: Graph, mode: FakeTensorMode) -> tuple[Graph, dict[Node, Node]]:
    """PyTorch's own functionalization."""
    for node in list(graph.nodes):
        if _escapes_its_schema(node) and (body := graphs.trace_call(node.target.decompose, node, mode)):
            graphs.inline(node, body, node.all_input_nodes)
    run = graphs.replaying(graph)
    old_inputs = graphs.placeholders(graph)
    count = len(graphs.outputs(graph))
    functional = dispatch_functionalize(
        lambda *inputs: (run(*inputs), inputs), FunctionalTensorMode(pre_dispatch=True, export=True)
    )
    traced = graphs.retrace(functional, graph, mode)
    values = graphs.outputs(traced)
    graphs.set_outputs(traced, values[:count])
    updates = {}
    for old, new, final in zip(old_inputs, graphs.placeholders(traced), values[count:], strict=False):
        if isinstance(value_of(old), torch.Tensor) and final is not new:
            if str(value_of(final).shape) != str(value_of(old).shape):
                raise UnsupportedOperatorError(f"the model changes the shape of its input {old.name} in place")
            updates[new] = graphs.insert_call(traced.output_node(), aten.copy.default, new, final, like=new)
    return traced, updates
