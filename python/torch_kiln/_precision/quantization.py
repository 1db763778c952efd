"""Quantization: rounds the operands of products with weights to 8 bits. The engine then multiplies the codes."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from torch_kiln._capture.program import Program
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import InputError
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, value_of
from torch_kiln._graph.products import aten_name, depth_of, is_product
from torch_kiln._lowering.casts import HALVES, dtype_of
from torch_kiln._lowering.lower import Lowering
from torch_kiln._precision.calibration import Extent

_FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
# For each matrix product, the position of its input, which its weight follows, and the weight's axis that is summed.
_MATRIX_PRODUCTS = {"linear": (0, 1), "matmul": (0, 0), "mm": (0, 0), "addmm": (1, 0)}
# Tensor cores gain nothing from fewer input channels, and such a layer is often the first, which is sensitive.
_LEAST_CHANNELS = 16
# FP8 keeps its relative precision over a wide range, so room for larger values than the data showed is free.
_FLOAT8_HEADROOM = 2
# With a largest value this many times the typical one, rounding to int8 adds noise of 3.6%.
_MOST_INT8_SPREAD = 16

_library = torch.library.Library("kiln", "FRAGMENT")
_library.define("round_to_8_bits(Tensor x, bool float8, int[] dim, float? largest) -> Tensor")


def round_to_8_bits(x: torch.Tensor, float8: bool, dim: list[int], largest: float | None) -> torch.Tensor:  # noqa: FBT001
    """What the converter does, for a call that stays in PyTorch. With no `largest` it is measured along `dim`."""
    wide, top = x.float(), torch.finfo(torch.float8_e4m3fn).max if float8 else torch.iinfo(torch.int8).max
    extent = wide.abs().amax(dim, keepdim=True) if largest is None else wide.new_full((), largest)
    scale = extent.clamp_min(2.0**-100) / top
    steps = (wide * (1 / scale)).clamp(-top, top)
    return ((steps.to(torch.float8_e4m3fn).float() if float8 else steps.round()) * scale).to(x.dtype)


_library.impl("round_to_8_bits", round_to_8_bits, "CompositeExplicitAutograd")


@dataclasses.dataclass
class Layer:
    """A product of an input and a weight."""

    node: Node
    position: int  # Of the input among the arguments. The weight comes next.
    input_axes: list[int]  # Those that are summed over.
    weight_axes: list[int]
    extent: Extent = dataclasses.field(default_factory=Extent)  # The input's, on the calibration data.

    def fixed_range(self, *, is_float8: bool) -> float | None:
        """What the input's largest code stands for, or None if each call should measure that for each row."""
        largest = self.extent.largest
        has_outliers = aten_name(self.node) in _MATRIX_PRODUCTS and largest > _MOST_INT8_SPREAD * self.extent.typical
        return (largest * _FLOAT8_HEADROOM if is_float8 else 0 if has_outliers else largest) or None


def quantized_type(settings: CompilationSettings) -> torch.dtype | None:
    """The 8-bit type that the settings ask for, if any."""
    if settings.quantize is None:
        if settings.quantize_activations:
            raise InputError('quantize_activations needs a type: pass quantize="int8" or quantize="fp8"')
        return None
    dtype = _FORMATS.get(str(settings.quantize), settings.quantize)
    if dtype not in _FORMATS.values():
        raise InputError(f'quantize is "int8" or "fp8", and got {settings.quantize!r}')
    return dtype  # type: ignore[return-value]


def find_layers(lowering: Lowering, excluded: Collection[Node], extents: Mapping[Node, Extent]) -> list[Layer]:
    """The products that gain from quantization."""
    constants, layers = _constants(lowering.program), []
    for node in lowering.program.graph.nodes:
        is_free = is_product(node) and node not in excluded and not lowering.selection.exclusion(node)
        layer = _as_layer(node) if is_free and dtype_of(node) in (*HALVES, torch.float32) else None
        if layer is None or node in constants or node.args[layer.position + 1] not in constants:
            continue
        # A convolution has a quicker kernel only if both of its operands are codes.
        if aten_name(node) in _MATRIX_PRODUCTS or lowering.settings.quantize_activations:
            layer.extent = extents.get(node.args[layer.position], Extent())
            layers.append(layer)
    return layers


def _constants(program: Program) -> set[Node]:
    """What depends on weights alone."""
    found = set()
    for node in program.graph.nodes:
        if node.op == "placeholder":
            is_constant = node.meta[SOURCE].role == "weight" and node.meta[SOURCE] not in program.updated
        else:
            is_constant = bool(node.all_input_nodes) and all(each in found for each in node.all_input_nodes)
        found |= {node} if is_constant else set()
    return found


def _as_layer(node: Node) -> Layer | None:
    name, arguments = aten_name(node), graphs.arguments_of(node)
    if name in _MATRIX_PRODUCTS:
        position, axis = _MATRIX_PRODUCTS[name]
        is_matrix = value_of(list(arguments.values())[position + 1]).dim() == 2  # noqa: PLR2004
        is_deep = depth_of(node).is_Integer and depth_of(node) >= _LEAST_CHANNELS
        return Layer(node, position, [-1], [axis]) if is_matrix and is_deep else None
    if arguments.get("groups") != 1 or "transpose" in name or arguments.get("transposed"):
        return None
    shape = value_of(arguments["weight"]).shape
    axes = list(range(1 - len(shape), 0))
    return Layer(node, 0, axes, axes) if isinstance(shape[1], int) and shape[1] >= _LEAST_CHANNELS else None


def quantize(layers: list[Layer], settings: CompilationSettings) -> None:
    """Layers that read one input share its codes, so that they can still merge."""
    is_float8 = quantized_type(settings) != torch.int8
    made: dict[Any, Node] = {}

    def round_operand(node: Node, position: int, axes: list[int], largest: float | None) -> None:
        operand: Any = node.args[position]
        arguments = (operand, is_float8, tuple(axes), largest)
        if arguments not in made:
            made[arguments] = graphs.insert_call(node, torch.ops.kiln.round_to_8_bits.default, *arguments, like=operand)
        node.update_arg(position, made[arguments])

    for layer in layers:
        round_operand(layer.node, layer.position + 1, layer.weight_axes, None)
        if settings.quantize_activations:
            round_operand(layer.node, layer.position, layer.input_axes, layer.fixed_range(is_float8=is_float8))
