"""Python's side of the converter registry. C++ calls `validate` and `expand`."""

import dataclasses
import enum
import itertools
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_kiln import _core
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import INSIDE, SOURCE
from torch_kiln._lowering.lower import CURRENT, USER_DECOMPOSITIONS, Lowering
from torch_kiln._lowering.net import ConversionContext, Net
from torch_kiln._lowering.passes import USER_PASSES, LoweringPass
from torch_kiln._lowering.selection import registry_name
from torch_kiln._lowering.serialize import travels_as_tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Validator = Callable[[Node, CompilationSettings], bool]


class ConverterPriority(enum.Enum):
    """HIGH goes before the built-in converters, and STANDARD after them."""

    STANDARD = enum.auto()
    HIGH = enum.auto()


@dataclasses.dataclass(eq=False)
class _Converter:
    function: Callable[..., Any]
    validator: Validator | None
    registration: _core.Registration


_CONVERTERS: dict[int, _Converter] = {}
_NUMBERS = itertools.count()


def converter(
    key: Any,
    *,
    enabled: bool = True,
    capability_validator: Validator | None = None,
    priority: ConverterPriority = ConverterPriority.STANDARD,
    supports_dynamic_shapes: bool = False,
    requires_output_allocator: bool = False,  # noqa: ARG001
    requires_native_multidevice: bool = False,  # noqa: ARG001
) -> Callable[[Function], Function]:
    """Registers `function(ctx, target, args, kwargs, name)` for one overload, or for all of an operator's."""

    def register(function: Function) -> Function:
        if enabled:
            name, number = registry_name(key), next(_NUMBERS)
            high = priority is ConverterPriority.HIGH
            registration = _core.add_converter(name, number, high, supports_dynamic_shapes)
            _CONVERTERS[number] = _Converter(function, capability_validator, registration)
            if isinstance(key, str) and not _exists(name):
                warnings.warn(f"the converter for {key!r} matches no operator that PyTorch knows", stacklevel=2)
        return function

    return register


def _exists(name: str) -> bool:
    try:
        operator.attrgetter(name.partition("(")[0].strip())(torch.ops)
    except AttributeError:
        return False
    return True


def decomposition(op: Any) -> Callable[[Function], Function]:
    """Registers a function of an operator's arguments that replaces it, whether it has a converter or not."""

    def register(function: Function) -> Function:
        overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
        USER_DECOMPOSITIONS.update(dict.fromkeys(overloads, function))
        return function

    return register


def lowering_pass(function: LoweringPass | None = None, *, index: int | None = None) -> Any:
    """Registers `function(graph_module, settings) -> graph_module`, which sees the functional ATen graph."""

    def register(function: LoweringPass) -> LoweringPass:
        USER_PASSES.insert(len(USER_PASSES) if index is None else index, function)
        return function

    return register if function is None else register(function)


def unregister(function: Callable[..., Any]) -> None:
    """Takes back a converter, a decomposition or a lowering pass."""
    for number in [number for number, each in _CONVERTERS.items() if each.function is function]:
        _CONVERTERS.pop(number).registration.remove()
    for op in [op for op, each in USER_DECOMPOSITIONS.items() if each is function]:
        del USER_DECOMPOSITIONS[op]
    USER_PASSES[:] = [each for each in USER_PASSES if each is not function]


def load_converters(path: str | os.PathLike[str]) -> None:
    """Loads a shared library, and calls its `extern "C" void kiln_add_converters(kiln::Registry&)`."""
    _core.load_converters(_core.__file__, os.path.abspath(path))  # noqa: PTH100


def validate(number: int, key: int) -> bool:
    """A converter never gets the nodes that it emits itself, which is how it calls the one that it replaces."""
    lowering, entry = CURRENT.get(), _CONVERTERS[number]
    node = lowering.nodes[key]
    if entry in (node.meta.get(INSIDE) or ()):
        return False
    return entry.validator is None or bool(entry.validator(node, lowering.settings))


def expand(number: int, key: int) -> tuple[str, str]:
    """The serialized graph that the converter makes of a node, or else why it makes none."""
    lowering = CURRENT.get()
    node = lowering.nodes[key]
    memo = (number, node, len(node.all_input_nodes))
    if memo not in lowering.expansions:
        try:
            lowering.expansions[memo] = (_expand(_CONVERTERS[number], node, lowering), "")
        except UnsupportedOperatorError as refusal:
            lowering.expansions[memo] = ("", str(refusal))
        except Exception as error:
            error.add_note(f"while converting node {node.name} ({graphs.operator_name(node.target)})")
            raise
    return lowering.expansions[memo]


def _expand(entry: _Converter, node: Node, lowering: Lowering) -> str:
    context = ConversionContext(Net(lowering.program.device()), lowering.settings, node)
    body = lowering.trace(
        lambda *args, **kwargs: entry.function(context, node.target, args, kwargs, node.name), node, entry
    )
    if body is None:
        raise UnsupportedOperatorError("its converter returned NotImplemented")
    for inner in body.nodes:
        inner._rename(f"{node.name}_{inner.name}")
    for inner, reason in lowering.simplify(body).items():
        raise UnsupportedOperatorError(f"its converter emits {graphs.operator_name(inner.target)}, and {reason}")
    _order_inputs(body, node)
    for constant in graphs.placeholders(body):
        if SOURCE in constant.meta:
            constant._rename(f"{node.name}_constant_{len(lowering.weights)}")
            lowering.weights[constant.name] = constant.meta[SOURCE].value
    return lowering.serialize(body).json()


def _order_inputs(body: Graph, node: Node) -> None:
    """C++ passes the node's tensors in the order of its schema."""
    inputs = dict(zip(node.all_input_nodes, graphs.placeholders(body), strict=False))
    found: list[Node] = []
    map_arg(list(graphs.arguments_of(node).values()), found.append)
    for tensor in reversed([each for each in dict.fromkeys(found) if travels_as_tensor(each)]):
        if (first := next(iter(body.nodes))) is not inputs[tensor]:
            first.prepend(inputs[tensor])
