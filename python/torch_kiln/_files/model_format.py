"""A model in a .kiln file. src/format writes and checks the bytes, and this describes the model."""

import contextlib
import dataclasses
import io
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_kiln import _core
from torch_kiln._capture.caches import register_caches
from torch_kiln._config.settings import (
    ENGINE_KEYWORDS,
    WORKING_KEYWORDS,
    CompilationSettings,
    choose_device,
    core_device,
)
from torch_kiln._errors import Error, FileError, InputError
from torch_kiln._files.classes import with_plain_dicts
from torch_kiln._files.values import Decoder, Encoder
from torch_kiln._names import short_name
from torch_kiln._running.link import Linked
from torch_kiln._running.model import FallbackStep, Model

_PLAIN_FIELDS = ("choice", "inputs", "outputs", "engine_weights", "names", "parameters")
# The engine's settings that act once the model is a network.
_OPTIONS = [name for name in ENGINE_KEYWORDS if name not in ("min_block_size", "assume_dynamic_shape_support")]
_EXTRA_PREFIX = "kiln/extra/"


def write(
    model: Model,
    destination: bytes | Callable[[bytes], Any],
    extra_files: Mapping[str, str | bytes] | None = None,
    *,
    strip_weights: bool = False,
) -> None:
    """Writes to a path, or through a function."""
    encoder = Encoder(model.device)
    stripped = {model.names[name] for name in model.parameters} if strip_weights else set()
    weights = {name: each.to("meta") if name in stripped else each for name, each in model.weights.items()}
    document = {
        **{field: getattr(model, field) for field in _PLAIN_FIELDS},
        "weights": {name: encoder.tensor(name, each) for name, each in weights.items()},
        "state": {name: encoder.tensor(name, each) for name, each in model.state.items()},
        "variants": encoder.encode(model.variants),
        "summary": _overview(model),
        "extra_files": {name: isinstance(content, str) for name, content in (extra_files or {}).items()},
    }
    for name, content in (extra_files or {}).items():
        octets = bytearray(content.encode() if isinstance(content, str) else content)
        encoder.tensors[_EXTRA_PREFIX + name] = torch.frombuffer(octets + b"\0", dtype=torch.uint8)[:-1]
    _core.write_model(destination, json.dumps(document, separators=(",", ":")), model.recipes, encoder.tensors)


def to_bytes(model: Model, *, strip_weights: bool = False) -> bytes:
    """The content of a file."""
    buffer = io.BytesIO()
    write(model, buffer.write, strip_weights=strip_weights)
    return buffer.getvalue()


def local_keywords(model: Model) -> dict[str, Any]:
    """The keywords of `read` that give the model as it is here."""
    options = model.recipes[0].options
    settings = {name: getattr(options, name) for name in _OPTIONS}
    kernels = [source for recipe in model.recipes for source in recipe.kernel_sources]
    return {"device": model.device, "kernels": kernels, **settings}


@contextlib.contextmanager
def _blaming(file: _core.ModelFile) -> Iterator[None]:
    """Past its checksums, a file that makes no sense was not written by Kiln."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        MemoryError,
        RuntimeError,
        StopIteration,
    ) as error:
        if isinstance(error, Error | torch.OutOfMemoryError):
            raise
        raise FileError(f"{file.name} is corrupt: its description of the model gives {error!r}") from error


def read(
    file: _core.ModelFile,
    *,
    device: Any = None,
    trust_binaries: bool = True,
    kernels: Sequence[str] = (),
    **keywords: Any,
) -> tuple[Linked, dict[str, str | bytes]]:
    """The model on a device, and the file's extra files."""
    if device is None:
        device = "cuda" if file.is_for_cuda and torch.cuda.is_available() else "cpu"
        if file.is_for_cuda and device == "cpu":
            warnings.warn(
                f"{file.name} was saved for a GPU, and is built for the CPU since there is none", stacklevel=3
            )
    settings = CompilationSettings(**keywords, device=device)
    _refuse_settled(settings)
    device = choose_device(settings, torch.device("cpu"))
    options = file.options
    options._device = core_device(device)
    for name in (name for name in _OPTIONS if keywords.get(name) is not None):
        setattr(options, name, getattr(settings, name))
    if settings.disable_tf32:
        options._matmul_tf32 = options._convolution_tf32 = False
    sources = [kernels] if isinstance(kernels, str) else list(kernels)

    register_caches()
    file.read()
    with _blaming(file), torch.inference_mode(mode=False):
        document, decoder = json.loads(file.model), Decoder(file, device)
        model = Model(
            device=device,
            variants=decoder.decode(document["variants"]),
            recipes=[file.engine(i, options, trust_binaries, sources) for i in range(len(document["engine_weights"]))],
            weights={name: decoder.weight(each) for name, each in document["weights"].items()},
            state={name: decoder.decode(each) for name, each in document["state"].items()},
            **{field: document[field] for field in _PLAIN_FIELDS},
        )
        for variant in model.variants:
            variant.arguments = [
                dataclasses.replace(each, structure=with_plain_dicts(each.structure)) for each in variant.arguments
            ]
        extra_files: dict[str, str | bytes] = {}
        for name, is_text in document["extra_files"].items():
            content = bytes(file.tensor_bytes(_EXTRA_PREFIX + name).tolist())
            extra_files[name] = content.decode() if is_text else content
        return Linked(model), extra_files


def _refuse_settled(settings: CompilationSettings) -> None:
    defaults = CompilationSettings()
    for name in WORKING_KEYWORDS:
        if name not in (*_OPTIONS, "device", "disable_tf32") and getattr(settings, name) != getattr(defaults, name):
            raise InputError(f"the setting {name} acts while a model is compiled, so it cannot apply to a saved one")


def _overview(model: Model) -> dict[str, Any]:
    def sizes(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {
            name: {
                "dtype": short_name(each.dtype),
                "shape": list(each.shape),
                "bytes": math.prod(each.shape) * each.itemsize,
            }
            for name, each in tensors.items()
        }

    steps = [step for variant in model.variants for step in variant.steps]
    return {
        "variants": len(model.variants),
        "engines": len(model.recipes) - sum(variant.copy_step is not None for variant in model.variants),
        "fallback": list(
            dict.fromkeys(name for step in steps if type(step) is FallbackStep for name in step.operators)
        ),
        "weights": sizes(model.weights),
        "state": sizes(model.state),
    }


def summary(model: Model) -> dict[str, Any]:
    """Plain data that says what a model takes, gives and holds."""
    return {"device": str(model.device), "inputs": model.inputs, "outputs": model.outputs, **_overview(model)}


def summary_of_file(file: _core.ModelFile) -> dict[str, Any]:
    """The same from a file's header, with what the file says of itself."""
    with _blaming(file):
        document, settings = json.loads(file.model), json.loads(file.metadata("settings"))
        return {
            "version": file.version,
            "written_by": file.metadata("written_by"),
            "device": settings.pop("device"),
            "built_for": file.metadata("built_for") or None,
            "settings": settings,
            "inputs": document["inputs"],
            "outputs": document["outputs"],
            **document["summary"],
        }
