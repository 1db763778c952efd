"""embedding_bag in all its forms, and what it does with bad offsets and indices."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln
from harness import assert_same

aten, T, D = torch.ops.aten, torch.tensor, Dim.DYNAMIC
MODES = ("sum", "mean", "max")
RAGGED = (None, {0: D}, {0: D})


def ragged(offsets, total, dtype=torch.int64, table=torch.float32):
    return torch.randn(9, 5).to(table), torch.randint(9, (total,), dtype=dtype), T(offsets, dtype=dtype)


@pytest.mark.parametrize(("index_type", "table_type"), [(torch.int64, torch.float32), (torch.int32, torch.float64)])
@pytest.mark.parametrize("closed", [False, True])
def test_modes_padding_and_weights(target, index_type, table_type, closed):
    def bags(table, ids, offsets):
        def bag(**options):
            return F.embedding_bag(ids, table, offsets, include_last_offset=closed, **options)

        plain = [bag(mode=mode, padding_idx=padding) for mode in MODES for padding in (None, 2, -1)]
        return plain, bag(mode="sum", padding_idx=0, per_sample_weights=ids.to(table.dtype).cos())

    layouts = [([0, 2, 5], 9), ([0, 0, 4, 4, 7], 7), ([0, 3], 3), ([0, 0], 0), ([0, 1, 699], 700)]
    runs = [
        ragged([*starts, total][: len(starts) + closed], total, index_type, table_type) for starts, total in layouts
    ]
    target.check(bags, *runs, dynamic_shapes=RAGGED)


def test_half_precision_accumulates_in_float32(target):
    def bags(table, ids, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("sum", "mean")]

    args = torch.ones(3, 2).half(), torch.zeros(5000, dtype=torch.int64), T([0, 4096])
    sums, means = target.compile(bags, args)(*target.place(args))
    assert_same(sums, T([[4096.0, 4096], [904, 904]]).half())
    assert_same(means, torch.ones(2, 2).half())


@pytest.mark.parametrize("op", [aten._embedding_bag.default, aten._embedding_bag_forward_only.default])
def test_a_negative_padding_index_means_none_to_the_internal_operators(target, op):
    def bags(table, ids, offsets):
        return [op(table, ids, offsets, False, mode, False, None, False, -1)[0] for mode in range(3)]

    target.check(bags, (torch.randn(9, 5), T([8, 8, 1, 8]), T([0, 2])), ragged([0, 3, 3], 20), dynamic_shapes=RAGGED)


def test_the_results_for_the_backward_pass(target):
    def bags(table, ids, offsets):
        return aten._embedding_bag.default(table, ids, offsets, False, 2)

    target.check(bags, ragged([0, 2, 5], 9), ragged([0, 0, 4, 6], 30), dynamic_shapes=RAGGED)


def test_the_closing_offset_ends_the_last_bag(target):
    def bags(table, ids, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True) for mode in MODES]

    table, ids, offsets = args = ragged([0, 2, 5], 8)
    assert_same(target.compile(bags, args)(*target.place(args)), bags(table, ids[:5], offsets))


def test_max_keeps_nan(target):
    args = T([[1.0], [torch.nan], [-torch.inf]]), T([0, 1, 1, 0, 2]), T([0, 2, 4])
    compiled = target.compile(lambda table, ids, offsets: F.embedding_bag(ids, table, offsets, mode="max"), args)
    assert_same(compiled(*target.place(args)), T([[torch.nan], [torch.nan], [-torch.inf]]))


@pytest.mark.parametrize("closed", [False, True])
def test_bad_data_raises_and_the_next_call_works(target, closed):
    def bag(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=closed)

    table, ids, offsets = good = ragged([0, 2, 6], 6)
    compiled = target.compile(bag, good, dynamic_shapes=RAGGED)
    for bad_ids, bad_offsets, message in [
        (T([0, 1, 9, 2, 3, 4]), offsets, "index 9 is out of range for a table of 9 rows"),
        (T([0, 1, 2, 3, 4, -1]), offsets, "index -1 is out of range"),
        (ids, T([0, 2, 7]), "offset 7 is outside|off by"),
        (ids, T([0, -1, 6]), "offset -1 is outside|off by"),
        (ids, T([0, 4, 3]), "never decrease, but are off by -1"),
        (ids, T([2, 4, 6]), "must start at 0"),
    ]:
        with pytest.raises(torch_kiln.IndexOutOfRangeError, match=message):
            compiled(*target.place((table, bad_ids, bad_offsets)))
        target.compare(compiled, bag, [good])
