"""Sizes, branches and errors that depend on the values in tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln

T, D = torch.tensor, Dim.DYNAMIC


def test_selections_of_none_some_and_all(target):
    def selected(x):
        rows, columns = (x > 0).nonzero(as_tuple=True)
        kept = x[x[:, 0] > 0]
        doubled = x.clone()
        doubled[x > 0] = x[x > 0] * 2
        return x[rows, columns], kept.softmax(0), kept.sum(0), x.masked_select(x[0] > 0), doubled, kept.shape[0]

    runs = [torch.randn(4, 3), -torch.ones(4, 3), torch.ones(2, 5), torch.randn(1, 1), torch.randn(700, 9)]
    target.check(selected, *((x,) for x in runs), dynamic_shapes=({0: D, 1: D},))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_unique_gives_int64_indices_and_counts(target, dtype):
    def unique(x):
        values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
        return values, inverse + 1, counts // 2, x.unique(dim=0), x.unique_consecutive(return_counts=True, dim=-1)

    runs = [torch.randint(3, (rows, 3)).to(dtype) for rows in (6, 1, 300)]
    target.check(unique, *((x,) for x in runs), dynamic_shapes=({0: D},))


def test_unique_slices_are_in_lexicographic_order(target):
    target.check(lambda x: x.unique(dim=2, return_inverse=True), (torch.randint(2, (2, 3, 40)),))


def test_bincount_has_the_type_of_its_weights(target):
    def counted(bins, weights):
        return bins.bincount(), bins.bincount(weights, minlength=6), bins.bincount(bins)

    runs = [(torch.randint(top, (n,)).int(), torch.randn(n)) for top, n in ((4, 9), (30, 200))]
    target.check(counted, *runs, dynamic_shapes=({0: D}, {0: D}))


def test_a_decomposition_that_cannot_be_used_leaves_its_operator_to_pytorch(target):
    target.check(lambda n: torch.fft.fftn(n + 1, s=(8,)).abs(), (T([[1, 2, 3]]),), require_full_compilation=False)


def test_repeat_interleave_with_zero_repeats(target):
    runs = [(torch.randn(len(repeats), 2), T(repeats)) for repeats in ([2, 0, 3], [0, 0], [0, 900, 1, 0], [1])]
    target.check(lambda x, repeats: x.repeat_interleave(repeats, 0) + 1, *runs, dynamic_shapes=({0: D}, {0: D}))


def test_item_as_a_size_a_position_and_a_factor(target):
    def read(x, n, gain):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count < x.shape[0])
        return x[:count] * gain.item(), x[count] + 1, x.topk(count).values, x.new_ones(count, 2)

    runs = [(torch.randn(length), T(n), torch.randn(())) for length, n in ((6, 3), (9, 0), (4, 1))]
    compiled = target.check(read, *runs, dynamic_shapes=({0: D}, None, None))
    with pytest.raises(torch_kiln.Error, match="7"):
        compiled(*target.place((torch.randn(6), T(7), T(1.0))))


def test_a_loop_around_a_branch(target):
    def collatz(n, x):
        def step(n, x):
            return torch.cond(n % 2 == 0, lambda n, x: (n // 2, x + 1), lambda n, x: (3 * n + 1, x.flip(0)), (n, x))

        return torch._higher_order_ops.while_loop(lambda n, x: n > 1, step, (n, x))

    runs = [(T(n), torch.randn(length)) for n, length in ((6, 3), (1, 4), (7, 9))]
    target.check(collatz, *runs, dynamic_shapes=(None, {0: D}))


def test_an_assertion_on_a_tensor(target):
    def guarded(x):
        torch._assert_async((x > 0).all(), "x must be {positive}")
        return x.log()

    compiled = target.check(guarded, (T([1.0, 2.0]),))
    with pytest.raises(torch_kiln.ModelAssertionError, match=r"x must be \{positive\}"):
        compiled(target.place(T([1.0, -2.0])))
    target.compare(compiled, guarded, [(T([3.0, 2.0]),)])


@pytest.mark.parametrize("writes_through_a_view", [False, True])
def test_a_check_of_all_elements(target, writes_through_a_view):
    class Guarded(torch.nn.Module):
        def forward(self, x, lengths):
            torch._check_tensor_all(lengths.sum() == x.shape[0])
            y = x * 2
            if writes_through_a_view:
                y[0] = 1
            return y

    runs = (torch.randn(3), T([1, 2])), (torch.randn(6), T([2, 4]))
    compiled = target.check(Guarded(), *runs, dynamic_shapes=({0: D}, None))
    line = Guarded.forward.__code__.co_firstlineno + 1
    with pytest.raises(torch_kiln.ModelAssertionError, match=rf"requires u\d == 1, but got u\d = 0 .*\.py:{line}\)"):
        compiled(*target.place((torch.randn(3), T([2, 4]))))


INDEXERS = {
    "index": (lambda x, i: x[i], -5),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "gather": (lambda x, i: x.gather(0, i[:, None]), -1),
    "take": (lambda x, i: x[:, 0].take(i), -5),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "one_hot": (lambda x, i: F.one_hot(i, 4), -1),
    "index_put": (lambda x, i: x.index_put((i,), x[:2]), -5),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), -1),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), -1),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2), -5),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], 2), -1),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_out_of_range_raises(target, name):
    function, too_low = INDEXERS[name]
    x = torch.randn(4, 3)
    compiled = target.check(function, (x, T([3, too_low + 1])))
    for bad in (4, too_low, 2**40):
        with pytest.raises(torch_kiln.IndexOutOfRangeError, match=f"{bad} is out of range .*4"):
            compiled(*target.place((x, T([1, bad]))))
    target.compare(compiled, function, [(x, T([2, 1]))])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x.repeat_interleave(n), "repeats must not be negative"),
        (lambda x, n: x.repeat_interleave(n.abs(), output_size=3), "must add up to the output_size 3"),
        (lambda x, n: x.masked_scatter(n != 1, x[:1]), "source lacks"),
        (lambda x, n: n.bincount(), "index -1 is out of range"),
    ],
)
def test_counts_that_cannot_be_met_raise(target, function, message):
    compiled = target.check(function, (torch.randn(2), T([1, 2])))
    with pytest.raises(torch_kiln.IndexOutOfRangeError, match=message):
        compiled(*target.place((torch.randn(2), T([-1, 3]))))


def test_a_count_inside_a_branch_is_not_the_one_around_it(target):
    def model(x, outer, many, inner, few):
        before = x.index_put((outer,), many)
        chosen = torch.cond(x[0] == 0, lambda x, mask, v: x.index_put((mask,), v), lambda x, *_: x * 2, (x, inner, few))
        return before, chosen.index_put((outer,), many)

    places = torch.arange(6)
    target.check(model, (torch.zeros(6), places < 4, torch.arange(1.0, 5), places >= 4, torch.tensor([10.0, 20])))
