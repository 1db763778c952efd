"""Compares a compiled module with PyTorch."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_kiln import _core
from torch_kiln._capture.trace import Tracer, gather_inputs
from torch_kiln._compile import SETTINGS, one_at_a_time
from torch_kiln._config.input import Input
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import MODEL_REFUSALS, Error, IndexOutOfRangeError, InputError, ModelAssertionError, first_line
from torch_kiln._files.model_format import local_keywords
from torch_kiln._inspection.diverge import Divergence, Search
from torch_kiln._inspection.samples import described, random_leaves, samples, type_of
from torch_kiln._module import CompiledModule, model_of
from torch_kiln._names import kind_of
from torch_kiln._running.model import Slot
from torch_kiln._tensors import keeping, keeping_generators, main_device, seeded
from torch_kiln._tolerance import Tolerance

_OUR_REFUSALS = (InputError, IndexOutOfRangeError, ModelAssertionError, torch.OutOfMemoryError)


class MismatchError(Error, AssertionError):
    """A compiled module does not give what PyTorch does."""


@dataclasses.dataclass
class Check:
    """One comparison that found nothing wrong."""

    sizes: str  # "given", "smallest", "usual", "largest" and the like.
    inputs: str
    error: float | None  # The largest share of the allowed error, or None if the note says why there is none.
    note: str = ""

    def __str__(self) -> str:
        """One line."""
        outcome = self.note if self.error is None else f"agrees, with {self.error:.0%} of the allowed error"
        return f"At the {self.sizes} sizes ({self.inputs}): {outcome}"


def verify(
    compiled: CompiledModule,
    model: Callable[..., Any] | ExportedProgram,
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    other_sizes: bool = True,
) -> list[Check]:
    """Compares at the inputs, and at the smallest, usual and largest sizes, for which it cuts or repeats them.

    A mismatch raises, and names the first node that diverges. The inputs and the state of both are left as they were.
    """
    model_of(compiled)
    if any(each is not None and not each >= 0 for each in (rtol, atol)):
        raise InputError(f"rtol and atol must be 0 or more, and are {rtol} and {atol}")
    ports = compiled.describe()["inputs"]
    leaves, structure = example_leaves(compiled, inputs, kwarg_inputs, getattr(model, "example_inputs", None))
    verifier = _Verifier(compiled, model, structure, rtol, atol)
    return [verifier.check(*each) for each in itertools.islice(samples(ports, leaves), None if other_sizes else 1)]


def example_leaves(
    compiled: CompiledModule, inputs: Any, kwarg_inputs: Mapping[str, Any] | None, default: Any = None
) -> tuple[list[Any], pytree.TreeSpec]:
    """The leaves of one call, in the order of the module's inputs: those given, or the default, or random ones."""
    model = model_of(compiled)
    with seeded():
        if inputs is None and kwarg_inputs is None:
            given = default or compiled.arguments(random_leaves(model.inputs))
        else:
            given = gather_inputs(inputs, None, kwarg_inputs)
        args, kwargs = pytree.tree_map_only(Input, lambda each: each.torch_tensor, given)
    # Dicts may come in another order than they were traced in.
    slots = compiled._linked.flatten(tuple(args), kwargs)
    values = [slots[leaf.index] for leaf in model.variants[0].argument_leaves if isinstance(leaf, Slot)]
    leaves, structure = pytree.tree_flatten(compiled.arguments(values))
    for port, leaf in zip(model.inputs, leaves, strict=True):
        rank = len(port["shape"]) if port["kind"] == "tensor" else None
        if rank is not None and not (isinstance(leaf, torch.Tensor) and leaf.dim() == rank):
            got = kind_of(leaf) if isinstance(leaf, torch.Tensor) else f"a {type(leaf).__name__}"
            raise InputError(f"input {port['name']} must be {type_of(port)}, and is {got}")
    return leaves, structure


