"""The way from captured programs to engines."""

import warnings
from pathlib import Path
from typing import Any

from torch.fx import Graph

from torch_kiln._building.assemble import Assembly
from torch_kiln._building.fallback import Placement
from torch_kiln._building.report import fallback_lines, report
from torch_kiln._building.stages import Division
from torch_kiln._capture.program import Program
from torch_kiln._config.settings import CompilationSettings, choose_device, engine_options
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln._graph.mutation import storage_of
from torch_kiln._lowering.lower import Lowering
from torch_kiln._lowering.selection import warn_of_unmatched
from torch_kiln._running.link import Linked


class Build:
    """A program that has been lowered, so that its guards are final."""

    def __init__(self, program: Program, settings: CompilationSettings) -> None:
        for source in program.inputs():
            if getattr(source.value, "is_meta", False):
                raise InputError(f"{source.name} is on the meta device, and has no values: load the weights first")
        traced = program.device()
        self.program = program
        self.placement = Placement(traced, choose_device(settings, traced))
        self.lowering = Lowering(program, settings, engine_options(settings, self.placement.device))
        with self.lowering.active():
            self.lowering.run()

    def divide(self) -> Division:
        """Partitions the program."""
        settings = self.lowering.settings
        with self.lowering.active():
            division = Division(self.lowering, self.placement)
        lines = fallback_lines(division, every_node=False)
        if lines and settings.require_full_compilation and not settings.dryrun:
            heading = "require_full_compilation is set, and these operators cannot run in an engine:"
            raise UnsupportedOperatorError("\n".join([heading, *lines]))
        return division

    def networks(self) -> list[str]:
        """The network of each engine as the converters made it. It builds nothing."""
        _mark_state([self.program])
        with self.lowering.active():
            return [str(stage.body) for stage in self.divide().stages()[0] if not isinstance(stage.body, Graph)]


def _mark_state(programs: list[Program]) -> None:
    """No variant of a model may take a snapshot of memory that one of them writes to."""
    written = {storage_of(source.value) for program in programs for source in program.updated} - {None}
    for source in (source for program in programs for source in program.inputs()):
        source.role = "state" if storage_of(source.value) in written else source.role


def assemble(builds: list[Build], choice: dict[str, Any] | None = None) -> Linked | None:
    """Builds the engines of the variants of one model. A dry run reports on them instead."""
    _mark_state([build.program for build in builds])
    divisions = [build.divide() for build in builds]
    warn_of_unmatched([build.lowering.selection for build in builds])
    if dryrun := builds[0].lowering.settings.dryrun:
        text = "\n\n".join(map(report, divisions))
        print(text)  # noqa: T201
        if isinstance(dryrun, str) and Path(dryrun).exists():
            warnings.warn(f"the report was not written to {dryrun}, which exists", stacklevel=2)
        elif isinstance(dryrun, str):
            with Path(dryrun).open("x") as file:
                print(text, file=file)
        return None
    assembly = Assembly()
    for build, division in zip(builds, divisions, strict=True):
        with build.lowering.active():
            assembly.add(build.lowering, division)
    return assembly.link(choice or {"dimensions": [], "regions": [[]]})
