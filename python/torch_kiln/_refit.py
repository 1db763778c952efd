"""New weights for a compiled module, with no compile."""

import dataclasses
import difflib
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_kiln._errors import InputError
from torch_kiln._inspection.verify import verify
from torch_kiln._module import CompiledModule, model_of
from torch_kiln._names import kind_of
from torch_kiln._running.link import Linked
from torch_kiln._running.model import Model
from torch_kiln._running.weights import same_values, snapshot

Tensors = Mapping[str, torch.Tensor]


def refit_module_weights(
    compiled_module: torch.nn.Module,
    new_weight_module: ExportedProgram | torch.nn.Module | Tensors,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,  # noqa: FBT001, FBT002
    in_place: bool = False,  # noqa: FBT001, FBT002
) -> CompiledModule:
    """The module with the parameters and buffers of another model of the same structure, or with those of a mapping.

    A mapping may leave names out. If anything is wrong, the module stays as it was.
    """
    model = model_of(compiled_module)
    assert isinstance(compiled_module, CompiledModule)
    new = _matched(model, _tensors_of(new_weight_module, model))
    originals = {name: each for name, each in new.items() if name in model.weights}
    refitted = dataclasses.replace(model, weights=model.weights | snapshot(originals))
    if missing := [name for name, each in refitted.weights.items() if each.is_meta]:
        raise InputError(f"the model was saved without its weights, and {missing[0]} is not among the new ones")
    if verify_output:
        _verify(_separate(refitted, new), new_weight_module, arg_inputs, kwarg_inputs)
    if not in_place:
        return _separate(refitted, new)
    if compiled_module._linked.instances:
        _overwrite(compiled_module._linked, refitted, originals)
    else:
        compiled_module._adopt(Linked(refitted, originals))
    _copy_into(model.state, new)
    return compiled_module


def _tensors_of(source: Any, model: Model) -> Tensors:
    if isinstance(source, Mapping):
        return source
    tensors: dict[str, Any]
    if isinstance(source, ExportedProgram):
        tensors = {name: each for name, each in source.constants.items() if name in model.names} | source.state_dict
    elif isinstance(source, torch.nn.Module):
        module = getattr(source, "_orig_mod", source)
        members = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
        # Export also takes tensors that are plain attributes.
        found = {
            name: functools.reduce(lambda a, b: getattr(a, b, None), name.split("."), module) for name in model.names
        }
        tensors = {name: each for name, each in found.items() if isinstance(each, torch.Tensor)}
        tensors |= dict(itertools.chain(*members))
    else:
        raise TypeError(
            f"new weights come from an ExportedProgram, a module or a mapping, not a {type(source).__name__}"
        )
    if missing := [name for name in model.parameters if name not in tensors and model.names[name] is not None]:
        raise InputError(f"the new model lacks the parameter {missing[0]}: a change of structure needs a compile")
    return tensors


def _matched(model: Model, tensors: Tensors) -> dict[str, torch.Tensor]:
    """The tensors that the model reads, by the names that it keeps them under."""
    held = model.weights | model.state
    matched: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if name not in model.names:
            nearest = difflib.get_close_matches(str(name), model.names, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else "a change of structure needs a compile"
            raise InputError(f"the compiled model has no tensor named {name}: {hint}")
        if (own := model.names[name]) is None:
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise InputError(f"the new {name} must be a tensor with values, and is {tensor!r}")
        if kind_of(tensor) != kind_of(held[own]):
            raise InputError(f"{name} was compiled as {kind_of(held[own])}, and the new one is {kind_of(tensor)}")
        if not same_values(matched.setdefault(own, tensor), tensor):
            raise InputError(f"{name} and {own} were one tensor when the model was compiled, and the new ones differ")
    return matched


@torch.no_grad()
def _copy_into(targets: Tensors, values: Tensors) -> None:
    for name in targets.keys() & values.keys():
        targets[name].copy_(values[name])


def _separate(model: Model, new: Tensors) -> CompiledModule:
    """A module with engines and state of its own."""
    with torch.inference_mode(mode=False):
        state = {name: each.detach().clone() for name, each in model.state.items()}
        _copy_into(state, new)
        return CompiledModule(Linked(dataclasses.replace(model, state=state), new))


def _overwrite(linked: Linked, refitted: Model, originals: Tensors) -> None:
    """Preparing checks the indices that weights hold, so it can fail half way."""

    def prepare(model: Model, on_device: Tensors) -> None:
        linked.model = model
        for engine, instance in linked.instances.items():
            if originals.keys() & model.engine_weights[engine]:
                instance.refit(linked.weights_of(engine, on_device))

    for instance in linked.instances.values():
        instance.engine.check_errors()
    old = linked.model
    try:
        prepare(refitted, originals)
    except BaseException:
        prepare(old, {})
        raise
    with torch.inference_mode(any(each.is_inference() for each in linked.copies.values())):
        _copy_into(linked.copies, originals)


def _verify(refitted: CompiledModule, source: Any, arg_inputs: Any, kwarg_inputs: Mapping[str, Any] | None) -> None:
    if isinstance(source, Mapping):
        raise InputError("verify_output needs a module or an ExportedProgram to compare with")
    verify(refitted, source, arg_inputs, kwarg_inputs=kwarg_inputs, other_sizes=False)
