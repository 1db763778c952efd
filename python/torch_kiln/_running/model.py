"""A compiled model as plain data. A file holds these records under the names of their classes and fields."""

import dataclasses
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln import _core


@dataclasses.dataclass(frozen=True)
class Slot:
    """One of the numbered values of a call. In `Code` the inputs come first, and then the result of each call."""

    index: int


@dataclasses.dataclass
class Call:
    """A call of an operator, or of a function on numbers."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass
class Code:
    """A function that PyTorch runs."""

    inputs: int
    calls: list[Call]
    result: Any


@dataclasses.dataclass
class Step:
    """Reads slots, and fills others."""

    inputs: list[int]
    outputs: list[int]


@dataclasses.dataclass
class EngineStep(Step):
    """Its inputs and outputs are tensors."""

    engine: int
    size_inputs: list[list[Any]]  # A slot, and the dimension to read if it holds a tensor.
    size_outputs: list[int]


@dataclasses.dataclass
class FallbackStep(Step):
    """Operators that stayed in PyTorch."""

    code: Code
    operators: list[str]
    notes: list[str]  # For each node: its operator, why it stayed, and its place in the user's code.


@dataclasses.dataclass
class ResultStep(FallbackStep):
    """Makes the results that are views or numbers."""


@dataclasses.dataclass
class MoveStep(Step):
    """Copies a tensor to another device."""

    device: torch.device


@dataclasses.dataclass
class WriteStep(Step):
    """Writes its second input into its first."""


@dataclasses.dataclass
class GuardStep(Step):
    """Checks conditions that have no integer form."""

    sizes: list[Any]  # In sympy's form, for each dimension of each input.
    guards: list[Any]


@dataclasses.dataclass
class Held:
    """A slot that starts with one of the model's tensors."""

    slot: int
    name: str
    device: torch.device


@dataclasses.dataclass
class Argument:
    """One parameter of the model's `forward`."""

    name: str
    position: int  # Negative if it is passed by name alone.
    structure: pytree.TreeSpec
    by_name: bool  # Whether the example call passed it so.


@dataclasses.dataclass
class Variant:
    """One trace of the model. A leaf of its arguments or of its result is a `Slot`, or else a constant."""

    slots: int
    held: list[Held]
    constants: list[list[Any]]  # Slots that start with something other than a tensor.
    arguments: list[Argument]
    argument_leaves: list[Any]
    steps: list[Step]
    result_structure: pytree.TreeSpec
    result_leaves: list[Any]
    # Without PyTorch, this stands in for the result steps, and these slots then hold the tensors and numbers of the
    # result. They are None if no engine can do that.
    copy_step: EngineStep | None
    native_results: list[int] | None


@dataclasses.dataclass
class Model:
    """All that a compiled module is made from."""

    device: torch.device
    variants: list[Variant]
    # The "dimensions" that tell variants apart, each as a leaf and an axis, and for each variant the "regions" that it
    # serves, each as a list of conditions on those dimensions.
    choice: dict[str, Any]
    inputs: list[dict[str, Any]]  # A description of each leaf.
    outputs: list[dict[str, Any]]
    recipes: list[_core.Recipe]
    engine_weights: list[list[str]]
    weights: dict[str, torch.Tensor]  # Copies on the host, which never change.
    state: dict[str, torch.Tensor]
    # For each name by which the model knows a tensor, its name in `weights` or `state`, or None if nothing reads it.
    names: dict[str, str | None]
    parameters: list[str]  # Those of `names` that are trained.
