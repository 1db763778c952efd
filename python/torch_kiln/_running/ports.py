"""Describes what a model takes and gives, for those who have only its file."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from torch_kiln._graph.sizes import INT64_MAX, INT64_MIN, Sizes, expression_of, limits_of
from torch_kiln._names import short_name

Port = dict[str, Any]


def varying(ports: Sequence[Port]) -> list[Port]:
    """Those that are no constants."""
    return [port for port in ports if port["kind"] != "constant"]


def number_type(value: Any) -> torch.dtype | None:
    """The type of the tensor that holds a number exactly, or None for what is no number."""
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    if isinstance(value, int | torch.SymInt):
        return torch.int64
    return torch.float64 if isinstance(value, float | torch.SymFloat) else None


def port_of(name: str, value: Any, sizes: Sizes, *, is_constant: bool = False) -> Port:
    """Describes a fake value."""
    if isinstance(value, torch.Tensor):
        shape = [_dimension(size, sizes) for size in value.shape]
        return {"name": name, "kind": "tensor", "dtype": short_name(value.dtype), "shape": shape}
    dtype = number_type(value)
    if is_constant or dtype is None:
        return {"name": name, "kind": "constant"}
    port = {"name": name, "kind": "number", "dtype": short_name(dtype), "shape": []}
    return port | ({"value": _dimension(value, sizes)} if isinstance(value, torch.SymInt) else {})


def _dimension(size: Any, sizes: Sizes) -> Any:
    expression = expression_of(size).xreplace(sizes.renames)
    if expression.is_Integer:
        return int(expression)
    symbols = {each: sizes.table[str(sizes.encode(each))] for each in expression.free_symbols}
    ranges = {
        each: ValueRanges(
            -int_oo if row["min"] == INT64_MIN else row["min"], int_oo if row["max"] == INT64_MAX else row["max"]
        )
        for each, row in symbols.items()
    }
    try:
        low, high = limits_of(bound_sympy(expression, ranges))
        usual = int(expression.xreplace({each: expression_of(row["hint"]) for each, row in symbols.items()}))
    except (ArithmeticError, AssertionError, TypeError, ValueError):  # The expression divides by what may be 0.
        low, high, usual = 0, INT64_MAX, 1
    return {
        "name": sizes.describe(expression),
        "min": max(low, 0),
        "max": None if high == INT64_MAX else high,
        "usual": usual,
    }


def merged(variants: Sequence[list[Port]]) -> list[Port]:
    """The first variant's ports, with the ranges of all. A port has no shape if the variants disagree on its rank."""
    ports = []
    for position, first in enumerate(variants[0]):
        shapes = [each[position].get("shape") if position < len(each) else None for each in variants]
        if "shape" not in first:
            ports.append(first)
        elif all(shape is not None and len(shape) == len(first["shape"]) for shape in shapes):
            by_axis = enumerate(zip(*filter(None, shapes), strict=True))
            ports.append(first | {"shape": [_union(f"{first['name']}.shape[{i}]", each) for i, each in by_axis]})
        else:
            ports.append(first | {"shape": None})
    return ports


def _union(name: str, dimensions: Sequence[Any]) -> Any:
    if all(each == dimensions[0] for each in dimensions):
        return dimensions[0]
    rows = [each if isinstance(each, dict) else dict.fromkeys(("min", "max", "usual"), each) for each in dimensions]
    highs = [row["max"] for row in rows]
    return (
        {"name": name}
        | rows[0]
        | {"min": min(row["min"] for row in rows), "max": None if None in highs else max(highs)}
    )
