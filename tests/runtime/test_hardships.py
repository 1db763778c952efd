"""What a long-lived process meets: threads, odd tensors, a full disk, Ctrl-C and fork."""

import mmap
import multiprocessing
import os
import resource
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln
from harness import CPU, Target, assert_same

GPU = Target("cuda")
ROWS = [{0: Dim.DYNAMIC}]


def mixed(x):
    """A product, a reduction, a scan, a sort and a checked gather. All are exact on small whole numbers."""
    y = (x @ (x.mT @ x).sign()).relu()
    return (y - y.amax(1, keepdim=True)).cumsum(1).sort(1).values.gather(1, x.abs().long())


def whole_numbers(rows, dtype=torch.float32):
    return torch.randint(-2, 3, (rows, 16)).to(dtype)


def test_eight_threads_with_changing_sizes(target):
    compiled = target.compile(mixed, [whole_numbers(4)], dynamic_shapes=ROWS)
    on_gpu = target.device == "cuda"
    sizes = [2, 3, 5, 8, 13, 17, 30, 33, 64] + ([500, 3000] if on_gpu else [])
    cases = [(x.to(target.device), mixed(x).to(target.device)) for x in map(whole_numbers, sizes)]
    calls = 10 if target.simulator else int(os.environ.get("KILN_TEST_CALLS", "1250"))
    if on_gpu:
        torch.cuda.synchronize()

    def serve(thread):
        # Some threads repeat each size, and so build graphs, while the others never do.
        turns = (cases[(thread + call // (1 + thread % 4)) % len(cases)] for call in range(calls))
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
            return sum(torch.equal(compiled(x), expected) for x, expected in turns)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(serve, range(8))) == [calls] * 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_unaligned_and_empty_tensors(target, dtype):
    def model(x):
        return x.add_(1) @ x.new_ones(16, 8), x.sum(0), x.sort(0).values

    compiled = target.compile(model, [whole_numbers(4, dtype)], dynamic_shapes=ROWS)
    for rows, offset in [(5, 1), (0, 0), (40, 3), (0, 1), (1, 7), (5, 0)]:
        memory = whole_numbers(rows + 1, dtype).flatten()
        mine, theirs = target.place(memory), memory.clone()
        results = (run(each[offset:][: rows * 16].view(rows, 16)) for run, each in [(compiled, mine), (model, theirs)])
        assert_same(*results)
        assert torch.equal(mine.cpu(), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_call_gives_the_same_bits(target, dtype):
    def model(x):
        heads = x.view(1, -1, 2, 32).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads[:, :, :2], heads, heads)
        return x.sum(), x.var(0), x.flatten().cumsum(0), x.mT @ x, attended, x.softmax(0)

    x = torch.randn(200 if target.simulator else 5000, 64, dtype=dtype, device=target.device)
    compiled = target.compile(model, [x], dynamic_shapes=ROWS)
    first = compiled(x)
    for rows in [7, *[len(x)] * (1 if target.simulator else 20)]:
        compiled(x[:rows])
        assert all(map(torch.equal, compiled(x.clone()), first))


@pytest.fixture
def before_compiling(monkeypatch, tmp_path):
    """Runs a line of shell in the process of the next compiler that builds a kernel. The cache is empty."""
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))

    def arm(line):
        armed, compiler = tmp_path / "armed", tmp_path / "compiler"
        armed.touch()
        once = f"rm {shlex.quote(str(armed))} 2>/dev/null"
        compiler.write_text(f'#!/bin/sh\ncase "$*" in *kernel.cpp*) {once} && {line};; esac\nexec c++ "$@"\n')
        compiler.chmod(0o700)
        monkeypatch.setenv("CXX", str(compiler))

    return arm


