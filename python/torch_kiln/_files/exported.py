"""A compiled module as an exported program: one operator, which takes the bytes of a .kiln file and the inputs."""

import ctypes
import inspect
import json
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from torch_kiln import _core
from torch_kiln._errors import UnsupportedOperatorError
from torch_kiln._files import model_format
from torch_kiln._module import CompiledModule, model_of
from torch_kiln._running.model import Model
from torch_kiln._running.ports import varying
from torch_kiln._tensors import main_device

_library = torch.library.Library("kiln", "FRAGMENT")
# The model may write to its inputs. `outputs` describes the results, so that tracing need not read the file.
_library.define("run(Tensor file, Tensor(a!)[] inputs, SymInt[] integers, str outputs) -> Tensor[]")
_loaded = WeakIdKeyDictionary()  # The version of each file's tensor, and its module, which also keeps the state.


@torch.library.impl("kiln::run", "CompositeExplicitAutograd", lib=_library)
def _run(file: torch.Tensor, inputs: list[torch.Tensor], integers: list[int], _outputs: str) -> list[torch.Tensor]:
    # `load_state_dict` may put another file into the tensor.
    version = 0 if file.is_inference() else file._version
    if file not in _loaded or _loaded[file][0] != version:
        host = file.detach().cpu().contiguous()
        opened = _core.ModelFile.from_bytes(ctypes.string_at(host.data_ptr(), host.nbytes))
        _loaded[file] = version, CompiledModule(model_format.read(opened, device=main_device(inputs))[0])
    module = _loaded[file][1]
    given = {"tensor": iter(inputs), "number": iter(integers)}
    args, kwargs = module.arguments(next(given[port["kind"]]) for port in varying(model_of(module).inputs))
    results = zip(pytree.tree_leaves(module(*args, **kwargs)), model_of(module).outputs, strict=True)
    # An operator's results share no memory with anything else.
    tensors = [(value, port) for value, port in results if port["kind"] != "constant"]
    shares = any(variant.copy_step or variant.native_results is None for variant in model_of(module).variants)
    return [
        (value.clone() if shares else value)
        if port["kind"] == "tensor"
        else torch.tensor(value, dtype=_dtype(port), device="cpu")
        for value, port in tensors
    ]


def _fake_run(
    _file: torch.Tensor, inputs: list[torch.Tensor], _integers: list[int], outputs: str
) -> list[torch.Tensor]:
    device = main_device(inputs) or "cpu"
    new_size = torch.library.get_ctx().new_dynamic_size
    return [
        torch.empty(
            [size if isinstance(size, int) else new_size() for size in port["shape"]],
            dtype=_dtype(port),
            device=device if port["kind"] == "tensor" else "cpu",
        )
        for port in json.loads(outputs)
    ]


torch.library.register_fake("kiln::run", _fake_run, lib=_library)


def _dtype(port: dict[str, Any]) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, port["dtype"])
    return dtype


class _Wrapper(torch.nn.Module):
    def __init__(self, model: Model, file: bytes) -> None:
        super().__init__()
        self.register_buffer("file", torch.frombuffer(bytearray(file), dtype=torch.uint8))
        first, outputs = model.variants[0], json.dumps(varying(model.outputs))

        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves = list(zip(pytree.tree_leaves((args, kwargs)), model.inputs, strict=True))
            tensors, integers = (
                [leaf for leaf, port in leaves if port["kind"] == kind] for kind in ("tensor", "number")
            )
            results = iter(torch.ops.kiln.run(self.file, tensors, integers, outputs))
            take = {"tensor": lambda: next(results), "number": lambda: next(results).item()}
            ports = zip(first.result_leaves, model.outputs, strict=True)
            return first.result_structure.unflatten(
                leaf if port["kind"] == "constant" else take[port["kind"]]() for leaf, port in ports
            )

        parameters = [inspect.Parameter(each.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in first.arguments]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _example(port: dict[str, Any], device: torch.device) -> tuple[Any, Any]:
    """An input to export with, and which of its sizes are dynamic."""
    if port["kind"] != "tensor":
        return 2, Dim.DYNAMIC if port["kind"] == "number" else None
    dynamic = {axis: Dim.DYNAMIC for axis, size in enumerate(port["shape"]) if not isinstance(size, int)}
    shape = [2 if axis in dynamic else size for axis, size in enumerate(port["shape"])]
    return torch.empty(shape, dtype=_dtype(port), device=device), dynamic


def as_exported_program(module: Any, *, strip_weights: bool = False) -> ExportedProgram:
    """The program takes any size of a dynamic dimension, and leaves the checks to the engines."""
    model = model_of(module)
    first = model.variants[0]
    differs = any(each.result_structure != first.result_structure for each in model.variants)
    if differs or any(port["shape"] is None for port in varying(model.outputs)):
        raise UnsupportedOperatorError(
            "the structure or the ranks of the model's results depend on its sizes, which an exported program cannot "
            "say: save it to a .kiln file"
        )
    if any(isinstance(leaf, str) for leaf in first.result_leaves):
        raise UnsupportedOperatorError("PyTorch cannot load a program that returns a string: save to a .kiln file")
    args, kwargs = module.arguments(_example(port, model.device)[0] for port in varying(model.inputs))
    dynamic = (_example(port, torch.device("meta"))[1] for port in model.inputs)
    shapes = _tree_map_with_path(lambda _path, _leaf: next(dynamic), (*args, *kwargs.values()))
    wrapper = _Wrapper(model, model_format.to_bytes(model, strip_weights=strip_weights))
    program = torch.export.export(wrapper, args, kwargs, dynamic_shapes=shapes)
    program.example_inputs = None  # They would be pickled.
    return program
