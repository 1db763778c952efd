"""The operators that multiply matrices, which are those that gain from a narrower type."""

import math
from typing import Any

from torch.fx import Node

from torch_kiln._graph.graphs import arguments_of, operator_name, value_of
from torch_kiln._graph.sizes import expression_of

# For each, the position of an operand whose last dimension is summed over.
_MATRIX_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_CONVOLUTIONS = {"convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}


def aten_name(node: Node) -> str:
    """`add` for aten.add.Tensor, and nothing for what is no call of an ATen operator."""
    namespace, _, rest = operator_name(node.target).partition(".")
    return rest.partition(".")[0] if node.op == "call_function" and namespace == "aten" else ""


def _is_attention(node: Node) -> bool:
    return aten_name(node).lstrip("_").startswith("scaled_dot_product_")


def is_product(node: Node) -> bool:
    """Convolutions and attention count too."""
    name = aten_name(node)
    is_listed = name in _MATRIX_PRODUCTS or name in _CONVOLUTIONS or name == "einsum"
    return (is_listed and "out_dtype" not in arguments_of(node)) or _is_attention(node)


def factors_of(node: Node) -> list[Node]:
    """The operands of a product that must have its type. Attention's mask need not."""
    operands = list(arguments_of(node).values())[:3] if _is_attention(node) else node.all_input_nodes
    return [each for each in dict.fromkeys(operands) if hasattr(value_of(each), "dtype")]


def depth_of(node: Node) -> Any:
    """How many terms each of a product's sums has, in sympy's form."""
    name, arguments = aten_name(node), list(arguments_of(node).values())
    if name in _MATRIX_PRODUCTS:
        sizes = value_of(arguments[_MATRIX_PRODUCTS[name]]).shape[-1:]
    elif name in _CONVOLUTIONS:
        sizes = list(value_of(arguments[1]).shape)
        del sizes[int("transpose" in name or arguments_of(node).get("transposed", False))]
    elif name == "einsum":
        sizes = _summed_sizes(arguments[0], [value_of(each).shape for each in arguments[1]])
    else:
        sizes = value_of(arguments[0]).shape[-1:]
    return math.prod(map(expression_of, sizes), start=expression_of(1))


def _summed_sizes(equation: str, shapes: list[Any]) -> list[Any]:
    terms, _, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, Any] = {}
    for term, shape in zip(terms.split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        sizes |= dict(zip(before, shape, strict=False)) | dict(zip(after[::-1], shape[::-1], strict=False))
    return [size for label, size in sizes.items() if terms.count(label) > 1 and label not in result]
