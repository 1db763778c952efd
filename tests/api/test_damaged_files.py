"""Files that were cut short, changed by chance, or changed on purpose and given checksums that match."""

import io
import random
import sys

import pytest
import safetensors.torch
import torch
from saving import Forgery, saved, xxh64
from torch import nn

import torch_kiln
from harness import CPU, assert_same


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, x, indices):
        return x[1:] * 2, self.table(indices), x.index_put((indices,), x[0])


def inputs(*indices):
    return torch.randn(5, 4), torch.tensor(indices)


@pytest.fixture(scope="module")
def content():
    return saved(CPU.compile(Lookup(), inputs(0, 1), dynamic_shapes=(None, {0: torch.export.Dim.DYNAMIC})))


@pytest.fixture(scope="module")
def with_fallback():
    return saved(
        CPU.compile(lambda x: torch.fft.fft(x, norm="ortho").real + 1, (torch.ones(4),), require_full_compilation=False)
    )


def test_every_truncation_is_named(content):
    for length in [*range(1, 200), *range(200, len(content), 97), len(content) - 1]:
        with pytest.raises(torch_kiln.FileError, match="truncated"):
            torch_kiln.load(content[:length])


def test_every_changed_byte_is_found(content):
    for position in [*range(200), *range(200, len(content), 31), len(content) - 1]:
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(torch_kiln.FileError, match=r"corrupt|truncated|needs a newer Kiln"):
            torch_kiln.load(damaged)
    with pytest.raises(torch_kiln.FileError, match=f"corrupt: it has {len(content) + 1} bytes"):
        torch_kiln.load(content + b"\n")


def test_foreign_and_newer_files_are_named(content, tmp_path):
    archive = io.BytesIO()
    torch.save({}, archive)
    for foreign, cause in {
        b"": "it is empty",
        archive.getvalue(): "zip archive",
        safetensors.torch.save({"x": torch.ones(3)}): "safetensors file that holds no engine",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        content.replace(b'"version":"1"', b'"version":"12"'): "version 12, and this Kiln reads up to version 1",
        b"\xff" * 7 + b"\x7f" + content[8:]: "header claims version 1 and 9223372036854775807 bytes",
    }.items():
        with pytest.raises(torch_kiln.FileError, match=cause):
            torch_kiln.load(foreign)
    with (tmp_path / "huge").open("wb") as file:
        file.write(content)
        file.truncate(1 << 40)
    with pytest.raises(torch_kiln.FileError, match=f"it has {1 << 40} bytes"):
        torch_kiln.load(tmp_path / "huge")


def test_checksums_are_xxh64(content):
    assert [xxh64(b""), xxh64(b"abc")] == [0xEF46DB3751D8E999, 0x44BC2CF5AD770999]
    arguments = inputs(4, 2, 0)
    assert_same(torch_kiln.load(Forgery(content).content())(*arguments), torch_kiln.load(content)(*arguments))


def nodes(forgery, kind):
    return [node for node in forgery.network["network"]["nodes"] if node["op"] == kind]


def shifted(forgery, expression, by):
    forgery.network["expressions"].append(["sum", [expression], by, [1]])
    return len(forgery.network["expressions"]) - 1


def test_a_view_cannot_leave_its_tensor(content):
    forgery = Forgery(content)
    view = next(node for node in nodes(forgery, "view") if len(node["operands"]) == 1)
    view["coordinates"][0] = shifted(forgery, view["coordinates"][0], 1)
    with pytest.raises(torch_kiln.FileError, match="every access must lie inside its tensor"):
        torch_kiln.load(forgery.content())


def test_an_index_without_its_check_stays_inside(content):
    forgery, (x, indices) = Forgery(content), inputs(-(10**12), 10**12)
    for check in nodes(forgery, "check"):
        check.update(op="map", function="copy")
    _, rows, written = torch_kiln.load(forgery.content(), separate_buffers=True)(x, indices)
    assert_same((rows, written), torch_kiln.load(content)(x, torch.tensor([0, 4]))[1:])


def test_a_shifted_scatter_stays_inside(content):
    forgery, (x, indices) = Forgery(content), inputs(1, 1)
    for scatter in nodes(forgery, "scatter"):
        scatter["coordinates"][0] = shifted(forgery, scatter["coordinates"][0], 10**12)
    assert_same(torch_kiln.load(forgery.content())(x, indices)[2], torch.cat([x[:4], x[:1]]))


def test_an_expression_cannot_grow_without_bound(content):
    forgery = Forgery(content)
    table = forgery.network["expressions"]
    table.extend(["product", [i, i]] for i in range(len(table) - 1, len(table) + 100))
    with pytest.raises(torch_kiln.FileError, match=r"more than|64 bits"):
        torch_kiln.load(forgery.content())


def places(value):
    """Each container in the JSON, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("part", ["network", "model"])
def test_random_forgeries_run_or_raise(content, part):
    choose, refused = random.Random(0).choice, 0
    for _ in range(60):
        forgery = Forgery(content)
        holder, key = choose(list(places(forgery.network if part == "network" else forgery.model["variants"])))
        holder[key] = choose([-1, 0, 1, 2, 3, 5, 2**40, None, "x", [], {}])
        try:
            torch_kiln.load(forgery.content(), separate_buffers=True)(*inputs(4, 0, 2))
        except torch_kiln.Error as error:
            assert not isinstance(error, torch_kiln.InternalError)
            refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("aten.from_file.default", "do no input or output"),
        ("aten._print.default", "do no input or output"),
        ("higher_order.print", "do no input or output"),
        ("builtins.eval", "this process lacks"),
        ("aten.add.__class__", "this process lacks"),
        ("absent.operator.default", "register it before loading"),
    ],
)
def test_fallback_steps_call_only_tensor_operators(with_fallback, name, cause):
    forgery = Forgery(with_fallback)
    holder = next(each for each, key in places(forgery.model) if each[key] == "operator")
    holder["name"] = name
    with pytest.raises(torch_kiln.FileError, match=f"{name}.*{cause}"):
        torch_kiln.load(forgery.content())


def test_a_model_that_prints_is_not_saved(tmp_path):
    def model(x):
        torch.ops.aten._print("")
        return x + 1

    compiled = CPU.compile(model, (torch.ones(4),), require_full_compilation=False)
    with pytest.raises(torch_kiln.UnsupportedOperatorError, match=r"cannot hold .*_print"):
        torch_kiln.save(compiled, tmp_path / "m.kiln")
    assert not list(tmp_path.iterdir())


def test_no_text_reaches_generated_source(target, content, with_fallback):
    mark, sources = '*/ "\n#error MARK\n', []
    forgery = Forgery(content)
    for holder, key in places(forgery.network):
        if key in ("name", "message", "reason") or (key == 2 and holder[0] == "size"):
            holder[key] += mark
    forgery.network["origins"] = [[mark] * 3] * len(forgery.network["origins"])
    loaded = torch_kiln.load(forgery.content(), **target.settings)
    with pytest.raises(torch_kiln.IndexOutOfRangeError, match="MARK"):
        loaded(*target.place(inputs(9)))
    assert not any("MARK" in source for _, source in loaded._engines[0].kernel_sources())

    forgery = Forgery(with_fallback)
    holder, key = next((each, key) for each, key in places(forgery.model) if each[key] == "ortho")
    holder[key] = mark
    sys.addaudithook(
        lambda event, arguments: event == "compile" and sources is not None and sources.append(arguments[0])
    )
    with pytest.raises(RuntimeError, match="MARK"):
        torch_kiln.load(forgery.content())(torch.ones(4))
    compiled, sources = str(sources), None
    assert "MARK" not in compiled
