"""A quick share of the random programs, and proof that the hunt would notice a fault."""

import pytest
import torch

from fuzz.judge import RIGHT, judge, mismatch
from fuzz.programs import Leaf, Program, Rule, Statement
from fuzz.shrink import shrink
from fuzz.steps import generate


@pytest.mark.parametrize(("route", "seeds"), [("whole", range(12)), ("pieces", range(12, 18)), ("file", range(18, 24))])
def test_random_programs(target, route, seeds):
    programs = [generate(seed) for seed in seeds]
    for program, verdict in zip(programs, judge(programs, target, route), strict=True):
        assert verdict == RIGHT, str(program)


def test_a_seed_gives_one_program():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))


@pytest.mark.parametrize(
    ("code", "rule", "units", "passes"),
    [("x0 + x0", Rule.EXACT, 1, False), ("x0.exp()", Rule.ROUNDS, 1, True), ("x0.exp()", Rule.ROUNDS, 40, False)],
)
def test_only_an_inexact_value_may_be_off_and_only_by_a_few_units(code, rule, units, passes):
    program = Program((Leaf("x0", torch.float32, (50,), "real"),), (Statement("v1", code, rule),), ("v1",), ({},))
    run = program.run({})
    result = run.values["v1"] * (1 + units * torch.finfo(torch.float32).eps)
    assert (mismatch(program, run, [result], {}) is None) == passes


def test_shrinking_leaves_what_fails():
    def sorts(program):
        return ".sort(" in str(program)

    program = next(each for each in map(generate, range(200)) if sorts(each) and len(each.statements) > 5)
    assert len(shrink(program, sorts).statements) == 1
