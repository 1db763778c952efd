"""Writes to inputs and buffers, and results that share memory."""

import pytest
import torch
from torch.export import Dim

import torch_kiln
from harness import CPU, assert_same


def in_place_on_a_fresh_tensor(x):
    y = x * 2
    y += 1
    y.relu_().mul_(x)
    return y - 1


def through_views_of_a_fresh_tensor(x):
    y = x * 2
    row = y[1]
    y[:, 0] = 5
    y.t()[1:].neg_()
    return y + 0, row * 3


def through_a_view_of_an_input(x):
    before = x.clone()
    x[1:, 1].add_(10)
    x.view(-1)[0] = 4
    return before, x.sum(0)


def through_a_view_that_no_schema_declares(x):
    torch.einsum("ij->ji", x)[0].add_(1)
    return x * 2


def with_a_cast(x):
    y = x.half()
    y += x
    return y, (x * 2).lt_(x)


def into_out(x):
    torch.add(x, 1, out=x)
    return x * 2


def changing_a_shape(x):
    return (x + 1).unsqueeze_(0).transpose_(0, 2) * 2


def viewing_after_a_change_of_shape(x):
    y = (x + 1).t_()
    return y, y[0]


def inside_no_grad(x):
    with torch.no_grad():
        x.mul_(2)
        y = x + 1
    with torch.enable_grad():
        return y.mul_(x)


@pytest.mark.parametrize(
    "model",
    [
        in_place_on_a_fresh_tensor,
        through_views_of_a_fresh_tensor,
        through_a_view_of_an_input,
        through_a_view_that_no_schema_declares,
        with_a_cast,
        into_out,
        changing_a_shape,
        viewing_after_a_change_of_shape,
        inside_no_grad,
    ],
)
def test_writes(target, model):
    target.check(model, (torch.randn(4, 3),), (torch.randn(7, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))


def test_functionalizing_keeps_composite_operators():
    def model(x, weight):
        x[0] = 1
        return torch.nn.functional.linear(x, weight)

    assert "linear" in str(CPU.check(model, (torch.randn(4, 3), torch.randn(2, 3)))._networks[0])


def test_a_write_bumps_the_version(target):
    x, y = target.place((torch.ones(3), torch.ones(3)))
    compiled = target.compile(lambda x, y: x.add_(y) * 2, (x, y))
    versions = x._version, y._version
    compiled(x, y)
    assert x._version > versions[0]
    assert y._version == versions[1]
    with torch.inference_mode():
        assert_same(compiled(x.clone(), y), torch.full((3,), 6.0))


def test_results_share_memory_where_eagers_do(target):
    def model(x, y):
        z = x * 2
        return x, y.add_(1), x[1:].t(), y[x.shape[0] - 1], z, z, *z.chunk(3, 1), x.clone(), x + 0, z[0] * 1

    def sharing(tensors):
        memories = [each.untyped_storage().data_ptr() for each in tensors]
        return [
            (memories.index(memory), t.storage_offset(), t.stride())
            for memory, t in zip(memories, tensors, strict=True)
        ]

    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    compiled = target.check(model, (torch.randn(4, 3), torch.randn(6, 3)), dynamic_shapes=shapes)
    inputs = target.place((torch.randn(5, 3), torch.randn(9, 3)))
    results = compiled(*inputs)
    assert results[0] is inputs[0]
    assert results[1] is inputs[1]
    assert sharing([*inputs, *results]) == sharing([*inputs, *model(*inputs)])


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.full((3,), 2.0))
        self.inner = torch.nn.Module()
        self.inner.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.inner.total += x
        return self.inner.total * self.scale, self.scale


@pytest.mark.parametrize("decomposed", [False, True])
def test_buffers_are_shared_and_parameters_are_a_snapshot(decomposed):
    model, x = Counter(), torch.ones(3)
    with torch.no_grad():
        program = torch.export.export(model, (x,))
    compiled = torch_kiln.dynamo.compile(program.run_decompositions() if decomposed else program, device="cpu")
    model.scale.data.zero_()
    compiled(x)[1].zero_()
    assert_same(compiled(x), (x * 4, x * 2))
    assert_same(model.inner.total, x * 2)
    compiled.get_buffer("inner.total").zero_()
    assert_same(compiled(x)[0], x * 2)


@pytest.mark.parametrize("nested", [False, True])
def test_a_buffer_that_is_assigned_anew(nested):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    subject, reference = (torch.nn.Sequential(Total()) if nested else Total() for _ in range(2))
    compiled = torch_kiln.compile(subject, [torch.ones(3)], device="cpu")
    CPU.compare(compiled, reference, [(torch.randn(3),) for _ in range(3)])


def test_a_buffer_that_overlaps_a_written_one_is_never_stale():
    class Model(Counter):
        def forward(self, x):
            self.inner.total.add_(x)
            return self.head * 2

    model = Model()
    model.register_buffer("head", model.inner.total[:2])
    compiled = torch_kiln.compile(model, [torch.ones(3)], device="cpu")
    with pytest.raises(torch_kiln.InputError, match="must not share memory"):
        compiled(torch.ones(3))


def test_a_loaded_program_keeps_its_views(tmp_path):
    torch.export.save(CPU.export(through_views_of_a_fresh_tensor, (torch.randn(4, 3),)), tmp_path / "model.pt2")
    compiled = torch_kiln.dynamo.compile(torch.export.load(tmp_path / "model.pt2"), device="cpu")
    CPU.compare(compiled, through_views_of_a_fresh_tensor, [(torch.randn(4, 3),)])


def test_a_model_in_training_mode_draws_a_warning():
    model = torch.nn.Sequential(
        torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3, track_running_stats=True), torch.nn.Dropout(1e-9)
    )
    with pytest.warns(UserWarning, match="aten.batch_norm.default, aten.dropout.default, .* in training mode"):
        compiled = CPU.check(model, (torch.randn(8, 3, 4),), (torch.randn(8, 3, 4),), require_full_compilation=False)
    for name in ("0.running_mean", "0.running_var", "0.num_batches_tracked", "1.running_mean", "1.running_var"):
        assert_same(compiled.get_buffer(name), model.get_buffer(name))