def test_a_full_disk(before_compiling):
    """A limit on the size of files fails writes in the same way: first Kiln's own, and then the compiler's."""
    x = torch.randn(3)
    program = CPU.export(lambda x: x + 1, [x])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(torch_kiln.PlatformError, match=r"too large|size limit"):
            torch_kiln.dynamo.compile(program)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    before_compiling("ulimit -f 8")
    with pytest.raises(torch_kiln.PlatformError, match=r"too large|size limit"):
        torch_kiln.dynamo.compile(program)
    assert_same(torch_kiln.dynamo.compile(program)(x), x + 1)


@pytest.mark.parametrize("processes", ["$PPID", "$PPID $$"], ids=["Python alone", "the compiler too"])
def test_ctrl_c_during_a_compile(before_compiling, processes):
    before_compiling(f"kill -INT {processes}")
    x = whole_numbers(4)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            CPU.compile(mixed, [x])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert raised.value.__context__ is None
    CPU.check(mixed, [x])


def in_a_fork(function):
    """What the function returns in a child of this process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    child.start()
    try:
        assert ours.poll(120), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_goes_on_with_its_parents_engine():
    x = torch.arange(300_000)
    compiled = CPU.compile(lambda x: x * 2, [x])

    def last():
        return compiled(x)[-1].item()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert [last(), in_a_fork(last), last()] == [599_998] * 3
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_told_that_it_has_lost_the_gpu():
    x = torch.arange(9, device="cuda")
    compiled = GPU.compile(lambda x: x * 2, [x])
    compiled(x)

    def call():
        with pytest.raises(RuntimeError) as raised:
            compiled(x)
        return str(raised.value)

    assert "fork" in in_a_fork(call)
    assert_same(compiled(x), x * 2)


def test_more_than_2_to_the_31_elements_on_the_cpu():
    def model(x, places):
        return x.amax(1), x.flatten()[places]

    rows, places = 2**21 + 5, torch.tensor([7, 2**31 - 1, 2**31 + 4100])
    # Pages that are only read take no memory.
    x = torch.frombuffer(mmap.mmap(-1, rows * 1024, mmap.MAP_PRIVATE), dtype=torch.int8)
    x[places] = torch.tensor([1, 2, 3], dtype=torch.int8)
    compiled = CPU.compile(model, [torch.zeros(4, 1024, dtype=torch.int8), places % 9], dynamic_shapes=[*ROWS, None])
    largest, picked = compiled(x.view(rows, 1024), places)
    assert torch.equal(largest.nonzero().flatten(), places // 1024)
    assert picked.tolist() == largest[places // 1024].tolist() == [1, 2, 3]


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    def model(x, places):
        return x + 1, x.amax(1), x.sum(), x.flatten()[places], x.t().contiguous()

    def draw(rows):
        x = torch.randint(100, (rows, 1024), dtype=torch.int8, device="cuda")
        return x, torch.tensor([0, x.numel() // 2, x.numel() - 1], device="cuda")

    compiled = GPU.compile(model, draw(4), dynamic_shapes=[*ROWS, None])
    for rows in (2**20 - 1, 2**21 + 5):
        arguments = draw(rows)
        assert all(map(torch.equal, compiled(*arguments), model(*arguments)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_kernels_that_start_early_wait_for_a_slow_producer(dtype):
    """One block sorts and scans for long, while each kind of kernel after it has the rest of the GPU to start on."""

    def model(keys, table, weight):
        rows = table[keys.argsort(stable=True).cumsum(0)[-256:] % 64]
        y = (rows @ weight).relu()
        heads = y.view(1, 256, 1, 64).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads * 0, heads, heads)
        return (y - y.amax(1, keepdim=True)).sort(1).values, attended

    def draw():
        whole = (torch.randint(-1, 2, (64, 64), device="cuda").to(dtype) for _ in range(2))
        return torch.randint(2**62, (4096,), device="cuda"), *whole

    compiled = GPU.compile(model, draw())
    runs = [draw() for _ in range(50)]
    assert_same([compiled(*run) for run in runs], [model(*run) for run in runs])
