"""A seeded share of the sweep over PyTorch's OpInfo samples."""

import random

import pytest
import sweep

SHARE = random.Random(0).sample(sweep.all_cases(), 80)


@pytest.mark.parametrize("dtype", sweep.DTYPES)
def test_share(target, dtype):
    outcomes = [sweep.run_entry(target, *case, limit=4) for case in SHARE if case[1] == dtype]
    assert {outcome.name: outcome.failures for outcome in outcomes if outcome.failures} == {}
    assert sum(outcome.compiles_fully for outcome in outcomes) > len(outcomes) / 2
