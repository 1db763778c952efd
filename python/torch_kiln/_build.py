"""The way from a captured program to engines."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.fx import Graph

from torch_kiln._assemble import Assembly
from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._fallback import Placement
from torch_kiln._lower import CURRENT, Lowering
from torch_kiln._program import Program
from torch_kiln._report import fallback_lines, report
from torch_kiln._settings import CompilationSettings, choose_device, engine_options
from torch_kiln._stages import Division


class Build:
    """A program that has been lowered and partitioned, and is ready to have its engines built."""

    def __init__(self, program: Program, settings: CompilationSettings) -> None:
        traced = program.device()
        placement = Placement(traced, choose_device(settings, traced))
        self.program = program
        self._settings = settings
        self._lowering = Lowering(program, settings, engine_options(settings, placement.device))
        with self._active():
            self._views = self._lowering.run()
            self._division = Division(self._lowering, placement)
        self._lowering.selection.warn_of_unmatched()
        if settings.dryrun:
            self._report()
        elif settings.require_full_compilation and (lines := fallback_lines(self._division, every_node=False)):
            heading = "require_full_compilation is set, and these operators cannot run in an engine:"
            raise UnsupportedOperatorError("\n".join([heading, *lines]))

    def assemble(self) -> Assembly:
        """Builds the engines."""
        with self._active():
            return Assembly(self._lowering, self._division, self._views)

    def networks(self) -> list[str]:
        """The network of each engine as the converters made it. It builds nothing."""
        with self._active():
            return [str(stage.body) for stage in self._division.stages()[0] if not isinstance(stage.body, Graph)]

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        token = CURRENT.set(self._lowering)
        try:
            with torch._C._DisableAutocast():
                yield
        finally:
            CURRENT.reset(token)

    def _report(self) -> None:
        text = report(self._division)
        print(text)  # noqa: T201
        if isinstance(self._settings.dryrun, str):
            with Path(self._settings.dryrun).open("x") as file:
                print(text, file=file)
