"""PyTorch's symbolic sizes as the engine's integer expressions."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import bound_sympy

from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph.graphs import outputs, value_of

# A number, a symbol's key, or (operation, first, second).
Size = int | str | tuple[str, Any, Any]

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
_USUAL_DATA_DEPENDENT_SIZE = 64
_LARGEST_DENOMINATOR = 1 << 16

_FOLDS = {
    "Add": "+",
    "Mul": "*",
    "Min": "min",
    "Max": "max",
    "And": "min",
    "Or": "max",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Equality": "==",
    "Unequality": "!=",
    "LessThan": "<=",
    "StrictLessThan": "<",
}
_MIRRORED = {"GreaterThan": "<=", "StrictGreaterThan": "<"}
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: (a // (b + (b == 0))) * (b != 0),
    "%": lambda a, b: a % (b + (b == 0)),
    "min": lambda a, b: a + (b - a) * (b < a),
    "max": lambda a, b: a + (b - a) * (b > a),
    "==": lambda a, b: (a == b) * 1,
    "!=": lambda a, b: (a != b) * 1,
    "<=": lambda a, b: (a <= b) * 1,
    "<": lambda a, b: (a < b) * 1,
}


class _InexpressibleError(Exception):
    pass


def expression_of(value: Any) -> Any:
    """The sympy form of a number, with all that export has learnt of its symbols."""
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)


def limits_of(bounds: Any) -> tuple[int, int]:
    """One of PyTorch's ranges. It gives sizes that depend on data the bound 2^63 - 2, which promises nothing."""
    return (
        int(bounds.lower) if bounds.lower > INT64_MIN + 2 else INT64_MIN,
        int(bounds.upper) if bounds.upper < INT64_MAX - 2 else INT64_MAX,
    )


def fold(operation: str, sizes: list[Size]) -> Size:
    """Combines sizes in pairs, so that a long sum does not nest deeply."""
    half = len(sizes) // 2
    return (operation, fold(operation, sizes[:half]), fold(operation, sizes[half:])) if half else sizes[0]


def evaluate(size: Size, symbols: dict[str, Any]) -> Any:
    """The symbols' values are integers, or tensors of them."""
    if isinstance(size, tuple):
        return _OPERATIONS[size[0]](evaluate(size[1], symbols), evaluate(size[2], symbols))
    return symbols[size] if isinstance(size, str) else size


def keys_in(size: Any) -> list[str]:
    """The symbols of an encoded size, or of a list of them."""
    if isinstance(size, str):
        return [size]
    parts = size[1:] if isinstance(size, tuple) else size if isinstance(size, list) else ()
    return list(dict.fromkeys(key for part in parts for key in keys_in(part)))


