"""The default of each setting, under its name in capitals."""

import os
import tempfile
from typing import Any

from torch_kiln._config.settings import ALL_KEYWORDS, CompilationSettings

# Scripts remove this file to start afresh. Kiln never writes it.
TIMING_CACHE_PATH = os.path.join(tempfile.gettempdir(), "torch_kiln_engine_cache", "timing_cache.bin")  # noqa: PTH118


def __getattr__(name: str) -> Any:
    if not name.isupper() or name.lower() not in ALL_KEYWORDS:
        raise AttributeError(f"{name} is the default of no setting")
    return getattr(CompilationSettings(), name.lower())
