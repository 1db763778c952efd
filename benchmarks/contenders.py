"""The ways to run a model. Each takes the model once, and then gives a function for each size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import torch_kiln
from benchmarks.workloads import Workload
from torch_kiln._inspection.measure import through_aoti

Inputs = tuple[Any, ...]
Function = Callable[..., Any]
ForSize = Callable[[Inputs], Function]


@dataclass
class Subject:
    """A workload's model and example, in the type and on the device that are timed."""

    model: nn.Module
    example: Inputs
    workload: Workload

    def export(self) -> ExportedProgram:
        return torch.export.export(self.model, self.example, dynamic_shapes=self.workload.dynamic_shapes)


def with_channels_last(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
    return model


def graphed(function: Function, example: Inputs) -> Function:
    """Captures the function for one size. Each call copies its inputs in, and overwrites the last result."""
    fixed = pytree.tree_map(torch.clone, example)
    leaves = pytree.tree_leaves(fixed)
    if not leaves[0].is_cuda:
        return function
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(*fixed)
        function(*fixed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function(*fixed)
    # Tensors of one type are copied by one kernel.
    groups = [[i for i, leaf in enumerate(leaves) if leaf.dtype == dtype] for dtype in {leaf.dtype for leaf in leaves}]

    def replay(*inputs: Any) -> Any:
        given = [leaf for item in inputs for leaf in (item if isinstance(item, list) else [item])]
        for group in groups:
            torch._foreach_copy_([leaves[i] for i in group], [given[i] for i in group])
        graph.replay()
        return result

    return replay


def kiln(subject: Subject, **settings: Any) -> ForSize:
    settings |= {"require_full_compilation": True, "device": pytree.tree_leaves(subject.example)[0].device}
    if settings.get("quantize_activations"):
        settings["calibration_dataloader"] = [subject.example]
    if subject.workload.ranges:
        pairs = zip(subject.workload.ranges, subject.example, strict=True)
        inputs = [torch_kiln.Input(**shapes, dtype=tensor.dtype) for shapes, tensor in pairs]
        compiled = torch_kiln.compile(subject.model, inputs=inputs, **settings)
    else:
        compiled = torch_kiln.dynamo.compile(subject.export(), **settings)
    return lambda _example: compiled


def kiln_backend(subject: Subject) -> ForSize:
    from torch_kiln._backend import kiln_backend as backend

    compiled = torch.compile(subject.model, backend=backend, dynamic=False, options={"require_full_compilation": True})
    return lambda _example: compiled


def eager(subject: Subject) -> ForSize:
    with_channels_last(subject.model)
    return lambda _example: subject.model


def eager_graph(subject: Subject) -> ForSize:
    return partial(graphed, with_channels_last(subject.model))


def aoti(subject: Subject) -> ForSize:
    with_channels_last(subject.model)
    compiled = through_aoti(subject.export())
    return lambda _example: compiled


def reduce_overhead(subject: Subject) -> ForSize:
    compiled = torch.compile(with_channels_last(subject.model), dynamic=False, mode="reduce-overhead")
    return lambda _example: compiled


def tuned(subject: Subject, options: dict[str, Any]) -> ForSize:
    from torch._inductor import config

    # Dynamo reads this before it sees any options.
    config.freezing = True
    return partial(graphed, torch.compile(with_channels_last(subject.model), dynamic=False, options=options))


QUANTIZED: dict[str, dict[str, Any]] = {
    "kiln-int8-weights": {"quantize": "int8"},
    "kiln-fp8-weights": {"quantize": "fp8"},
    "kiln-int8": {"quantize": "int8", "quantize_activations": True},
    "kiln-fp8": {"quantize": "fp8", "quantize_activations": True},
}
CONTENDERS: dict[str, Callable[[Subject], ForSize]] = {
    "kiln": kiln,
    "kiln-ampere": partial(kiln, gpu_architecture=80),
    **{name: partial(kiln, **settings) for name, settings in QUANTIZED.items()},
    "kiln-backend": kiln_backend,
    "eager": eager,
    "graph": eager_graph,
    "aoti": aoti,
    "reduce-overhead": reduce_overhead,
    "tuned": partial(tuned, options={}),
    "tuned-pdl": partial(tuned, options={"triton.enable_pdl": True, "combo_kernels": True}),
    "tuned-max": partial(tuned, options={"max_autotune": True}),
}
