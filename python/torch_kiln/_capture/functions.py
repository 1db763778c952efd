"""Whatever can be called, as the module that export needs."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame


class Function(torch.nn.Module):
    """Its `_owner` has the modules that the function uses, so that their tensors have names and their state is seen."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        used = _modules_of(function)
        self._owner = next(iter(used.values())) if len(used) == 1 else torch.nn.Module()
        self._owner._modules.update(used if len(used) > 1 else {})
        self._function = function
        if inspect.isfunction(function) or inspect.ismethod(function):
            self.forward = function  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Export reads the names of the arguments from here, unless the function has taken this place."""
        return self._function(*args, **kwargs)


def _modules_of(function: Any, seen: frozenset[Any] = frozenset()) -> dict[str, torch.nn.Module]:
    """A method's own, or else those that the function or a function that it wraps names."""
    named: dict[str, Any] = {}
    if inspect.ismethod(function):
        owner = function.__self__
        named = {"self": owner} if isinstance(owner, torch.nn.Module) else dict(getattr(owner, "__dict__", {}))
    elif isinstance(function, functools.partial):
        named = {"function": function.func, **{str(i): each for i, each in enumerate(function.args)}}
        named |= function.keywords
    elif inspect.isfunction(function):
        code = function.__code__
        named = {
            name: function.__globals__[name] for name in code.co_names if _is_module(function.__globals__.get(name))
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                named[name] = cell.cell_contents
    found: dict[str, torch.nn.Module] = {}
    for name, value in named.items():
        if _is_module(value):
            found[name] = value
        elif callable(value) and id(value) not in seen:
            found = _modules_of(value, seen | {id(function), id(value)}) | found
    return found


def _is_module(value: Any) -> bool:
    """Export takes TorchScript's tensors only as constants."""
    return isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule)


def as_module(model: Any) -> torch.nn.Module:
    """What `torch.compile` has wrapped is taken out, unless the wrapper has hooks of its own."""
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"Kiln compiles an nn.Module, a function or an ExportedProgram, not {what}")
    if isinstance(model, eval_frame.OptimizedModule) and not (model._forward_hooks or model._forward_pre_hooks):
        model = model._orig_mod
    return model if isinstance(model, torch.nn.Module) else Function(inspect.unwrap(model, stop=_is_users))


def _is_users(function: Any) -> bool:
    """`functools.wraps` copies the marks that Dynamo leaves on its wrappers, but not their code."""
    return getattr(function, "__globals__", None) is not vars(eval_frame)
