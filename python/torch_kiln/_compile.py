"""The entry points."""

from typing import Any

import torch
from torch.export import ExportedProgram

from torch_kiln._build import Build
from torch_kiln._module import CompiledModule
from torch_kiln._program import from_exported
from torch_kiln._settings import parse_settings


def compile_exported(exported_program: ExportedProgram, **keywords: Any) -> torch.nn.Module:
    """Compiles an exported program, for all the sizes that it was exported for."""
    settings = parse_settings(keywords)
    build = Build(from_exported(exported_program), settings)
    return exported_program.module() if settings.dryrun else CompiledModule([build.assemble()])


def networks(exported_program: ExportedProgram, **keywords: Any) -> list[str]:
    """For work on converters: the network of each engine, printed, with nothing built."""
    return Build(from_exported(exported_program), parse_settings(keywords)).networks()
