"""Stands in, while Kiln traces, for those of PyTorch's shape rules that are wrong or tie a size to its example.

PyTorch unrolls recurrent layers, which fixes the length of the sequence and gives an LSTM's last states one dimension
too many. Its pooling guards on the remainder of each size by the stride, and `max_pool1d` fixes the size altogether.
Its `unique` and `bincount` give indices and counts the type of the input, and the GPU's GRU cell has no rule.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_kiln._graph import graphs

aten = torch.ops.aten
_LAYERS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_UNIQUES = (aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)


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


def _unique(rule: Callable[..., Any], mode: Any, op: Any, x: Any, dim: int | None, *rest: Any, **named: Any) -> Any:
    values, *others = rule(mode, op, x, dim if dim is None else dim % max(x.dim(), 1), *rest, **named)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in others)


def _type_of_bins(weights: torch.Tensor | None) -> torch.dtype:
    if weights is None:
        return torch.int64
    return torch.float32 if weights.dtype == torch.float32 else torch.float64


def _bincount(rule: Callable[..., Any], mode: Any, op: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    return x.new_empty(rule(mode, op, x, weights, minlength).shape, dtype=_type_of_bins(weights))


def _gru_cell(mode: Any, _op: Any, _input_gates: Any, _hidden_gates: Any, hx: Any, *_biases: Any) -> Any:
    with mode:
        return hx.new_empty(hx.shape), hx.new_empty(hx.shape[0], 5 * hx.shape[1])


@contextlib.contextmanager
def _with_kernels(op: OpOverload, kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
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
        patches.enter_context(mock.patch.object(fake_impls, "_unique", functools.partial(_unique, fake_impls._unique)))
        rules, bincount = fake_impls.op_implementations_dict, aten.bincount.default
        patches.enter_context(mock.patch.dict(rules, {bincount: functools.partial(_bincount, rules[bincount])}))
        patches.enter_context(mock.patch.dict(rules, {aten._thnn_fused_gru_cell.default: _gru_cell}))
        yield


def _is_recorded_wrongly(node: Node) -> bool:
    results = graphs.value_of(node)
    if node.target in _UNIQUES:
        is_reshaped = graphs.arguments_of(node).get("dim") is None
        keeps_rank = is_reshaped or results[0].dim() == graphs.value_of(node.all_input_nodes[0]).dim()
        return not keeps_rank or results[1].dtype != torch.int64
    if node.target is aten.bincount.default:
        weights = graphs.arguments_of(node)["weights"]
        return bool(results.dtype != _type_of_bins(weights and graphs.value_of(weights)))
    return node.target is aten.lstm.input and results[1].dim() != results[0].dim()


def with_true_results(graph: Graph, mode: FakeTensorMode) -> Graph:
    """Traces the graph again if export recorded a wrong rank or type in it. Call it under the exact rules."""
    return (
        graphs.retrace(graphs.replaying(graph), graph, mode) if any(map(_is_recorded_wrongly, graph.nodes)) else graph
    )
