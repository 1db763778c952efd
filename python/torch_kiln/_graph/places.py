"""Where in the source a node came from."""

import re

from torch.fx import Node


def frames_of(node: Node) -> list[tuple[str, int]]:
    """The file and the line of each call that led to it, outermost first."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return [(file, int(line)) for file, line in frames]
