"""Lets export give ranges to the arguments that `**kwargs` takes."""

import contextlib
import functools
import inspect
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch


class _Spreading(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.arguments.update(bound.arguments.pop(list(self.parameters)[-1], {}))
        return bound


def spreading_keywords(module: torch.nn.Module, keywords: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    """Export expects them now in one dict and now among the named arguments. This makes it the latter throughout."""
    original = module.forward
    declared = inspect.signature(original).parameters.values()
    named = {each.name for each in declared if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    if named.issuperset(keywords):
        return contextlib.nullcontext()

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    forward.__signature__ = _Spreading(list(declared))  # type: ignore[attr-defined]
    return mock.patch.object(module, "forward", forward)
