"""Graphs, streams and a caller's capture on a real GPU. tests/cpp/graph_test.cpp has their simulated twins."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln
from harness import Target, assert_same

pytestmark = pytest.mark.gpu
GPU = Target("cuda")
BUSY_CYCLES = 100_000_000


def draw(count):
    return torch.randint(50, (count,), device="cuda")


@pytest.fixture(params=[torch.float16, torch.float32], ids=["own kernels", "libraries"])
def model(request):
    layers = nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Softmax(1), nn.Linear(64, 8)
    return nn.Sequential(*layers).to("cuda", request.param).requires_grad_(False)


def compile_model(model, **settings):
    return GPU.compile(model, [draw(4)], dynamic_shapes=[{0: Dim.DYNAMIC}], **settings)


def test_queued_calls_keep_their_own_pointers_and_sizes(model):
    compiled = compile_model(model, defer_input_checks=True)
    inputs = [draw(count) for count in [3000, 5, 5, 5, 1, *range(2, 50), 5, 3000, 0, 7, 5]]
    torch.cuda._sleep(BUSY_CYCLES)
    results = [compiled(x) for x in inputs]
    assert_same(results, [model(x) for x in inputs])


def test_threads_on_streams_of_their_own(model):
    compiled = compile_model(model)

    def serve(count):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [draw(count + step % 3) for step in range(20)]
            assert_same([compiled(x) for x in inputs], [model(x) for x in inputs])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, [1, 30, 500, 2000]))


def test_updates_on_two_streams_take_turns():
    def step(state, x):
        return state.mul_(2).add_(x).sum()

    state, one, two = (torch.full((1000,), value, device="cuda") for value in (0.0, 1.0, 2.0))
    compiled = GPU.compile(step, (state, one))
    compiled(state, state.clone())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        compiled(state, one)
    with torch.cuda.stream(torch.cuda.Stream()):
        compiled(state, two)
    torch.cuda.synchronize()
    assert state.tolist() == [4.0] * 1000


@pytest.mark.parametrize("warm", [False, True])
def test_a_callers_capture(model, warm):
    compiled, x = compile_model(model), draw(6)
    if warm:
        compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    compiled(draw(5000))
    x.copy_(draw(6))
    graph.replay()
    assert_same(result, model(x))

    x[2] = 50
    graph.replay()
    with pytest.raises(torch_kiln.IndexOutOfRangeError, match="50"):
        compiled.check_errors()
    x[2] = 0
    graph.replay()
    compiled.check_errors()
    assert_same(result, model(x))


def test_a_check_behind_a_busy_stream_still_raises(model):
    compiled, x = compile_model(model), draw(6)
    bad = x - 100
    torch.cuda._sleep(BUSY_CYCLES)
    with pytest.raises(torch_kiln.IndexOutOfRangeError):
        compiled(bad)
    assert_same(compiled(x), model(x))


def test_an_older_architectures_kernels_run(model):
    x = draw(100)
    assert_same(compile_model(model, gpu_architecture=80)(x), model(x))
