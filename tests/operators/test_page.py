"""Keeps the table in docs/operators.md current. Run this file as a script to write it."""

import collections
from pathlib import Path

import table

from torch_kiln import _core

PAGE = Path(__file__).parents[2] / "docs/operators.md"
HEADING = "## Built-in converters\n"


def generated():
    family_of = {
        str(table.find(name)): family for family, uses in reversed(table.FAMILIES.items()) for name, *_ in uses
    }
    rows = collections.defaultdict(list, {family: [] for family in table.FAMILIES})
    names = set(_core.operators()) - set(_core.extended_operators())
    for name in sorted(names):
        covering = (
            family
            for entry, family in family_of.items()
            if name in (entry, f"{entry}.default", entry.rpartition(".")[0])
        )
        rows["quantization" if "quantize" in name or "8_bits" in name else next(covering, "language")].append(
            f"`{name.removeprefix('aten.')}`"
        )
    lines = [
        f"The registry has these {len(names)} names. One with no namespace is ATen's, and one with no overload stands",
        "for all. This table is written by `PYTHONPATH=tests python tests/operators/test_page.py`.",
        "",
        "| Family | Operators |",
        "|---|---|",
        *(f"| {family.capitalize()} | {', '.join(row)} |" for family, row in rows.items()),
    ]
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n" + "\n".join(lines) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text() == generated()


if __name__ == "__main__":
    PAGE.write_text(generated())
