"""Each fault that the hunt has found, in its least form."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from harness import CPU


@pytest.mark.parametrize("dynamic", [False, True])
def test_arithmetic_on_positions_passes_32_bits(target, dynamic):
    def model(x):
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        mixed = rows[:, None] * 16_000_001 - columns * 15_999_997
        return (
            x * (mixed > 5),
            x + mixed.clamp(-3, 3),
            x.gather(1, mixed.clamp(0, 2)),
            (x * (mixed == 2**32 + 4)).cumsum(1),
        )

    runs = [[torch.randint(1, 9, size).float()] for size in [(300, 8), (4, 3), (5, 400)]]
    target.check(model, *runs[: 3 if dynamic else 1], dynamic_shapes=[[Dim.DYNAMIC] * 2] if dynamic else None)


def test_a_long_chain_of_reductions_in_one_kernel(target):
    def model(x):
        for _ in range(40):
            x = (x - x.amax(1, keepdim=True)).abs()
        return x

    target.check(model, [torch.randint(9, (3, 8)).float()])


@pytest.mark.parametrize("between", [lambda x: x, torch.neg], ids=["views alone", "with work between"])
def test_a_long_chain_of_reshaped_transposes(target, between):
    def model(x):
        for step in range(40):
            x = between(x.t().reshape((10, 21) if step % 2 else (14, 15)))
        return x + 1

    target.check(model, [torch.arange(210).view(6, 35)])


def test_a_result_that_is_a_view_by_a_size_that_export_has_fixed(target):
    def model(x, y):
        rows = x.shape[0]
        head = y[:rows]
        changed = y.clone()
        changed[:1].add_(1)  # A write through a view has the graph traced again.
        return head, x.reshape(x.shape[1], rows, 5, 2), changed, rows

    target.check(model, [torch.randn(4, 4, 2, 5), torch.arange(8)], dynamic_shapes=[{0: Dim.AUTO}, None])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_of_floats_does_not_drift(axis):
    """The example is small, so no pass splits the sums."""

    def model(x):
        return x.sum(axis)

    compiled = CPU.compile(model, [torch.ones(8, 9)], dynamic_shapes=[[Dim.DYNAMIC] * 2])
    x = torch.full((1_000_000, 2) if axis == 0 else (2, 1_000_000), 0.1)
    torch.testing.assert_close(compiled(x).double(), model(x.double()), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.half])
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1)])
def test_a_padded_convolution_along_a_size_of_one(target, size, dtype):
    def model(x, weight):
        return F.conv2d(x, weight, padding=1), F.conv1d(x[:, :3, 0, :1].cumsum(1), weight[:, :3, 0], None, 2, 1)

    whole = [torch.randint(-2, 3, shape).to(dtype) for shape in ((40, 64, *size), (64, 64, 3, 3))]
    target.check(model, whole)


def test_nothing_is_copied_into_an_empty_tensor(target):
    arguments = torch.zeros(0, 0), torch.zeros(3, dtype=torch.int64), torch.zeros(0, 3)
    target.check(lambda x, index, source: x.index_copy(1, index, source), arguments)


def test_an_empty_weight_is_saved():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.empty = torch.nn.Buffer(torch.zeros(7, 2, 0, 2))

        def forward(self, x):
            return torch.cat([x, self.empty], 1)

    x = torch.zeros(7, 6, 0, 2)
    CPU.compare(pickle.loads(pickle.dumps(CPU.compile(Model(), [x]))), Model(), [(x,)])


def test_erf_is_close_where_gelu_keeps_only_its_distance_from_one(target):
    x = torch.cat([torch.linspace(-6, 6, 2001), torch.logspace(-40, 30, 71), torch.tensor([torch.inf, torch.nan])])
    error = target.compile(lambda x: x.erf(), [x])(x.to(target.device)).cpu() / x.double().erf() - 1
    assert error[x.abs() > 1e-37].abs().max() < 2**-22
    assert error[x.abs() > 2.5].abs().max() < 2**-24
    assert error[-1].isnan()


def test_a_folded_batch_norm_errs_no_more_than_a_sum_of_its_terms_does():
    """Where the terms cancel, that is far more than the result's last place."""
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3, groups=2, bias=False), torch.nn.BatchNorm2d(64)).eval()
    weight, variance = model[0].weight.data.random_(-3, 4), model[1].running_var.uniform_(0.5, 2)
    x = torch.randint(-3, 4, (2, 64, 12, 8)).float()
    actual = CPU.compile(model, [x])(x)
    magnitudes = F.conv2d(x.abs(), weight.abs(), groups=2) / variance.sqrt()[:, None, None]
    assert ((actual - model.double()(x.double())).abs() <= weight[0].numel() ** 0.5 * 2**-24 * magnitudes).all()
