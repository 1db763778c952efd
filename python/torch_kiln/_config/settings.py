"""The keywords of `compile`: the ones that Python acts on, and the engine's own in src/compile/options.h."""

import copy
import dataclasses
import difflib
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from torch_kiln import _core
from torch_kiln._config.device import torch_device
from torch_kiln._config.enums import torch_dtype
from torch_kiln._config.foreign_settings import ACCEPTED, REFUSED, RENAMED, refuse_unless_default, under_present_names
from torch_kiln._errors import InputError, PlatformError
from torch_kiln._lowering.passes import checked_disabled_passes

ENGINE_KEYWORDS = [name for name in dir(_core.Options) if not name.startswith("_")]


@dataclasses.dataclass(init=False)
class CompilationSettings:
    """All settings of one compile. The engine's own, and those that Kiln only accepts, read as attributes too."""

    device: torch.device | None = None
    disable_tf32: bool = False
    torch_executed_ops: Collection[Any] = ()
    torch_executed_modules: Collection[str | type] = ()
    require_full_compilation: bool = False
    fallback_data_dependent_ops: bool = False
    decompose_attention: bool = False
    dryrun: bool | str = False
    debug: bool = False
    immutable_weights: bool = False
    pass_through_build_failures: bool = True
    offload_module_to_cpu: bool = False
    strip_engine_weights: bool = False
    dynamically_allocate_resources: bool = False
    custom_engine_cache: Any = None
    enabled_precisions: Collection[torch.dtype] = ()
    use_explicit_typing: bool = False
    enable_autocast: bool = False
    autocast_low_precision_type: torch.dtype | None = None
    autocast_excluded_nodes: Collection[str] = ()
    autocast_excluded_ops: Collection[Any] = ()
    autocast_max_output_threshold: float = 512.0
    autocast_max_depth_of_reduction: int | None = None
    autocast_calibration_dataloader: Iterable[Any] | None = None
    calibration_dataloader: Iterable[Any] | None = None
    quantize: str | torch.dtype | None = None
    quantize_activations: bool = False
    quantize_excluded_nodes: Collection[str] = ()

    def __init__(self, **keywords: Any) -> None:
        """Checks the names and the types of the keywords. None stands for a setting's default."""
        self._options = _core.Options()
        for name in keywords:
            if name not in ALL_KEYWORDS:
                nearest = difflib.get_close_matches(name, ALL_KEYWORDS, n=1, cutoff=0)[0]
                raise TypeError(f"unknown setting {name!r}; did you mean {nearest!r}?")
        self.keywords = {name: value for name, value in under_present_names(keywords).items() if value is not None}
        for name, value in self.keywords.items():
            if name in REFUSED:
                refuse_unless_default(name, value)
            elif name in ENGINE_KEYWORDS:
                self._set_option(name, _parsed(name, value, getattr(self, name)))
            else:
                setattr(self, name, value if name in ACCEPTED else _parsed(name, value, getattr(self, name)))

    def without_data(self) -> "CompilationSettings":
        """For keeping: a data loader may hold batches on a GPU, and processes of its own."""
        kept = copy.copy(self)
        kept.autocast_calibration_dataloader = kept.calibration_dataloader = None
        kept.keywords = {name: value for name, value in self.keywords.items() if not name.endswith("dataloader")}
        return kept

    def _set_option(self, name: str, value: Any) -> None:
        try:
            setattr(self._options, name, value)
        except TypeError:
            raise InputError(f"the setting {name} cannot take {value!r}") from None

    def __getattr__(self, name: str) -> Any:
        if name in ENGINE_KEYWORDS:
            return getattr(self._options, name)
        if name in ACCEPTED or name in REFUSED:
            return ACCEPTED[name] if name in ACCEPTED else REFUSED[name][0]
        raise AttributeError(name)


WORKING_KEYWORDS = [*(field.name for field in dataclasses.fields(CompilationSettings)), *ENGINE_KEYWORDS]
ALL_KEYWORDS = [*WORKING_KEYWORDS, *ACCEPTED, *REFUSED, *RENAMED]


def _checked_modules(entries: Collection[Any]) -> Collection[Any]:
    for entry in entries:
        if not isinstance(entry, str | type):
            raise TypeError(
                f"torch_executed_modules takes paths and classes, not an instance of {type(entry).__name__}"
            )
    return entries


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "device": torch_device,
    "engine_cache_dir": os.path.expanduser,
    "torch_executed_modules": _checked_modules,
    "disabled_passes": checked_disabled_passes,
    "enabled_precisions": lambda types: tuple(map(torch_dtype, types)),
    "autocast_low_precision_type": torch_dtype,
}


def _parsed(name: str, value: Any, default: Any) -> Any:
    """A setting takes what its default is. One item does for a collection, and a path for a string."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(default, tuple | list):
        value = (value,) if isinstance(value, str) or not isinstance(value, Collection) else tuple(value)
    elif type(default) is float and type(value) is int:
        value = float(value)
    elif type(default) is int and type(value) is float and value.is_integer():
        value = int(value)
    elif default is not None and type(value) is not type(default) and (name, type(value)) != ("dryrun", str):
        raise TypeError(f"the setting {name} takes a {type(default).__name__}, and got {value!r}")
    return _CONVERSIONS[name](value) if name in _CONVERSIONS else value


def choose_device(settings: CompilationSettings, model_device: torch.device) -> torch.device:
    """The device that the engines run on."""
    device = settings.device or model_device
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
    # A file keeps these, and opens where a user's own passes are unknown.
    options.disabled_passes = [name for name, _ in _core.pass_names() if name in options.disabled_passes]
    options._device = core_device(device)
    options._matmul_tf32 = not settings.disable_tf32 and backends.cuda.matmul.fp32_precision == "tf32"
    options._convolution_tf32 = not settings.disable_tf32 and backends.cudnn.conv.fp32_precision == "tf32"
    return options


def core_device(device: torch.device) -> _core.Device:
    """The same device, as the engine names it."""
    return _core.Device(device.type == "cuda", device.index or 0)
