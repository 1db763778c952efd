"""Mixed precision: moves a float32 model's products, and the cheap work between them, to a half type."""

import contextlib
import math
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import InputError
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import value_of
from torch_kiln._graph.mutation import view_chain
from torch_kiln._graph.places import module_path
from torch_kiln._graph.products import aten_name, depth_of, factors_of, is_product
from torch_kiln._lowering.casts import HALVES, Casts, dtype_of, retyped
from torch_kiln._lowering.lower import Lowering
from torch_kiln._lowering.passes import MIX_PRECISION
from torch_kiln._lowering.selection import names_of, registry_name
from torch_kiln._precision.calibration import measure
from torch_kiln._precision.quantization import find_layers, quantize, quantized_type

# These only move the elements of their first operand, so they keep its type.
_MOVES = {
    *("alias", "chunk", "clone", "contiguous", "detach", "expand", "flatten", "flip", "index", "index_select"),
    *("narrow", "permute", "repeat", "reshape", "roll", "select", "slice", "split", "split_with_sizes", "squeeze"),
    *("t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "_unsafe_view"),
}
# These round once and magnify no error. They narrow where an operand has, which saves memory traffic.
_FOLLOWERS = {
    *("add", "sub", "mul", "neg", "cat", "stack", "where", "masked_fill", "pad", "constant_pad_nd"),
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "tanh", "hardtanh", "hardswish", "hardsigmoid"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "max_pool2d_with_indices"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_bilinear2d"),
}
# With running statistics these follow too, and their parameters stay in float32.
_BATCH_NORMS = {"batch_norm", "_native_batch_norm_legit_no_training"}
# A shallower product gains nothing, and is often one of positions and frequencies, which needs all its bits.
_LEAST_DEPTH = 8


def low_precision_type(settings: CompilationSettings) -> torch.dtype | None:
    """The half type that the settings ask for, if any."""
    allowed = [dtype for dtype in HALVES if dtype in settings.enabled_precisions and not settings.use_explicit_typing]
    if not settings.enable_autocast:
        return allowed[0] if allowed else None
    dtype = settings.autocast_low_precision_type or [*allowed, torch.float16][0]
    if dtype not in HALVES:
        raise InputError(f"autocast_low_precision_type is torch.float16 or torch.bfloat16, and got {dtype}")
    return dtype


def mix_precision(lowerings: Sequence[Lowering]) -> None:
    """Narrows and quantizes the variants of one model. Their arguments, state and results keep their types."""
    if MIX_PRECISION not in lowerings[0].settings.disabled_passes:
        with contextlib.ExitStack() as watching:
            for lowering in lowerings:
                watching.enter_context(lowering.watched(MIX_PRECISION))
            _mix(lowerings)


def _mix(lowerings: Sequence[Lowering]) -> None:
    settings, programs = lowerings[0].settings, [lowering.program for lowering in lowerings]
    half, quantizes = low_precision_type(settings), quantized_type(settings) is not None
    calls = [node for program in programs for node in program.graph.nodes if node.op == "call_function"]
    if half and not any(is_product(node) and dtype_of(node) == torch.float32 for node in calls):
        half = None
    batches = settings.calibration_dataloader
    batches = settings.autocast_calibration_dataloader if batches is None else batches
    # An example may be random numbers, which would give scales that clip real data.
    fixes_scales = settings.quantize_activations and batches is not None
    extents = measure(programs, batches) if half or fixes_scales else {}

    unquantized = _excluded(calls, (), settings.quantize_excluded_nodes)
    scales = extents if fixes_scales else {}
    layers = [layer for each in lowerings for layer in find_layers(each, unquantized, scales)] if quantizes else []
    if quantizes and not layers:
        advice = "Under torch.compile, weights are constant only with immutable_weights=True."
        warnings.warn(
            f"nothing was quantized, since no product has a constant weight that suits. {advice}", stacklevel=2
        )
    if half:
        excluded = _excluded(calls, settings.autocast_excluded_ops, settings.autocast_excluded_nodes)
        largest = {node: extent.largest for node, extent in extents.items()}
        for lowering in lowerings:
            _Narrowing(lowering, half, largest, excluded).run()
    quantize(layers, settings)


def _excluded(calls: list[Node], ops: Collection[Any], patterns: Collection[str]) -> set[Node]:
    matches = {op: [node for node in calls if registry_name(op) in names_of(node.target)] for op in ops}
    for text in patterns:
        try:
            pattern = re.compile(text)
        except re.error as error:
            raise InputError(f"{text!r} among the excluded nodes is no regular expression: {error}") from None
        matches[text] = [node for node in calls if pattern.search(node.name) or pattern.search(module_path(node))]
    if unmatched := sorted(str(entry) for entry, found in matches.items() if not found):
        warnings.warn(f"nothing in the model matches {', '.join(unmatched)} among the exclusions", stacklevel=2)
    return {node for found in matches.values() for node in found}


class _Narrowing:
    """One pass over a graph, in which each node chooses its type and has its operands cast."""

    def __init__(
        self, lowering: Lowering, dtype: torch.dtype, largest: Mapping[Node, float], excluded: set[Node]
    ) -> None:
        self._lowering, self._dtype, self._largest = lowering, dtype, largest
        self._nodes = list(lowering.program.graph.nodes)
        # as_strided reads the memory behind its operand, which a cast would replace.
        strided = [node.all_input_nodes[0] for node in self._nodes if aten_name(node).startswith("as_strided")]
        self._excluded = excluded.union(*map(view_chain, strided))
        self._narrowed: set[Node] = set()
        self._masks: set[Node] = set()  # They may hold a constant that is too large, whether the data showed it or not.

    def run(self) -> None:
        casts = Casts()
        for node in self._nodes:
            if self._may_hold_a_mask(node):
                self._masks.add(node)
            if graphs.is_item(node) and node.args[0] in self._narrowed:
                node.meta["val"] = value_of(node.args[0])[node.args[1]]
                self._narrowed |= {node} if dtype_of(node) == self._dtype else set()
                continue
            operands = self._narrow_operands(node)
            others = [each for each in node.all_input_nodes if each in self._narrowed and each not in operands]
            casts.apply(node, operands, self._dtype)
            casts.apply(node, others, torch.float32)
            if operands:
                self._narrowed.add(node)
                node.meta["val"] = self._narrow_value(node)

    def _narrow_operands(self, node: Node) -> list[Node]:
        """The operands that the node takes in the half type. It stays as it is if there are none."""
        if node.op != "call_function" or dtype_of(node) != torch.float32 or node in self._excluded:
            return []
        if self._lowering.selection.exclusion(node):
            return []
        if aten_name(node) in _MOVES and node.target is not torch.ops.aten.view.dtype:
            return [each for each in node.all_input_nodes if each in self._narrowed]
        operands = factors_of(node) if is_product(node) and self._has_a_fitting_depth(node) else self._followed(node)
        return operands if all(map(self._is_in_range, [node, *operands])) else []

    def _followed(self, node: Node) -> list[Node]:
        """The operands of a node that narrows because one of them has."""
        name = aten_name(node)
        operands = [each for each in node.all_input_nodes if dtype_of(each) not in (None, torch.bool)]
        if name in _BATCH_NORMS and not graphs.arguments_of(node).get("training"):
            operands = operands[:1]
        elif name not in _FOLLOWERS or any("softmax" in aten_name(user) for user in node.users):
            return []  # What is added before a softmax is often the caller's mask.
        are_float32 = all(each in self._narrowed or dtype_of(each) == torch.float32 for each in operands)
        return operands if are_float32 and self._narrowed.intersection(operands) else []

    def _has_a_fitting_depth(self, node: Node) -> bool:
        _, depth = self._lowering.program.sizes.range_of(depth_of(node))
        return bool(_LEAST_DEPTH <= depth <= (self._lowering.settings.autocast_max_depth_of_reduction or math.inf))

    def _is_in_range(self, node: Node) -> bool:
        """Below the least normal number, all of a tensor's values would lose bits."""
        limits, largest = torch.finfo(self._dtype), self._largest.get(node, math.inf)
        most = min(self._lowering.settings.autocast_max_output_threshold, limits.max)
        fits = largest == 0 or limits.smallest_normal <= largest <= most
        return node in self._narrowed or (fits and node not in self._masks)

    def _may_hold_a_mask(self, node: Node) -> bool:
        if node.op != "call_function" or dtype_of(node) != torch.float32 or is_product(node):
            return False
        numbers = [each for each in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(each, float)]
        if any(torch.finfo(self._dtype).max < abs(number) < math.inf for number in numbers):
            return True
        return not re.search("softmax|norm", aten_name(node)) and any(
            each in self._masks for each in node.all_input_nodes
        )

    def _narrow_value(self, node: Node) -> Any:
        """Of several results, only the pieces of a split all follow. The rest are statistics and indices."""
        value = value_of(node)
        if isinstance(value, torch.Tensor):
            return retyped(value, self._dtype)
        count = len(value) if aten_name(node) in _MOVES else 1
        return [retyped(each, self._dtype) for each in value[:count]] + list(value[count:])
