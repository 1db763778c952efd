"""Torch-TensorRT's way to name a GPU."""

import re
from typing import Any

import torch

from torch_kiln._config.enums import DeviceType
from torch_kiln._errors import InputError, UnsupportedOperatorError

NO_DLA = "Kiln does not run on a DLA"


class Device:
    """A GPU, as "cuda:N", as "gpu:N" or by `gpu_id`. A DLA can be named, and compiling for it is refused."""

    def __init__(
        self,
        spec: str | None = None,
        /,
        *,
        gpu_id: int | None = None,
        dla_core: int = -1,
        allow_gpu_fallback: bool = False,
    ) -> None:
        if (spec is None) == (gpu_id is None and dla_core < 0):
            raise InputError('a Device takes either a name such as "cuda:0", or gpu_id and dla_core')
        if spec is not None:
            match = re.fullmatch(r"(cuda|gpu|dla)(?::(\d+))?", str(spec).lower())
            if match is None:
                raise InputError(f'a Device is named "cuda:N", "gpu:N" or "dla:N", and got {spec!r}')
            gpu_id, dla_core = (0, int(match[2] or 0)) if match[1] == "dla" else (int(match[2] or 0), -1)
        self.gpu_id = gpu_id or 0
        self.dla_core = dla_core
        self.allow_gpu_fallback = allow_gpu_fallback
        self.device_type = DeviceType.GPU if dla_core < 0 else DeviceType.DLA

    @classmethod
    def _from(cls, device: "Device | torch.device | str") -> "Device":
        return device if isinstance(device, Device) else cls(str(device))

    @classmethod
    def _current_device(cls) -> "Device":
        return cls(gpu_id=torch.cuda.current_device())

    def to(self, kind: type) -> Any:
        """The same as a `torch.device`."""
        if kind is not torch.device:
            raise InputError(f"a Device converts to torch.device alone, not to {kind}")
        if self.device_type is DeviceType.DLA:
            raise UnsupportedOperatorError(f"{self} is refused: {NO_DLA}")
        return torch.device("cuda", self.gpu_id)

    def __repr__(self) -> str:
        """The call that makes it."""
        return f'Device("cuda:{self.gpu_id}")' if self.dla_core < 0 else f'Device("dla:{self.dla_core}")'


def torch_device(device: Any) -> torch.device:
    """PyTorch's name for a device that is given in either library's way."""
    if isinstance(device, dict):
        device = Device(**{key: value for key, value in device.items() if key != "device_type"})
    elif isinstance(device, str) and device.lower().startswith(("gpu", "dla")):
        device = Device(device)
    try:
        return device.to(torch.device) if isinstance(device, Device) else torch.device(device)  # type: ignore[no-any-return]
    except UnsupportedOperatorError:
        raise
    except (RuntimeError, TypeError) as error:
        raise InputError(f'a device is named as "cpu", "cuda" or "cuda:0" is, and got {device!r}') from error


def set_device(gpu_id: int) -> None:
    """Makes a GPU the current one."""
    torch.cuda.set_device(gpu_id)
