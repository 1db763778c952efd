"""Ragged lookups, pads, sorts and unary operators, in the forms that Torch-TensorRT limits or once got wrong."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from cases.case import Case, T, case, flags, ints, rand
from harness import Function

D = Dim.DYNAMIC
INF, NAN = float("inf"), float("nan")
MODES = ("sum", "mean", "max")


@case("bag_offsets_are_run_time_data")
def _():
    def f(table, ids, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=m, padding_idx=p) for m in MODES for p in (None, 2, -1)]

    runs = [(rand(6, 5), ints(0, 6, n), T(o)) for n, o in ((9, [0, 2, 5]), (9, [0, 0, 9]), (3000, [0, 1, 2999, 3000]))]
    return Case(Function(f), [*runs, (rand(6, 5), T([2, 2, 5, 5]), T([0, 2]))], (None, {0: D}, {0: D}))


@case("bag_two_dimensional_int32_weighted")
def _():
    def f(table, ids, weights):
        plain = [F.embedding_bag(ids, table, mode=m) for m in MODES]
        return plain, F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)

    runs = [(rand(50, 33), ints(0, 50, *s).int(), rand(*s)) for s in ((3, 4), (7, 2), (2, 130))]
    return Case(Function(f), runs, (None, {0: D, 1: D}, {0: D, 1: D}))


@case("bag_forward_only_weighted_closing_offset")
def _():
    def f(table, ids, offsets, weights):
        op = torch.ops.aten._embedding_bag_forward_only.default
        return op(table, ids, offsets, False, 0, False, weights, True, -1)[0]

    runs = [(rand(20, 8), ints(0, 20, o[-1]), T(o), rand(o[-1])) for o in ([0, 2, 2, 7], [0, 1, 4, 4, 30, 31])]
    return Case(Function(f), runs, (None, {0: D}, {0: D}, {0: D}))


@case("pad_mixes_constant_and_symbolic_amounts")
def _():
    def f(x, y):
        n = y.shape[0]
        return F.pad(x, (1, n, n - 3, 0), value=1.5), F.pad(x.long(), (0, -x.shape[1] % 8), value=-1)

    runs = [(rand(a, b), rand(n)) for a, b, n in ((4, 5, 6), (7, 13, 4), (3, 16, 2), (9, 3, 11))]
    return Case(Function(f), runs, ({0: D, 1: D}, {0: D}))


@case("unary_operators_promote_as_pytorch_does")
def _():
    def f(i32, i64, b):
        floats = [op(t) for op in (torch.reciprocal, torch.exp, torch.sqrt, torch.sigmoid) for t in (i32, i64, b)]
        kept = [op(t) for op in (torch.abs, torch.neg, torch.sign, torch.trunc, torch.floor) for t in (i32, i64)]
        return floats, kept, torch.logical_not(i32), ~i64, ~b

    return Case(Function(f), [(T([0, 1, -2, 7]).int(), T([3, 0, -1, 2**53 + 1]), flags(4)) for _ in range(2)])


@case("trunc_in_every_float_type")
def _():
    def f(x):
        return [x.to(t).trunc() for t in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]

    edge = T([-2.7, -0.4, 0.4, 2.7, 3e9, -1e30, INF, -INF, NAN])
    return Case(Function(f), [(rand(5) * 9,), (edge,), (rand(1031) * 100,)], ({0: D},))


@case("any_over_dynamic_dimensions")
def _():
    def f(x, b):
        return x.any(), x.any(1), x.any(-1, keepdim=True), torch.any(b, dim=(0, 2)), b.to(torch.uint8).any(0)

    def make(*s):
        return rand(*s) * (torch.rand(s) < 0.03), torch.rand(s) < 0.03

    shape = {0: D, 1: D, 2: D}
    return Case(Function(f), [make(2, 3, 4), make(5, 7, 33), make(2, 2, 4099)], (shape, shape))


@case("sort_along_a_dynamic_dimension_past_3840")
def _():
    def f(x):
        ties = (x * 3).round()
        whole = ties.nan_to_num(0, 99, -99).long()
        return x.sort(1).values, ties.sort(dim=1, descending=True, stable=True), whole.sort(dim=0, stable=True)

    edge = T([[NAN, 1.0, -INF, 0.0, -0.0, INF, -NAN], [0.0, -0.0, 0.0, 2.0, NAN, 2.0, -1.0]])
    return Case(Function(f), [(rand(3, 10),), (rand(2, 3841),), (rand(2, 70_001),), (edge,)], ({0: D, 1: D},))


@case("topk_with_a_symbolic_k")
def _():
    def f(x, y):
        return x.topk(y.shape[0], dim=1), x.topk(y.shape[0], dim=1, largest=False).values

    def distinct(n):
        return torch.stack([torch.randperm(n), torch.randperm(n)]).float()

    return Case(Function(f), [(distinct(n), rand(k)) for n, k in ((20, 5), (9000, 5000), (64, 64))], ({1: D}, {0: D}))
