"""Inputs for a compiled module, at the ends of its ranges and in between."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_kiln._config.input import Input
from torch_kiln._running.ports import Port, varying
from torch_kiln._tensors import resized

Pick = Callable[[dict[str, Any]], int]  # A size from its range.

_MOST_ELEMENTS = 1 << 28


def _grown(size: dict[str, Any]) -> int:
    """Twice as far from the smallest as the usual size is, which keeps sizes that follow from others in step."""
    return int(min(2 * size["usual"] - size["min"], math.inf if size["max"] is None else size["max"]))


def usual(size: dict[str, Any]) -> int:
    """The size that the kernels were chosen for."""
    return int(size["usual"])


def _largest(size: dict[str, Any]) -> int:
    return _grown(size) if size["max"] is None else int(size["max"])


def shape_of(port: Port, pick: Pick) -> list[int]:
    """The tensor's shape, with each range settled."""
    return [size if isinstance(size, int) else pick(size) for size in port["shape"]]


def described(port: Port) -> Input:
    """The range of a tensor."""
    low, middle, high = (shape_of(port, pick) for pick in (lambda size: size["min"], usual, _largest))
    return Input(min_shape=low, opt_shape=middle, max_shape=high, dtype=getattr(torch, port["dtype"]))


def random_leaves(ports: Sequence[Port]) -> list[Any]:
    """A value of the usual size for each of them."""
    numbers = {"int64": 1, "float64": 1.0, "bool": True}
    return [
        described(port).torch_tensor
        if port["kind"] == "tensor"
        else usual(port["value"])
        if isinstance(port.get("value"), dict)
        else numbers[port["dtype"]]
        for port in varying(ports)
    ]


def samples(ports: Sequence[Port], examples: Sequence[Any]) -> Iterator[tuple[str, list[Any]]]:
    """The examples, and then the same at each other size that is worth a look."""
    tensors = [port for port in ports if port["kind"] == "tensor"]
    fits = all(math.prod(shape_of(port, _largest)) <= _MOST_ELEMENTS for port in tensors)
    picks: list[tuple[str, Pick]] = [
        ("smallest", lambda size: size["min"]),
        # A program's range may start at 0 although its guards do not.
        ("small", lambda size: size["min"] or 1),
        ("small", lambda size: size["min"] or min(2, _largest(size))),
        ("usual", usual),
        ("largest", _largest) if fits else ("larger", _grown),
    ]
    yield "given", list(examples)
    seen = [[list(each.shape) for each in examples if isinstance(each, torch.Tensor)]]
    for label, pick in picks:
        if (shapes := [shape_of(port, pick) for port in tensors]) not in seen:
            seen.append(shapes)
            rest = iter(shapes)
            yield label, [resized(each, next(rest)) if isinstance(each, torch.Tensor) else each for each in examples]


def type_of(port: Port) -> str:
    """As in "float16[1..64, 3]"."""

    def size_of(size: Any) -> str:
        return str(size) if isinstance(size, int) else f"{size['min']}..{'' if size['max'] is None else size['max']}"

    if port["kind"] != "tensor":
        return "a constant" if port["kind"] == "constant" else f"a number ({port['dtype']})"
    return str(port["dtype"]) + (
        " of any rank" if port["shape"] is None else f"[{', '.join(map(size_of, port['shape']))}]"
    )
