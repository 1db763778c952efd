"""A serialized engine as a module."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln._errors import InputError
from torch_kiln._files.kiln_file import load
from torch_kiln._inspection.explain import layer_info, trace_of


class TorchTensorRTModule(torch.nn.Module):
    """Runs the bytes of a .kiln file. It takes the inputs flat, and gives one result or a tuple of them."""

    def __init__(
        self,
        serialized_engine: bytes | None = None,
        input_binding_names: list[str] | None = None,
        output_binding_names: list[str] | None = None,
        *,
        name: str = "",
        settings: Any = None,
        device: Any = None,
        **_bindings: Any,
    ) -> None:
        super().__init__()
        if serialized_engine is None:
            raise InputError("TorchTensorRTModule needs the bytes that convert_method_to_trt_engine gives")
        self.engine = load(serialized_engine, device=device or getattr(settings, "device", None))
        ports = self.engine.describe()
        self.name = name
        self.input_binding_names = input_binding_names or [port["name"] for port in ports["inputs"]]
        self.output_binding_names = output_binding_names or [port["name"] for port in ports["outputs"]]
        self._profile_path: Path | None = None

    def forward(self, *inputs: Any) -> Any:
        """Runs the engine."""
        args, kwargs = self.engine.arguments(inputs)
        if self._profile_path is not None:
            self._profile_path.write_text(trace_of(self.engine, args, kwargs))
        results = pytree.tree_leaves(self.engine(*args, **kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    def enable_profiling(self, profiling_results_dir: str | None = None, profile_format: str = "perfetto") -> None:
        """Each call then leaves the times of its steps in the folder, as a trace that Perfetto opens."""
        if profile_format != "perfetto":
            raise InputError(f'profiles are written in the format "perfetto" alone, not in {profile_format!r}')
        folder = Path(profiling_results_dir or tempfile.mkdtemp(prefix="kiln-profile-"))
        folder.mkdir(parents=True, exist_ok=True)
        self._profile_path = folder / f"{Path(self.name).name or 'engine'}.trace.json"

    def disable_profiling(self) -> None:
        """Ends that."""
        self._profile_path = None

    def get_layer_info(self) -> str:
        """The engine's steps, as JSON."""
        return layer_info(self.engine)

    def dump_layer_info(self) -> None:
        """Prints them."""
        print(self.get_layer_info())  # noqa: T201
