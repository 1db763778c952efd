"""Torch-TensorRT's TorchScript front end. It gives Kiln's modules, which `torch.jit.save` takes."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from torch_kiln import _core
from torch_kiln._compile import check_support, compile_module
from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._files.saving import convert_method_to_trt_engine as _convert
from torch_kiln._lowering.decompositions import _core_table
from torch_kiln._lowering.selection import functional_name, registry_name
from torch_kiln.runtime import TorchTensorRTModule

# These never reach the registry under their own names.
_REWRITTEN = ("aten._convolution", "aten.__getitem__", "aten.append")


def compile(module: Any, inputs: Any = None, **keywords: Any) -> Any:  # noqa: A001
    """Compiles a scripted or traced module."""
    return compile_module(module, "ts", inputs, **keywords)


def convert_method_to_trt_engine(
    module: Any, method_name: str = "forward", inputs: Any = None, **keywords: Any
) -> bytes:
    """The bytes of a .kiln file with no PyTorch step."""
    return _convert(module, method_name, inputs, **keywords)


def embed_engine_in_new_module(
    serialized_engine: bytes, input_binding_names: Any = None, output_binding_names: Any = None, device: Any = None
) -> TorchTensorRTModule:
    """A module that runs such bytes."""
    return TorchTensorRTModule(serialized_engine, input_binding_names, output_binding_names, device=device)


def check_method_op_support(module: Any, method_name: str = "forward", *, inputs: Any = None) -> bool:
    """Whether all of the method can run in an engine. Without `inputs` this goes by the operators' names alone."""
    if inputs is None:
        return all(map(_is_known, _tensor_operators(getattr(module, method_name).inlined_graph)))
    try:
        check_support(module if method_name == "forward" else getattr(module, method_name), inputs)
    except UnsupportedOperatorError:
        return False
    return True


def _tensor_operators(block: Any) -> Iterator[str]:
    for node in block.nodes():
        if not node.kind().startswith("prim::") and any(
            "Tensor" in each.type().annotation_str for each in node.outputs()
        ):
            yield functional_name(registry_name(node.kind()))
        for inner in node.blocks():
            yield from _tensor_operators(inner)


def _is_known(name: str) -> bool:
    """Whether some overload has a converter, or a decomposition into Core ATen."""
    namespace, _, op = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), op, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet is not None else []
    has_converter = any(f"{each}.".startswith(f"{name}.") for each in _core.operators())
    return has_converter or name in _REWRITTEN or any(each in _core_table() for each in overloads)


def TensorRTCompileSpec(*_args: Any, **_kwargs: Any) -> NoReturn:
    """Refused."""
    raise UnsupportedOperatorError(
        "TensorRTCompileSpec is refused: it feeds a backend inside libtorch. Use ts.compile."
    )
