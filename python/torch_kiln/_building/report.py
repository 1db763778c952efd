"""Says what runs in engines, and what stays in PyTorch and why."""

import collections

from torch_kiln._building.stages import Division
from torch_kiln._graph import graphs
from torch_kiln._graph.places import place_of

_NODES_SHOWN_FOR_EACH_REASON = 5


def fallback_lines(division: Division, *, every_node: bool) -> list[str]:
    """Each operator that stays in PyTorch, with its reason and its places in the user's code."""
    groups = collections.defaultdict(list)
    for node, reason in zip(division.nodes, division.partition.reasons, strict=True):
        if reason:
            groups[graphs.operator_name(node.target), reason].append(node)
    lines = []
    for (name, reason), nodes in groups.items():
        shown = nodes if every_node else nodes[:_NODES_SHOWN_FOR_EACH_REASON]
        lines += [f"  {name} (x{len(nodes)}): {reason}", *(f"    {place_of(node)}" for node in shown)]
    return lines


def report(division: Division) -> str:
    """The report of a dry run."""
    segments = division.partition.segments
    total = sum(len(segment.nodes) for segment in segments)
    engines = [len(segment.nodes) for segment in segments if segment.in_engine]
    share = sum(engines) / total if total else 1
    device = division.placement.device
    lines = [f"{sum(engines)} of {total} operators ({share:.0%}) run in {len(engines)} engines on {device}.", "Inputs:"]
    inputs = division.program.inputs()
    for node in (inputs[source] for source in division.program.leaves):
        value = graphs.value_of(node)
        lines.append(f"  {node.name}: {f'{value.dtype} {list(value.shape)}' if hasattr(value, 'shape') else value!r}")
    lines.append("Stages:")
    for segment in segments:
        counts = collections.Counter(graphs.operator_name(division.nodes[i].target) for i in segment.nodes)
        operators = ", ".join(f"{name} (x{count})" for name, count in counts.most_common())
        lines.append(f"  {'engine' if segment.in_engine else 'PyTorch'}: {operators}")
    if fallback := fallback_lines(division, every_node=True):
        lines += ["Left in PyTorch:", *fallback]
    return "\n".join(lines)
