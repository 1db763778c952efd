"""The tensors of a compiled model. Devices hold only what is prepared from them, so the originals stay on the host."""

import itertools
from collections.abc import Hashable, Mapping

import torch

from torch_kiln import _core
from torch_kiln._tensors import identity_of

_ALIGNMENT = 64


def snapshot(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies on the host. The dense ones share an allocation, which is quicker to fill than many are."""
    dense = {name: each for name, each in tensors.items() if each.layout == torch.strided and not each.is_quantized}
    starts = [0, *itertools.accumulate(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in dense.values())]
    with torch.inference_mode(mode=False), torch.no_grad():
        memory = _core.host_bytes(starts[-1] + _ALIGNMENT)
        copies = {
            name: memory[start : start + each.nbytes].view(each.dtype).view(each.shape).copy_(each)
            for (name, each), start in zip(dense.items(), starts, strict=False)
        }
        return copies | {
            name: each.detach().to("cpu", copy=True) for name, each in tensors.items() if name not in dense
        }


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one could stand for the other."""
    if identity_of(first) == identity_of(second):
        return True
    if (first.dtype, first.shape, first.layout, second.layout) != (second.dtype, second.shape, *[torch.strided] * 2):
        return False
    return torch.equal(bytes_of(first), bytes_of(second))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in row-major order, on the host."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, [1]).view(torch.uint8)


class Inventory:
    """Gives each tensor of a model one name, over all of its variants."""

    def __init__(self) -> None:
        self.originals: dict[str, torch.Tensor] = {}
        self._names: dict[Hashable, str] = {}
        self._aliases: dict[str, set[str]] = {}
        self._seen: list[torch.Tensor] = []  # An identity holds for as long as its tensor lives.

    def add(self, name: str, tensor: torch.Tensor) -> str:
        """Traces may each give one name to a constant of their own."""
        self._seen.append(tensor)
        if (identity := identity_of(tensor)) not in self._names:
            candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
            self._names[identity] = next(
                each for each in candidates if same_values(self.originals.setdefault(each, tensor), tensor)
            )
        self._aliases.setdefault(name, set()).add(self._names[identity])
        return self._names[identity]

    def names(self, used: set[str]) -> dict[str, str | None]:
        """The tensor that each of the model's names stands for, if there is one and it is used."""
        return {name: min(own) if len(own) == 1 and own <= used else None for name, own in self._aliases.items()}

    def parameters(self) -> list[str]:
        """The names of those that are trained."""
        return [name for name, own in self._aliases.items() if isinstance(self.originals[min(own)], torch.nn.Parameter)]
