"""What a Python converter builds with."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_kiln._config.settings import CompilationSettings

_library = torch.library.Library("kiln", "FRAGMENT")
_library.define(
    "cuda_kernel(Tensor[] inputs, Tensor[] like, str name, str source, SymInt[] sizes, SymInt blocks, int threads)"
    " -> Tensor[]"
)
torch.library.register_fake(
    "kiln::cuda_kernel", lambda _inputs, like, *_: [each.new_empty(each.shape) for each in like], lib=_library
)


class SourceIR(enum.Enum):
    """Torch-TensorRT's label for a layer. Kiln names each layer after its node, and does not read it."""

    NN = enum.auto()
    ACC = enum.auto()
    ATEN = enum.auto()
    PRIM = enum.auto()
    TORCHTRT_LOWERED = enum.auto()
    UNKNOWN = enum.auto()


class Net:
    """Adds to the engine's network. Any ATen operator is a method: `net.relu(x)`, `net.add.Tensor(x, y)`.

    A converter's tensors are symbolic torch.Tensors, so `torch.relu(x)` and `x + y` add the same nodes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        """An ATen operator."""
        if name.startswith("add_") and not hasattr(torch.ops.aten, name):
            raise AttributeError(
                f"ctx.net.{name} is TensorRT's, and ctx.net is Kiln's builder. Emit the ATen operator instead, as in "
                "ctx.net.add(x, y), or use torch_kiln.dynamo.conversion.impl. Both return tensors, not layers."
            )
        return getattr(torch.ops.aten, name)

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A number, a size, a nested list, an array or a tensor as a tensor of the network."""
        if isinstance(value, torch.Tensor):
            return value.to(self._device, dtype)
        if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
            return torch.full((), value, dtype=dtype, device=self._device)  # type: ignore[arg-type]
        return torch.tensor(value, dtype=dtype, device="cpu").to(self._device)

    def cuda_kernel(
        self,
        source: str,
        name: str,
        *,
        inputs: Sequence[torch.Tensor],
        results_like: Sequence[torch.Tensor],
        sizes: Sequence[int] = (),
        blocks: int,
        threads: int,
    ) -> list[torch.Tensor]:
        """Runs an `extern "C" __global__` function of the source. On the CPU the node stays in PyTorch.

        The function takes a pointer to each input and each result, all contiguous, and each size as a `long long`.
        """
        return torch.ops.kiln.cuda_kernel(inputs, results_like, name, source, sizes, blocks, threads)  # type: ignore[no-any-return]


@dataclasses.dataclass
class ConversionContext:
    """The first argument of a converter."""

    net: Net
    compilation_settings: CompilationSettings
    current_node: Node

    def call_replaced(self, *args: Any, **kwargs: Any) -> Any:
        """Hands arguments to the converter that is next in line for this node's operator."""
        return self.current_node.target(*args, **kwargs)  # type: ignore[operator]
