"""PyTorch's descriptions of nested containers, as the trees that C++ walks on each call."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree as pytree

from torch_kiln._core import Tree
from torch_kiln._errors import InputError

_PLAIN = {
    tuple: Tree.Kind.TUPLE,
    list: Tree.Kind.LIST,
    immutable_list: Tree.Kind.LIST,
    dict: Tree.Kind.DICT,
    immutable_dict: Tree.Kind.DICT,
}

Leaves = Iterator[Callable[[str], Tree]]


def slot_leaf(slot: int) -> Callable[[str], Tree]:
    """A leaf that differs from call to call."""
    return lambda name: Tree(Tree.Kind.LEAF, name, slot)


def constant_leaf(value: Any) -> Callable[[str], Tree]:
    """A leaf that tracing has fixed."""
    return lambda name: Tree(Tree.Kind.CONSTANT, name, detail=value)


def argument_tree(structure: pytree.TreeSpec, name: str, leaves: Leaves) -> Tree:
    """Takes an argument apart."""

    def children_of(structure: pytree.TreeSpec, name: str) -> Callable[[Any], Any]:
        flatten = pytree.SUPPORTED_NODES[structure.type].flatten_fn

        def checked(value: Any) -> Any:
            is_named_tuple = structure.type is collections.namedtuple and isinstance(value, tuple)
            if is_named_tuple or isinstance(value, structure.type if isinstance(structure.type, type) else ()):
                children, context = flatten(value)
                fields = getattr(structure.context, "_fields", None)
                if getattr(value, "_fields", fields) == fields if is_named_tuple else context == structure.context:
                    return children
            raise InputError(f"input {name} must have the structure {structure}, and is a {type(value).__name__}")

        return checked

    return _tree(structure, name, leaves, children_of)


def result_tree(structure: pytree.TreeSpec, leaves: Leaves) -> Tree:
    """Puts the result together."""

    def builder_of(structure: pytree.TreeSpec, _: str) -> Callable[[Any], Any]:
        unflatten = pytree.SUPPORTED_NODES[structure.type].unflatten_fn
        return lambda children: unflatten(children, structure.context)

    return _tree(structure, "result", leaves, builder_of)


def _tree(structure: pytree.TreeSpec, name: str, leaves: Leaves, custom: Callable[..., Any]) -> Tree:
    if structure.is_leaf():
        return next(leaves)(name)
    kind = _PLAIN.get(structure.type, Tree.Kind.CUSTOM)
    keys = tuple(structure.context if kind == Tree.Kind.DICT else range(structure.num_children))
    children = [
        _tree(child, f"{name}[{key!r}]", leaves, custom) for key, child in zip(keys, structure.children(), strict=True)
    ]
    return Tree(kind, name, detail=custom(structure, name) if kind == Tree.Kind.CUSTOM else keys, children=children)
