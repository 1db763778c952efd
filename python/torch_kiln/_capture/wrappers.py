"""Tensors that wrap others, such as DTensor. AOTAutograd spells out their operators, collectives included."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._library.fake_class_registry import FakeScriptObject
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph import graphs

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def has_wrapper_tensors(module: GraphModule) -> bool:
    """Whether one of Dynamo's graphs takes or makes such a tensor."""
    return any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in module.graph.nodes)


def on_plain_tensors(module: GraphModule, example_inputs: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    """Gives the backend the graph of the inner tensors. The result takes and returns the wrappers."""

    def compile_plain(plain: GraphModule, fakes: Sequence[Any]) -> Any:
        with unset_fake_temporarily():
            return make_boxed_func(_around_objects(plain, fakes, backend))

    with torch.no_grad():
        return aot_autograd(fw_compiler=compile_plain, keep_inference_input_mutations=True)(module, example_inputs)


def _around_objects(module: GraphModule, fakes: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    """Later versions of PyTorch pass each DTensor's mesh through the graph. Here it goes around the graph."""
    inputs, outputs = graphs.placeholders(module.graph), graphs.outputs(module.graph)
    for node, fake in zip(inputs, fakes, strict=True):
        node.meta["example_value"] = node.meta.get("val", fake)
    objects = {node: i for i, node in enumerate(inputs) if isinstance(fakes[i], FakeScriptObject)}
    graphs.set_outputs(module.graph, [each for each in outputs if each not in objects])
    for node in objects:
        if node.users:
            raise UnsupportedOperatorError(f"{next(iter(node.users)).target} takes an object, which no engine can")
        module.graph.erase_node(node)
    module.recompile()
    kept = [i for i, node in enumerate(inputs) if node not in objects]
    sources = [objects.get(each) for each in outputs]
    compiled = backend(module, [fakes[i] for i in kept])

    def run(*values: Any) -> list[Any]:
        results = iter(compiled(*[values[i] for i in kept]))
        return [next(results) if source is None else values[source] for source in sources]

    return run


def refuse_distributed(weights: Iterable[Any]) -> None:
    """Export cannot trace a DTensor."""
    if any(hasattr(weight, "device_mesh") for weight in weights):
        raise UnsupportedOperatorError('the model has DTensor weights: use torch.compile(model, backend="kiln")')
