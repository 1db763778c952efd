"""Puts a model's engines on its device, and joins them with its other steps into the runners that calls go through."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import sympy
import torch

from torch_kiln import _core
from torch_kiln._config.settings import core_device
from torch_kiln._errors import InputError
from torch_kiln._running.code import runnable
from torch_kiln._running.model import (
    EngineStep,
    FallbackStep,
    GuardStep,
    Model,
    MoveStep,
    Slot,
    Step,
    Variant,
    WriteStep,
)
from torch_kiln._running.trees import Leaves, argument_tree, constant_leaf, result_tree, slot_leaf

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Linked:
    """A model that can be called."""

    def __init__(self, model: Model, originals: Mapping[str, torch.Tensor] | None = None) -> None:
        """Weights that are on the device already are read from `originals`, which saves copying them there."""
        self.model = model
        self.networks: list[_core.Network] = []  # As the converters made them.
        self.instances: dict[int, _core.Instance] = {}
        self.copies: dict[str, torch.Tensor] = {}  # Of the weights that PyTorch reads.
        self.witnesses: list[torch.Tensor] = []  # Empty tensors with the device and the types of the engines' outputs.
        self.choose: Callable[[Arguments, Keywords], _core.Runner] = _refuse_stripped
        self.run: Callable[[Arguments, Keywords], Any] = _refuse_stripped
        # Gives the slots before the first step, of which the first hold the leaves of the arguments.
        self.flatten: Callable[[Arguments, Keywords], list[Any]] = _refuse_stripped
        if any(weight.is_meta for weight in model.weights.values()):
            return
        runners = [self._runner(variant, originals or {}) for variant in model.variants]
        self.flatten = runners[0].flatten
        if len(runners) == 1:
            self.choose, self.run = (lambda _args, _kwargs: runners[0]), runners[0].run
        else:
            self.choose = choose = _chooser(model.choice, runners)
            self.run = lambda args, kwargs: choose(args, kwargs).run(args, kwargs)

    def weights_of(self, engine: int, originals: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Each is on the engine's device or on the host."""

        def nearest(name: str) -> torch.Tensor:
            is_there = name in originals and originals[name].device == self.model.device
            return originals[name].detach().resolve_neg() if is_there else self.model.weights[name]

        return [nearest(name) for name in self.model.engine_weights[engine]]

    def _runner(self, variant: Variant, originals: Mapping[str, torch.Tensor]) -> _core.Runner:
        """The runner trusts its slots, and the model may come from a file."""
        initial: list[Any] = [None] * variant.slots
        for slot, constant in variant.constants:
            initial[slot] = constant
        for held in variant.held:
            if held.name not in self.model.state and held.name not in self.copies:
                self.copies[held.name] = self.model.weights[held.name].to(held.device, copy=True)
            initial[held.slot] = self.model.state.get(held.name, self.copies.get(held.name))

        # An intermediate tensor is freed after the last step that reads it.
        leaves = (*variant.argument_leaves, *variant.result_leaves)
        read_later = {leaf.index for leaf in leaves if isinstance(leaf, Slot)}
        written: set[int] = set()
        finished = []
        for step in reversed(variant.steps):
            is_engine = isinstance(step, EngineStep)
            reads = {*step.inputs, *(slot for slot, _ in getattr(step, "size_inputs", ()))}
            writes = [*step.outputs, *getattr(step, "size_outputs", ())]
            _expect(
                len(reads | set(writes)) == len(reads) + len(writes) or not is_engine, "an engine fills a full slot"
            )
            finished.append(sorted(reads - read_later))
            read_later |= reads
            written.update(writes)
        _expect(
            all(slot in range(variant.slots) for slot in read_later | written), "a step uses a slot that is not there"
        )

        steps = [self._step(step, originals) for step in variant.steps]
        arguments = _leaves(variant.argument_leaves)
        parameters = [
            _core.Parameter(each.name, each.position, argument_tree(each.structure, each.name, arguments))
            for each in variant.arguments
        ]
        result = result_tree(variant.result_structure, _leaves(variant.result_leaves))
        return _core.Runner(initial, parameters, list(zip(steps, reversed(finished), strict=True)), result)

    def _step(self, step: Step, originals: Mapping[str, torch.Tensor]) -> _core.EngineStep | _core.PythonStep:
        if not isinstance(step, EngineStep):
            return _core.PythonStep(_function_of(step), step.inputs, step.outputs)
        instance = self.model.recipes[step.engine].build(self.weights_of(step.engine, originals))
        _expect(self.instances.setdefault(step.engine, instance) is instance, "two steps share an engine")
        engine, device = instance.engine, self.model.device
        _expect(engine.input_counts() == (len(step.inputs), len(step.size_inputs)), "a step does not fit its engine")
        witnesses = [torch.empty(0, dtype=getattr(torch, name), device=device) for name in engine.output_dtypes()]
        self.witnesses += witnesses
        outputs = [(slot, each.new_empty_strided) for slot, each in zip(step.outputs, witnesses, strict=True)]
        sizes = [(slot, dimension) for slot, dimension in step.size_inputs]
        return _core.EngineStep(engine, core_device(device), step.inputs, sizes, outputs, step.size_outputs)


