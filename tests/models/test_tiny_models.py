"""Tiny versions of widely used models, called as their model cards call them."""

import copy
import re

import pytest
import torch
from torch.utils import _pytree as pytree
from transformers import DynamicCache, StaticCache

import torch_kiln
from benchmarks.accuracy import share_of_allowed_error
from benchmarks.architectures import ARCHITECTURES
from benchmarks.workloads import place
from harness import CPU, assert_same
from torch_kiln._compile import networks

ON_THE_GPU = [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ARCHITECTURES]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("name", "target"), [(name, "cpu") for name in ARCHITECTURES] + ON_THE_GPU, indirect=["target"]
)
def test_one_engine_serves_the_ranges(target, name):
    """The comparison includes the classes of the output and of its cache."""
    architecture = ARCHITECTURES[name]
    model, family = architecture.model(tiny=True), architecture.family
    compiled = torch_kiln.compile(
        model, kwarg_inputs=architecture.ranges(model), require_full_compilation=True, **target.settings
    )
    odd = tuple(size + 1 for size in family.example)
    # DINOv2 resizes its position embeddings except at its native size, and that is a second graph.
    native = [(2, *[model.config.image_size] * 2)] if name == "dinov2" else []
    for size in (family.least, odd, *native):
        target.compare(compiled, model, [()], family.inputs(model, size))
    assert len(compiled._engines) == 1 + len(native)


@pytest.mark.parametrize(("name", "target"), [("llama", "simulator"), *ON_THE_GPU], indirect=["target"])
def test_half_precision(target, name):
    workload = ARCHITECTURES[name].workload(tiny=True)
    exact, half = workload.module, copy.deepcopy(workload.module).to(target.device, torch.half)
    runs = [workload.inputs(workload.other_sizes[0]) for _ in range(2 if target.simulator else 8)]
    example = place(workload.inputs(workload.example), "cpu", torch.half)
    compiled = target.compile(half, example, dynamic_shapes=workload.dynamic_shapes)
    actual, eager = ([each(*place(run, target.device, torch.half)).cpu() for run in runs] for each in (compiled, half))
    assert share_of_allowed_error(actual, eager, [exact(*run) for run in runs]) <= 1


def llama_and_tokens():
    return ARCHITECTURES["llama"].model(tiny=True), torch.randint(1000, (1, 5))


def test_repeated_key_heads_are_read_once():
    model, ids = llama_and_tokens()
    program = torch_kiln.dynamo.trace(model, [ids, torch.ones_like(ids)])
    (network,) = networks(program)
    keys = re.search(r"= attention\([^,]+, ([^,]+),", network)[1]
    assert f"{keys}: float32[1, {model.config.num_key_value_heads}, 5," in network


def test_a_returned_cache_carries_on_in_pytorch():
    model, ids = llama_and_tokens()
    result = torch_kiln.compile(model, [ids[:, :4]], **CPU.settings)(ids[:, :4])
    assert_same(model(ids[:, 4:], past_key_values=result.past_key_values).logits, model(ids).logits[:, 4:])
    structure = pytree.tree_structure(result)
    assert pytree.treespec_loads(pytree.treespec_dumps(structure)) == structure


def test_a_static_cache_is_an_argument_that_is_written_to():
    model, ids = llama_and_tokens()
    cache = StaticCache(model.config, 8)
    model(ids[:, :3], past_key_values=cache)
    compiled = torch_kiln.compile(model, [ids[:, :1]], kwarg_inputs={"past_key_values": cache}, **CPU.settings)
    logits = [compiled(ids[:, i : i + 1], past_key_values=cache).logits for i in (3, 4)]
    assert_same(torch.cat(logits, 1), model(ids).logits[:, 3:])


def test_a_cache_that_would_have_to_grow_is_refused():
    model, ids = llama_and_tokens()
    cache = DynamicCache(config=model.config)
    model(ids, past_key_values=cache)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match="replaces parts of the DynamicCache"):
        torch_kiln.compile(model, [ids], kwarg_inputs={"past_key_values": cache}, **CPU.settings)
