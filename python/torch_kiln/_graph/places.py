"""Where in the source a node came from."""

import re
from pathlib import Path

import torch
from torch.fx import Node

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")


def frames_of(node: Node) -> list[tuple[str, int]]:
    """The file and the line of each call that led to it, outermost first."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return [(file, int(line)) for file, line in frames]


def users_line(frames: list[tuple[str, int]]) -> str:
    """The innermost that lies outside PyTorch, as in "model.py:12"."""
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else ""


def source_line(node: Node) -> str:
    """The user's line that the node came from."""
    return users_line(frames_of(node))


def module_path(node: Node) -> str:
    """The innermost module that the node ran in."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).values()))
    return plain_path(path)


def plain_path(path: str) -> str:
    """Dynamo writes the module `layers.0` as `L['self'].layers.0`, and the trace of a function as `_owner.layers.0`."""
    return re.sub(r"^([LG]\['\w+'\]|_owner\b)\.?", "", path)


def place_of(node: Node) -> str:
    """The node's name, with its module and its line in the user's code."""
    module, source = module_path(node), source_line(node)
    return node.name + (f" in {module}" if module else "") + (f" at {source}" if source else "")
