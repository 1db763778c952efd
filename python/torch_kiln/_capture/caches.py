"""Hugging Face's key-value caches as pytrees, which export needs of whatever a model takes or returns."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._names import qualified_name, short_name

_BASES = ("Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin")
# The names of the attributes that are children, and of each other one its kind and value. It can be saved as JSON.
Context = list[Any]


def register_caches() -> None:
    """Lets `torch.export` take and return the caches of transformers. Call it once the model's class is imported."""
    for name, kind in _classes().items():
        if kind not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(
                kind,
                _flatten,
                functools.partial(_unflatten, kind),
                serialized_type_name=name,
                flatten_with_keys_fn=_flatten_with_keys,
            )


def _classes() -> dict[str, type]:
    module = sys.modules.get("transformers.cache_utils")
    found = [getattr(module, name) for name in _BASES if hasattr(module, name)]
    for kind in found:
        found += kind.__subclasses__()
    return {qualified_name(kind): kind for kind in found}


def _flatten(cache: Any) -> tuple[list[Any], Context]:
    children, fixed = {}, {}
    for name, value in vars(cache).items():
        match value:
            case None | bool() | str():
                fixed[name] = ["plain", value]
            case type():
                fixed[name] = ["class", qualified_name(value)]
            case torch.dtype() | torch.device():
                fixed[name] = [type(value).__name__, short_name(value)]
            case _:
                children[name] = value
    return list(children.values()), [list(children), fixed]


def _flatten_with_keys(cache: Any) -> tuple[list[Any], Context]:
    children, context = _flatten(cache)
    return list(zip(map(pytree.GetAttrKey, context[0]), children, strict=True)), context


def _unflatten(kind: type, children: Any, context: Context) -> Any:
    cache: Any = object.__new__(kind)
    names, fixed = context
    vars(cache).update(zip(names, children, strict=True), **{name: _decode(*each) for name, each in fixed.items()})
    return cache


@functools.cache
def _decode(kind: str, value: Any) -> Any:
    if kind == "class":
        return _classes()[value]
    return torch.device(value) if kind == "device" else getattr(torch, value) if kind == "dtype" else value


@contextlib.contextmanager
def refusing_changed_caches(module: torch.nn.Module) -> Iterator[None]:
    """Export sees writes to a cache's tensors. It would drop any other change to a cache that the caller passes."""
    kinds = tuple(_classes().values())
    before: list[tuple[Any, tuple[list[Any], pytree.TreeSpec]]] = []

    def remember(_module: Any, *inputs: Any) -> None:
        leaves = pytree.tree_leaves(inputs, is_leaf=lambda each: isinstance(each, kinds))
        before[:] = [(leaf, pytree.tree_flatten(leaf)) for leaf in leaves if isinstance(leaf, kinds)]

    def compare(*_: Any) -> None:
        for cache, (old_leaves, old_structure) in before:
            leaves, structure = pytree.tree_flatten(cache)
            if structure != old_structure or list(map(id, leaves)) != list(map(id, old_leaves)):
                raise UnsupportedOperatorError(
                    f"the model replaces parts of the {type(cache).__name__} that it is given, and a compiled module "
                    "can only write into tensors. Pass a StaticCache that the model has already run on, or use "
                    'torch.compile(model.forward, backend="kiln").'
                )

    with module.register_forward_pre_hook(remember, with_kwargs=True), module.register_forward_hook(compare):
        yield
