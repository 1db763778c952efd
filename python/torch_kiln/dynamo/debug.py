"""A context for looking into a compile, under Torch-TensorRT's name."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_kiln import logging as kiln_logging
from torch_kiln._compile import OBSERVERS
from torch_kiln._errors import InputError
from torch_kiln._inspection.explain import layer_info, trace_of
from torch_kiln._lowering.dumps import REQUESTS, Request, new_folder
from torch_kiln._lowering.passes import pass_names, unknown_pass

_LEVELS = {"internal_errors": logging.CRITICAL, "graphs": kiln_logging.GRAPHS} | {
    name: getattr(logging, name.upper()) for name in ("error", "warning", "info", "debug")
}


class Debugger(contextlib.ExitStack):
    """Inside it Kiln logs at `log_level`, also to kiln.log in `logging_dir`, and dumps graphs and networks there.

    It dumps them after each pass, or only around those in `capture_fx_graph_before` and `capture_fx_graph_after`.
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
        self._level = _LEVELS[log_level]
        self._saves_profile, self._saves_layers = save_engine_profile, save_layer_info
        self.logging_dir = Path(logging_dir or tempfile.mkdtemp(prefix="kiln-debug-"))
        self._folder = self.logging_dir.absolute()  # A profile is written later, maybe from another working folder.
        self._before, self._after = _names(capture_fx_graph_before), _names(capture_fx_graph_after)

    def __enter__(self) -> "Debugger":
        """Starts to log."""
        request = self._request()
        self._folder.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(self._folder / "kiln.log", encoding="utf-8", errors="backslashreplace")
        self.callback(handler.close)
        self.enter_context(kiln_logging._level(self._level))
        kiln_logging.LOGGER.addHandler(handler)
        kiln_logging.LOGGER.info("Writing to %s.", self.logging_dir)
        REQUESTS.append(request)
        self.callback(REQUESTS.remove, request)
        OBSERVERS.append(self._save)
        self.callback(OBSERVERS.remove, self._save)
        return self

    def _request(self) -> Request:
        """A script may name Torch-TensorRT's passes, and still has to run."""
        unknown = [name for name in (*self._before, *self._after) if name not in pass_names()]
        for name in unknown:
            warnings.warn(f"{unknown_pass(name)} Every pass is dumped instead.", stacklevel=3)
        is_chosen = (self._before or self._after) and not unknown
        return Request(self._folder, self._before, self._after if is_chosen else None)

    def _save(self, compiled: Any) -> None:
        if not self._saves_layers and not self._saves_profile:
            return
        folder = new_folder(self._folder, "model")
        if self._saves_layers:
            (folder / "layers.json").write_text(layer_info(compiled))
        if self._saves_profile:

            def profile_once(_module: Any, args: Any, kwargs: Any) -> None:
                hook.remove()
                (folder / "trace.json").write_text(trace_of(compiled, args, kwargs))

            hook = compiled.register_forward_pre_hook(profile_once, with_kwargs=True)


def _names(given: Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