class Sizes:
    """The symbols of one program. What has no integer form, such as int(sqrt(n)), becomes a symbol of its own."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self.shape_env = shape_env
        self.ranges: dict[sympy.Symbol, tuple[int, int]] = {}  # Where they differ from the shape environment's.
        self.hints: dict[sympy.Symbol, int] = {}
        self.names: dict[sympy.Symbol, str] = {}
        self.renames: dict[sympy.Symbol, sympy.Symbol] = {}  # Tracing a node again names its new sizes anew.
        self.table: dict[str, dict[str, Any]] = {}
        self.expressions: dict[str, Any] = {}
        self._encoded: dict[Any, Size] = {}

    def name_inputs(self, inputs: list[Node]) -> None:
        """Calls each symbol after the first input that shows it, for the sake of errors."""
        for node in inputs:
            value = value_of(node)
            if isinstance(value, torch.Tensor):
                for axis, size in enumerate(value.shape):
                    self.names.setdefault(expression_of(size), f"{node.name}.shape[{axis}]")
            elif isinstance(value, torch.SymInt):
                self.names.setdefault(expression_of(value), node.name)

    def keep_symbols(self, node: Node, body: Graph) -> None:
        """Makes a graph that stands in for a node call its sizes from data what later nodes call them."""
        taken = free_unbacked_symbols([value_of(each) for each in node.all_input_nodes if value_of(each) is not None])
        results = [value_of(result) if isinstance(result, Node) else result for result in outputs(body)]
        for old, new in zip(pytree.tree_leaves(value_of(node)), results, strict=False):
            for before, after in zip(getattr(old, "shape", [old]), getattr(new, "shape", [new]), strict=False):
                symbol = expression_of(after) if isinstance(after, torch.SymInt) else sympy.Integer(0)
                if (
                    symbol.is_Symbol
                    and free_unbacked_symbols(symbol)
                    and symbol not in taken
                    and hasattr(before, "node")
                ):
                    original = before.node._expr.xreplace(self.renames)
                    self.renames = {key: value.xreplace({symbol: original}) for key, value in self.renames.items()}
                    self.renames[symbol] = original

    @contextlib.contextmanager
    def refusing_guards(self) -> Iterator[None]:
        """Raises where PyTorch would add a guard, before it has learnt anything from it."""

        def refuse(expression: Any, _value: Any) -> None:
            if not self.shape_env._suppress_guards_tls():
                raise UnsupportedOperatorError(f"it depends on {self.describe(expression)}")

        with (
            mock.patch.object(self.shape_env, "_check_frozen", refuse),
            mock.patch.object(self.shape_env.log, "disabled", new=True),
        ):
            yield

    def range_of(self, expression: Any) -> tuple[int, int]:
        """The least and the greatest value."""
        if expression in self.ranges:
            return self.ranges[expression]
        return limits_of(bound_sympy(expression, self.shape_env.var_to_range))

    def describe(self, expression: Any) -> str:
        """The expression in the names of the inputs."""
        names = {each: sympy.Symbol(self.names.get(each, each.name), integer=True) for each in expression.free_symbols}
        return str(expression.xreplace(names))

    def is_opaque(self, key: str) -> bool:
        """Whether the symbol stands for an expression that has no integer form."""
        return not self.expressions[key].is_Symbol

    def encode(self, value: Any) -> Size:
        """An integer or boolean, in PyTorch's or sympy's form."""
        if isinstance(value, int):
            return int(value)
        expression = expression_of(value).xreplace(self.renames)
        if expression not in self._encoded:
            try:
                self._encoded[expression] = self._translate(expression)
            except _InexpressibleError:
                key = self._declare(expression)
                self._encoded[expression] = key if isinstance(expression, sympy.Expr) else ("==", key, 1)
        return self._encoded[expression]

    def new_symbol(self, name: str) -> str:
        """A size that depends on data, and that export has no symbol for."""
        return self._declare(sympy.Symbol(name, integer=True))

    def _declare(self, expression: Any) -> str:
        known = self.shape_env.backed_var_to_val
        is_number = isinstance(expression, sympy.Expr)
        low, high = self.range_of(expression) if is_number else (0, 1)
        if expression.is_Symbol and expression in known:
            hint = self.hints.get(expression, known[expression])
        else:
            # Export's range is a claim that is checked at run time, so the engine may rely on no more than the sign.
            low, high = (0 if low >= 0 else INT64_MIN), (INT64_MAX if is_number else 1)
            usual = expression.xreplace(known)
            hint = usual if usual.is_Integer else _USUAL_DATA_DEPENDENT_SIZE
        key = str(expression)
        self.table[key] = {"name": self.names.get(expression, key), "min": low, "max": high, "hint": int(hint)}
        self.expressions[key] = expression
        return key

    def _translate(self, expression: Any) -> Size:
        kind, operands = type(expression).__name__, expression.args
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return min(max(int(expression if expression.is_Integer else bool(expression)), INT64_MIN), INT64_MAX)
        if expression.is_Symbol and expression.is_integer:
            return self._declare(expression)
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt", "floor", "ceiling"):
            return self._rounded(kind, operands[0])
        if kind == "Piecewise":
            cases = [(self.encode(value), self.encode(condition)) for value, condition in reversed(operands)]
            return functools.reduce(lambda rest, case: _choose(case[1], case[0], rest), cases[1:], cases[0][0])
        return self._combine(kind, self._integers(operands, compared=expression.is_Relational))

    def _integers(self, operands: Any, *, compared: bool) -> list[Size]:
        """Quotients of sizes, such as aspect ratios, compare as their cross products do."""
        if all(_is_integral(operand) for operand in operands if isinstance(operand, sympy.Expr)):
            return [self.encode(operand) for operand in operands]
        if not compared:
            raise _InexpressibleError
        (a, b), (c, d) = map(self._fraction, operands)
        return [("*", a, d), ("*", c, b)]

    def _fraction(self, real: Any) -> tuple[Size, Size]:
        """Only for what is rounded once, since that keeps the order. The denominator is not negative."""
        if real.is_Number and real.is_finite:
            ratio = Fraction(float(real)).limit_denominator(_LARGEST_DENOMINATOR)
            if float(ratio) == float(real):
                return ratio.as_integer_ratio()
        if type(real).__name__ not in ("IntTrueDiv", "ToFloat") or self.range_of(real.args[-1])[0] < 0:
            raise _InexpressibleError
        return self._quotient(real)

    def _combine(self, kind: str, parts: list[Size]) -> Size:  # noqa: PLR0911
        if kind in _FOLDS:
            return fold(_FOLDS[kind], parts)
        if kind in _MIRRORED:
            return (_MIRRORED[kind], parts[1], parts[0])
        match kind, parts:
            case "Not", [condition]:
                return ("==", condition, 0)
            case "Identity", [size]:
                return size
            case "Abs", [size]:
                return ("max", size, _negated(size))
            case "Where", [condition, if_true, if_false]:
                return _choose(condition, if_true, if_false)
            case "Pow" | "PowByNatural", [base, int(exponent)] if 0 < exponent < 64:  # noqa: PLR2004
                return self._combine("Mul", [base] * exponent)
        raise _InexpressibleError

    def _rounded(self, kind: str, real: Any) -> Size:
        numerator, denominator = self._quotient(real)
        floor = ("//", numerator, denominator)
        ceiling = _negated(("//", _negated(numerator), denominator))
        if kind == "TruncToInt":
            return _choose(("==", ("<", numerator, 0), ("<", denominator, 0)), floor, ceiling)
        return floor if kind in ("FloorToInt", "floor") else ceiling

    def _quotient(self, real: Any) -> tuple[Size, Size]:
        """Two integers whose quotient rounds to the same integers as the float does."""
        factor, rest = real.as_coeff_Mul()
        kind = type(rest).__name__
        if kind == "ToFloat" or _is_integral(rest):
            ratio = _ratio(factor)
            return ("*", self.encode(rest.args[0] if kind == "ToFloat" else rest), ratio.numerator), ratio.denominator
        if factor == 1 and kind == "IntTrueDiv":
            return self.encode(rest.args[0]), self.encode(rest.args[1])
        if factor == 1 and kind == "FloatTrueDiv" and rest.args[1].is_Number and float(rest.args[1]).is_integer():
            numerator, denominator = self._quotient(rest.args[0])
            if denominator == 1:
                return numerator, int(rest.args[1])
        raise _InexpressibleError


def _is_integral(expression: Any) -> bool:
    return bool(expression.is_integer) and not expression.is_Float


def _ratio(factor: Any) -> Fraction:
    """The fraction that a float stands for, if the product with any size rounds as if it were that fraction."""
    exact = Fraction(factor.p, factor.q) if factor.is_Rational else Fraction(float(factor))
    ratio = exact.limit_denominator(_LARGEST_DENOMINATOR)
    if abs(exact - ratio) > abs(ratio) / 2**54:
        raise _InexpressibleError
    return ratio


def _negated(size: Size) -> Size:
    return ("*", size, -1)


def _choose(condition: Size, if_true: Size, if_false: Size) -> Size:
    return ("+", ("*", condition, if_true), ("*", ("==", condition, 0), if_false))
