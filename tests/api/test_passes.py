"""Watching the passes, and switching them off."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from saving import reloaded
from torch import nn

import torch_kiln
from harness import CPU, assert_same
from torch_kiln._lowering.passes import pass_names
from torch_kiln.dynamo import Debugger


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Decoded(nn.Linear):
    def __init__(self):
        super().__init__(32, 8)
        self.scales, self.points = nn.Buffer(torch.full((8,), 0.002)), nn.Buffer(torch.zeros(8, dtype=torch.int32))

    def forward(self, x):
        return F.linear(x, torch.fake_quantize_per_channel_affine(self.weight, self.scales, self.points, 0, -127, 127))


def normalized_convolution():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    model(3 * torch.randn(4, 8, 2, 2) + 1)
    return model.eval()


def function(body):
    return lambda: body


# For each optional pass: what makes a model that it changes, the input's shape and type, and settings.
HEADS = (1, 1, 8, 16)
CASES = {
    "remove_unread_draws": (function(lambda x: (torch.rand(()), x + 1)[1]), (3,), torch.float32, {}),
    "expose_zero_points": (Decoded, (1, 32), torch.float32, {}),
    "mix_precision": (Siblings, (3, 16), torch.float32, {"enable_autocast": True}),
    "find_attention": (function(lambda x: (x @ x.mT).softmax(-1) @ x), HEADS, torch.float16, {}),
    "simplify_attention": (function(lambda x: F.scaled_dot_product_attention(x * 0.5, x, x)), HEADS, torch.float16, {}),
    "widen_activations": (function(lambda x: x * (1 + (x * 0.7).erf())), (9,), torch.float16, {}),
    "merge_sibling_matmuls": (Siblings, (3, 16), torch.float32, {}),
    "multiply_codes": (Decoded, (1, 32), torch.float32, {}),
    "fold_into_convolutions": (normalized_convolution, (1, 8, 2, 2), torch.float32, {}),
    "shorten_sorts": (function(lambda x: x.sort().values[:2] + 1), (9,), torch.float32, {}),
    "split_statistics": (function(lambda x: x - x.mean(0) * x.var(0)), (200, 8), torch.float32, {}),
    "split_long_rows": (function(lambda x: x.amax()), (1 << 17,), torch.float32, {}),
}


def dumps(folder):
    """The text of each dump, by its name without the number, in the order of the passes."""
    paths = [*sorted(folder.glob("graph_0/*.txt")), *sorted(folder.glob("graph_0/engine_0/*.txt"))]
    return {("engine_" if path.parent.name == "engine_0" else "") + path.stem[3:]: path.read_text() for path in paths}


@pytest.mark.parametrize("name", [name for name, required in pass_names().items() if not required])
def test_each_optional_pass_can_be_off(target, name, tmp_path):
    make, shape, dtype, settings = CASES[name]
    model, args = make(), (torch.randn(shape, dtype=dtype),)
    with Debugger("warning", logging_dir=tmp_path / "off"):
        target.check(model, args, disabled_passes=[name], require_full_compilation=False, **settings)
    off = dumps(tmp_path / "off")
    assert not any(label.endswith(name) for label in off)
    if target != CPU:  # Some passes change nothing there.
        with Debugger("warning", logging_dir=tmp_path / "on"):
            target.check(model, args, tolerance=0.01, **settings)
        last = "after_finish_outputs" if name == "remove_unread_draws" else "engine_after_split_off_preparation"
        assert dumps(tmp_path / "on")[last] != off[last]


def steps(compiled):
    return [name.partition("#")[0] for name in compiled._engines[0].step_names()]


def test_all_can_be_off_at_once_and_copies_keep_that(target):
    model, x = Siblings(), torch.randn(3, 16)
    optional = [name for name, required in pass_names().items() if not required]
    compiled = target.check(model, (x,), disabled_passes=optional)
    for copy in (reloaded(compiled, target), pickle.loads(pickle.dumps(compiled))):
        assert steps(copy) == steps(compiled)
        target.compare(copy, model, [(x,)])
    # The file's own kernels must not answer for other passes.
    merged = reloaded(compiled, target, disabled_passes=[])
    target.compare(merged, model, [(x,)])
    assert steps(merged) != steps(compiled)


def test_every_pass_is_dumped_even_from_a_warm_cache(tmp_path):
    model, x = Siblings(), torch.randn(3, 16)
    for _ in range(2):
        with Debugger("warning", logging_dir=tmp_path / "log"):
            CPU.check(model, (x,), engine_cache_dir=tmp_path / "cache")
    found = dumps(tmp_path / "log")
    assert [label.partition("after_")[2] for label in found if "start" not in label] == list(pass_names())
    assert found["start"].count("aten.linear") == 2
    assert [found[f"engine_{each}"].count("= matmul(") for each in ("start", "after_merge_sibling_matmuls")] == [2, 1]
    first, second = ([path.name for path in sorted((tmp_path / f"log/graph_{i}").rglob("*"))] for i in range(2))
    assert first == second


def test_only_the_named_passes_are_dumped(tmp_path):
    names = {"capture_fx_graph_before": ["merge_sibling_matmuls"], "capture_fx_graph_after": ["functionalize"]}
    with Debugger("warning", logging_dir=tmp_path, **names):
        CPU.check(Siblings(), (torch.randn(3, 16),))
    found = dumps(tmp_path)
    assert list(found) == ["after_functionalize", "engine_before_merge_sibling_matmuls"]
    assert found["engine_before_merge_sibling_matmuls"].count("= matmul(") == 2


def test_another_compilers_pass_draws_a_warning_and_all_dumps(tmp_path):
    debugger = Debugger("warning", logging_dir=tmp_path, capture_fx_graph_after=["remove_detach"])
    with pytest.warns(UserWarning, match="no pass named 'remove_detach'"), debugger:
        CPU.check(Siblings(), (torch.randn(3, 16),))
    assert len(dumps(tmp_path)) == len(pass_names()) + 2


def test_a_users_pass_has_a_name_and_leaves_its_input_when_it_fails(tmp_path):
    @torch_kiln.lowering_pass
    def forgets_to_return(module, settings):
        pass

    model, x = Siblings(), torch.randn(3, 16)
    try:
        compiled = CPU.check(model, (x,), disabled_passes="forgets_to_return")
        debugger = Debugger("warning", logging_dir=tmp_path, capture_fx_graph_before="forgets_to_return")
        with debugger, pytest.raises(torch_kiln.InputError, match="forgets_to_return must return a GraphModule"):
            CPU.check(model, (x,))
    finally:
        torch_kiln.unregister(forgets_to_return)
    assert list(dumps(tmp_path)) == ["before_forgets_to_return"]
    assert_same(pickle.loads(pickle.dumps(compiled))(x), model(x))


def test_bad_names_are_refused():
    def compile_without(name):
        torch_kiln.compile(Siblings(), inputs=[torch.randn(3, 16)], disabled_passes=[name])

    with pytest.raises(torch_kiln.InputError, match="no pass named 'shorten_sort'; did you mean 'shorten_sorts'"):
        compile_without("shorten_sort")
    for name in (name for name, required in pass_names().items() if required):
        with pytest.raises(torch_kiln.InputError, match=f"{name} cannot be disabled, since later stages rely on it"):
            compile_without(name)
