"""Exports a module at chosen sizes from the ranges of its inputs."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from torch_kiln._capture.assumptions import without_assumptions
from torch_kiln._capture.attributes import (
    noting_a_new_seed,
    noting_changed_attributes,
    refuse_carried_state,
    refusing_changed_arguments,
)
from torch_kiln._capture.caches import refusing_changed_caches, register_caches
from torch_kiln._capture.functions import Function, as_module
from torch_kiln._capture.keywords import spreading_keywords
from torch_kiln._capture.program import Program, from_exported
from torch_kiln._capture.shape_rules import exact_shape_rules
from torch_kiln._capture.torchscript import from_torchscript, naming_scripted_parts
from torch_kiln._capture.wrappers import refuse_distributed
from torch_kiln._config.input import Input
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln._graph import graphs
from torch_kiln._graph.places import users_line
from torch_kiln._graph.sizes import expression_of
from torch_kiln._tensors import main_device, seeded


@dataclasses.dataclass(frozen=True)
class Dimension:
    """A dimension of an input that has a range."""

    leaf: int
    axis: int
    low: int
    usual: int
    high: int
    name: str | None = None  # Dimensions of one name have one size.


def gather_inputs(inputs: Any, arg_inputs: Any, kwarg_inputs: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """The positional and the keyword arguments."""
    if inputs is not None and arg_inputs is not None:
        raise InputError("inputs and arg_inputs are two names of one setting: pass only one")
    args = arg_inputs if inputs is None else inputs
    args = () if args is None else tuple(args) if isinstance(args, list | tuple) else (args,)
    return args, dict(kwarg_inputs or {})


def dimensions_of(leaves: Sequence[Any]) -> list[Dimension]:
    """The dimensions whose size may vary."""
    ranges: dict[str, tuple[int, int, int]] = {}
    for leaf in leaves:
        for axis, name in leaf.shared_dims.items() if isinstance(leaf, Input) else ():
            own = (leaf.min_shape[axis], leaf.opt_shape[axis], leaf.max_shape[axis])
            if ranges.setdefault(name, own) != own:
                raise InputError(f"the axes named {name!r} must have one (min, opt, max), not {ranges[name]} and {own}")
    return [
        Dimension(position, axis, low, usual, high, leaf.shared_dims.get(axis))
        for position, leaf in enumerate(leaves)
        if isinstance(leaf, Input)
        for axis, (low, usual, high) in enumerate(zip(leaf.min_shape, leaf.opt_shape, leaf.max_shape, strict=True))
        if low != high
    ]


def size_at(program: Program, dimension: Dimension) -> Any:
    """The symbolic size of a dimension."""
    return graphs.value_of(program.inputs()[program.leaves[dimension.leaf]]).shape[dimension.axis]


def tune_for(program: Program, dimensions: Sequence[Dimension]) -> None:
    """Kernels are chosen for the usual sizes, whatever sizes the program was traced at."""
    for dimension in dimensions:
        program.sizes.hints.setdefault(expression_of(size_at(program, dimension)), dimension.usual)


class Tracer:
    """A module, with an example or an `Input` for each of its tensors."""

    def __init__(self, model: Callable[..., Any], inputs: tuple[Any, Any], device: torch.device | None = None) -> None:
        self.module = as_module(model)
        refuse_distributed(self.module.parameters())
        register_caches()
        self._leaves, self._structure = pytree.tree_flatten(inputs)
        self.dimensions = dimensions_of(self._leaves)
        held = [*self.module.parameters(), *self.module.buffers()]
        self.device = main_device(held) or main_device(self._leaves) or _default_device(device)
        # A model may want some of its inputs on the CPU.
        self._moves_examples = self.device not in (getattr(leaf, "device", None) for leaf in self._leaves)
        self._has_checked_attributes = False
        if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            self.module = from_torchscript(model, *self._structure.unflatten(self._examples(self.usual_sizes())))

    def usual_sizes(self) -> list[int]:
        """PyTorch cannot tell a dimension of size 1 from one that broadcasts, so these are 2 or more."""
        return [min(max(each.usual, 2), each.high) for each in self.dimensions]

    def export(self, sizes: Sequence[int]) -> ExportedProgram:
        """Traces at these sizes of the dimensions. Those of 0 or 1 are fixed, and the others stay symbolic."""
        leaves = self._examples(sizes)
        ranges: dict[int, dict[int, Any]] = {}
        for each, size in zip(self.dimensions, sizes, strict=True):
            if size > 1:
                ranges.setdefault(each.leaf, {})[each.axis] = Dim.AUTO(min=each.low, max=each.high)
        shapes = ShapesCollection()
        for leaf, axes in ranges.items():
            shapes[leaves[leaf]] = axes
        args, kwargs = self._structure.unflatten(leaves)

        def state_ranges(_module: Any, *inputs: Any) -> None:
            """Export itself applies them only once the trace is over."""
            traced = pytree.tree_leaves(inputs)
            named: dict[str, Any] = {}
            for each in self.dimensions:
                size = traced[each.leaf].shape[each.axis]
                torch._check(size >= each.low)
                torch._check(size <= each.high)
                if each.name is not None:
                    torch._check(size == named.setdefault(each.name, size))

        with (
            torch.no_grad(),
            spreading_keywords(self.module, kwargs),
            without_assumptions(),
            exact_shape_rules(),
            _naming_branches_on_data(),
            naming_scripted_parts(self.module),
            noting_a_new_seed() as is_seeded,
            noting_changed_attributes(self.module) as changed,
            _writing_assigned_buffers(self.module),
            refusing_changed_arguments(self.module),
            refusing_changed_caches(self.module),
            self.module.register_forward_pre_hook(state_ranges, prepend=True, with_kwargs=True),
        ):
            exported = torch.export.export(self.module, args, kwargs, dynamic_shapes=shapes if ranges else None)  # type: ignore[arg-type]
            _guard_squeezes(exported)
            if is_seeded() and any(map(graphs.is_random, _nodes_of(exported))):
                raise UnsupportedOperatorError(
                    "the model calls torch.manual_seed, which a compiled module would not: call it before the model"
                )
        if changed and not self._has_checked_attributes:
            self._has_checked_attributes = True
            examples = lambda: self._structure.unflatten(self._examples(sizes))  # noqa: E731
            refuse_carried_state(self.module, changed, examples, exported.constants.values())
        return exported

    def program(self, sizes: Sequence[int]) -> Program:
        """The export, whose keyword arguments may also be passed by position where `forward` allows it."""
        program = from_exported(self.export(sizes))
        tune_for(program, self.dimensions)
        for source in program.inputs() if isinstance(self.module, Function) else ():
            source.name = source.name.removeprefix("_owner.")  # A refit goes by the names that the owner has.
        for each in self.dimensions:
            # In a program a lower bound of 2 may be export's own assumption. Here it is the user's.
            if (symbol := expression_of(size_at(program, each))) in program.sizes.ranges:
                low, high = program.sizes.ranges[symbol]
                program.sizes.ranges[symbol] = (max(low, each.low), high)
        declared = inspect.signature(self.module.forward).parameters.values()
        positional = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        for parameter in program.parameters:
            if parameter.position < 0 and parameter.name in positional:
                parameter.position = positional.index(parameter.name)
        return program

    def _examples(self, sizes: Sequence[int]) -> list[Any]:
        """Mixed precision calibrates on these, and a saved program keeps them, so their values are defined."""
        with seeded():
            return [self._example(position, sizes) for position in range(len(self._leaves))]

    def _example(self, position: int, sizes: Sequence[int]) -> Any:
        leaf = self._leaves[position]
        if isinstance(leaf, Input):
            chosen = {d.axis: size for d, size in zip(self.dimensions, sizes, strict=True) if d.leaf == position}
            shape = [chosen.get(axis, size) for axis, size in enumerate(leaf.opt_shape)]
            return leaf._example_of(shape).to(self.device)
        if isinstance(leaf, torch.Tensor):
            # Export would take one tensor that is given twice for one input.
            return leaf.detach().to(self.device if self._moves_examples else leaf.device, copy=True)
        return leaf


def _default_device(wanted: torch.device | None) -> torch.device:
    """For a model without weights, whose inputs are all described."""
    on_gpu = torch.cuda.is_available() and (wanted is None or wanted.type == "cuda")
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


@contextlib.contextmanager
def _writing_assigned_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Export drops `self.buffer = value` in a submodule. This records it as a write to the buffer."""
    before: list[tuple[dict[str, Any], str, Any]] = []

    def remember(*_: Any) -> None:
        before[:] = [
            (each._buffers, name, old) for each in list(module.modules())[1:] for name, old in each._buffers.items()
        ]

    def write(*_: Any) -> None:
        changed = [
            (buffers, name, old) for buffers, name, old in before if old is not None and buffers[name] is not old
        ]
        # One buffer may have been assigned another's old value.
        for (buffers, name, old), new in [(each, each[0][each[1]].clone()) for each in changed]:
            if new.dtype != old.dtype or new.shape != old.shape:
                raise UnsupportedOperatorError(f"the model gives its buffer {name} another type or shape")
            buffers[name] = old.copy_(new)

    with module.register_forward_pre_hook(remember), module.register_forward_hook(write):
        yield


@contextlib.contextmanager
def _naming_branches_on_data() -> Iterator[None]:
    try:
        yield
    except GuardOnDataDependentSymNode as error:
        place = users_line([(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)])
        raise UnsupportedOperatorError(
            f"the model's Python code needs a value from inside a tensor at {place}, and a trace has none. Use "
            "torch.where, torch.cond or torch.while_loop there, or state what holds with torch._check, or use "
            'torch.compile(model, backend="kiln").'
        ) from error


def _guard_squeezes(exported: ExportedProgram) -> None:
    """Export takes a symbolic size not to be 1 where that decides a rank, and leaves no guard of its own."""
    for node in _nodes_of(exported):
        if graphs.operator_name(node.target).split(".")[:2] in (["aten", "squeeze"], ["aten", "squeeze_"]):
            shape = graphs.value_of(node.args[0]).shape
            axes = graphs.arguments_of(node).get("dim", range(len(shape)))
            for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
                if isinstance(shape[axis], torch.SymInt) and shape[axis].node.has_hint():
                    bool(shape[axis] != 1)


def _nodes_of(exported: ExportedProgram) -> Iterator[Any]:
    """Those of its subgraphs too."""
    for module in exported.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
