"""The compiled model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.modules import module as torch_module

from torch_kiln import _core
from torch_kiln._errors import InputError, UnsupportedOperatorError
from torch_kiln._files import model_format
from torch_kiln._names import kind_of
from torch_kiln._running.link import Linked
from torch_kiln._running.model import Model, Slot

_is_jit_tracing = torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


class _StateHolder(torch.nn.Module):
    """The engines keep the tensors that they started with, so assigning to a buffer writes into it."""

    def __setattr__(self, name: str, value: Any) -> None:
        buffer = vars(self).get("_buffers", {}).get(name)
        if buffer is None:
            super().__setattr__(name, value)
        elif not isinstance(value, torch.Tensor) or kind_of(value) != kind_of(buffer):
            got = kind_of(value) if isinstance(value, torch.Tensor) else repr(value)
            raise InputError(f"the buffer {name} was compiled as {kind_of(buffer)}, and cannot become {got}")
        elif value is not buffer:
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                buffer.copy_(value)


class CompiledModule(_StateHolder):
    """Takes and returns what the model does. The buffers that the model writes to are its buffers too."""

    def __init__(self, linked: Linked) -> None:
        super().__init__()
        self._adopt(linked)
        self.eval()

    def _adopt(self, linked: Linked) -> None:
        self._linked = linked
        self._run = linked.run
        self._networks = linked.networks
        self._engines: list[_core.Engine] = [instance.engine for instance in linked.instances.values()]
        for name, tensor in linked.model.state.items():
            self._add_buffer(name, tensor)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model."""
        if _is_jit_tracing():
            from torch_kiln._files.archives import as_one_operator

            return as_one_operator(self)(*args, **kwargs)
        if _count_dispatch_modes() and get_proxy_mode() is not None:
            raise UnsupportedOperatorError(
                "a compiled module cannot be traced again, since a trace does not see into its engines. Use the "
                "original model in its place, or torch_kiln.dynamo.export(compiled).module(), which is one operator."
            )
        return self._run(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skips nn.Module's own dispatch, which costs as much as a small engine, unless a hook is set."""
        if (
            self._forward_hooks
            or self._forward_pre_hooks
            or torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
            or _is_jit_tracing()
            or _count_dispatch_modes()
        ):
            return super().__call__(*args, **kwargs)
        return self._run(args, kwargs)

    def check_errors(self) -> None:
        """Waits for earlier calls, and raises what their deferred checks found."""
        for engine in self._engines:
            engine.check_errors()

    def profile(self, *args: Any, **kwargs: Any) -> list[tuple[str, float]]:
        """Runs the model, and returns the name and the device time in microseconds of each step of its engines."""
        return self._linked.choose(args, kwargs).profile(args, kwargs)

    def release_memory(self) -> int:
        """Frees the arenas that no call is using, and returns their bytes. The next call allocates again."""
        return sum(engine.release_memory() for engine in self._engines)

    def save(self, file: Any, _extra_files: Any = None) -> None:
        """Writes TorchScript. It is what `torch.jit.save` calls."""
        from torch_kiln._files.saving import save

        save(self, file, output_format="torchscript", extra_files=_extra_files)

    def module(self) -> "CompiledModule":
        """Itself, for code that expects `load` to return an exported program."""
        return self

    def describe(self) -> dict[str, Any]:
        """Its inputs, outputs, weights and fallback steps, as plain data."""
        return model_format.summary(self._linked.model)

    def arguments(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Nests a value for each input that is no constant into the arguments of a call."""
        variant, given = self._linked.model.variants[0], list(leaves)
        if len(given) != (count := sum(isinstance(leaf, Slot) for leaf in variant.argument_leaves)):
            raise InputError(f"the model takes {count} inputs, and got {len(given)}")
        values = (given.pop(0) if isinstance(leaf, Slot) else leaf for leaf in variant.argument_leaves)
        args, kwargs = [], {}
        for each in variant.arguments:
            value = each.structure.unflatten([next(values) for _ in range(each.structure.num_leaves)])
            if each.by_name:
                kwargs[each.name] = value
            else:
                args.append(value)
        return tuple(args), kwargs

    def __getstate__(self) -> dict[str, Any]:
        """The bytes of a file, and what a file leaves to the process that loads it."""
        model = self._linked.model
        own = {"_linked", "_run", "_networks", "_engines", "_modules", "_buffers"}
        return {
            "file": model_format.to_bytes(model),
            "keywords": model_format.local_keywords(model),
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
            "added_modules": {name: each for name, each in self._modules.items() if type(each) is not _StateHolder},
            "added_buffers": {name: each for name, each in self._buffers.items() if name not in model.state},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads what `__getstate__` gave."""
        CompiledModule.__init__(
            self, model_format.read(_core.ModelFile.from_bytes(state["file"]), **state["keywords"])[0]
        )
        vars(self).update(state["attributes"])
        self._modules.update(state["added_modules"])
        self._buffers.update(state["added_buffers"])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "CompiledModule":  # noqa: FBT001, FBT002
        """`to`, `half` and the like cannot reach the engines, so they may change nothing."""
        for tensor in (*self.buffers(recurse), *self._linked.witnesses):
            if fn(tensor) is not tensor:
                raise RuntimeError("a compiled module keeps its device and its types: change the model and compile it")
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:  # noqa: FBT001
        """Adds copies of the weights, under the model's names. nn.Module adds the buffers."""
        model = self._linked.model
        copies = {name: each.clone() for name, each in model.weights.items()}
        destination.update({prefix + name: copies[own] for name, own in model.names.items() if own in copies})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: Any, prefix: str, metadata: Any, strict: Any, missing_keys: list[str], *rest: Any
    ) -> None:
        """Refits the engines. nn.Module loads the buffers."""
        from torch_kiln._refit import refit_module_weights

        model = self._linked.model
        names = [name for name in model.names if name not in model.state and prefix + name in state_dict]
        absent = model.weights.keys() - {model.names[name] for name in names}
        missing_keys += [prefix + name for name in model.parameters if model.names[name] in absent]
        if names:
            refit_module_weights(self, {name: state_dict.pop(prefix + name) for name in names}, in_place=True)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing_keys, *rest)

    def _add_buffer(self, name: str, tensor: torch.Tensor) -> None:
        *path, last = name.split(".")
        owner: Any = self
        for part in path:
            # `add_module` would refuse the name of a method, such as `module`.
            owner = owner._modules.setdefault(part, _StateHolder())
        owner._buffers[last] = tensor


def model_of(module: Any) -> Model:
    """What a compiled module is made from."""
    if not isinstance(module, CompiledModule):
        hint = ": torch.compile keeps its engines to itself, so use torch_kiln.compile" * hasattr(module, "_orig_mod")
        raise TypeError(f"expected a module that Kiln compiled or loaded, and got a {type(module).__name__}{hint}")
    return module._linked.model
