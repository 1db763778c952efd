"""A user's own store for compiled kernels, as `custom_engine_cache`."""

import abc
import contextlib
import dataclasses
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from torch.fx import Node

from torch_kiln._building.build import Build
from torch_kiln._graph.graphs import value_of


class BaseEngineCache(abc.ABC):
    """Keeps one blob for each model. A blob holds kernels, which are code, and no weights."""

    @abc.abstractmethod
    def save(self, hash: str, blob: bytes, *args: Any, **kwargs: Any) -> None:  # noqa: A002
        """Stores the blob."""

    @abc.abstractmethod
    def load(self, hash: str, *args: Any, **kwargs: Any) -> bytes | None:  # noqa: A002
        """The blob, if it is there."""


@dataclasses.dataclass
class DiskEngineCache:
    """Kiln's own cache, in another folder and with another bound."""

    engine_cache_dir: str | os.PathLike[str]
    engine_cache_size: int


@contextlib.contextmanager
def through_custom_cache(builds: Sequence[Build]) -> Iterator[None]:
    """A blob is a kernel cache for one model. Its entries have keys of their own, so a stale one can only miss."""
    settings = builds[0].lowering.settings
    cache = settings.custom_engine_cache
    if isinstance(cache, DiskEngineCache):
        for build in builds:
            build.lowering.options.engine_cache_dir = str(Path(cache.engine_cache_dir).expanduser())
            build.lowering.options.engine_cache_size = cache.engine_cache_size
    if cache is None or isinstance(cache, DiskEngineCache):
        yield
        return
    if not all(hasattr(cache, method) for method in ("save", "load")):
        raise TypeError(
            f"custom_engine_cache takes a BaseEngineCache, and got {cache!r}: for a folder use engine_cache_dir"
        )
    graphs = [
        (build.placement.device.type, [_described(node) for node in build.program.graph.nodes]) for build in builds
    ]
    key = hashlib.sha256(repr((graphs, settings.disabled_passes)).encode()).hexdigest()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        known = _unpack(cache.load(key) if settings.reuse_cached_engines else None, folder)
        for build in builds:
            build.lowering.options.engine_cache_dir = name
        yield
        entries = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    if settings.cache_built_engines and any(content != known.get(name) for name, content in entries.items()):
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in entries.items()}
        cache.save(key, safetensors.numpy.save(arrays))


def _described(node: Node) -> Any:
    return node.format_node(), value_of(node) if node.op == "placeholder" else None


def _unpack(blob: bytes | None, folder: Path) -> dict[str, bytes]:
    """What is no blob of ours counts as none."""
    try:
        entries = {name: array.tobytes() for name, array in safetensors.numpy.load(bytes(blob or b"")).items()}
    except safetensors.SafetensorError:
        return {}
    for name, content in entries.items():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return entries
