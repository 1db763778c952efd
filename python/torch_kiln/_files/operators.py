"""What the fallback steps of a file may call. Nothing is imported on a file's word."""

import math
import operator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload

_ON_NUMBERS: dict[Any, str] = {
    operator: "abs add and_ eq floordiv ge getitem gt invert le lshift lt mod mul ne neg not_ or_ pos pow rshift sub "
    "truediv xor",
    math: "acos asin atan ceil cos cosh exp floor log log2 pow sin sinh sqrt tan tanh trunc",
    torch: "_sym_acos _sym_asin _sym_atan _sym_cos _sym_cosh _sym_log2 _sym_sin _sym_sinh _sym_sqrt _sym_tan _sym_tanh "
    "resolve_neg sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum tensor",
}
_FUNCTIONS: dict[str, Any] = {
    **{
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in _ON_NUMBERS.items()
        for name in names.split()
    },
    **{f"builtins.{each.__name__}": each for each in (abs, bool, dict, float, int, list, max, min, round, set)},
}
_HIGHER_ORDER = {
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention", "out_dtype"),
    *("auto_functionalized", "auto_functionalized_v2", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}
# PyTorch's own operators that reach files, the console, other processes or global settings.
_INPUT_AND_OUTPUT = (
    *("aten.from_file.", "aten.save.", "aten._print.", "aten.warn.", "aten.dist_backward.", "aten.get_gradients."),
    *("prim.", "debugprims.", "profiler.", "inductor.", "kiln.run.", "static_runtime.", "streams.", "symm_mem."),
    *("aten.manual_seed.", "aten.set_grad_enabled.", "cuda.", "debug_mode_ops.", "_test.", "_inductor_test."),
    *("c10d", "_c10d", "_dtensor.", "device_mesh.", "fsdp.", "image.", "video_reader.", "torchcodec_ns."),
)


def name_of(target: Any) -> str | None:
    """None if a file may not name it."""
    if isinstance(target, OpOverload):
        name = str(target)
    elif isinstance(target, HigherOrderOperator):
        name = f"higher_order.{target.name()}"
    else:
        return next((name for name, function in _FUNCTIONS.items() if function is target), None)
    return name if is_allowed(name) else None


def is_allowed(name: str) -> bool:
    """Operators that the process has registered itself are its own affair."""
    if name.startswith("higher_order."):
        return name.removeprefix("higher_order.") in _HIGHER_ORDER
    return not name.startswith(_INPUT_AND_OUTPUT)


def find(name: str) -> Any:
    """None if this process has no such operator."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    match name.split("."):
        case ["higher_order", function]:
            found = getattr(torch.ops.higher_order, function, None)
        case [namespace, packet, overload]:
            found = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
        case _:
            return None
    return found if name_of(found) == name else None
