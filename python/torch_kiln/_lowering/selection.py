"""What the user has said about particular operators and modules, under any of their spellings."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node

from torch_kiln import _core
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._graph import graphs
from torch_kiln._graph.places import plain_path
from torch_kiln._names import qualified_name

aten = torch.ops.aten


def _addmm_as_linear(bias: Any, x: Any, weight: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    is_linear = beta == 1 and alpha == 1 and bias.dim() == 1
    return aten.linear.default(x, weight.t(), bias) if is_linear else NotImplemented


def _linear_as_addmm(x: Any, weight: Any, bias: Any = None) -> Any:
    if bias is None or weight.dim() != 2:  # noqa: PLR2004
        return NotImplemented
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    return aten.addmm.default(bias, rows, weight.t()).reshape(*x.shape[:-1], weight.shape[0])


def _bag_as(op: Any) -> Callable[..., Any]:
    # They differ only in that the last argument, padding_idx, is -1 in place of None.
    def respelled(*args: Any) -> Any:
        padding = args[8] if args[8:] else None
        padding = -1 if padding is None else padding
        if op is aten.embedding_bag:
            return op.padding_idx(*(*args, *_BAG_DEFAULTS[len(args) - 3 :])[:8], None if padding < 0 else padding)
        return op.default(*args[:8], *([padding] if args[8:] else []))

    return respelled


def _attention_as_products(q: Any, k: Any, v: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_attention_math.default(q, k, v, attn_mask, *args, **kwargs)[0]


_BAG_DEFAULTS = (False, 0, False, None, False)
_BAGS = (aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
_COMPOSITES = {
    aten.convolution: (aten.conv1d, aten.conv2d, aten.conv3d),
    aten.native_layer_norm: (aten.layer_norm,),
    aten.native_group_norm: (aten.group_norm,),
    aten._softmax: (aten.softmax,),
    aten._log_softmax: (aten.log_softmax,),
    aten.constant_pad_nd: (aten.pad,),
    aten.mm: (aten.matmul,),
    aten.bmm: (aten.matmul,),
}
# From an operator, to another spelling of it, to a function that gives that spelling. None is its decomposition.
_SPELLINGS: dict[Any, dict[Any, Callable[..., Any] | None]] = {
    aten.linear: {aten.addmm: _linear_as_addmm},
    aten.addmm: {aten.linear: _addmm_as_linear},
    aten.constant_pad_nd: {aten.pad: lambda x, amounts, value=0: aten.pad.default(x, amounts, "constant", value)},
    aten._softmax: {aten.softmax: lambda x, dim, widen: NotImplemented if widen else aten.softmax.int(x, dim)},
    **{bag: {other: _bag_as(other) for other in _BAGS if other is not bag} for bag in _BAGS},
}
for _plain, _composites in _COMPOSITES.items():
    for _composite in _composites:
        _SPELLINGS.setdefault(_composite, {})[_plain] = None


def registry_name(op: Any) -> str:
    """The name of an operator that is given as an object, as "torch.ops.aten.add.Tensor" or as "aten::add"."""
    if not isinstance(op, str):
        return graphs.operator_name(op)
    return op.removeprefix("torch.ops.").replace("::", ".")


def names_of(target: Any) -> set[str]:
    """A call answers to its overload and to its packet."""
    return {graphs.operator_name(target), graphs.operator_name(getattr(target, "overloadpacket", target))}


def functional_name(name: str) -> str:
    """By the time that nodes are chosen, `relu_` has become `relu`."""
    namespace, _, rest = name.partition(".")
    op, dot, overload = rest.partition(".")
    return f"aten.{op[:-1]}{dot}{overload}" if namespace == "aten" and op[-2:] != "__" and op[-1:] == "_" else name


class Selection:
    """Applies `torch_executed_ops` and `torch_executed_modules`, and brings nodes to their users' converters."""

    def __init__(self, settings: CompilationSettings, mode: FakeTensorMode) -> None:
        self._settings = settings
        self._mode = mode
        self._ops = {functional_name(registry_name(op)) for op in settings.torch_executed_ops}
        self._modules = {_class_name(module) for module in settings.torch_executed_modules}
        self._named = self._ops | set(_core.extended_operators())
        self._matched: set[str] = set()

    def exclusion(self, node: Node) -> str:
        """Why the settings keep the node in PyTorch, if they do."""
        if self._ops and (named := self._ops & names_of(node.target)):
            self._matched |= named
            return "it is in torch_executed_ops"
        stack = (node.meta.get("nn_module_stack") or {}).values() if self._modules else ()
        if named := self._modules & {name for path, kind in stack for name in (plain_path(path), _class_name(kind))}:
            self._matched |= named
            return f"its module {min(named)} is in torch_executed_modules"
        if self._settings.fallback_data_dependent_ops and node.meta.get("unbacked_bindings"):
            return "its sizes depend on data, and fallback_data_dependent_ops is set"
        return ""

    def respell(self, graph: Graph) -> None:
        """Rewrites each node that the user has named under another spelling."""
        if self._settings.decompose_attention:
            for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
                if body := graphs.trace_call(_attention_as_products, node, self._mode):
                    graphs.inline(node, body, node.all_input_nodes, keep_origins=False)
        for node in list(graph.nodes) if self._named else ():
            if self._named & names_of(node.target):
                continue
            for other, function in _SPELLINGS.get(getattr(node.target, "overloadpacket", None), {}).items():
                if any(name.split(".")[:2] == str(other).split(".") for name in self._named):
                    body = graphs.trace_call(function or node.target.decompose, node, self._mode)
                    if body and any(self._named & names_of(inner.target) for inner in body.nodes):
                        graphs.inline(node, body, node.all_input_nodes, keep_origins=False)
                        break


def warn_of_unmatched(selections: list[Selection]) -> None:
    """A misspelt entry would otherwise go unnoticed."""
    for setting, entries in (
        ("torch_executed_ops", selections[0]._ops),
        ("torch_executed_modules", selections[0]._modules),
    ):
        if unmatched := entries.difference(*(selection._matched for selection in selections)):
            warnings.warn(f"nothing in the model matches {', '.join(sorted(unmatched))} in {setting}", stacklevel=2)


def _class_name(module: Any) -> str:
    return module if isinstance(module, str) else qualified_name(module)
