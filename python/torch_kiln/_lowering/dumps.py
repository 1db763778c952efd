"""Files that show a graph, or an engine's network, between its passes."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection
from pathlib import Path


@dataclasses.dataclass
class Request:
    """What a `Debugger` asks for."""

    folder: Path
    before: Collection[str]
    after: Collection[str] | None  # None stands for every pass, and for the start.


REQUESTS: list[Request] = []  # Those of the debuggers that are active. The innermost is served.


def new_folder(parent: Path, kind: str) -> Path:
    """The first number that no earlier compile, and no other process, has taken."""
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{kind}_{number}").mkdir(parents=True)
            break
    return folder


class Dumps:
    """A folder for one graph or network. Each file is written at once, so that a pass that fails leaves its input."""

    def __init__(self, request: Request, kind: str, start: str) -> None:
        self._request = request
        self._folder = new_folder(request.folder, kind)
        self._passes = 0
        self._text = start
        if request.after is None:
            self._write("start")

    def before(self, name: str) -> None:
        """A pass is about to run."""
        self._passes += 1
        if name in self._request.before:
            self._write(f"before_{name}")

    def after(self, name: str, text: str) -> None:
        """Takes what it has left."""
        self._text = text
        if self._request.after is None or name in self._request.after:
            self._write(f"after_{name}")

    def of_engine(self, start: str) -> "Dumps":
        """A folder inside this one."""
        return Dumps(dataclasses.replace(self._request, folder=self._folder), "engine", start)

    def _write(self, label: str) -> None:
        stem = re.sub(r"\W", "_", label)
        (self._folder / f"{self._passes:02}_{stem}.txt").write_text(self._text, "utf-8", "backslashreplace")
