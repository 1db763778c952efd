"""Graphs as data, and a way to run them that generates no source."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torch_kiln._graph.graphs import SOURCE, SUBGRAPH
from torch_kiln._running.model import Call, Code, Slot


def code_of(graph: Graph) -> Code:
    """The tensors that a subgraph holds become constants."""
    values: dict[Node, Any] = {}
    for node in graph.find_nodes(op="placeholder"):
        values[node] = node.meta[SOURCE].value.detach().clone() if SOURCE in node.meta else Slot(len(values))
    inputs = sum(isinstance(value, Slot) for value in values.values())
    calls: list[Call] = []

    def plain(value: Any) -> Any:
        """FX has containers of its own."""
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        return values[value] if isinstance(value, Node) else value

    for node in graph.nodes:
        if node.op == "get_attr":
            held = node.meta[SUBGRAPH]
            values[node] = code_of(held) if isinstance(held, Graph) else held
        elif node.op == "call_function":
            values[node] = Slot(inputs + len(calls))
            calls.append(Call(node.target, plain(node.args), plain(node.kwargs)))
    return Code(inputs, calls, plain(graph.output_node().args[0]))


def runnable(code: Code) -> Callable[..., Any]:
    """The code as a function, for inference and in the types that it was traced with."""
    function = _function(code)

    def run(*inputs: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return function(*inputs)

    return run


def _function(code: Code) -> Callable[..., Any]:
    read_later = _slots_in(code.result)
    calls = []
    for call in reversed(code.calls):
        reads = _slots_in((call.args, call.kwargs))
        calls.append((call.target, _getter(call.args), _getter(call.kwargs), reads - read_later))
        read_later |= reads
    calls.reverse()
    result = _getter(code.result)

    def function(*inputs: Any) -> Any:
        values = list(inputs)
        for target, args, kwargs, finished in calls:
            values.append(target(*args(values), **kwargs(values)))
            for index in finished:
                values[index] = None
        return result(values)

    return function


def _slots_in(value: Any) -> set[int]:
    found: set[int] = set()
    map_aggregate(value, lambda each: found.add(each.index) if isinstance(each, Slot) else None)
    return found


def _getter(value: Any) -> Callable[[list[Any]], Any]:
    """A function from the values so far to an argument."""
    if isinstance(value, Slot):
        return operator.itemgetter(value.index)
    if isinstance(value, dict):
        named = [(key, _getter(item)) for key, item in value.items()]
        return lambda values: {key: item(values) for key, item in named}
    if isinstance(value, list | tuple):
        kind, items = type(value), [_getter(item) for item in value]
        return lambda values: kind([item(values) for item in items])
    constant = _function(value) if isinstance(value, Code) else value
    return lambda _: constant
