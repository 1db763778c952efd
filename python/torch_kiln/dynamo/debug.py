"""Torch-TensorRT's context for looking into a compile."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_kiln import logging as kiln_logging
from torch_kiln._compile import OBSERVERS
from torch_kiln._errors import InputError
from torch_kiln._inspection.explain import layer_info, trace_of

_LEVELS = {"internal_errors": logging.CRITICAL, "graphs": kiln_logging.GRAPHS} | {
    name: getattr(logging, name.upper()) for name in ("error", "warning", "info", "debug")
}


class Debugger(contextlib.ExitStack):
    """Inside it Kiln logs at `log_level`, also to kiln.log in `logging_dir`, where each compile can leave more files.

    Naming any pass in `capture_fx_graph_before` or `capture_fx_graph_after` logs the graphs: the names are another
    compiler's.
    """

    def __init__(
        self,
        log_level: str = "debug",
        capture_fx_graph_before: Sequence[str] | None = None,
        capture_fx_graph_after: Sequence[str] | None = None,
        save_engine_profile: bool = False,  # noqa: FBT001, FBT002
        profile_format: str = "perfetto",  # noqa: ARG002
        engine_builder_monitor: bool = True,  # noqa: ARG002, FBT001, FBT002
        logging_dir: str | Path | None = None,
        save_layer_info: bool = False,  # noqa: FBT001, FBT002
    ) -> None:
        super().__init__()
        if log_level not in _LEVELS:
            raise InputError(f"log_level is one of {', '.join(_LEVELS)}, and got {log_level!r}")
        self._level = kiln_logging.GRAPHS if capture_fx_graph_before or capture_fx_graph_after else _LEVELS[log_level]
        self._saves_profile, self._saves_layers = save_engine_profile, save_layer_info
        self._numbers = itertools.count()
        self.logging_dir = Path(logging_dir or tempfile.mkdtemp(prefix="kiln-debug-"))

    def __enter__(self) -> "Debugger":
        """Starts to log."""
        self.logging_dir.mkdir(parents=True, exist_ok=True)
        handler = self.enter_context(contextlib.closing(logging.FileHandler(self.logging_dir / "kiln.log")))
        self.enter_context(kiln_logging._level(self._level))
        kiln_logging.LOGGER.addHandler(handler)
        kiln_logging.LOGGER.info("Writing to %s.", self.logging_dir)
        OBSERVERS.append(self._save)
        self.callback(OBSERVERS.remove, self._save)
        return self

    def _save(self, compiled: Any) -> None:
        stem = f"model_{next(self._numbers)}"
        if self._saves_layers:
            (self.logging_dir / f"{stem}_layers.json").write_text(layer_info(compiled))
        if self._saves_profile:

            def profile_once(_module: Any, args: Any, kwargs: Any) -> None:
                hook.remove()
                (self.logging_dir / f"{stem}_trace.json").write_text(trace_of(compiled, args, kwargs))

            hook = compiled.register_forward_pre_hook(profile_once, with_kwargs=True)
