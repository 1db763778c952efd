"""The architectures of widely used checkpoints, built from their configurations with random weights.

Each comes at its checkpoint's dimensions for the benchmarks, and tiny for the tests. Nothing is downloaded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

import torch_kiln
from benchmarks.unet import CHANNELS, UNet
from benchmarks.workloads import Size, Workload, slightly_smaller

Keywords = dict[str, Any]
SMALLEST_VOCABULARY = 1000


@dataclass
class Family:
    """The models that take the same inputs."""

    inputs: Callable[[Any, Size], Keywords]  # fresh random CPU inputs of one size, for a model
    least: Size
    example: Size  # small, and with no two sizes equal
    most: Size
    other_sizes: list[Size]
    nearby: Callable[[Size], Size] = slightly_smaller


def smaller_batch(size: Size) -> Size:
    return *slightly_smaller(size[:1]), *size[1:]


def tokens(_model: Any, size: Size) -> Keywords:
    """The first row is full, and the others are padded."""
    lengths = torch.randint((size[1] + 1) // 2, size[1] + 1, (size[0], 1))
    lengths[0] = size[1]
    ids = torch.randint(3, SMALLEST_VOCABULARY, size[:2])
    return {"input_ids": ids, "attention_mask": (torch.arange(size[1]) < lengths).long()}


def token_pairs(model: Any, size: Size) -> Keywords:
    return {**tokens(model, size), "token_type_ids": torch.randint(2, size)}


def source_and_target(model: Any, size: Size) -> Keywords:
    return {**tokens(model, size), "decoder_input_ids": tokens(model, size[::2])["input_ids"]}


def spectrogram(model: Any, size: Size) -> Keywords:
    features = torch.randn(size[0], model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": tokens(model, size)["input_ids"]}


def pixels(model: Any, size: Size) -> Keywords:
    return {"pixel_values": torch.randn(size[0], 3, *(size[1:] or [model.config.image_size] * 2))}


def padded_pixels(model: Any, size: Size) -> Keywords:
    columns = tokens(model, size[::2])["attention_mask"]
    return {**pixels(model, size), "pixel_mask": columns[:, None].expand(size).contiguous()}


def latents(model: Any, size: Size) -> Keywords:
    sample, prompt = torch.randn(size[0], CHANNELS, *size[1:]), torch.randn(size[0], 77, model.prompt_width)
    return {"sample": sample, "timestep": torch.randint(1000, size[:1]), "prompt": prompt}


TEXT = Family(tokens, (1, 1), (2, 12), (64, 512), [(3, 17)])
PAIRS = Family(token_pairs, (1, 1), (2, 12), (128, 512), [(3, 17)])
TRANSLATION = Family(source_and_target, (1, 1, 1), (2, 12, 5), (64, 512, 512), [(3, 17, 9)])
TRANSCRIPTION = Family(spectrogram, (1, 1), (2, 5), (16, 448), [(3, 9)])
AUDIO = Family(lambda _, size: {"input_values": torch.randn(size)}, (1, 400), (2, 4000), (16, 480_000), [(3, 5555)])
FIXED_IMAGES = Family(pixels, (1,), (2,), (64,), [(3,)])
# Where torch.export traces a strided pooling, it guards on the remainders of the sizes. These are all multiples of 4.
IMAGES = Family(pixels, (1, 56, 56), (2, 84, 112), (64, 560, 560), [(3, 128, 100)], smaller_batch)
PADDED_IMAGES = Family(padded_pixels, (1, 64, 64), (2, 96, 128), (8, 1333, 1333), [(3, 132, 100)], smaller_batch)
LATENTS = Family(latents, (1, 8, 8), (2, 12, 16), (16, 128, 128), [(3, 20, 24)])


class Positional(nn.Module):
    """Takes a model's inputs by position, and returns its first result alone."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.extra = {"use_cache": False} if getattr(getattr(model, "config", None), "use_cache", False) else {}

    def forward(self, *inputs: Tensor) -> Any:
        result = self.model(**dict(zip(self.names, inputs, strict=True)), **self.extra)
        return result if isinstance(result, Tensor) else result[0]


@dataclass
class Architecture:
    checkpoint: str | None
    kind: str  # the name of a class in transformers, or UNet
    family: Family
    sizes: dict[str, Size]  # to time
    full: Keywords  # where the checkpoint's configuration differs from the default
    tiny: Keywords

    def model(self, *, tiny: bool = False) -> Any:
        import transformers

        config = self.full | self.tiny if tiny else self.full
        if self.kind == "UNet":
            return UNet(**config).eval()
        kind = getattr(transformers, self.kind)
        model = kind(kind.config_class(**config)).eval()
        if any(hasattr(layer, "running_var") for layer in model.modules()):
            measure_statistics(model, self.family.inputs(model, self.family.example))
        return model

    def ranges(self, model: Any) -> dict[str, torch_kiln.Input]:
        with torch.device("meta"):
            family = self.family
            least, usual, most = (family.inputs(model, size) for size in (family.least, family.example, family.most))
        return {
            name: torch_kiln.Input(
                min_shape=least[name].shape, opt_shape=each.shape, max_shape=most[name].shape, dtype=each.dtype
            )
            for name, each in usual.items()
        }

    def workload(self, *, tiny: bool = False) -> Workload:
        model, family = self.model(tiny=tiny), self.family
        ranges = self.ranges(model)
        shapes = tuple(
            {axis: Dim.DYNAMIC(max=most) for axis, most in enumerate(each.max_shape) if most != each.min_shape[axis]}
            for each in ranges.values()
        )
        return Workload(
            Positional(model, list(ranges)),
            lambda size: tuple(family.inputs(model, size).values()),
            (shapes,),
            family.example,
            self.sizes,
            family.other_sizes,
            family.nearby,
            ranges=[
                {key: getattr(each, key) for key in ("min_shape", "opt_shape", "max_shape")} for each in ranges.values()
            ],
        )


