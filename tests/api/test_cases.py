import importlib

import pytest
import torch
from cases.case import CASES
from saving import reloaded
from torch.utils import _pytree as pytree

from harness import assert_same

for family in ("limits", "reported"):
    importlib.import_module(f"cases.{family}")


@pytest.mark.parametrize("name", CASES)
def test_case(target, name):
    """Runs each case as it was compiled, and as it comes out of a file."""
    case = CASES[name]()
    compiled = target.compile(
        case.module, case.runs[0], case.kwargs, case.dynamic_shapes, require_full_compilation=not case.may_fall_back
    )
    saved = reloaded(compiled, target)
    check(target, name, compiled, case)
    check(target, name, saved, CASES[name]())


def check(target, name, compiled, case):
    runs, kwargs = target.place((case.runs, case.kwargs or {}))
    results = []
    for mine, theirs in zip(runs, case.runs, strict=True):
        with torch.no_grad():
            results.append((compiled(*mine, **kwargs), case.module(*theirs, **(case.kwargs or {}))))
        assert_same(*results[-1])
        assert_same(mine, theirs)
        if name == "constant_output_is_fresh":
            pytree.tree_map(lambda output: output.fill_(7), results[-1])
    for earlier in results:
        assert_same(*earlier)
