"""Traces recurrent layers by their shapes alone.

PyTorch finds those shapes by unrolling the layer. That is slow, it fixes the length of the sequence, and it gives an
LSTM's last states one dimension too many.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_kiln import _graphs as graphs

aten = torch.ops.aten
_LAYERS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _shapes_of(unroll: Callable[..., Any], x: torch.Tensor, hx: Any, *rest: Any) -> Any:
    if not is_fake(x) or get_proxy_mode() is not None:
        return unroll(x, hx, *rest)
    *_, bidirectional, batch_first = rest
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    width = states[0].shape[2] * (2 if bidirectional else 1)
    time = int(batch_first)
    outputs = x.new_empty(x.shape[time], x.shape[1 - time], width).transpose(0, time)
    return outputs, *(x.new_empty(state.shape) for state in states)


@contextlib.contextmanager
def without_unrolling() -> Iterator[None]:
    """For tracing that keeps composite operators whole."""
    with contextlib.ExitStack() as patches:
        for op in _LAYERS:
            patches.callback(op._dispatch_cache.clear)
            patches.callback(op.py_kernels.update, dict(op.py_kernels))
            op.py_kernels.update({key: functools.partial(_shapes_of, each) for key, each in op.py_kernels.items()})
            op._dispatch_cache.clear()
        yield


def with_true_state_shapes(graph: Graph, mode: FakeTensorMode) -> Graph:
    """Traces the graph again if export recorded an LSTM's states with the wrong rank. Call it without unrolling."""
    results = [graphs.value_of(node) for node in graph.nodes if node.target is aten.lstm.input]
    if all(state.dim() == outputs.dim() for outputs, state, _ in results):
        return graph
    return graphs.retrace(graphs.replaying(graph), graph, mode)
