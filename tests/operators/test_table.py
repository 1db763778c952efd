"""Runs each built-in converter at several sizes from one engine."""

import functools

import pytest
import table
import torch

import torch_kiln
from harness import Target, assert_same
from torch_kiln import _core
from torch_kiln._capture.shape_rules import exact_shape_rules

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = [(3, 7, 5), (2, 4, 33), (1, 9, 8)]
ONES, EMPTY = (1, 1, 1), [(0, 7, 5), (2, 0, 5), (2, 7, 0)]
# Each family's entries also run at those of these sizes that eager and export's guards accept for all of them.
EDGE_SIZES = {
    "unary": [ONES, *EMPTY],
    "binary": [ONES, *EMPTY],
    "activation": [ONES, *EMPTY],
    "creation": [ONES, *EMPTY],
    "views": [(1, 1, 2)],
    "slicing": [(1, 3, 1), EMPTY[0]],
    "padding": [EMPTY[0]],
    "reduction": [ONES, EMPTY[0]],
    "normalization": [(2, 1, 2)],
    "matmul": [ONES, EMPTY[0]],
    "attention": [ONES],
    "windows": [EMPTY[0]],
    "resampling": [(1, 1, 4)],
    "indexing": [ONES, EMPTY[0]],
    "sorting": [(1, 1, 3), EMPTY[0]],
    "compaction": [ONES],
    "recurrent": [ONES],
}


def arguments(sizes):
    return ({name: tensor for name, (tensor, _) in table.inputs(*sizes).items()},)


def results_of(family, tensors):
    return {
        f"{name} #{number}": use(*(tensors[each] for each in names))
        for number, (name, use, names) in enumerate(table.FAMILIES[family])
    }


@functools.cache
def exported(device, family):
    dynamic = {
        name: {axis: torch.export.Dim.AUTO for axis, letter in enumerate(letters) if letter.isalpha()}
        for name, (_, letters) in table.inputs(*SIZES[0]).items()
    }
    with exact_shape_rules():
        return Target(device).export(functools.partial(results_of, family), arguments(SIZES[0]), None, (dynamic,))


@pytest.mark.parametrize("family", table.FAMILIES)
def test_family(target, family):
    program = exported(target.device, family)
    compiled = torch_kiln.dynamo.compile(program, require_full_compilation=True, **target.settings)
    wrong = []
    for sizes in SIZES + EDGE_SIZES[family]:
        args = arguments(sizes)
        actual = compiled(*target.place(args))
        for name, expected in results_of(family, *args).items():
            try:
                assert_same(actual[name], expected)
            except AssertionError as error:
                wrong.append(f"{name} at {sizes}: {error}")
    assert not wrong, "\n".join(wrong)


def built_in():
    names = set(_core.operators()) - set(_core.extended_operators())
    return {name for name in names if name.startswith(("aten.", "prims."))}


def test_every_converter_has_an_entry():
    targets = {node.target for family in table.FAMILIES for node in exported("cpu", family).graph.nodes}
    reached = {str(name) for target in targets for name in (target, getattr(target, "overloadpacket", ""))}
    assert not built_in() - reached


def test_core_aten_has_converters():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = [table.find(name if "." in name else f"{name}.default") for name in names]
    core = [op for op in ops if torch.Tag.core in op.tags and not op._schema.is_mutable]
    missing = {str(op) for op in core if not {str(op), str(op.overloadpacket)} & built_in()}
    # Questions about sizes are answered when a program is imported.
    assert {name for name in missing if not any(part in name for part in ("backward", "fft", "rand", "sym_"))} == set()
