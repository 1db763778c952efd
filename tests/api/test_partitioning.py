"""What stays in PyTorch, and what crosses between it and the engines."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import torch_kiln
from harness import CPU, assert_same

aten = torch.ops.aten
DYNAMIC = ({0: Dim.DYNAMIC},)
PARTIAL = {"require_full_compilation": False}


@torch.library.custom_op("partition_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("partition_test::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor, factor: float) -> None:
    x.mul_(factor)


opaque.register_fake(torch.empty_like)


def working_engines(compiled):
    return sum(bool(engine.step_names()) for engine in compiled._engines)


def runs():
    return [(torch.randn(n, 4),) for n in (6, 3, 11)]


@pytest.mark.parametrize(
    ("model", "engines"),
    [
        (lambda x: x.relu() + opaque(x), 1),
        (lambda x: opaque(x.relu()) * opaque(x.sin()) + x.cos(), 2),
        (lambda x: opaque(x.sum(0)).expand(x.shape[0] * 2, 4) + 1, 2),
        (lambda x: opaque(x[x[:, 0] > 0]).flatten() * 2, 2),
        (lambda x: torch.fft.fft(x * 2).real.reshape(x.shape[0] * 4) + 1, 2),
        (lambda x: opaque(opaque(x)), 0),
    ],
)
def test_as_few_engines_as_the_dependencies_allow(target, model, engines):
    assert working_engines(target.check(model, *runs(), dynamic_shapes=DYNAMIC, **PARTIAL)) == engines


@pytest.mark.parametrize("op", [aten.item, aten.mul, aten.nonzero, aten.ones])
def test_numbers_cross_both_ways(target, op):
    def model(x):
        count, total, found = (x > 0).sum().item(), x.sum().item(), x.any().item()
        return torch.ones(count, device=x.device) + 1, x * (total / 2) + x.relu().nonzero().shape[0], found, count

    target.check(model, *runs(), dynamic_shapes=DYNAMIC, torch_executed_ops=[op], **PARTIAL)


def test_writes_stay_in_order(target):
    def model(x):
        before = opaque(x)
        x.add_(1)
        scale_(x, 3.0)
        middle = x * 2
        x.sub_(before)
        return middle, opaque(x)

    target.check(model, *runs(), dynamic_shapes=DYNAMIC, **PARTIAL)


def test_an_update_does_not_reach_a_later_reader_of_the_old_value():
    def model(x):
        old = x[1:].clone()
        x.add_(1)
        return opaque(x * 2)[1:] + old

    CPU.check(model, *runs(), dynamic_shapes=DYNAMIC, **PARTIAL)


def test_arguments_are_checked_before_pytorch_runs():
    with pytest.raises(torch_kiln.InputError, match="rank 1"):
        CPU.compile(lambda x: opaque(x) * 2, runs()[0], **PARTIAL)(torch.ones(3))


def test_complex_arguments():
    def model(z):
        return z.conj().imag * 2, z * (2 if z.shape[0] % 2 == 0 else 3), torch.ones(z.shape[0])

    inputs = [(torch.randn(n, dtype=torch.cfloat),) for n in (4, 10)]
    compiled = CPU.check(model, *inputs, dynamic_shapes=DYNAMIC, **PARTIAL)
    with pytest.raises(torch_kiln.InputError, match="% 2"):
        compiled(inputs[0][0][:3])


def test_random_operators_draw_as_eagers_do():
    def model(x):
        first = torch.rand_like(opaque(x * 2) * 2)
        return first + torch.randn(4) + torch.randn(4)

    compiled, x = CPU.compile(model, runs()[0], **PARTIAL), torch.ones(6, 4)
    drawn = []
    for function in (compiled, model):
        torch.manual_seed(1)
        drawn.append([function(x), function(x)])
    assert_same(*drawn)


@pytest.mark.parametrize("decomposed", [False, True])
def test_effects_happen_on_each_call_and_in_order(decomposed, capfd):
    def model(x):
        aten._print("first")
        y = opaque(x * 2)
        aten._print("second")
        return y + 1

    program = CPU.export(model, runs()[0])
    compiled = torch_kiln.dynamo.compile(program.run_decompositions() if decomposed else program, device="cpu")
    capfd.readouterr()
    compiled(*runs()[0])
    assert capfd.readouterr().out.split() == ["first", "second"]


def test_pytorch_gets_the_strides_that_it_reads():
    def model(x):
        return (x * 2)[1:, ::2].as_strided((2, 2), (1, 3)) + 1

    CPU.check(model, runs()[0], torch_executed_ops=[aten.as_strided], **PARTIAL)


def test_require_full_compilation_names_every_operator():
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"(?s)opaque.*no converter.*fft_fft.*complex64"):
        CPU.compile(lambda x: torch.fft.fft(opaque(x)), runs()[0])


def test_a_decomposition_never_narrows_a_program():
    def model(x):
        return torch.isin(x[0].round(), x.flatten().round())

    CPU.check(
        model, (torch.randn(9, 4),), (torch.randn(1, 4),), (torch.randn(500, 4),), dynamic_shapes=DYNAMIC, **PARTIAL
    )


def test_a_repeated_decomposition_keeps_its_own_arguments():
    def model(x):
        pairs = (x, x), (x, x * 2), (x * 3, x), (x.double(), x)
        return [torch.special.xlog1py(*pair) for pair in pairs], [x.renorm(2, 0, limit) for limit in (0.5, 0.25, 0.5)]

    CPU.check(model, (torch.rand(3, 4),))


def test_sizes_from_data_may_stay_in_pytorch():
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"nonzero.*fallback_data_dependent_ops"):
        CPU.compile(lambda x: x.relu().nonzero() + 1, runs()[0], fallback_data_dependent_ops=True)


def test_min_block_size():
    def model(x):
        return opaque(x.relu()).sin().cos().exp()

    assert working_engines(CPU.check(model, *runs()[:1], min_block_size=3, **PARTIAL)) == 1
    assert working_engines(CPU.check(torch.nn.ReLU(), *runs()[:1], min_block_size=3)) == 1


class Spellings(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torch.nn.EmbeddingBag(5, 4)
        self.head = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.ReLU(inplace=True))

    def forward(self, ids):
        return self.head(functional.pad(self.bags(ids), (1, 1)))


IDS = torch.tensor([[0, 4], [2, 2]])


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    "op",
    [
        aten.linear.default,
        "torch.ops.aten.addmm.default",
        aten.pad,
        "aten::constant_pad_nd",
        aten._embedding_bag.default,
        aten._embedding_bag_forward_only.default,
        aten.embedding_bag,
        aten.relu_.default,
    ],
    ids=str,
)
def test_an_excluded_operator_is_found_under_any_spelling(op, decomposed):
    model = Spellings()
    program = CPU.export(model, (IDS,))
    program = program.run_decompositions() if decomposed else program
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="it is in torch_executed_ops"):
        torch_kiln.dynamo.compile(program, torch_executed_ops={op}, require_full_compilation=True, device="cpu")
    CPU.compare(torch_kiln.dynamo.compile(program, torch_executed_ops={op}, device="cpu"), model, [(IDS,)])


def test_an_entry_that_matches_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="nothing in the model matches aten.rellu"):
        CPU.compile(torch.nn.ReLU(), runs()[0], torch_executed_ops=["aten.rellu"])


@pytest.mark.parametrize("module", ["head.0", torch.nn.Linear, "torch.nn.modules.linear.Linear"])
def test_a_dry_run_says_what_stays_and_why(module, tmp_path, capsys):
    model, path = Spellings(), tmp_path / "report.txt"
    result = torch_kiln.compile(model, [IDS], torch_executed_modules=[module], dryrun=str(path), device="cpu")
    report = capsys.readouterr().out
    assert result is model
    assert report == path.read_text()
    assert "run in 2 engines" in report
    assert "is in torch_executed_modules\n    linear in head.0 at test_partitioning.py:" in report
