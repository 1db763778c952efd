"""The keywords of `compile`: the ones that Python acts on, and the engine's own in src/compile/options.h."""

import copy
import dataclasses
import difflib
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torch_kiln import _core
from torch_kiln._errors import InputError, PlatformError

_ENGINE_KEYWORDS = [name for name in dir(_core.Options) if not name.startswith("_")]


@dataclasses.dataclass
class CompilationSettings:
    """All settings of one compile. The engine's own read as attributes too."""

    device: torch.device | str | int | None = None
    disable_tf32: bool = False
    torch_executed_ops: Collection[Any] = ()
    torch_executed_modules: Collection[str | type] = ()
    require_full_compilation: bool = False
    fallback_data_dependent_ops: bool = False
    dryrun: bool | str = False
    _options: _core.Options = dataclasses.field(default_factory=_core.Options, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name not in _ENGINE_KEYWORDS:
            raise AttributeError(name)
        return getattr(self._options, name)


def parse_settings(keywords: Mapping[str, Any]) -> CompilationSettings:
    """Checks the names and the types of the keywords."""
    settings = CompilationSettings()
    own = [field.name for field in dataclasses.fields(settings) if field.repr]
    for name, value in keywords.items():
        if name not in own + _ENGINE_KEYWORDS:
            nearest = difflib.get_close_matches(name, own + _ENGINE_KEYWORDS, n=1, cutoff=0)[0]
            raise TypeError(f"unknown setting {name!r}; did you mean {nearest!r}?")
        if value is None:
            continue
        default = getattr(settings, name)
        if isinstance(default, tuple):
            value = (value,) if isinstance(value, str) or not isinstance(value, Collection) else tuple(value)  # noqa: PLW2901
        elif default is not None and type(value) is not type(default) and (name, type(value)) != ("dryrun", str):
            raise TypeError(f"the setting {name} takes a {type(default).__name__}, and got {value!r}")
        setattr(settings if name in own else settings._options, name, value)
    return settings


def choose_device(settings: CompilationSettings, model_device: torch.device) -> torch.device:
    """The device that the engines run on."""
    device = torch.device(model_device if settings.device is None else settings.device)
    if device.type == "cpu":
        if settings.device is None and not settings.simulator and torch.cuda.is_available():
            warnings.warn(
                "Kiln is compiling for the CPU, where the model is, although this machine has a GPU. "
                'Move the model or pass device="cuda" to use it, or pass device="cpu" to keep the CPU.',
                stacklevel=2,
            )
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"Kiln runs on cpu and cuda devices, and was asked for {device}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise PlatformError(f"cannot compile for {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def engine_options(settings: CompilationSettings, device: torch.device) -> _core.Options:
    """The engine's settings, with those that follow from the device and from PyTorch's switches."""
    backends: Any = torch.backends
    options = copy.copy(settings._options)
    options._device = core_device(device)
    options._matmul_tf32 = not settings.disable_tf32 and backends.cuda.matmul.fp32_precision == "tf32"
    options._convolution_tf32 = not settings.disable_tf32 and backends.cudnn.conv.fp32_precision == "tf32"
    return options


def core_device(device: torch.device) -> _core.Device:
    """The same device, as the engine names it."""
    return _core.Device(device.type == "cuda", device.index or 0)
