"""Pretrained models give PyTorch's outputs. With no network, KILN_MODELS names a folder with one folder for each."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

from harness import Target

pytestmark = pytest.mark.pretrained
EXAMPLE = Path(__file__).parents[1] / "examples/rank_sentences.py"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def local_folder(name):
    if "KILN_MODELS" not in os.environ:
        return None
    folder = Path(os.environ["KILN_MODELS"]) / Path(name).name
    if not folder.is_dir():
        pytest.skip(f"KILN_MODELS is set, and there is no {folder}")
    return str(folder)


@pytest.mark.parametrize("device", DEVICES)
def test_resnet18(device):
    import timm

    name = "timm/resnet18.a1_in1k"
    folder = local_folder(name)
    model = timm.create_model(f"local-dir:{folder}" if folder else f"hf-hub:{name}", pretrained=True).eval()
    runs = [(torch.randn(shape),) for shape in [(2, 3, 224, 224), (1, 3, 224, 224), (3, 3, 160, 192)]]
    Target(device).check(model, *runs, dynamic_shapes=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}])


@pytest.mark.parametrize("device", DEVICES)
def test_minilm_ranks_sentences(device, monkeypatch, capsys):
    """The example compares with PyTorch by itself."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["The shop opens at nine.", "A puppy chased the ball.", "Taxes are due in April."]
    arguments = ["--model", local_folder(name) or name, "--device", device, "A dog is playing.", *sentences]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[1].endswith(sentences[1])
