"""Export's guards, which a program keeps as lines of Python. They are parsed here, and never run."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph.sizes import expression_of

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "float": torch.sym_float,
    "int": torch.sym_int,
    "sqrt": torch.sym_sqrt,
    "abs": abs,
    "round": round,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
}


def read_guards(program: ExportedProgram, names: list[str], arguments: list[Any]) -> list[Any]:
    """The guards in sympy's form. `arguments` holds the fake value of each named argument."""
    lines = getattr(program, "_guards_code", [])
    inputs = {ast.dump(ast.parse(path, mode="eval").body): value for path, value in _paths(names, arguments) if lines}
    guards = []
    for line in lines:
        try:
            guards.append(expression_of(_evaluate(ast.parse(line, mode="eval").body, inputs)))
        except (LookupError, SyntaxError, TypeError) as error:
            raise UnsupportedOperatorError(f"Kiln cannot read the program's guard {line}") from error
    return guards


def _paths(names: list[str], arguments: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each way in which a guard may spell each input."""
    for position, leaf in enumerate(pytree.tree_leaves(arguments)):
        yield f"L['flat_args'][{position}]", leaf
    for position, (name, argument) in enumerate(zip(names, arguments, strict=True)):
        # Export calls the second of `*rest` rest_1.
        group, _, index = name.rpartition("_")
        roots = [f"L['args'][{position}]", f"L['kwargs'][{name!r}]", f"L[{name!r}]"]
        for root in [*roots, f"L[{group!r}][{int(index)}]"] if index.isdecimal() else roots:
            yield from ((root + pytree.keystr(path), leaf) for path, leaf in pytree.tree_leaves_with_path(argument))


def _evaluate(node: ast.expr, inputs: dict[str, Any]) -> Any:  # noqa: PLR0911
    def apply(operation: ast.AST, *operands: ast.expr) -> Any:
        values = [_evaluate(operand, inputs) for operand in operands]
        function = _OPERATORS[type(operation)]
        return function(*values) if len(values) == 1 else functools.reduce(function, values)

    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(operation, operand):
            return apply(operation, operand)
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            return apply(operation, left, right)
        case ast.BoolOp(operation, operands):
            return apply(operation, *operands)
        case ast.IfExp(test, body, orelse):
            return torch.sym_ite(*(_evaluate(part, inputs) for part in (test, body, orelse)))
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size" | "stride" as method)), ast.Constant(axis)):
            return getattr(_evaluate(tensor, inputs), method)()[axis]
        case ast.Call(ast.Attribute(tensor, "storage_offset")):
            return _evaluate(tensor, inputs).storage_offset()
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return _FUNCTIONS[name.lstrip("_").removeprefix("sym_")](*(_evaluate(each, inputs) for each in operands))
    return inputs[ast.dump(node)]
