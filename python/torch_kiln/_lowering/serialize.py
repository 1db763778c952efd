"""Writes a graph as the JSON that src/aten/import.cpp reads."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, SUBGRAPH, SYMBOLIC, value_of
from torch_kiln._graph.places import module_path, source_line
from torch_kiln._graph.sizes import INT64_MAX, INT64_MIN, Size, Sizes, expression_of, keys_in
from torch_kiln._names import short_name

# A node's position in the serialized graph, and one of its results.
Ref = tuple[int, int]

_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
# A schema gives the default of an enumeration as a number.
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": {4: torch.int64, 6: torch.float32},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "Layout": {0: torch.strided},
}


class _RefusalError(Exception):
    """No engine can take the node."""


class Serializer:
    """One graph in the engine's form. Picking a result, and arithmetic on sizes, leave no nodes in it."""

    def __init__(
        self, graph: Graph, sizes: Sizes, exclusion: Callable[[Node], str], known: set[str] | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self.refs: dict[Node, Ref] = {}
        self.known = set(known or ())  # The symbols that have a value so far.
        self._sizes = sizes
        self._exclusion = exclusion
        self._is_subgraph = known is not None
        self._reads: dict[Node, list[int]] = {}  # For a node that was left out, the nodes that it reads.
        self._last_effect: list[int] = []
        self._written: list[dict[str, Any]] = []
        for node in graph.nodes:
            self._add(node)
        self._graph = {
            "nodes": self._written,
            "inputs": [self.refs[node][0] for node in graphs.placeholders(graph)],
            "outputs": [self._output(value) for value in graphs.outputs(graph)],
        }

    def json(self, guards: Iterable[Size] = ()) -> str:
        """The whole program."""
        sources = [node.meta.get(SOURCE) for node in self.nodes if node.op == "placeholder"]
        document = {
            "graph": self._graph,
            "roles": [source.role if source else "argument" for source in sources],
            "requirements": [(guard, "the model was traced under this guard") for guard in guards],
            "symbols": self._sizes.table,
        }
        return json.dumps(document)

    def _add(self, node: Node) -> None:
        reads = [i for each in node.all_input_nodes for i in self._reads.get(each, [])]
        parent: Any = node.args[0] if graphs.is_item(node) else None
        if parent is not None and not graphs.is_item(parent):
            self.refs[node] = (self.refs[parent][0], int(node.args[1]) % len(self._values(parent)))  # type: ignore[arg-type]
        elif node.op in ("placeholder", "call_function") and not self._folds(node):
            self.refs[node] = (len(self.nodes), 0)
            self.nodes.append(node)
            self._written.append(self._node(node, reads))
            reads = [] if node.op == "placeholder" else [self.refs[node][0]]
        self._reads[node] = list(dict.fromkeys(reads))

    def _folds(self, node: Node) -> bool:
        value = value_of(node)
        if not graphs.is_arithmetic(node):
            return False
        if isinstance(value, torch.SymFloat | float):
            return bool(expression_of(value).is_number)
        return self.known.issuperset(keys_in(self._sizes.encode(value)))

    def _values(self, node: Node) -> list[Any]:
        value = value_of(node)
        if isinstance(value, list | tuple):
            return list(value)
        items: dict[Any, Any] = {user.args[1]: value_of(user) for user in node.users if graphs.is_item(user)}
        if items:
            return [items.get(i) for i in range(max(items) + 1)]
        return [] if value is None and node.op != "placeholder" else [value]

    def _node(self, node: Node, reads: list[int]) -> dict[str, Any]:
        values = self._values(node)
        picked = {user.args[1] for user in node.users if graphs.is_item(user) and user.users}
        whole = any(not graphs.is_item(user) for user in node.users)
        written: dict[str, Any] = {
            "op": "placeholder" if node.op == "placeholder" else graphs.operator_name(node.target),
            "name": node.name,
            "module": module_path(node),
            "source": source_line(node),
            "key": id(node),
            "after": reads,
            "used": [whole or i in picked or i - len(values) in picked for i in range(len(values))],
            "argument_names": [],
            "arguments": [],
            "results": [],
            "new_sizes": [],
            "requirements": [],
            "refusal": self._exclusion(node) if node.op == "call_function" else "",
        }
        if graphs.has_effect(node) and not written["op"].startswith("aten._assert"):
            written["after"], self._last_effect = reads + self._last_effect, [self.refs[node][0]]
        try:
            arguments = self._arguments(node) if node.op == "call_function" else {}
            written.update(argument_names=list(arguments), arguments=list(arguments.values()))
        except _RefusalError as refusal:
            written["refusal"] = str(refusal)
        for value, used in zip(values, written["used"], strict=True):
            # Beside its tensors, an operator may give sizes and a random state for its backward pass.
            is_spare = not used and len(values) > 1 and not fits_an_engine(value)
            try:
                written["results"].append(None if is_spare else self._result(node, value, written))
            except _RefusalError as refusal:
                written["results"].append(None)
                written["refusal"] = str(refusal)
        return written

    def _result(self, node: Node, value: Any, written: dict[str, Any]) -> Any:
        if isinstance(value, torch.Tensor):
            shape = [self._result_size(node, size, written) for size in value.shape]
            if fits_an_engine(value):
                return self._tensor(value, shape)
            # An engine may still read its sizes.
            written["refusal"] = _objection_to(value)
            return {"dtype": "bool", "shape": shape, "strides": [0] * len(shape), "offset": 0}
        if isinstance(value, torch.SymFloat) or (isinstance(value, float) and node.op != "placeholder"):
            return {"dtype": "float64", "shape": [], "strides": [], "offset": 0}
        if isinstance(value, SYMBOLIC) or (isinstance(value, int) and node.op != "placeholder"):
            is_boolean = isinstance(value, torch.SymBool | bool)
            size = self._result_size(node, value, written)
            if node.op != "placeholder" and not written["new_sizes"]:
                # Export has assumed a value for what the node reads from a tensor. It is read, and checked.
                read = self._sizes.new_symbol(f"{node.name}_{len(self.known)}")
                self.known.add(read)
                written["new_sizes"].append(read)
                written["requirements"].append((("==", read, size), "export assumed this of the data"))
                size = ("==", read, 1) if is_boolean else read
            return {"bool" if is_boolean else "int": size}
        if value is not None and node.op != "placeholder":
            raise _RefusalError(f"it gives a {type(value).__name__}")
        return None

    def _result_size(self, node: Node, value: Any, written: dict[str, Any]) -> Size:
        """Notes the symbols that first appear here, and what export went on to assume of them."""
        sizes = self._sizes
        size = sizes.encode(value)
        if node.op == "placeholder" and not self._is_subgraph:
            self.known.update(keys_in(size))
        if not isinstance(value, SYMBOLIC):
            return size
        original = sizes.encode(value.node._expr)
        fresh = [key for key in keys_in(original) if key not in self.known]
        if any(sizes.expressions[key] in sizes.shape_env.unbacked_renamings for key in fresh) or any(
            not sizes.is_opaque(key) and sizes.expressions[key] in sizes.shape_env.backed_var_to_val for key in fresh
        ):
            original, fresh = size, [key for key in keys_in(size) if key not in self.known]
        if not fresh:
            return size
        self.known.update(fresh)
        written["new_sizes"] += fresh
        conditions: list[Size] = [("==", original, size)] if self.known.issuperset(keys_in(size)) else []
        for key in fresh:
            if not sizes.is_opaque(key):
                low, high = sizes.range_of(sizes.expressions[key])
                conditions += [("<=", low, key), ("<=", key, high)]
            elif not graphs.is_arithmetic(node):
                written["refusal"] = f"its size {key} is no integer expression"
        written["requirements"] += [(condition, "export assumed this of the data") for condition in conditions]
        return original

    def _tensor(self, value: torch.Tensor, shape: list[Size]) -> dict[str, Any]:
        *strides, offset = [self._sizes.encode(size) for size in (*value.stride(), value.storage_offset())]
        if not self.known.issuperset(keys_in([*strides, offset])):
            strides, offset = [1] * len(shape), 0
            for axis in reversed(range(len(shape) - 1)):
                strides[axis] = ("*", strides[axis + 1], shape[axis + 1])
        return {"dtype": short_name(value.dtype), "shape": shape, "strides": strides, "offset": offset}

    def _arguments(self, node: Node) -> dict[str, Any]:
        arguments = graphs.arguments_of(node)
        if isinstance(node.target, OpOverload):
            for parameter in node.target._schema.arguments:
                arguments[parameter.name] = _as_declared(parameter, arguments[parameter.name])
        return {name: self._argument(value) for name, value in arguments.items()}

    def _output(self, value: Any) -> Any:
        try:
            return self._argument(value)
        except _RefusalError:
            return None

    def _argument(self, argument: Any) -> Any:  # noqa: PLR0911
        value = argument
        if isinstance(argument, Node):
            value = argument.meta.get(SUBGRAPH, value_of(argument))
            if isinstance(value, torch.Tensor):
                if not fits_an_engine(value):
                    raise _RefusalError(_objection_to(value))
                return {"tensor": self.refs[argument]}
            if travels_as_tensor(argument):
                return {"float_of": self.refs[argument]}
            if isinstance(value, torch.SymFloat):
                value = float(expression_of(value))
        match value:
            case None:
                return None
            case list() | tuple():
                return [self._argument(item) for item in value]
            case bool() | torch.SymBool():
                return {"bool": self._known_size(value)}
            case int() | torch.SymInt():
                return {"int": self._known_size(value)}
            case float():
                return {"float": repr(float(value))}
            case torch.dtype() if short_name(value) in _DTYPES:
                return {"dtype": short_name(value)}
            case str() | torch.device() | torch.layout() | torch.memory_format():
                return {"string": value if isinstance(value, str) else short_name(value)}
            case Graph():
                return {"graph": self._subgraph(value)}
        raise _RefusalError(f"an engine cannot take its argument {value!r}")

    def _known_size(self, value: Any) -> Size:
        size = self._sizes.encode(value)
        if not self.known.issuperset(keys_in(size)) or (isinstance(size, int) and not INT64_MIN <= size <= INT64_MAX):
            raise _RefusalError(f"an engine cannot compute its argument {sympy.sympify(expression_of(value))}")
        return size

    def _subgraph(self, graph: Graph) -> dict[str, Any]:
        if any(SOURCE in node.meta for node in graphs.placeholders(graph)):
            raise _RefusalError("a subgraph holds a constant tensor")
        return Serializer(graph, self._sizes, self._exclusion, self.known)._graph


def travels_as_tensor(node: Node) -> bool:
    """A float does, unless it is the same in every call."""
    value = value_of(node)
    return isinstance(value, torch.Tensor) or (isinstance(value, torch.SymFloat) and not expression_of(value).is_number)


def fits_an_engine(value: Any) -> bool:
    """Whether the value is a tensor of a type and layout that engines have."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and short_name(value.dtype) in _DTYPES


def _objection_to(value: torch.Tensor) -> str:
    return f"engines have no {short_name(value.dtype if value.layout == torch.strided else value.layout)} tensors"


def _as_declared(parameter: Any, value: Any) -> Any:
    """Applies the conversions that PyTorch's own argument parser makes."""
    declared = str(parameter.real_type).removeprefix("Optional[").rstrip("]")
    if parameter.N and value is not None and not isinstance(value, list | tuple):
        value = [value] * parameter.N
    if declared == "List[float" and value is not None:
        return [float(item) if isinstance(item, int) else item for item in value]
    if type(value) is int:
        return float(value) if declared == "float" else _ENUMERATIONS.get(declared, {}).get(value, value)
    return value
