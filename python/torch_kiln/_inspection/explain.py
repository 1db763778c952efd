"""A page that shows what a compiled module does, and how near its kernels come to the device's limits."""

import collections
import functools
import json
import os
import statistics
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

import jinja2
import torch
from torch.utils import _pytree as pytree

from torch_kiln import _core
from torch_kiln._inspection.measure import call_seconds
from torch_kiln._inspection.samples import shape_of, type_of, usual
from torch_kiln._inspection.verify import example_leaves
from torch_kiln._module import CompiledModule, model_of
from torch_kiln._names import kind_of, printable
from torch_kiln._running.model import EngineStep, FallbackStep
from torch_kiln._tensors import keeping, keeping_generators, resized

_PROFILES = 5
_RATE_SECONDS = 0.02


class _Rates:
    """What PyTorch's own copies and products reach on the device, in a microsecond."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.operations = functools.cache(self._operations)
        source = torch.zeros(1 << (28 if device.type == "cuda" else 26), dtype=torch.uint8, device=device)
        self.bytes = 2 * source.nbytes / self._microseconds(torch.zeros_like(source).copy_, source)

    def _operations(self, dtype: str) -> float:
        """The CPU target multiplies halves as float32, which also stands in for integers."""
        is_own = dtype == "float64" or ("float" in dtype and self.device.type == "cuda")
        side = 4096 if self.device.type == "cuda" else 512
        square = torch.ones(side, side, dtype=getattr(torch, dtype if is_own else "float32"), device=self.device)
        return 2 * side**3 / self._microseconds(square.mm, square)

    def _microseconds(self, function: Callable[..., Any], operand: torch.Tensor) -> float:
        return min(call_seconds(function, [[operand]], self.device.type, _RATE_SECONDS)) * 1e6


def explain(
    compiled: CompiledModule,
    file: str | os.PathLike[str] | None = None,
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    title: str = "Compiled model",
) -> str:
    """Runs the module at its usual sizes, and returns one page of HTML that needs no other file. `file` gets it too.

    The inputs are random unless given, and are cut or repeated to those sizes. State is left as it was.
    """
    model = model_of(compiled)
    if not isinstance(file, str | os.PathLike | None):
        raise TypeError(f"explain takes a path second, and the inputs third, and got a {type(file).__name__} second")
    args, kwargs = _usual_arguments(compiled, inputs, kwarg_inputs)
    leaves = pytree.tree_leaves((args, kwargs))
    sizes = [leaves[leaf].shape[axis] for leaf, axis in model.choice["dimensions"]]
    variant = model.variants[_core.Choice(json.dumps(model.choice), len(model.variants)).variant(sizes)]
    with torch.cuda.device(model.device if model.device.type == "cuda" else -1):
        rates = _Rates(model.device)
        times = _step_times(compiled, args, kwargs)
        stages: list[dict[str, Any]] = [
            _engine(json.loads(_core.outline(model.recipes[step.engine])), times, rates)
            if isinstance(step, EngineStep)
            else {"fallback": step.notes}
            for step in variant.steps
            if isinstance(step, EngineStep) or type(step) is FallbackStep
        ]
    steps = [step for stage in stages for step in stage.get("steps", ())]
    description = compiled.describe()
    template = resources.files(__package__).joinpath("explain.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, finalize=_visible, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    page = environment.from_string(template).render(
        title=title,
        machine=torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU",
        timed_at=[kind_of(each) for each in leaves if isinstance(each, torch.Tensor)],
        ports=[(kind, port["name"], type_of(port)) for kind in ("input", "output") for port in description[f"{kind}s"]],
        weight_bytes=sum(each["bytes"] for each in description["weights"].values()),
        variants=len(model.variants),
        stages=[stage for stage in stages if stage.get("steps") or stage.get("fallback")],
        steps=steps,
        longest=max([1e-9, *(max(step["time"], step["floor"]) for step in steps)]),
        rates=rates,
    )
    if file is not None:
        _core.write_file(os.fsencode(file), page.encode(errors="replace"))
    return page


def _visible(value: Any) -> Any:
    """A control character in a name could hide or reverse the text after it."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def _usual_arguments(compiled: CompiledModule, inputs: Any, kwarg_inputs: Any) -> Any:
    model = model_of(compiled)
    leaves, structure = example_leaves(compiled, inputs, kwarg_inputs)
    return structure.unflatten(
        resized(leaf, shape_of(port, usual)).to(model.device, copy=True) if port["kind"] == "tensor" else leaf
        for port, leaf in zip(model.inputs, leaves, strict=True)
    )


def _step_times(compiled: CompiledModule, args: Any, kwargs: Any) -> dict[str, collections.deque[Any]]:
    """For each step's name, the kernels and the median microseconds of each time that it ran."""
    runs = [_profile(compiled, args, kwargs) for _ in range(_PROFILES)]
    times: dict[str, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for repeats in zip(*runs, strict=False):
        name, _, kernels = repeats[0][0].removesuffix("]").rpartition(" [")
        times[_node_name(name)].append((kernels.split(", "), statistics.median(t for _, t in repeats)))
    return times


def _node_name(step: str) -> str:
    """The number after it differs between an engine and its outline."""
    return step.partition("#")[0].partition(" and ")[0]


def _engine(outline: dict[str, Any], times: dict[str, collections.deque[Any]], rates: _Rates) -> dict[str, Any]:
    for step in outline["steps"]:
        step["name"] = _node_name(step["name"])
        step["kernels"], step["time"] = times[step["name"]].popleft() if times[step["name"]] else ([], 0.0)
        floors = {"memory": step["bytes"] / rates.bytes}
        if step["operations"]:
            floors["arithmetic"] = step["operations"] / rates.operations(step["dtype"])
        step["floor"], step["bound"] = max((floor, bound) for bound, floor in floors.items())
    return outline


def layer_info(compiled: CompiledModule) -> str:
    """The steps of all its engines, with their origins in the model, as JSON."""
    outlines = [json.loads(_core.outline(model_of(compiled).recipes[engine])) for engine in compiled._linked.instances]
    return json.dumps({"Layers": [step for outline in outlines for step in outline["steps"]]}, indent=1)


def trace_of(compiled: CompiledModule, args: Any, kwargs: Any) -> str:
    """The times of one call's steps, in the trace format that Perfetto opens. State is left as it was."""
    events, start = [], 0.0
    for name, microseconds in _profile(compiled, args, kwargs):
        events.append({"name": name, "ph": "X", "ts": start, "dur": microseconds, "pid": 0, "tid": 0})
        start += microseconds
    return json.dumps(events)


def _profile(compiled: CompiledModule, args: Any, kwargs: Any) -> list[tuple[str, float]]:
    with keeping(list(compiled.buffers())), keeping_generators(model_of(compiled).device):
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return compiled.profile(*args, **kwargs)
