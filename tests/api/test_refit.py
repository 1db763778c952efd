import copy

import pytest
import torch
from saving import no_compiles, reloaded, saved
from torch import nn

import torch_kiln
from harness import CPU, assert_same
from torch_kiln.dynamo import refit_module_weights


class Network(nn.Module):
    """Its weights are folded, merged, tied, read by PyTorch, and used as indices."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
        self.query, self.key, self.tied, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.key.weight
        self.filter = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.shift = torch.randn(4)
        self.register_buffer("order", torch.randperm(4))
        self.register_buffer("calls", torch.rand(()))
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        self.calls.add_(1)
        x = self.norm(self.convolution(x)) + self.shift.to(x.device)[self.order]
        return torch.fft.irfft(torch.fft.rfft(self.query(x) * self.key(x)) * self.filter) + self.tied(x) + self.calls


def runs():
    return [(torch.randn(2, 4, 4),)]


def compiled_on(target, model, **settings):
    return target.compile(model, *runs(), require_full_compilation=False, **settings)


def test_refit_compiles_nothing(target, tmp_path):
    old, new, newer = Network(), Network(), Network()
    loaded = reloaded(compiled_on(target, old), target, engine_cache_dir=tmp_path / "cache")
    program = target.export(new, *runs())
    for kernel in tmp_path.rglob("*.kernel"):
        kernel.unlink()
    with no_compiles(tmp_path):
        refitted = refit_module_weights(loaded, program, target.place(runs()[0]), verify_output=True)
        target.compare(refitted, new, runs())
        target.compare(loaded, old, runs())
        assert refit_module_weights(loaded, newer, in_place=True) is loaded
        target.compare(loaded, newer, runs())
        target.compare(refitted, new, runs())
    target.compare(reloaded(loaded, target), newer, runs())


def test_a_mapping_may_be_partial(target):
    model = Network()
    compiled = compiled_on(target, model)
    changes = {"tied.weight": torch.randn(4, 4).T, "norm.running_var": torch.rand(4), "unused.bias": torch.ones(4)}
    refit_module_weights(compiled, target.place(changes), in_place=True)
    model.load_state_dict(changes, strict=False)
    changes["tied.weight"] += 1
    target.compare(compiled, model, runs())
    target.compare(copy.deepcopy(compiled), model, runs())


def test_a_refused_refit_changes_nothing(target):
    model, good = Network(), {"query.weight": torch.ones(4, 4)}
    compiled = compiled_on(target, model)
    grown, shrunk, different = Network(), Network(), Network()
    grown.adapter = nn.Linear(4, 4)
    shrunk.query.bias = None
    different.register_forward_hook(lambda _module, _args, result: result * 2)
    for weights, error, cause in [
        (good | {"key.bais": torch.ones(4)}, torch_kiln.InputError, "no tensor named key.bais: did you mean key.bias"),
        (good | {"key.bias": torch.ones(5)}, torch_kiln.InputError, r"float32\[4\], and the new one is .*\[5\]"),
        (good | {"key.bias": torch.ones(4).half()}, torch_kiln.InputError, "the new one is float16"),
        ({"key.weight": torch.ones(4, 4), "tied.weight": torch.eye(4)}, torch_kiln.InputError, "were one tensor"),
        (good | {"order": torch.arange(1, 5)}, torch_kiln.IndexOutOfRangeError, "4"),
        (grown, torch_kiln.InputError, "no tensor named adapter.weight"),
        (shrunk, torch_kiln.InputError, "lacks the parameter query.bias"),
    ]:
        with pytest.raises(error, match=cause):
            refit_module_weights(compiled, weights, in_place=True)
    with pytest.raises(torch_kiln.Error, match="result 0 differs from PyTorch's"):
        refit_module_weights(compiled, target.export(different, *runs()), verify_output=True, in_place=True)
    target.compare(compiled, model, runs())


def test_every_variant_is_refitted():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.tensor([2.0, 3.0] if x.shape[0] > 4 else [5.0, 7.0])

    rows, new = torch_kiln.Input(min_shape=(2, 4), opt_shape=(8, 4), max_shape=(16, 4)), Branching(4, 2)
    compiled = torch_kiln.compile(Branching(4, 2), inputs=[rows], device="cpu")
    refitted = refit_module_weights(compiled, torch.export.export(new, (torch.ones(8, 4),)))
    CPU.compare(refitted, new, [(torch.randn(3, 4),), (torch.randn(9, 4),)])


def test_a_file_without_weights_waits_for_a_refit(target):
    model = Network()
    content = saved(compiled_on(target, model), strip_weights=True)
    assert model.query.weight.detach().numpy().tobytes() not in content
    loaded = torch_kiln.load(content, **target.settings)
    with pytest.raises(torch_kiln.InputError, match="saved without its weights"):
        loaded(*target.place(runs()[0]))
    with pytest.raises(torch_kiln.InputError, match="is not among the new ones"):
        refit_module_weights(loaded, {"query.weight": torch.ones(4, 4)})
    refit_module_weights(loaded, dict(model.named_parameters()), in_place=True)
    target.compare(loaded, model, runs())


@pytest.mark.gpu
def test_a_captured_graph_outlives_a_refit_and_a_release():
    model, x = nn.Linear(64, 64).cuda().half(), torch.randn(8, 64, device="cuda").half()
    compiled, graph = torch_kiln.compile(model, inputs=[x]), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    model.reset_parameters()
    refit_module_weights(compiled, model, in_place=True)
    compiled.release_memory()
    graph.replay()
    assert_same(y, model(x))
