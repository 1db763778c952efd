"""The classes that a file names. One that this process has defined is used, and any other gets a stand-in."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import _pytree as pytree

from torch_kiln._names import qualified_name


class Record(collections.OrderedDict[str, Any]):
    """Stands in for a dataclass or a model's output class. Its fields are read by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        """A field."""
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        """A field, or several."""
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record(zip(keys, values, strict=True)),
    serialized_type_name="torch_kiln.Record",
    flatten_with_keys_fn=lambda record: (
        [(pytree.MappingKey(key), item) for key, item in record.items()],
        list(record),
    ),
)


def latest_named(name: str, kinds: Iterable[Any]) -> Any:
    """None if there is none."""
    return next((kind for kind in reversed(list(kinds)) if qualified_name(kind) == name), None)


def subclasses(base: type) -> Iterator[Any]:
    """All that this process has defined."""
    direct: list[type] = type.__subclasses__(base)
    for kind in direct:
        yield kind
        yield from subclasses(kind)


def named_tuple(name: str, fields: list[str]) -> Any:
    """`namedtuple` evaluates the names that it gets, so the stand-in gets its own afterwards."""
    known = (kind for kind in subclasses(tuple) if getattr(kind, "_fields", None) == tuple(fields))
    if found := latest_named(name, known):
        return found
    own_names = [f"field_{i}" for i in range(len(fields))]
    base: Any = collections.namedtuple("Fields", own_names)  # type: ignore[misc]
    module, _, short = name.rpartition(".")
    members = {field: getattr(base, own) for field, own in zip(fields, own_names, strict=True) if field[:1] != "_"}

    def described(self: Any) -> str:
        return f"{short}({', '.join(f'{field}={value!r}' for field, value in self._asdict().items())})"

    return type(short, (base,), {**members, "_fields": tuple(fields), "__module__": module, "__repr__": described})


def field_names(structure: pytree.TreeSpec) -> list[str] | None:
    """A dataclass lists them beside those that are None, and most other classes alone."""
    context = structure.context
    for names in (context, *context[:1]) if isinstance(context, list | tuple) else ():
        if isinstance(names, list | tuple) and [type(name) for name in names] == [str] * structure.num_children:
            return list(names)
    return None


def with_plain_dicts(structure: pytree.TreeSpec) -> pytree.TreeSpec:
    """A caller passes a dict for an argument whose class is missing."""
    if structure.is_leaf():
        return structure
    kind = dict if structure.type is Record else structure.type
    return pytree.TreeSpec(kind, structure.context, [with_plain_dicts(child) for child in structure.children()])
