"""How close a sentence model's embeddings stay to float32 in 8 bits, on the sentences of a text."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln

BATCH, LONGEST = 16, 64
FEWEST_WORDS, MOST_WORDS = 6, 50
MODES = {"weights": (False, False), "with activations": (True, False), "with calibrated activations": (True, True)}


def batches_of(text: str, tokenizer: Any, device: str) -> list[dict[str, torch.Tensor]]:
    """Whole batches of distinct sentences, sorted by length."""
    sentences = dict.fromkeys(re.split(r"(?<=[.!?])\s", " ".join(text.split())))
    kept = sorted((each for each in sentences if FEWEST_WORDS <= len(each.split()) <= MOST_WORDS), key=len)
    groups = [kept[start : start + BATCH] for start in range(0, len(kept) - BATCH + 1, BATCH)]
    options = {"padding": True, "truncation": True, "max_length": LONGEST, "return_tensors": "pt"}
    return [dict(tokenizer(group, **options).to(device)) for group in groups]


def embeddings(model: Any, batches: list[dict[str, torch.Tensor]]) -> torch.Tensor:
    return torch.cat([(model(**each)[0].float() * each["attention_mask"][..., None]).sum(1) for each in batches])


@torch.no_grad()
def cosines(name: str, text: str, device: str, cases: list[tuple[str, str]]) -> dict[tuple[str, str], torch.Tensor]:
    """For each type and mode, the cosine of each sentence. Every fifth batch calibrates, and is not scored."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name).to(device).eval()
    scored = batches_of(text, AutoTokenizer.from_pretrained(name), device)
    seen = scored[::5]
    del scored[::5]
    if not scored:
        raise ValueError(f"the text needs at least {2 * BATCH} sentences of {FEWEST_WORDS} to {MOST_WORDS} words")
    exact = embeddings(model, scored)
    model.to(torch.float16 if device == "cuda" else torch.float32)
    program = torch.export.export(model, (), seen[0], dynamic_shapes={key: {1: Dim.DYNAMIC} for key in seen[0]})
    found = {}
    for kind, mode in cases:
        activations, calibrated = MODES[mode]
        loader = seen if calibrated else None
        compiled = torch_kiln.dynamo.compile(
            program, quantize=kind, quantize_activations=activations, calibration_dataloader=loader, device=device
        )
        found[kind, mode] = F.cosine_similarity(embeddings(compiled, scored), exact)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="files of English prose, in UTF-8")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    text = " ".join(path.read_text("utf-8-sig") for path in options.texts)
    cases = [(kind, mode) for kind in ("int8", "fp8") for mode in MODES]
    for (kind, mode), values in cosines(options.model, text, options.device, cases).items():
        print(f"{kind} {mode}: mean {values.mean():.4f}, least {values.min():.4f}, of {len(values)} sentences")


if __name__ == "__main__":
    main()
