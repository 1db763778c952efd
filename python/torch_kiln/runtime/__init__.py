"""Torch-TensorRT's run-time switches. Most ask for what Kiln always does, and so change nothing."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn, Self

from torch_kiln._config.foreign_settings import NO_WEIGHT_STREAMING
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln.runtime._engine_module import TorchTensorRTModule as TorchTensorRTModule

PythonTorchTensorRTModule = TorchTensorRTModule

_modes = {"cudagraphs": False, "multi_device_safe": False}


class _Switch:
    """Sets a mode at once, and as a context sets it back."""

    def __init__(self, name: str, value: Any) -> None:
        self._before = {name: _modes[name]}
        _modes[name] = bool(value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _modes.update(self._before)


@contextlib.contextmanager
def enable_cudagraphs(compiled_module: Any, *, cuda_graph_strategy: str | None = None) -> Iterator[Any]:  # noqa: ARG001
    """Yields the module, whose engines always launch as CUDA graphs."""
    with _Switch("cudagraphs", value=True):
        yield compiled_module


def set_cudagraphs_mode(mode: bool) -> None:  # noqa: FBT001
    """Only `get_cudagraphs_mode` reads this."""
    _modes["cudagraphs"] = bool(mode)


def get_cudagraphs_mode() -> bool:
    """What was last asked for."""
    return _modes["cudagraphs"]


def get_whole_cudagraphs_mode() -> bool:
    """Kiln captures no PyTorch steps."""
    return False


def set_multi_device_safe_mode(mode: bool) -> _Switch:  # noqa: FBT001
    """A call always runs on its engine's GPU, and checks that its inputs are there."""
    return _Switch("multi_device_safe", mode)


def optimization_profile(module: Any, profile: int | str | None) -> contextlib.nullcontext[Any]:
    """One engine spans all profiles, and picks kernels by the sizes of each call."""
    if profile not in (None, "auto") and not (type(profile) is int and profile >= 0):
        raise InputError(f'a profile is chosen by its index, by "auto" or by None, and got {profile!r}')
    return contextlib.nullcontext(module)


def enable_pre_allocated_outputs(module: Any) -> contextlib.nullcontext[Any]:
    """Outputs come from PyTorch's caching allocator, and are the caller's to keep."""
    return contextlib.nullcontext(module)


def enable_output_allocator(module: Any) -> contextlib.nullcontext[Any]:
    """Any engine can give sizes that depend on data."""
    return contextlib.nullcontext(module)


def weight_streaming(module: Any) -> NoReturn:  # noqa: ARG001
    """Refused."""
    raise UnsupportedOperatorError(f"weight streaming is refused: {NO_WEIGHT_STREAMING}")


@dataclasses.dataclass
class RuntimeCache:
    """Kiln compiles nothing during a call, so this stays empty."""

    path: str = ""
    autosave: bool = True


@dataclasses.dataclass
class RuntimeSettings:
    """These steer the compiles that TensorRT-RTX makes during calls, and Kiln makes none."""

    dynamic_shapes_kernel_specialization_strategy: str = "lazy"
    cuda_graph_strategy: str = "disabled"
    runtime_cache: RuntimeCache | str | None = None


def runtime_config(targets: Any, **overrides: Any) -> contextlib.nullcontext[Any]:
    """Takes the fields of `RuntimeSettings`."""
    RuntimeSettings(**overrides)
    return contextlib.nullcontext(targets)


def runtime_cache(targets: Any, path: str = "", autosave: bool = True) -> contextlib.nullcontext[RuntimeCache]:  # noqa: ARG001, FBT001, FBT002
    """See `RuntimeCache`."""
    return contextlib.nullcontext(RuntimeCache(path, autosave))


def set_dynamic_shapes_kernel_strategy(targets: Any, strategy: str) -> contextlib.nullcontext[Any]:
    """See `RuntimeSettings`."""
    return runtime_config(targets, dynamic_shapes_kernel_specialization_strategy=strategy)
