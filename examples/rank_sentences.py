"""Ranks sentences by how close they are in meaning to a query, with a pretrained model that Kiln compiles."""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import torch_kiln

SENTENCES = [
    "The train to Lyon leaves at a quarter past nine.",
    "Let the dough rise overnight, then put it in a very hot oven.",
    "Our goalkeeper saved two penalties.",
    "Clay pots are fired at about a thousand degrees.",
    "A sourdough starter needs flour and water every day.",
    "The compiler fused six loops into one.",
]


class Embedder(nn.Module):
    """Gives each sentence a unit vector: the mean of its tokens' vectors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((tokens * mask[..., None]).sum(1), dim=1)


def milliseconds(model: nn.Module, *inputs: Tensor) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        model(*inputs).cpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I bake bread?")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = options.device
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = Embedder(options.model).eval().to(device)

    def tokenize(texts: list[str]) -> tuple[Tensor, Tensor]:
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        return tokens["input_ids"], tokens["attention_mask"]

    # One engine serves any number of sentences of any length.
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = torch.export.export(model, tokenize(SENTENCES), dynamic_shapes=(sizes, sizes))
    compiled = torch_kiln.dynamo.compile(program, device=device, require_full_compilation=True)

    inputs = tokenize([options.query, *options.sentences])
    vectors, expected = compiled(*inputs), model(*inputs)
    torch.testing.assert_close(vectors, expected, rtol=0, atol=1e-5)

    print(options.query)
    for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), options.sentences, strict=True))[::-1]:
        print(f"  {score:5.2f}  {sentence}")
    print(f"Largest difference from PyTorch: {(vectors - expected).abs().max():.1e}")
    print(f"On {device}: PyTorch {milliseconds(model, *inputs):.2f} ms, Kiln {milliseconds(compiled, *inputs):.2f} ms")


if __name__ == "__main__":
    main()
