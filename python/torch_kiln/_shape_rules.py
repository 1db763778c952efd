"""Stands in, while Kiln traces, for those of PyTorch's shape rules that are wrong or tie a size to its example.

PyTorch unrolls recurrent layers, which fixes the length of the sequence and gives an LSTM's last states one dimension
too many. Its pooling guards on the remainder of each size by the stride, and `max_pool1d` fixes the size altogether.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_kiln import _graphs as graphs

aten = torch.ops.aten
_LAYERS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _recurrent_shapes(unroll: Callable[..., Any], x: torch.Tensor, hx: Any, *rest: Any) -> Any:
    if not is_fake(x) or get_proxy_mode() is not None:
        return unroll(x, hx, *rest)
    *_, bidirectional, batch_first = rest
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    width = states[0].shape[2] * (2 if bidirectional else 1)
    time = int(batch_first)
    outputs = x.new_empty(x.shape[time], x.shape[1 - time], width).transpose(0, time)
    return outputs, *(x.new_empty(state.shape) for state in states)


def _window_count(*settings: Any) -> Any:
    size, window, before, after, stride, dilation, rounds_up = settings
    room = size + before + after - dilation * (window - 1) - 1
    if not rounds_up:
        return room // stride + 1
    # The last window must start before the padding does.
    return (size - 1 + before + torch.sym_min(room + stride - size - before, 0)) // stride + 1


def _max_pool1d(*args: Any, **kwargs: Any) -> Any:
    return aten.max_pool1d_with_indices.default(*args, **kwargs)[0]


@contextlib.contextmanager
def _with_kernels(op: OpOverload, kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    with mock.patch.dict(op.py_kernels, kernels), contextlib.ExitStack() as afterwards:
        op._dispatch_cache.clear()
        afterwards.callback(op._dispatch_cache.clear)
        yield


@contextlib.contextmanager
def exact_shape_rules() -> Iterator[None]:
    """Applies the rules. They change no operator's values."""
    with contextlib.ExitStack() as patches:
        for op in _LAYERS:
            kernels = {key: functools.partial(_recurrent_shapes, unroll) for key, unroll in op.py_kernels.items()}
            patches.enter_context(_with_kernels(op, kernels))
        composite = torch.DispatchKey.CompositeImplicitAutograd
        patches.enter_context(_with_kernels(aten.max_pool1d.default, {composite: _max_pool1d}))
        patches.enter_context(mock.patch("torch._meta_registrations.pooling_output_shape_pad_lr", _window_count))
        yield


def with_true_state_shapes(graph: Graph, mode: FakeTensorMode) -> Graph:
    """Traces the graph again, under the exact rules, if export recorded an LSTM's states with the wrong rank."""
    results = [graphs.value_of(node) for node in graph.nodes if node.target is aten.lstm.input]
    if all(state.dim() == outputs.dim() for outputs, state, _ in results):
        return graph
    return graphs.retrace(graphs.replaying(graph), graph, mode)
