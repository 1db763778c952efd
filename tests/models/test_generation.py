"""`generate` with a static cache, through the torch.compile backend."""

import random

import pytest
import torch
from transformers import CompileConfig

from benchmarks.architectures import ARCHITECTURES
from torch_kiln._backend import kiln_backend

pytestmark = pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
GREEDY = {"do_sample": False, "cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}


class Recorder:
    """The backend, noting for each call of an engine which of its inputs it wrote to."""

    def __init__(self, target):
        torch._dynamo.reset()
        self.options = {**target.settings, "require_full_compilation": True}
        self.calls = []

    def __call__(self, graph, examples, **keywords):
        forward = kiln_backend(graph, examples, options=self.options, **keywords)

        def run(*inputs):
            versions = [(each, each._version) for each in inputs if isinstance(each, torch.Tensor)]
            result = forward(*inputs)
            self.calls.append({each.data_ptr() for each, version in versions if each._version != version})
            return result

        return run


def request(name, model, length, target):
    inputs = ARCHITECTURES[name].family.inputs(model, (1, length, 1) if name == "t5" else (1, length))
    inputs.pop("decoder_input_ids", None)
    return target.place(inputs)


def assert_same_tokens(actual, expected):
    """Random weights favour a few tokens, so the logits say more."""
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(("name", "requests"), [("gpt2", 1), ("llama", 50), ("t5", 50), ("whisper", 1)])
@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def test_requests_of_mixed_lengths(target, name, requests):
    model, backend = ARCHITECTURES[name].model(tiny=True).to(target.device), Recorder(target)
    eager, compiled = (
        model.forward,
        torch.compile(model.forward, backend=backend, mode="reduce-overhead", fullgraph=True),
    )
    draw = random.Random(0).randint
    for length in [1 if i == 40 else draw(2, 40) for i in range(requests)]:
        steps = draw(2, 6)
        keywords = {**request(name, model, length, target), "max_new_tokens": steps, "min_new_tokens": steps}
        results = []
        for model.forward in (eager, compiled):
            backend.calls.clear()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results.append(model.generate(**keywords, **GREEDY, disable_compile=True))
        assert_same_tokens(*results)
        assert len(backend.calls) == steps
        if name != "whisper":  # Its generate returns a copy of the cache.
            cache = results[1].past_key_values
            layers = getattr(cache, "self_attention_cache", cache).layers
            assert backend.calls[-1] >= {each.data_ptr() for layer in layers for each in (layer.keys, layer.values)}


def test_generate_can_compile_its_own_decoding_steps(target):
    model, backend = ARCHITECTURES["llama"].model(tiny=True).to(target.device), Recorder(target)
    config = CompileConfig(backend=lambda *args, **keywords: backend(*args, **keywords))  # noqa: PLW0108
    # The function survives the copy that generate makes of its settings. On the CPU it compiles only if told to.
    config._compile_all_devices = True
    keywords = {**request("llama", model, 6, target), **GREEDY, "max_new_tokens": 4, "min_new_tokens": 4}
    expected = model.generate(**keywords, disable_compile=True)
    assert_same_tokens(model.generate(**keywords, compile_config=config), expected)
    assert len(backend.calls) == 3
