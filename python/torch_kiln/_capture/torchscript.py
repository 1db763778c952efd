"""A scripted or traced module as one that export can trace with symbolic sizes.

PyTorch's converter gives an FX graph, and then exports it in a way that freezes sizes: TorchScript's arithmetic takes
no symbolic integers, and a trace keeps sizes in tensors. So we stop at the graph, and run those parts in Python.
"""

import contextlib
import copy
import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from torch_kiln._config.enums import torch_dtype
from torch_kiln._config.input import Input
from torch_kiln._errors import InputError, UnsupportedOperatorError, first_line

aten = torch.ops.aten

_PLAIN_NAMES = ("add", "sub", "mul", "floordiv", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge")
# TorchScript's operators on numbers and lists.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _PLAIN_NAMES},
    "div": operator.truediv,
    "remainder": operator.mod,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    "Float": torch.sym_float,
    "Int": torch.sym_int,
    "len": len,
    "list": list,
    "slice": lambda items, start, end, step: items[start:end:step],
}
# What a trace does to the sizes that it keeps in tensors.
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    aten.scalar_tensor: lambda size, **_: size,
    aten._to_copy: lambda size, dtype: None if dtype.is_floating_point else size,
    aten.add: lambda a, b, alpha=1: a + alpha * b,
    aten.sub: lambda a, b, alpha=1: a - alpha * b,
    aten.rsub: lambda a, b, alpha=1: b - alpha * a,
    aten.mul: operator.mul,
    aten.neg: operator.neg,
    aten.floor_divide: operator.floordiv,
    aten.remainder: operator.mod,
    aten.div: lambda a, b, rounding_mode=None: (
        a // b if rounding_mode == "floor" or (rounding_mode and a >= 0 and b > 0) else None
    ),
}
_CONTROL_FLOW = {"prim::Loop": "a loop whose length is not a constant", "prim::If": "this branch"}
_MOST_FOLDING_ROUNDS = 6
_ENDLESS = 2**63 - 1
_CONSTANT = "kiln_constant"


class _Captured(Exception):
    """Ends PyTorch's conversion once it has the graph."""


def in_precision_of_inputs(model: Any, inputs: Any, allowed: Collection[torch.dtype]) -> Any:
    """Torch-TensorRT lets TorchScript with float32 weights take halves. That runs as a copy in the inputs' type."""
    leaves = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor | Input)]
    floats = {kind for leaf in leaves if (kind := torch_dtype(leaf.dtype)).is_floating_point}
    if (
        not isinstance(model, torch.jit.ScriptModule)
        or len(floats) != 1
        or not floats <= set(allowed) - {torch.float32}
    ):
        return model
    has_float32_weights = {each.dtype for each in model.parameters()} == {torch.float32}
    return copy.deepcopy(model).to(floats.pop()) if has_float32_weights else model