class _Verifier:
    def __init__(self, compiled: CompiledModule, model: Any, structure: Any, rtol: Any, atol: Any) -> None:
        self._compiled, self._model, self._structure = compiled, model, structure
        self._reference = model.module() if isinstance(model, ExportedProgram) else model
        self._description = compiled.describe()
        self._device = torch.device(self._description["device"])
        self._settings = CompilationSettings(**_keywords(compiled) | {"device": self._device})
        default = Tolerance.for_types(_types(compiled))
        self._tolerance = dataclasses.replace(default, atol=atol or 0) if rtol is None else Tolerance(rtol, atol or 0)
        owner = getattr(self._reference, "__self__", self._reference)
        held = dict([*owner.named_parameters(), *owner.named_buffers()]) if isinstance(owner, torch.nn.Module) else {}
        self._reference_device = main_device(held.values()) or self._device
        own = dict(compiled.named_buffers())
        self._states = {name: (own[name], held[name]) for name in own.keys() & held.keys()}
        self._written = [*own.values(), *(pair[1] for pair in self._states.values())]

    def check(self, sizes: str, leaves: list[Any]) -> Check:
        """Sizes that the caller did not give may be ones that the model, or a guard, refuses."""
        inputs = ", ".join(kind_of(each) for each in leaves if isinstance(each, torch.Tensor))
        outcomes = []
        # Kiln goes first, since it survives a bad index, which ends PyTorch's use of a GPU.
        for name, function, refusals in (
            ("Kiln", self._compiled, _OUR_REFUSALS),
            ("PyTorch", self._reference, MODEL_REFUSALS),
        ):
            try:
                outcomes.append(self._outcome(leaves, function, name == "Kiln"))
            except refusals as error:
                if sizes == "given":
                    raise
                return Check(sizes, inputs, None, f"skipped, since {name} refuses them: {first_line(error)}")
        worst, problem = self._compare(*outcomes)
        if not problem:
            return Check(sizes, inputs, worst)
        found = self._search(leaves)
        if found.close_calls and not found.fault:
            calls = " and ".join(found.close_calls)
            return Check(sizes, inputs, None, f"agrees, but for what follows from a near tie in {calls}")
        cause = (
            f"The first node that diverges is {found.fault}."
            if found.fault
            else "A new compile of the model agrees with it, so the model or the settings have changed since."
        )
        raise MismatchError(f"at the {sizes} sizes ({inputs}), {problem}. {cause}")

    def _outcome(self, leaves: list[Any], function: Callable[..., Any], is_kiln: bool) -> dict[str, Any]:  # noqa: FBT001
        """All that a call gives and writes, by name."""

        def call(*args: Any, **kwargs: Any) -> dict[str, Any]:
            results = pytree.tree_leaves(function(*args, **kwargs))
            if is_kiln:
                self._compiled.check_errors()
            return {
                "the number of results": len(results),
                **{f"result {position}": each for position, each in enumerate(results)},
                **{f"input {i}, after the call,": each for i, each in enumerate(pytree.tree_leaves((args, kwargs)))},
                **{f"the buffer {name}": pair[0 if is_kiln else 1] for name, pair in self._states.items()},
            }

        outcome: dict[str, Any] = self._run(leaves, call, is_kiln)
        return outcome

    def _compare(self, mine: dict[str, Any], theirs: dict[str, Any]) -> tuple[float, str]:
        worst = 0.0
        for name, expected in theirs.items():
            error, problem = self._tolerance.compare(mine[name], expected)
            if problem:
                return error, f"{name} {problem}"
            worst = max(worst, error)
        return worst, ""

    def _arguments(self, leaves: list[Any], device: torch.device) -> Any:
        """Copies. A model on a GPU may want some of its inputs on the CPU."""
        stays = main_device(leaves) == device
        copy = lambda each: each.detach().to(each.device if stays else device, copy=True)  # noqa: E731
        return self._structure.unflatten(pytree.tree_map_only(torch.Tensor, copy, leaves))

    def _run(self, leaves: list[Any], function: Callable[..., Any], is_kiln: bool) -> Any:  # noqa: FBT001
        args, kwargs = self._arguments(leaves, self._device if is_kiln else self._reference_device)
        with keeping(self._written), keeping_generators(self._device), _without_tf32():
            return pytree.tree_map_only(torch.Tensor, torch.clone, function(*args, **kwargs))

    @one_at_a_time
    def _search(self, leaves: list[Any]) -> Divergence:
        try:
            exported = self._model if isinstance(self._model, ExportedProgram) else self._export(leaves)
            return Search(exported, self._settings, self._tolerance, functools.partial(self._run, leaves)).find()
        except MODEL_REFUSALS as error:
            return Divergence(f"unknown, since the search for it failed: {first_line(error)}")

    def _export(self, leaves: list[Any]) -> ExportedProgram:
        """With the compiled module's ranges, since those choose the kernels."""
        ranged = [
            _spanning(described(port), leaf) if port["kind"] == "tensor" else leaf
            for port, leaf in zip(self._description["inputs"], leaves, strict=True)
        ]
        tracer = Tracer(self._model, self._structure.unflatten(ranged), self._reference_device)
        return tracer.export([leaves[each.leaf].shape[each.axis] for each in tracer.dimensions])


def _keywords(compiled: CompiledModule) -> dict[str, Any]:
    """For compiling parts of it in the same way, with no trace left."""
    own = SETTINGS[compiled].keywords if compiled in SETTINGS else local_keywords(model_of(compiled))
    return {name: value for name, value in own.items() if name not in ("kernels", "custom_engine_cache", "debug")}


def _spanning(spec: Input, example: torch.Tensor) -> Input:
    high = list(map(max, spec.max_shape, example.shape))
    return Input(min_shape=spec.min_shape, opt_shape=spec.opt_shape, max_shape=high, dtype=spec.dtype)


def _types(compiled: CompiledModule) -> list[torch.dtype]:
    model = model_of(compiled)
    names = {name for recipe in model.recipes for name in _core.types_in(recipe)}
    if model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        names.add("float16")  # PyTorch's own products are no more exact.
    return [*(getattr(torch, name) for name in names), *(weight.dtype for weight in model.weights.values())]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds to TF32 by default, which would count against the engine."""
    cudnn: Any = torch.backends.cudnn
    rounding = [switch for switch in (cudnn.conv, cudnn.rnn) if switch.fp32_precision == "tf32"]
    try:
        for switch in rounding:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch in rounding:
            switch.fp32_precision = "tf32"
