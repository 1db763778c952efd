"""Findings as Markdown."""

import argparse
import statistics
from collections import defaultdict
from typing import Any

from torch_kiln.command.text import table

Finding = dict[str, Any]


def shown(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def breakdown(steps: list[tuple[str, float]], lines: int) -> str:
    """Steps that run the same kernels share a line."""
    by_kernels = defaultdict(list)
    for name, microseconds in steps:
        step, _, kernels = name.removesuffix("]").rpartition(" [")
        by_kernels[kernels].append((microseconds, step))
    rows = [
        [f"{sum(t for t, _ in group):.1f}", str(len(group)), kernels, f"{max(group)[1]} ({max(group)[0]:.1f})"]
        for kernels, group in sorted(by_kernels.items(), key=lambda item: -sum(t for t, _ in item[1]))
    ]
    return table([["us", "Steps", "Kernels", "Slowest step"], *rows[:lines]])


def report(findings: list[Finding], options: argparse.Namespace) -> str:
    contenders, parts = ["kiln", *options.peers], []
    cells: dict[tuple[str, str], dict[str, Finding]] = defaultdict(lambda: defaultdict(dict))
    for found in sorted(findings, key=lambda found: options.workloads.index(found["workload"])):
        cells[found["workload"], found["size"]][found["contender"]] |= found

    rows, compile_rows, speedups = [], [], []
    for (workload, size), cell in cells.items():
        if not size:
            compile_rows.append([workload, *(shown(cell[c].get("compile_seconds"), "{:.1f}") for c in contenders)])
            continue
        mine = cell["kiln"]
        if "steps" in mine:
            total = sum(microseconds for _, microseconds in mine["steps"])
            parts.append(f"{workload} {size}: {len(mine['steps'])} steps, {total:.1f} us")
            parts.append(breakdown(mine["steps"], options.breakdown))
        times = {c: cell[c].get("microseconds") for c in contenders}
        peers = [time for c, time in times.items() if time and not c.startswith("kiln")]
        speedup = min(peers) / times["kiln"] if peers and times["kiln"] else None
        speedups += [speedup] if speedup else []
        row = [workload, size, shown(mine.get("error"), "{:.2f}")]
        row += ["FAILED" if "failure" in cell[c] else shown(times[c], "{:.1f}") for c in contenders]
        rows.append([*row, shown(speedup, "{:.2f}x"), *[shown(mine.get("new_sizes"), "{:.1f}")] * options.new_sizes])

    if options.compile_time:
        parts += ["Seconds from the model to its first result:", table([["Workload", *contenders], *compile_rows])]
    header = ["Workload", "Size", "Error", *contenders, "Speedup", *["kiln, new sizes"] * options.new_sizes]
    parts.append("Microseconds per call. An error of 1 is the most allowed, and the speedup is over the best peer.")
    parts.append(table([header, *rows]))
    if speedups:
        parts.append(f"Geometric mean of {len(speedups)} speedups: {statistics.geometric_mean(speedups):.2f}x")
    return "\n\n".join(parts)
