"""A stand-in for a model that keeps changing."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ShapesCollection
from torch.utils import _pytree as pytree

from torch_kiln._backend import kiln_backend
from torch_kiln._capture.keywords import spreading_keywords
from torch_kiln._compile import compile_exported, one_at_a_time
from torch_kiln._config.settings import CompilationSettings
from torch_kiln._errors import InputError
from torch_kiln._files.kiln_file import File, load
from torch_kiln._files.saving import save
from torch_kiln._module import CompiledModule
from torch_kiln.runtime import weight_streaming

_MOST_VERSIONS = 256
# By default Dynamo overlooks hooks that are added later, and leaves a model to PyTorch after eight versions of it.
_follow = torch._dynamo.config._make_closure_patcher(skip_nnmodule_hook_guards=False, recompile_limit=_MOST_VERSIONS)


def _call(model: Any, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


class _Follower:
    """Dynamo's guards notice a change to whatever the model read, and the engines read weights where they lie."""

    def __init__(self, model: torch.nn.Module, keywords: dict[str, Any]) -> None:
        self.model = model
        self.keywords = {**keywords, "immutable_weights": False}
        self.ranges: Any = None
        self.last_inputs: Any = None
        # Dynamo keeps its graphs with a function's code, so a copy of it keeps this model's apart.
        own_call = types.FunctionType(_call.__code__.replace(), globals())
        self._compiled = torch.compile(own_call, backend=kiln_backend, options=self.keywords)

    def run(self, args: Any, kwargs: Any) -> Any:
        if self.ranges is not None:
            # Dynamo's marks stay on a tensor.
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            for tensor, axes in _ranged((args, kwargs), self.ranges):
                torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        self.last_inputs = args, kwargs
        restore = _follow()
        try:
            with torch.no_grad():
                return self._compiled(self.model, args, kwargs)
        finally:
            restore()

    @one_at_a_time
    def snapshot(self) -> Any:
        if self.last_inputs is None:
            raise InputError("a mutable module is saved for the inputs of its last call, so call it first")
        shapes = ShapesCollection()
        for tensor, axes in _ranged(self.last_inputs, self.ranges):
            shapes[tensor] = axes
        with torch.no_grad(), spreading_keywords(self.model, self.last_inputs[1]):
            program = torch.export.export(self.model, *self.last_inputs, dynamic_shapes=shapes)  # type: ignore[arg-type]
        return compile_exported(program, **self.keywords)


def _ranged(value: Any, ranges: Any) -> Iterator[tuple[torch.Tensor, dict[int, Any]]]:
    """Each tensor with its dynamic axes. The ranges mirror the arguments, and may leave out those that are static."""
    if not ranges:
        return
    if isinstance(value, torch.Tensor):
        given = ranges.items() if isinstance(ranges, Mapping) else enumerate(ranges)
        axes = {axis: dim for axis, dim in given if dim is not None}
        if not all(isinstance(axis, int) and 0 <= axis < value.dim() for axis in axes):
            raise InputError(f"the dynamic axes {list(axes)} are not all those of a tensor of rank {value.dim()}")
        yield value, axes
    elif isinstance(value, Mapping) and isinstance(ranges, Mapping):
        for key in value.keys() & ranges.keys():
            yield from _ranged(value[key], ranges[key])
    elif isinstance(value, list | tuple) and isinstance(ranges, list | tuple):
        for item, its_ranges in zip(value, ranges, strict=False):
            yield from _ranged(item, its_ranges)
    elif value is not None:
        raise InputError(f"the dynamic shapes {ranges!r} do not mirror the argument, a {type(value).__name__}")


class MutableTorchTensorRTModule(torch.nn.Module):
    """Stands in for a model, whose class it extends and whose attributes it shares, and runs it compiled.

    It follows every change, made through either of the two. New values of weights need no work, and anything else,
    such as an added LoRA layer or other inputs, compiles at the next call.
    """

    __slots__ = ("_follower",)
    _follower: _Follower

    def __new__(cls, pytorch_model: torch.nn.Module, **_keywords: Any) -> "MutableTorchTensorRTModule":
        """The class depends on the model's."""
        if not isinstance(pytorch_model, torch.nn.Module) or isinstance(pytorch_model, torch.jit.ScriptModule):
            raise TypeError(f"a mutable module stands in for a plain nn.Module, not for a {type(pytorch_model)}")
        return object.__new__(_joined(cls, type(_original(pytorch_model))))  # type: ignore[arg-type]

    def __init__(self, pytorch_model: torch.nn.Module, **keywords: Any) -> None:
        model, settings = _original(pytorch_model), CompilationSettings(**keywords)
        if settings.device is not None:
            model.to(settings.device)
        object.__setattr__(self, "__dict__", vars(model))
        object.__setattr__(self, "_follower", _Follower(model, {**settings.keywords, "offload_module_to_cpu": False}))

    @property
    def original_model(self) -> torch.nn.Module:
        """The model, uncompiled."""
        return self._follower.model

    pytorch_model = original_model

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model as it is now."""
        return self._follower.run(args, kwargs)

    def set_expected_dynamic_shape_range(
        self, args_dynamic_shape: Sequence[Any], kwargs_dynamic_shape: Mapping[str, Any] | None = None
    ) -> None:
        """Names the axes that will vary, as `{axis: torch.export.Dim}` for each tensor, which saves a compile."""
        self._follower.ranges = tuple(args_dynamic_shape), dict(kwargs_dynamic_shape or {})

    def set_weight_streaming_ctx(self, requested_budget: int | None = None) -> None:  # noqa: ARG002
        """Refused."""
        weight_streaming(self)

    @staticmethod
    def save(module: "MutableTorchTensorRTModule", path: File) -> None:
        """Writes the model as it is now, compiled for the last call's inputs and for the expected ranges."""
        save(module._follower.snapshot(), path)

    @staticmethod
    def load(path: File) -> CompiledModule:
        """What `save` wrote. It is an ordinary compiled module, since the model's own code would need a pickle."""
        return load(path)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """A copy stands in for a copy of the model."""
        return _restored, (self._follower.model, self._follower.keywords, self._follower.ranges)


def _restored(model: torch.nn.Module, keywords: dict[str, Any], ranges: Any) -> MutableTorchTensorRTModule:
    module = MutableTorchTensorRTModule(model, **keywords)
    module._follower.ranges = ranges
    return module


def _original(model: Any) -> Any:
    return model.original_model if isinstance(model, MutableTorchTensorRTModule) else getattr(model, "_orig_mod", model)


@functools.cache
def _joined(mutable: type, model: Any) -> type:
    """Pipelines check a model's class and its name, and read the signature of its `forward`."""

    @functools.wraps(model.forward)
    def forward(self: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    return type(model.__name__, (mutable, model), {"forward": forward, "__module__": model.__module__})
