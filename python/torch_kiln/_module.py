"""The compiled model."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from torch_kiln import _core
from torch_kiln._assemble import Assembly

Chooser = Callable[[tuple[Any, ...], dict[str, Any]], _core.Runner]


class CompiledModule(torch.nn.Module):
    """Takes and returns what the model does. The buffers that the model writes to are its buffers too."""

    def __init__(self, variants: list[Assembly], choose: Chooser | None = None) -> None:
        super().__init__()
        runner = variants[0].runner
        self._choose: Chooser = choose or (lambda _args, _kwargs: runner)
        self._run = runner.run if choose is None else lambda args, kwargs: choose(args, kwargs).run(args, kwargs)
        self._networks = [network for variant in variants for network in variant.networks]
        self._engines = [engine for variant in variants for engine in variant.engines]
        self._witnesses = variants[0].witnesses
        for name, tensor in variants[0].state.items():
            self._add_buffer(name, tensor)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model."""
        return self._run(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skips nn.Module's own dispatch, which costs as much as a small engine, unless a hook is set."""
        if (
            self._forward_hooks
            or self._forward_pre_hooks
            or torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
        ):
            return super().__call__(*args, **kwargs)
        return self._run(args, kwargs)

    def check_errors(self) -> None:
        """Waits for earlier calls, and raises what their deferred checks found."""
        for engine in self._engines:
            engine.check_errors()

    def profile(self, *args: Any, **kwargs: Any) -> list[tuple[str, float]]:
        """Runs the model, and returns the name and the device time in microseconds of each step of its engines."""
        return self._choose(args, kwargs).profile(args, kwargs)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "CompiledModule":  # noqa: FBT001, FBT002
        """`to`, `half` and the like cannot reach the engines, so they may change nothing."""
        for tensor in (*self.buffers(recurse), *self._witnesses):
            if fn(tensor) is not tensor:
                raise RuntimeError("a compiled module keeps its device and its types: change the model and compile it")
        return self

    def _add_buffer(self, name: str, tensor: torch.Tensor) -> None:
        *path, last = name.split(".")
        owner: torch.nn.Module = self
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, torch.nn.Module())
            owner = owner.get_submodule(part)
        owner._buffers[last] = tensor
