"""Lowering passes and decompositions, under Torch-TensorRT's names."""

from collections.abc import Callable
from typing import Any

from torch_kiln._lowering.converters import decomposition, lowering_pass
from torch_kiln._lowering.passes import USER_PASSES, name_of_pass

_aten_lowering_pass = lowering_pass


def _remove_lowering_pass(*, index: int) -> None:
    """Kiln's own passes are not in this list."""
    del USER_PASSES[index]


def dump_lowering_passes() -> str:
    """The user's passes, in order."""
    return "\n".join(f"{index}: {name_of_pass(each)}" for index, each in enumerate(USER_PASSES))


def register_torch_trt_decomposition(aten_op: Any, registry: Any = None) -> Callable[[Any], Any]:  # noqa: ARG001
    """The same as `torch_kiln.decomposition`."""
    return decomposition(aten_op)


def clean_up_graph_after_modifications(gm: Any) -> Any:
    """For the end of a pass."""
    gm.graph.eliminate_dead_code()
    gm.graph.lint()
    gm.recompile()
    return gm
