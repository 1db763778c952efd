"""Tensors that wrap others, such as DTensor. AOTAutograd spells out their operators, collectives included."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_kiln._errors import UnsupportedOperatorError

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def has_wrapper_tensors(module: GraphModule) -> bool:
    """Whether one of Dynamo's graphs takes or makes such a tensor."""
    return any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in module.graph.nodes)


def on_plain_tensors(module: GraphModule, example_inputs: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    """Gives the backend the graph of the inner tensors. The result takes and returns the wrappers."""

    def compile_plain(plain: GraphModule, fakes: Sequence[Any]) -> Any:
        for node, fake in zip(plain.graph.find_nodes(op="placeholder"), fakes, strict=True):
            node.meta["example_value"] = node.meta.get("val", fake)
        with unset_fake_temporarily():
            return make_boxed_func(backend(plain, fakes))

    with torch.no_grad():
        return aot_autograd(fw_compiler=compile_plain, keep_inference_input_mutations=True)(module, example_inputs)


def refuse_distributed(weights: Iterable[Any]) -> None:
    """Export cannot trace a DTensor."""
    if any(hasattr(weight, "device_mesh") for weight in weights):
        raise UnsupportedOperatorError('the model has DTensor weights: use torch.compile(model, backend="kiln")')
