"""Likely mistakes, each of which has to work or to be named."""

import collections
import concurrent.futures
import functools
import io

import pytest
import torch
from saving import saved
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_kiln
from harness import CPU, assert_same
from torch_kiln import Input, InputError, UnsupportedOperatorError

X = torch.ones(3, 4)


@pytest.fixture(scope="module")
def model():
    return nn.Linear(4, 4).eval()


@pytest.fixture(scope="module")
def compiled(model):
    return CPU.compile(model, (X,))


def branch_on_data(x):
    return x if x.sum() > 0 else -x


BRANCH = f"test_misuse.py:{branch_on_data.__code__.co_firstlineno + 1}"
MISTAKES = [
    (lambda _: torch_kiln.compile(nn.ReLU, [X]), TypeError, "not the class ReLU"),
    (lambda _: torch_kiln.compile(branch_on_data, [X]), UnsupportedOperatorError, f"{BRANCH}.* torch.cond"),
    (
        lambda _: torch_kiln.compile(nn.Linear(4, 4, device="meta"), [X], device="cpu"),
        InputError,
        "weight is on the meta",
    ),
    (lambda _: torch_kiln.compile(abs, [X], torch_executed_modules=[nn.ReLU()]), TypeError, "paths and classes"),
    (lambda _: CPU.compile(lambda x: x + 1, (X,), custom_engine_cache="cache"), TypeError, "use engine_cache_dir"),
    (lambda c: saved(c, extra_files={"count": 3}), TypeError, "'count' to a value of type int"),
    (lambda c: make_fx(c)(X), UnsupportedOperatorError, "cannot be traced again"),
    (lambda c: torch_kiln.compile(nn.Sequential(c), [X]), UnsupportedOperatorError, "cannot be traced again"),
    (lambda c: torch_kiln.save("m.kiln", c), TypeError, "a path or an open file, and got a CompiledModule"),
    (lambda c: torch_kiln.save(c, io.StringIO()), InputError, "open for text"),
    (lambda _: torch_kiln.load(io.StringIO()), InputError, "open for text"),
    (lambda _: torch_kiln.save(torch.compile(nn.ReLU()), io.BytesIO()), TypeError, "use torch_kiln.compile"),
    (lambda c: torch_kiln.load(saved(c), quantize="int8"), InputError, "quantize acts while a model is compiled"),
    (lambda c: torch_kiln.explain(c, [X]), TypeError, "a path second"),
    (lambda c: torch_kiln.explain(c, None, [X, X]), InputError, "got 2 by position"),
    (lambda c: torch_kiln.explain(c, None, [X[0]]), InputError, r"must be float32\[3, 4\], and is float32\[4\]"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_named(mistake, kind, message, compiled):
    with pytest.raises(kind, match=message):
        mistake(compiled)


def test_the_ways_to_trace_a_compiled_module_that_errors_advise(compiled, model):
    x = torch.randn(3, 4)
    exported = torch.export.export(nn.Sequential(torch_kiln.dynamo.export(compiled).module(), nn.ReLU()), (X,))
    assert_same(exported.module()(x), model(x).relu())
    assert_same(torch.compile(nn.Sequential(compiled, nn.ReLU()), backend="eager")(x), model(x).relu())


@pytest.mark.filterwarnings("ignore:.*torch.compile")
def test_what_is_put_around_torch_compile_is_kept(model):
    inner = torch.compile(lambda x: x + 1)
    outer = functools.wraps(inner)(lambda x: inner(x) * 2)
    hooked = torch.compile(model)
    hooked.register_forward_hook(lambda module, args, result: -result)
    for given, expected in (
        (inner, X + 1),
        (outer, (X + 1) * 2),
        (torch.compile(model), model(X)),
        (hooked, -model(X)),
    ):
        assert_same(torch_kiln.compile(given, inputs=[X], device="cpu")(X), expected)


def test_a_named_tuple_must_have_the_same_fields():
    pair, swapped = collections.namedtuple("Pair", "a b"), collections.namedtuple("Pair", "b a")
    compiled = CPU.compile(lambda given: given.a - given.b, (pair(X, X + 1),))
    assert_same(compiled((X, X + 1)), -X)
    with pytest.raises(InputError, match="must have the structure"):
        compiled(swapped(X, X + 1))


def test_an_inputs_own_tensor_is_what_calibration_sees():
    model, x = nn.Linear(16, 4).eval(), 1e6 * torch.rand(3, 16)
    rows = Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(8, 16), torch_tensor=x)
    for spec in (Input.from_tensor(x), rows):
        compiled = torch_kiln.compile(model, inputs=[spec], enable_autocast=True, device="cpu")
        assert_same(compiled(x) / 1e6, model(x) / 1e6)


def test_threads_may_compile_at_once():
    attention = torch.nn.functional.scaled_dot_product_attention

    def check(factor):
        rows = Input(min_shape=(2, 4), opt_shape=(3, 4), max_shape=(8, 4))
        assert_same(torch_kiln.compile(lambda x: x * factor, inputs=[rows], device="cpu")(X), X * factor)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [2, 3, 2, 3]))
    assert torch.nn.functional.scaled_dot_product_attention is attention


def test_looking_inside_draws_none_of_the_callers_random_numbers():
    def noisy(x):
        return x * 2 + torch.rand(4)

    compiled, before = CPU.compile(noisy, (X,), require_full_compilation=False), torch.get_rng_state()
    torch_kiln.explain(compiled)
    torch_kiln.verify(compiled, noisy)
    assert torch.get_rng_state().equal(before)