@torch.no_grad()
def measure_statistics(model: nn.Module, inputs: Keywords) -> None:
    """Real statistics in the batch norms, frozen ones too, keep random-weight activations in float16's range."""

    def measure(layer: Any, given: tuple[Tensor]) -> None:
        layer.running_var, layer.running_mean = torch.var_mean(given[0], (0, 2, 3))

    hooks = [layer.register_forward_pre_hook(measure) for layer in model.modules() if hasattr(layer, "running_var")]
    model(**inputs)
    for hook in hooks:
        hook.remove()


def encoder(width: int, layers: int, heads: int, **rest: Any) -> Keywords:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, **rest}


def encoder_and_decoder(**each: int) -> Keywords:
    return {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in each.items()}


SENTENCES: dict[str, Size] = {"b1 s128": (1, 128), "+b32 s256": (32, 256)}
PROMPTS: dict[str, Size] = {"b1 s128": (1, 128), "+b8 s512": (8, 512)}
PICTURES: dict[str, Size] = {"b1 224": (1, 224, 224), "+b64 224": (64, 224, 224)}
TINY = encoder(64, 1, 2, intermediate_size=128)
TINY_TEXT = TINY | {"vocab_size": SMALLEST_VOCABULARY}
TINY_SEQUENCES = encoder_and_decoder(layers=1, attention_heads=2, ffn_dim=128) | {"d_model": 64}
TINY_TOKENS = {"vocab_size": SMALLEST_VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TINY_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}

ARCHITECTURES = {
    "bert_mlm": Architecture("google-bert/bert-base-uncased", "BertForMaskedLM", PAIRS, SENTENCES, {}, TINY_TEXT),
    "roberta": Architecture(
        "FacebookAI/roberta-base",
        "RobertaForMaskedLM",
        TEXT,
        SENTENCES,
        {"max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
        TINY_TEXT,
    ),
    "distilbert": Architecture(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "DistilBertForSequenceClassification",
        TEXT,
        SENTENCES,
        {},
        {"dim": 64, "n_layers": 1, "n_heads": 2, "hidden_dim": 128, "vocab_size": SMALLEST_VOCABULARY},
    ),
    "cross_encoder": Architecture(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "BertForSequenceClassification",
        PAIRS,
        {"b4 s64": (4, 64), "+b128 s128": (128, 128)},
        encoder(384, 6, 12, intermediate_size=1536, num_labels=1),
        TINY_TEXT,
    ),
    "gpt2": Architecture(
        "openai-community/gpt2",
        "GPT2LMHeadModel",
        TEXT,
        PROMPTS,
        {},
        {"n_embd": 64, "n_layer": 1, "n_head": 2, **TINY_TOKENS},
    ),
    "llama": Architecture(
        None,
        "LlamaForCausalLM",
        TEXT,
        PROMPTS,
        # Llama 3.2 1B's dimensions.
        encoder(2048, 16, 32, num_key_value_heads=8, intermediate_size=8192, vocab_size=128_256)
        | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        encoder(64, 1, 4, num_key_value_heads=2, intermediate_size=128, tie_word_embeddings=False, **TINY_TOKENS),
    ),
    "t5": Architecture(
        "google-t5/t5-small",
        "T5ForConditionalGeneration",
        TRANSLATION,
        {"b1 s128 t32": (1, 128, 32), "+b32 s256 t128": (32, 256, 128)},
        {"decoder_start_token_id": 0},
        {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2, **TINY_TOKENS},
    ),
    "whisper": Architecture(
        "openai/whisper-tiny",
        "WhisperForConditionalGeneration",
        TRANSCRIPTION,
        {"b1 t32": (1, 32), "+b16 t128": (16, 128)},
        {},
        TINY_SEQUENCES
        | TINY_TOKENS
        | {"max_source_positions": 24, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
    "wav2vec2": Architecture(
        "facebook/wav2vec2-base-960h",
        "Wav2Vec2ForCTC",
        AUDIO,
        {"b1 2s": (1, 32_000), "+b16 10s": (16, 160_000)},
        {},
        TINY | {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2},
    ),
    "vit_hf": Architecture(
        "google/vit-base-patch16-224",
        "ViTForImageClassification",
        FIXED_IMAGES,
        {"b1": (1,), "+b64": (64,)},
        {"num_labels": 1000},
        TINY | {"image_size": 48},
    ),
    "dinov2": Architecture(
        "facebook/dinov2-small",
        "Dinov2Model",
        IMAGES,
        PICTURES,
        encoder(384, 12, 6, image_size=518),
        encoder(64, 1, 2, image_size=70),
    ),
    "resnet_hf": Architecture(
        "microsoft/resnet-50", "ResNetForImageClassification", IMAGES, PICTURES, {"num_labels": 1000}, TINY_RESNET
    ),
    "detr": Architecture(
        "facebook/detr-resnet-50",
        "DetrForObjectDetection",
        PADDED_IMAGES,
        {"b1 480x640": (1, 480, 640), "+b8 800x1088": (8, 800, 1088)},
        {"num_labels": 91, "backbone_config": {"model_type": "resnet"}},
        TINY_SEQUENCES | {"num_queries": 7, "backbone_config": {"model_type": "resnet", **TINY_RESNET}},
    ),
    "unet": Architecture(
        None,
        "UNet",
        LATENTS,
        {"b2 32x32": (2, 32, 32), "+b16 64x64": (16, 64, 64)},
        {"widths": [128, 256, 512], "prompt_width": 768},
        {"widths": [32, 64], "prompt_width": 32},
    ),
}
