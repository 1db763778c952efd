"""The benchmarks' checks must be able to fail, and their command must work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.accuracy import share_of_allowed_error
from benchmarks.catalog import build


def test_half_precision_may_have_twice_the_error_of_eager():
    exact, eager = [torch.zeros(2)], [torch.tensor([0, 0.25]).half()]
    shares = [share_of_allowed_error([torch.tensor([error, 0]).half()], eager, exact) for error in (0.5, 1, torch.nan)]
    assert shares == [1, 2, torch.inf]


def test_ranked_ids_must_carry_their_scores():
    workload = build("ranker", "cpu")
    scores, ids, flags = workload.module(*workload.inputs((2, 50)))
    exact = [workload.comparable((scores, ids, flags))]

    def share(other_ids):
        return share_of_allowed_error([workload.comparable((scores, other_ids, flags))], exact, exact)

    assert share(ids) == 0
    assert share(torch.cat([ids[:, :50].flip(1), ids[:, 50:]], 1)) > 1
    with pytest.raises(ValueError, match="output 1 differs"):
        share(ids + 1)


def test_the_command_checks_and_reports(tmp_path):
    arguments = ["minilm", "--device=cpu", "--sizes=small", "--seconds=0", "--breakdown", "--new-sizes"]
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json", tmp_path / "findings.json"]
    printed = subprocess.run(
        command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    findings = json.loads((tmp_path / "findings.json").read_text())
    assert {found["size"] for found in findings if "error" in found} == {"b1 s32", "(3, 17)", "(2, 301)"}
    assert "Slowest step" in printed
    assert "Geometric mean of 1 speedups" in printed
