"""Pretrained models give PyTorch's outputs. With no network, KILN_MODELS names a folder with one folder for each."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.export import Dim
from torch.utils import _pytree as pytree

import torch_kiln
from benchmarks.accuracy import FLOAT32_TOLERANCE
from benchmarks.architectures import ARCHITECTURES
from benchmarks.quantization import cosines
from harness import TOLERANCES, Target

pytestmark = pytest.mark.pretrained
EXAMPLE = Path(__file__).parents[1] / "examples/rank_sentences.py"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHECKPOINTS = [name for name, each in ARCHITECTURES.items() if each.checkpoint]
SMALL_CHECKPOINTS = ["cross_encoder", "resnet_hf"]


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


def pretrained(name):
    architecture = ARCHITECTURES[name]
    place = local_folder(architecture.checkpoint) or architecture.checkpoint
    return getattr(transformers, architecture.kind).from_pretrained(place).eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHECKPOINTS if "KILN_ALL_CHECKPOINTS" in os.environ else SMALL_CHECKPOINTS)
def test_checkpoint(name, device):
    architecture, model, target = ARCHITECTURES[name], pretrained(name), Target(device)
    ranges, family = architecture.ranges(model), architecture.family
    compiled = torch_kiln.compile(model, kwarg_inputs=ranges, require_full_compilation=True, **target.settings)
    native = [(1, *[model.config.image_size] * 2)] if name == "dinov2" else []
    for size in (family.least, tuple(n + 1 for n in family.example), *native):
        inputs = family.inputs(model, size)
        with torch.no_grad():
            actual, expected = compiled(**target.place(inputs)), model(**inputs)
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        for mine, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
            if isinstance(theirs, torch.Tensor):
                assert (mine.cpu() - theirs).abs().max() <= FLOAT32_TOLERANCE * theirs.abs().max()


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_t5_in_mixed_precision(device):
    model, target = pretrained("t5"), Target(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)

    def batch(*pairs):
        sources, targets = zip(*pairs, strict=True)
        prompts = [f"translate English to German: {each}" for each in sources]
        encoded = tokenizer(prompts, text_target=list(targets), padding=True, return_tensors="pt")
        labels = encoded.pop("labels")
        return {**encoded, "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels), "use_cache": False}

    seen = batch(("The house is small.", "Das Haus ist klein."), ("Thank you.", "Danke."))
    unseen = batch(("We will meet at the station tomorrow.", "Wir treffen uns morgen am Bahnhof."), ("No.", "Nein."))
    sizes = {name: {1: Dim.DYNAMIC} if name != "use_cache" else None for name in seen}
    compiled = target.compile(model, (), seen, sizes, enable_autocast=True, autocast_calibration_dataloader=[seen])
    actual, expected = compiled(**target.place(unseen)).logits.cpu(), model(**unseen).logits
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))
    assert (actual - expected).abs().max() <= TOLERANCES[torch.float16] * expected.abs().max()
    types = re.findall(r": (\w+)\[.*\] = matmul\(", str(compiled._networks[0]))
    assert types.count("float16") > types.count("float32") > 0


@pytest.mark.parametrize("device", DEVICES)
def test_minilm_in_8_bits(device):
    """The sentences are those of Python's reference manual, which comes with the interpreter."""
    from pydoc_data.topics import topics

    name, text = "sentence-transformers/all-MiniLM-L6-v2", " ".join(topics.values())[:20_000]
    cases = [(kind, "with calibrated activations") for kind in ("int8", "fp8")]
    for values in cosines(local_folder(name) or name, text, device, cases).values():
        assert values.min() >= 0.99