def from_torchscript(script: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.nn.Module:
    """Converts at these examples, which fix ranks, types and devices alone."""
    from torch._export.converter import TS2EPConverter

    class Converter(TS2EPConverter):
        def retrace_as_exported_program(self, gm: GraphModule, name_to_constant: dict[str, Any]) -> None:  # noqa: ARG002
            raise _Captured(gm)

    is_module = isinstance(script, torch.jit.ScriptModule)
    schema = script.forward.schema if is_module else script.schema
    bind = _binder(schema.arguments[is_module:])
    examples = bind(args, kwargs)
    with warnings.catch_warnings(action="ignore"):
        converter = None
        try:
            converter = Converter(*_with_constants(script, examples))
            _refuse_misreadings(converter.ts_graph)
            converter.convert()
        except _Captured as captured:
            return _Converted(captured.args[0], bind, schema.returns[0].type)
        except UnsupportedOperatorError:
            raise
        except (RuntimeError, AssertionError, ValueError, KeyError, AttributeError) as error:
            raise UnsupportedOperatorError(_refusal(error, converter and converter.ts_graph)) from error
    raise AssertionError("PyTorch's converter made no graph")


@contextlib.contextmanager
def naming_scripted_parts(module: torch.nn.Module) -> Iterator[None]:
    """Export cannot call a scripted submodule, and blames the number of its arguments."""
    try:
        yield
    except TypeError as error:
        scripted = [name for name, each in module.named_modules() if isinstance(each, torch.jit.RecursiveScriptModule)]  # type: ignore[attr-defined]
        if not scripted or "positional argument" not in str(error):
            raise
        raise UnsupportedOperatorError(
            f"PyTorch cannot export the scripted submodule {scripted[0]!r} inside a plain module: script the whole "
            "model, or none of it"
        ) from error


def _binder(parameters: list[Any]) -> Callable[[Sequence[Any], dict[str, Any]], tuple[Any, ...]]:
    """The converted graph takes all arguments by position."""

    def bind(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest = parameters[len(args) :]
        missing = [each.name for each in rest if each.name not in kwargs and not each.has_default_value()]
        if missing or len(args) > len(parameters) or kwargs.keys() - {each.name for each in rest}:
            names = ", ".join(each.name for each in parameters)
            raise InputError(f"the module takes ({names}), and got {len(args)} by position and {list(kwargs)} by name")
        return (*args, *(kwargs.get(each.name, each.default_value) for each in rest))

    return bind


def _with_constants(script: Any, examples: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The converter takes tensors alone. This copy has the other arguments built in, and a dummy in their place."""
    if isinstance(script, torch.jit.ScriptModule):
        script = torch.jit._recursive.wrap_cpp_module(torch._C._freeze_module(script._c, preserveParameters=True))
    else:
        script = torch._C._create_function_from_graph(script.name, script.inlined_graph)
    graph = script.graph
    taken: list[Any] = []
    for value, example in zip(list(graph.inputs())[::-1], examples[::-1], strict=False):
        is_constant = not any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(example))
        taken.insert(0, torch.empty(0) if is_constant else example)
        if is_constant:
            with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
                value.replaceAllUsesWith(graph.insertConstant(example))
            value.setType(torch.TensorType.get())
        elif isinstance(example, torch.Tensor):
            value.setType(torch.TensorType.get().with_sizes([None] * example.dim()))  # type: ignore[list-item]
    _fold(graph)
    return script, tuple(taken)


def _fold(graph: Any) -> None:
    """Settles what constants and ranks decide, such as the loops and lists in `interpolate`. It knows no size."""
    passes: Any = torch._C
    passes._jit_erase_non_input_shape_information(graph)
    for _ in range(_MOST_FOLDING_ROUNDS):
        before = sum(len(graph.findAllNodes(kind)) for kind in _CONTROL_FLOW)
        if before:
            passes._jit_pass_propagate_shapes_on_graph(graph)
            passes._jit_pass_constant_loop_unrolling(graph)
            passes._jit_pass_remove_mutation(graph)
            passes._jit_pass_peephole_list_idioms(graph, True)
        passes._jit_pass_peephole(graph, not before)
        passes._jit_pass_constant_propagation(graph)
        passes._jit_pass_dce(graph)
        if not before:
            break


def _refuse_misreadings(graph: Any) -> None:
    """The converter would unroll a `while` for ever, and would forget a number that the module keeps between calls."""
    loops = [node for node in graph.findAllNodes("prim::Loop") if node.inputsAt(0).toIValue() in (None, _ENDLESS)]
    writes = [node for node in graph.findAllNodes("prim::SetAttr") if node.inputsAt(1).type().kind() != "TensorType"]
    for node in (*loops, *writes):
        raise UnsupportedOperatorError(_cannot_take(node))


def _cannot_take(node: Any) -> str:
    place = re.search(r'File "(.*)", line (\d+)', node.sourceRange())
    what = _CONTROL_FLOW.get(node.kind(), "this step")
    return (
        f"PyTorch's conversion from TorchScript cannot take {what} ({node.kind()}"
        f"{f' at {place[1]}:{place[2]}' if place else ''}). Compile the module itself, or trace it."
    )


def _refusal(error: BaseException, graph: Any) -> str:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    kinds = [found[1] for each in chain if (found := re.search(r"failed for node (\S+)", str(each)))]
    nodes = graph.findAllNodes(kinds[-1]) if kinds else []
    cause = first_line(chain[-1])
    return f"{_cannot_take(nodes[0])} {cause}".strip() if nodes else f"PyTorch cannot convert the module: {cause}"


class _Converted(torch.nn.Module):
    def __init__(self, graph: GraphModule, bind: Callable[..., tuple[Any, ...]], result_type: Any) -> None:
        super().__init__()
        for node in graph.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(graph)
            if node.target.startswith("lifted_tensor_") and value.dim() == 0 and value.dtype == torch.int64:
                node.meta[_CONSTANT] = int(value)
        # The weights keep their names.
        self._modules, self._parameters, self._buffers = graph._modules, graph._parameters, graph._buffers
        self._graph = graph.graph
        vars(self).update({name: value for name, value in vars(graph).items() if name not in vars(self)})
        self._bind = bind
        self._result_type = result_type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        interpreter = _SymbolicInterpreter(self, graph=self._graph)
        return _typed(interpreter.run(*self._bind(args, kwargs), enable_io_processing=False), self._result_type)


def _typed(value: Any, kind: Any) -> Any:
    """The converter makes lists of tuples, and integers of booleans."""
    match kind.kind():
        case "TupleType":
            return tuple(_typed(*each) for each in zip(value, kind.elements(), strict=True))
        case "ListType":
            return [_typed(each, kind.getElementType()) for each in value]
        case "DictType":
            return {key: _typed(each, kind.getValueType()) for key, each in value.items()}
    return bool(value) if kind.kind() == "BoolType" and isinstance(value, int) else value


class _SymbolicInterpreter(Interpreter):
    def __init__(self, module: torch.nn.Module, graph: torch.fx.Graph | None = None) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self._sizes: dict[Node, Any] = {}  # The integer in each tensor that holds a size.

    def run_node(self, n: Node) -> Any:
        if n.target is aten._local_scalar_dense.default and n.args[0] in self._sizes:
            return self._sizes[n.args[0]]  # type: ignore[index]
        value = super().run_node(n)
        if (size := self._size_in(n, value)) is not None:
            self._sizes[n] = size
        return value

    def _size_in(self, node: Node, value: Any) -> Any:
        if isinstance(value, int | torch.SymInt):
            return value
        compute = _ON_SIZES.get(getattr(node.target, "overloadpacket", node.target))
        if compute is None or getattr(value, "dtype", None) not in (torch.int32, torch.int64):
            return node.meta.get(_CONSTANT)
        if not all(each in self._sizes for each in node.all_input_nodes):
            return None
        args, kwargs = map_arg((node.args, node.kwargs), self._sizes.__getitem__)
        return compute(*args, **kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.cond:
            return _branch(*args)
        name = target._schema.name.partition("::")[2] if isinstance(target, torch._ops.OpOverload) else ""
        if name == "len" and isinstance(args[0], torch.Tensor):
            return args[0].shape[0]
        if name in _ON_NUMBERS and not any(isinstance(each, torch.Tensor) for each in args):
            is_fold = name in ("min", "max") and len(args) == 1
            return {"min": min, "max": max}[name](args[0]) if is_fold else _ON_NUMBERS[name](*args)
        return target(*args, **kwargs)


def _branch(condition: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]) -> Any:
    """A branch on sizes is taken now, and leaves a guard. One on data stays a branch, which takes no plain numbers."""
    if not isinstance(condition, torch.Tensor):
        return _SymbolicInterpreter(then if condition else otherwise).run(*operands)
    leaves, structure = pytree.tree_flatten(list(operands))
    passed = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | torch.SymInt)]

    def side(body: GraphModule) -> Callable[..., Any]:
        def run(*values: Any) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(passed, values, strict=True))
            return tuple(pytree.tree_leaves(_SymbolicInterpreter(body).run(*structure.unflatten(given.values()))))

        return run

    results = torch.ops.higher_order.cond(condition, side(then), side(otherwise), tuple(leaves[i] for i in passed))
    return results[0] if len(results) == 1 else results
