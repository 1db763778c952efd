"""When a result counts as PyTorch's."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch

from torch_kiln._names import kind_of

# The error that is allowed by default, as a share of a result's largest value, by the narrowest type in the model.
_SHARES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol`, and by `rtol` times the largest value in its tensor."""

    rtol: float
    atol: float = 0.0
    is_default: bool = False  # Whether a result of a narrow type may raise `rtol`.

    @classmethod
    def for_types(cls, types: Iterable[Any]) -> "Tolerance":
        """The default for a model that computes in these."""
        return cls(max(_SHARES.get(each, 0) for each in (torch.float64, *types)), is_default=True)

    def compare(self, actual: Any, expected: Any) -> tuple[float, str]:
        """The share of the allowed error that a tensor or a number uses, and past 1 what is wrong with it."""
        if not isinstance(expected, torch.Tensor | float) or not isinstance(actual, torch.Tensor | float):
            is_same = type(actual) is type(expected) and actual == expected
            return (0.0, "") if is_same else (math.inf, f"is {actual!r}, and PyTorch's is {expected!r}")
        mine, theirs = (torch.as_tensor(each).detach().cpu() for each in (actual, expected))
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            return math.inf, f"is {kind_of(mine)}, and PyTorch's is {kind_of(theirs)}"
        shares = self._shares(mine, theirs)
        if (worst := float(shares.max()) if shares.numel() else 0.0) <= 1:
            return worst, ""
        at = [int(each) for each in torch.unravel_index(shares.argmax(), shares.shape)] if shares.dim() else []
        return worst, (
            f"differs from PyTorch's in {int((shares > 1).sum())} of {shares.numel()} elements: "
            f"at {at} it is {mine[tuple(at)].item():.7g}, not {theirs[tuple(at)].item():.7g}"
        )

    def _shares(self, mine: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        if not (theirs.is_floating_point() or theirs.is_complex()):
            return torch.where(mine == theirs, 0.0, math.inf)
        real = theirs.dtype.to_real()
        rtol = max(self.rtol, _SHARES.get(real, self.rtol)) if self.is_default else self.rtol
        mine, theirs = (each.to(torch.complex128 if each.is_complex() else torch.float64) for each in (mine, theirs))
        # A mask's value says nothing of how large the others are.
        is_ordinary = theirs.abs() < min(torch.finfo(real).max / 2, 1e9)
        largest = torch.where(is_ordinary, theirs.abs(), 0).max() if theirs.numel() else 0.0
        allowed = self.atol + rtol * torch.where(is_ordinary, largest, theirs.abs())
        is_same = (mine == theirs) | (mine.isnan() & theirs.isnan())
        return torch.where(is_same, 0.0, ((mine - theirs).abs() / allowed).nan_to_num(math.inf, math.inf))
