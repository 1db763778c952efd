"""Sweeps bags, sorts, selections, scans and scatters, and compares their time on the GPU with PyTorch's kernels."""

import argparse
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim
from torch.utils import _pytree as pytree

import torch_kiln
from torch_kiln.command.text import table

D = Dim.DYNAMIC
INPUT_SETS = 4
REPLAYS = 9
TABLE_BYTES = 1 << 30
KEY_TYPES = (torch.float32, torch.float16, torch.int32, torch.int64)
MOST_KEYS = 10_000_000


def spread(least: int, most: int, count: int) -> list[int]:
    """Both ends, and between them a random number from each of equal ratios."""
    return [least, *(round(least * (most / least) ** ((i + random.random()) / count)) for i in range(count)), most]


def rows_and_lengths() -> list[tuple[int, int]]:
    """Each length comes as one row and as many, and some are powers of two, which suit PyTorch best."""
    lengths = [random.choice([n, n, 1 << n.bit_length() - 1]) if n < MOST_KEYS else n for n in spread(8, MOST_KEYS, 12)]
    return [(rows, n) for n in lengths for rows in sorted({1, max(spread(10**5, MOST_KEYS, 1)[1] // n, 1)})]


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


@dataclass
class Row:
    label: str
    eager: Callable[..., Any]
    compiled: Callable[..., Any]
    input_sets: Sequence[tuple[Tensor, ...]]
    comparable: Callable[[Any], Any] = lambda outputs: outputs
    bytes_moved: int = 0


def build(function: Callable[..., Any], example: tuple[Tensor, ...], shapes: Any) -> Callable[..., Any]:
    program = torch.export.export(Function(function), example, dynamic_shapes=shapes)
    compiled: Callable[..., Any] = torch_kiln.dynamo.compile(program, require_full_compilation=True)
    return compiled


def device_microseconds(function: Callable[..., Any], input_sets: Sequence[tuple[Tensor, ...]]) -> float:
    """Replays a graph of several calls, so that the host's share does not count."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    graph.capture_begin()
    for inputs in input_sets:
        function(*inputs)
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record(stream)
    stream.synchronize()
    milliseconds: list[float] = [a.elapsed_time(b) for a, b in itertools.pairwise(events)]
    return 1000 * statistics.median(milliseconds) / len(input_sets)


def keys(dtype: torch.dtype, *size: int) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(size, dtype=dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, size, dtype=dtype)


def bags() -> Iterator[Row]:
    def lookup(weight: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        return F.embedding_bag(indices, weight, offsets, mode="sum")

    def draw(rows: int, kind: str, count: int, mean_length: int) -> tuple[Tensor, Tensor]:
        total = count * mean_length
        offsets = torch.randint(total, (count,)).sort().values
        if kind == "skewed":
            offsets[count // 2 :] += 100_000
            total += 100_000
        offsets[0] = 0
        # A uniform exponent gives ranks that follow Zipf's law.
        indices = (rows ** torch.rand(total)).long() - 1 if kind == "zipf" else torch.randint(rows, (total,))
        return indices.clamp(0, rows - 1), offsets

    for width, dtype in itertools.product(spread(4, 512, 5), (torch.float16, torch.float32)):
        row_bytes = width * dtype.itemsize
        weight = torch.randn(TABLE_BYTES // row_bytes, width, dtype=dtype) / 512
        compiled = build(lookup, (weight, *draw(len(weight), "uniform", 9, 4)), (None, {0: D}, {0: D}))
        for kind in ("uniform", "zipf", "skewed"):
            size = spread(256, 32_768, 1)[1], spread(2, 64, 1)[1]
            sets = [(weight, *draw(len(weight), kind, *size)) for _ in range(INPUT_SETS)]
            moved = len(sets[0][1]) * (row_bytes + 8) + len(sets[0][2]) * (row_bytes + 8)
            yield Row(f"bag {dtype} width {width} {kind} {size}", lookup, compiled, sets, bytes_moved=moved)


def sorts() -> Iterator[Row]:
    def sort(x: Tensor) -> Any:
        return tuple(x.sort(dim=1, stable=True))

    for dtype in KEY_TYPES:
        compiled = build(sort, (keys(dtype, 3, 40),), ({0: D, 1: D},))
        for size in rows_and_lengths():
            yield Row(f"sort {dtype} {size}", sort, compiled, [(keys(dtype, *size),) for _ in range(INPUT_SETS)])


def selections() -> Iterator[Row]:
    def top(x: Tensor, wanted: Tensor) -> Any:
        return tuple(x.topk(wanted.shape[0], dim=1))

    for dtype in (torch.float32, torch.float16, torch.int64):
        compiled = build(top, (keys(dtype, 3, 40), torch.empty(5)), ({0: D, 1: D}, {0: D}))
        for size in rows_and_lengths():
            sets = [keys(dtype, *size) for _ in range(INPUT_SETS)]
            for k in sorted(set(spread(1, size[1], 2))):
                # PyTorch leaves the order of ties open.
                yield Row(
                    f"topk {dtype} {size} k {k}", top, compiled, [(x, torch.empty(k)) for x in sets], lambda r: r[0]
                )


def scans() -> Iterator[Row]:
    def scan(x: Tensor) -> Tensor:
        return x.cumsum(-1)

    def scatter(base: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
        return base.index_add(0, rows, updates)

    compiled = build(scan, (torch.randint(9, (3, 40)),), ({0: D, 1: D},))
    for size in rows_and_lengths():
        yield Row(f"cumsum {size}", scan, compiled, [(torch.randint(9, size),) for _ in range(INPUT_SETS)])
    for width in spread(1, 512, 2):
        count = 4_000_000 // width
        sets = [(torch.randn(count // 8, width), torch.randint(count // 8, (count,)), torch.randn(count, width))] * 2
        yield Row(f"index_add width {width}", scatter, build(scatter, sets[0], ({0: D},) * 3), sets)


SWEEPS = {sweep.__name__: sweep for sweep in (bags, sorts, selections, scans)}


def measure(name: str, bandwidth: float) -> str:
    lines, speedups = [["Case", "PyTorch", "Kiln", "Speedup", "Bandwidth"]], []
    for row in SWEEPS[name]():
        results = (row.comparable(function(*row.input_sets[0])) for function in (row.compiled, row.eager))
        for mine, theirs in zip(*map(pytree.tree_leaves, results), strict=True):
            limit = (2e-3 if row.bytes_moved or name == "scans" else 0) if mine.is_floating_point() else 0
            torch.testing.assert_close(mine, theirs, rtol=limit, atol=limit, msg=f"{row.label} differs from PyTorch")
        peer, own = (device_microseconds(function, row.input_sets) for function in (row.eager, row.compiled))
        speedups.append(peer / own)
        share = f"{row.bytes_moved / own / bandwidth:.0%}" if row.bytes_moved else ""
        lines.append([row.label.replace("torch.", ""), f"{peer:.1f}", f"{own:.1f}", f"{peer / own:.2f}x", share])
    summary = f"{name}: geometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x"
    return f"{table(lines)}\n\n{summary} of {len(speedups)} cases\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"any of {', '.join(SWEEPS)} (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes; a new one gives a sweep not tuned to")
    options = parser.parse_args()
    with torch.no_grad(), torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        bandwidth = 2 * TABLE_BYTES / device_microseconds(torch.clone, [(keys(torch.int32, TABLE_BYTES // 4),)])
        print(f"{torch.cuda.get_device_name()}: microseconds on the device. A copy moves {bandwidth / 1e6:.2f} TB/s.\n")
        for name in options.sweeps or SWEEPS:
            random.seed(options.seed)
            print(measure(name, bandwidth), flush=True)


if __name__ == "__main__":
    main()
