"""What a model changes in Python while it runs. A trace holds none of that, so it must not matter to the next call."""

import collections
import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torch_kiln._errors import MODEL_REFUSALS, UnsupportedOperatorError
from torch_kiln._graph.places import plain_path
from torch_kiln._tensors import keeping, keeping_generators, main_device, seeded
from torch_kiln._tolerance import Tolerance

_MODULES_OWN = vars(torch.nn.Module()).keys()
_MUTABLE = (dict, list, set, collections.deque)
_UNLIKELY_SEED = 0x6B696C6E
_MISSING = object()


def _items(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


class Snapshot:
    """The items of some containers, and of the plain containers inside them."""

    def __init__(self) -> None:
        # By each container's identity: the container, its items, and the form of an item's name.
        self._saved: dict[int, tuple[Any, dict[Any, Any], Callable[[Any], str]]] = {}

    @classmethod
    def of_attributes(cls, module: torch.nn.Module) -> "Snapshot":
        """Those of the module and of its submodules, buffers included."""
        snapshot = cls()
        for path, each in module.named_modules():
            prefix = f"{plain_path(path)}." if plain_path(path) else ""
            # TorchScript has tables of its own.
            for table in () if isinstance(each, torch.jit.ScriptModule) else (vars(each), each._buffers):
                snapshot._saved[id(table)] = (table, dict(table), prefix.__add__)
            for name in vars(each).keys() - _MODULES_OWN:
                snapshot.add(prefix + name, vars(each)[name])
        return snapshot

    def add(self, name: str, value: Any) -> None:
        """Anything but a plain container is left out."""
        if isinstance(value, (tuple, *_MUTABLE)) and id(value) not in self._saved:
            items = _items(value)
            self._saved[id(value)] = (value, items, lambda key: f"{name}[{key!r}]")
            for key, item in items.items():
                if isinstance(item, (tuple, *_MUTABLE)):
                    self.add(f"{name}[{key!r}]", item)

    def changes(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """The container, the name, the old and the new value of each item that was added, replaced or removed."""
        for container, old, name_of in self._saved.values():
            new = _items(container)
            for key in old | new:
                if not _is_same(before := old.get(key, _MISSING), after := new.get(key, _MISSING)):
                    yield container, name_of(key), before, after

    def restore(self) -> None:
        """Puts the items back."""
        for container in {id(each): each for each, *_ in self.changes()}.values():
            items = self._saved[id(container)][1]
            container.clear()
            if isinstance(container, dict):
                for key, item in items.items():
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(items.values())


@contextlib.contextmanager
def noting_changed_attributes(module: torch.nn.Module) -> Iterator[list[str]]:
    """Around a trace. It gives the names of what the model changed, other than its buffers, and undoes that."""
    changed: list[str] = []
    during: list[Snapshot] = []  # Export has stand-ins in the model by then.

    generators = _generator_states()

    def compare(*_: Any) -> None:
        buffers = {id(each._buffers) for each in module.modules()}
        changed[:] = [
            name
            for container, name, old, _ in during[-1].changes()
            if not (id(container) in buffers and isinstance(old, torch.Tensor))
        ]
        changed.extend(f"the state of {name}" for name, now in _generator_states().items() if now != generators[name])

    before = Snapshot.of_attributes(module)
    try:
        with (
            module.register_forward_pre_hook(lambda *_: during.append(Snapshot.of_attributes(module)), prepend=True),
            module.register_forward_hook(compare),
            warnings.catch_warnings(),
        ):
            # Export's warning does not know whether the change matters.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            yield changed
    finally:
        before.restore()


def _generator_states() -> dict[str, Any]:
    """A number from one of these would become a constant."""
    return {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state(legacy=False))}


def refuse_carried_state(
    module: torch.nn.Module, changed: Sequence[str], examples: Callable[[], Any], written: Iterable[Any]
) -> None:
    """Many models only fill a cache or keep a result. So this runs one twice, and sees whether it answers alike."""
    buffers = [(each._buffers, name, old) for each in module.modules() for name, old in each._buffers.items()]
    tensors = [each for each in (*module.buffers(), *written) if isinstance(each, torch.Tensor)]

    def outcome() -> list[Any]:
        args, kwargs = examples()
        device = main_device([*module.parameters(), *pytree.tree_leaves((args, kwargs))]) or torch.device("cpu")
        with keeping(tensors), keeping_generators(device):
            results = pytree.tree_leaves(module(*args, **kwargs))
            results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
        for table, name, old in buffers:
            table[name] = table[name] if old is None else old
        return list(results)

    before, first, second = Snapshot.of_attributes(module), None, None
    try:
        with contextlib.suppress(*MODEL_REFUSALS):
            first = outcome()
            second = outcome()
    finally:
        before.restore()
    # An example that PyTorch itself refuses shows nothing.
    if first is not None and not _agree(first, second):
        raise UnsupportedOperatorError(
            f"the model carries {', '.join(changed)} from one call to the next, and a compiled module carries only "
            "buffers. Keep state in a tensor from register_buffer, or pass it in and return it. Draw random numbers "
            'with PyTorch. Or use torch.compile(model, backend="kiln").'
        )


def _agree(first: list[Any], second: list[Any] | None) -> bool:
    if second is None or len(first) != len(second):
        return False
    return not any(Tolerance.for_types([torch.float32]).compare(*pair)[1] for pair in zip(second, first, strict=True))


@contextlib.contextmanager
def refusing_changed_arguments(module: torch.nn.Module) -> Iterator[None]:
    """Around a trace. What the model puts into a caller's dict or list would be lost, unless it returns that too."""
    during: list[Snapshot] = []

    def remember(_module: Any, args: Any, kwargs: Any) -> None:
        during.append(Snapshot())
        for name, value in (*((f"args[{i}]", each) for i, each in enumerate(args)), *kwargs.items()):
            during[-1].add(name, value)

    def compare(_module: Any, _args: Any, result: Any) -> None:
        returned = Snapshot()
        returned.add("result", result)
        for container, name, _, new in during[-1].changes():
            if new is not _MISSING and id(container) not in returned._saved:
                raise UnsupportedOperatorError(
                    f"the model sets {name}, and a compiled module can only write into its caller's tensors. Return "
                    "the new value, or write it with copy_(), or let the model work on a copy of the container."
                )

    with (
        module.register_forward_pre_hook(remember, prepend=True, with_kwargs=True),
        module.register_forward_hook(compare),
    ):
        yield


@contextlib.contextmanager
def noting_a_new_seed() -> Iterator[Callable[[], bool]]:
    """Around a trace, which leaves out `torch.manual_seed`. It gives a function that says if the model called that."""
    with seeded(_UNLIKELY_SEED):
        yield lambda: torch.initial_seed() != _UNLIKELY_SEED