def _expect(holds: bool, fault: str) -> None:  # noqa: FBT001
    if not holds:
        raise ValueError(fault)


def _refuse_stripped(_args: Arguments, _kwargs: Keywords) -> NoReturn:
    raise InputError("the model was saved without its weights: give it some with refit_module_weights")


def _leaves(leaves: Iterable[Any]) -> Leaves:
    return (slot_leaf(leaf.index) if isinstance(leaf, Slot) else constant_leaf(leaf) for leaf in leaves)


def _chooser(choice: dict[str, Any], runners: list[_core.Runner]) -> Callable[[Arguments, Keywords], _core.Runner]:
    """A call that fits no variant goes to the first, which says what is wrong with it."""
    variant_for = _core.Choice(json.dumps(choice), len(runners)).variant
    for_sizes = functools.lru_cache(maxsize=4096)(lambda *sizes: runners[variant_for(sizes)])
    places = choice["dimensions"]

    def choose(args: Arguments, kwargs: Keywords) -> _core.Runner:
        leaves = runners[0].flatten(args, kwargs)
        try:
            return for_sizes(*[leaves[leaf].shape[axis] for leaf, axis in places])
        except (AttributeError, IndexError):
            return runners[0]

    return choose


def _function_of(step: Step) -> Callable[..., Any]:
    match step:
        case FallbackStep():
            return runnable(step.code)
        case MoveStep():
            return functools.partial(_move, step.device)
        case GuardStep():
            return _guard_check(step)
    _expect(isinstance(step, WriteStep), "a step is of no known kind")
    return _write


def _guard_check(step: GuardStep) -> Callable[..., tuple[()]]:
    @functools.lru_cache(maxsize=1024)
    def check(*sizes: int) -> tuple[()]:
        values = {each: sympy.Integer(size) for each, size in zip(step.sizes, sizes, strict=False) if each.is_Symbol}
        for guard in step.guards:
            if guard.xreplace(values) != sympy.true:
                actual = ", ".join(f"{each} is {values.get(each)}" for each in guard.free_symbols)
                raise InputError(f"the model was traced under the guard {guard}, and {actual}")
        return ()

    return lambda *inputs: check(*(size for each in inputs for size in each.shape))


def _move(device: torch.device, tensor: torch.Tensor) -> tuple[torch.Tensor]:
    """Dynamo passes a float as a tensor on the CPU. Copying that to a GPU would wait for the GPU."""
    if tensor.is_cpu and tensor.dim() == 0:
        return (torch.full((), tensor.item(), dtype=tensor.dtype, device=device),)
    return (tensor.detach().to(device),)


@torch.no_grad()
def _write(target: torch.Tensor, value: torch.Tensor) -> tuple[()]:
    target.copy_(value)
    return ()
