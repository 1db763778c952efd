"""Tokens per second of `generate` with a static cache, for a model with random weights."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import torch_kiln  # noqa: F401
from benchmarks.architectures import ARCHITECTURES

FULLY = {"require_full_compilation": True}
# The arguments of torch.compile, for the model's forward or for generate's own compile of the decoding steps.
WHOLE: dict[str, Any] = {
    "eager": {"disable": True},
    "kiln": {"backend": "kiln", "options": FULLY},
    "kiln-immutable": {"backend": "kiln", "options": FULLY | {"immutable_weights": True}},
}
DECODING: dict[str, Any] = {
    "kiln-decoding": {"backend": "kiln", "options": FULLY, "mode": None},
    "reduce-overhead": {"backend": "inductor", "mode": "reduce-overhead"},
}


def generator(model: Any, contender: str) -> Callable[..., Any]:
    """Inductor's CUDA graphs need a cache made outside of them, so its prefill is eager, as generate has it."""
    from transformers import CompileConfig

    torch._dynamo.reset()
    vars(model).pop("forward", None)
    if contender in WHOLE:
        model.forward = torch.compile(model.forward, **WHOLE[contender])
        compiling: dict[str, Any] = {"disable_compile": True}
    else:
        compiling = {"compile_config": CompileConfig(**DECODING[contender])}
        compiling["compile_config"]._compile_all_devices = True
    greedy = {"do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    return lambda prompt, count: model.generate(
        **prompt, **greedy, **compiling, min_new_tokens=count, max_new_tokens=count
    ).cpu()


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    add, contenders = parser.add_argument, [*WHOLE, *DECODING]
    add("--model", choices=["llama", "gpt2"], default="llama")
    add("--tiny", action="store_true", help="the tests' version of the model")
    add("--contenders", nargs="+", choices=contenders, default=contenders)
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--batch", type=int, default=1)
    add("--prompt", type=int, default=128, help="tokens in the prompt")
    add("--tokens", type=int, default=128, help="tokens to generate")
    add("--requests", type=int, default=5, help="how many to time")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    dtype = torch.float16 if options.device == "cuda" else torch.float32
    architecture = ARCHITECTURES[options.model]
    torch.manual_seed(0)
    with torch.device(options.device):
        model = architecture.model(tiny=options.tiny).to(dtype)
        prompt = {"input_ids": architecture.family.inputs(model, (options.batch, options.prompt))["input_ids"]}
    prompt["attention_mask"] = torch.ones_like(prompt["input_ids"])
    print(f"{options.model}, {dtype}, batch {options.batch}, {options.tokens} tokens after {options.prompt}")
    print("contender         tokens/s  first request, s  tokens equal to the first contender's")
    reference = None
    for contender in options.contenders:
        generate = generator(model, contender)
        first = seconds_of(generate, prompt, options.tokens)
        tokens = generate(prompt, options.tokens)[:, options.prompt :]
        reference = tokens if reference is None else reference
        seconds = statistics.median(seconds_of(generate, prompt, options.tokens) for _ in range(options.requests))
        equal = f"{int((tokens == reference).sum())} of {tokens.numel()}"
        print(f"{contender:16}{tokens.numel() / seconds:10.1f}{first:18.1f}  {equal}", flush=True)


if __name__ == "__main__":
    main()
