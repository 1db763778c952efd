"""Text for a terminal."""

from torch_kiln._names import printable


def table(rows: list[list[str]]) -> str:
    """A Markdown table, whose first row is the heading."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
