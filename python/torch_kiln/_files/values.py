"""Python's and PyTorch's values as JSON. What JSON lacks is an object that names its "type"."""

import dataclasses
import enum
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions as size_functions

from torch_kiln import _core
from torch_kiln._errors import FileError, UnsupportedOperatorError
from torch_kiln._files import classes, operators
from torch_kiln._lowering.serialize import fits_an_engine
from torch_kiln._names import qualified_name, short_name
from torch_kiln._running import model
from torch_kiln._running.weights import bytes_of

_RECORDS: dict[str, Any] = {name: kind for name, kind in vars(model).items() if dataclasses.is_dataclass(kind)}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_SYMPY = "Abs Add And Equality GreaterThan LessThan Max Min Mod Mul Not Or Piecewise Pow StrictGreaterThan "
_SYMPY += "StrictLessThan Unequality ceiling floor"
_EXPRESSIONS: dict[str, Any] = {
    **{name: getattr(sympy, name) for name in _SYMPY.split()},
    "ExprCondPair": lambda *pair: pair,
    **{name: kind for name, kind in vars(size_functions).items() if isinstance(kind, sympy.FunctionClass)},
}


class Encoder:
    """Sets tensors aside, to be stored under their names."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device = device

    def encode(self, value: Any) -> Any:
        """Raises for what a file cannot hold."""
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        kind, fields = self._take_apart(value)
        return {"type": kind, **{name: self.encode(field) for name, field in fields.items()}}

    def tensor(self, name: str, tensor: torch.Tensor) -> Any:
        """Its values are read when the file is written."""
        return {"type": "tensor", **{key: self.encode(field) for key, field in self._tensor(name, tensor).items()}}

    def _take_apart(self, value: Any) -> tuple[str, dict[str, Any]]:  # noqa: PLR0911
        match value:
            case enum.Enum():
                return "enum", {"class": qualified_name(type(value)), "name": value.name}
            case float():
                return "float", {"value": repr(float(value))}
            case complex():
                return "complex", {"real": value.real, "imag": value.imag}
            case bytes():
                return "bytes", {"hex": value.hex()}
            case tuple():
                return "tuple", {"items": list(value)}
            case dict():
                return "dict", {"items": [list(item) for item in value.items()]}
            case torch.Tensor():
                return "tensor", self._tensor(f"kiln/constant/{len(self.tensors)}", value)
            case torch.device():
                return "device", {"name": "engine" if value == self._device else str(value)}
            case pytree.TreeSpec():
                return "structure", _structure_fields(value)
            case sympy.Basic():
                return "expression", _expression_fields(value)
        return self._take_apart_by_name(value)

    def _take_apart_by_name(self, value: Any) -> tuple[str, dict[str, Any]]:
        if isinstance(value, _TORCH_CONSTANTS):
            return "torch", {"name": short_name(value)}
        if type(value) in _RECORDS.values():
            return type(value).__name__, vars(value)
        if isinstance(value, type) and pytree.is_namedtuple_class(value):
            return "named_tuple", {"class": qualified_name(value), "fields": list(value._fields)}  # type: ignore[attr-defined]
        if name := operators.name_of(value):
            return "operator", {"name": name}
        raise UnsupportedOperatorError(
            f"a file cannot hold {value!r}: it takes plain data, and tensor operators that do no input or output"
        )

    def _tensor(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        fields = {"dtype": tensor.dtype, "shape": list(tensor.shape), "device": tensor.device, "layout": tensor.layout}
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            raise UnsupportedOperatorError(f"a file cannot hold {name}, a quantized, nested or oneDNN tensor")
        if tensor.is_meta:
            return fields
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
            block = list(tensor.values().shape[1:3]) if is_blocked else None
            return fields | {"indices": sparse.indices(), "values": sparse.values(), "block": block}
        flat = bytes_of(tensor)
        self.tensors[name] = flat.view(tensor.dtype).view(tensor.shape) if fits_an_engine(tensor) else flat
        return fields | {"name": name, "order": list(tensor.dim_order())}


def _structure_fields(structure: pytree.TreeSpec) -> dict[str, Any]:
    if structure.is_leaf():
        return {}
    return {
        "class": qualified_name(structure.type),
        "context": structure.context,
        "fields": classes.field_names(structure),
        "children": structure.children(),
    }


def _expression_fields(expression: Any) -> dict[str, Any]:
    if expression.is_Symbol:
        return {"symbol": expression.name}
    if expression.is_Rational:
        return {"numerator": int(expression.p), "denominator": int(expression.q)}
    if expression.is_Float or expression in (sympy.true, sympy.false):
        return {"number": float(expression) if expression.is_Float else bool(expression)}
    if type(expression).__name__ not in _EXPRESSIONS:
        raise UnsupportedOperatorError(f"a file cannot hold the guard {expression}")
    return {"function": type(expression).__name__, "operands": list(expression.args)}


class Decoder:
    """Makes only what an Encoder takes."""

    def __init__(self, file: _core.ModelFile, device: torch.device) -> None:
        self._file = file
        self._device = device

    def decode(self, value: Any) -> Any:
        """Raises a ValueError, TypeError or LookupError for what no Encoder gives."""
        if not isinstance(value, dict):
            return [self.decode(item) for item in value] if isinstance(value, list) else value
        fields = self._fields(value)
        kind = fields.pop("type")
        return _RECORDS[kind](**fields) if kind in _RECORDS else self._make(kind, fields)

    def weight(self, value: Any) -> torch.Tensor:
        """It stays on the host, where the file was read to."""
        return self._host_tensor(self._fields(value))

    def _fields(self, value: Any) -> dict[str, Any]:
        return {name: self.decode(field) for name, field in value.items()}

    def _make(self, kind: str, fields: dict[str, Any]) -> Any:  # noqa: PLR0911
        match kind:
            case "float":
                return float(fields["value"])
            case "complex":
                return complex(fields["real"], fields["imag"])
            case "bytes":
                return bytes.fromhex(fields["hex"])
            case "tuple" | "dict":
                return tuple(fields["items"]) if kind == "tuple" else dict(fields["items"])
            case "device":
                return self._device if fields["name"] == "engine" else torch.device(fields["name"])
            case "torch" if isinstance(constant := vars(torch)[fields["name"]], _TORCH_CONSTANTS):
                return constant
            case "tensor":
                return self._tensor(fields)
            case "named_tuple":
                return classes.named_tuple(fields["class"], fields["fields"])
        return {"structure": _structure, "expression": _expression, "enum": _member, "operator": _operator}[kind](
            fields
        )

    def _tensor(self, fields: dict[str, Any]) -> torch.Tensor:
        host = self._host_tensor(fields)
        if "order" not in fields:
            return host.to(fields["device"])
        return torch.empty_permuted(host.shape, fields["order"], dtype=host.dtype, device=fields["device"]).copy_(host)

    def _host_tensor(self, fields: dict[str, Any]) -> torch.Tensor:
        dtype, shape = fields["dtype"], fields["shape"]
        if "indices" in fields:
            with torch.sparse.check_sparse_tensor_invariants():
                sparse = torch.sparse_coo_tensor(fields["indices"].cpu(), fields["values"].cpu(), shape, device="cpu")
                return sparse.coalesce().to_sparse(layout=fields["layout"], blocksize=fields["block"])
        if "name" not in fields:
            return torch.empty(shape, dtype=dtype, device="meta")
        flat = self._file.tensor_bytes(fields["name"])
        if flat.numel() != torch.Size(shape).numel() * dtype.itemsize or short_name(dtype).startswith("q"):
            raise ValueError(f"{fields['name']} has {flat.numel()} bytes for a {dtype} of shape {shape}")
        return flat.view(dtype).view(shape) if flat.numel() else torch.empty(shape, dtype=dtype, device="cpu")


def _structure(fields: dict[str, Any]) -> pytree.TreeSpec:
    if not fields:
        return pytree.tree_structure(0)
    kind, context = classes.latest_named(fields["class"], pytree.SUPPORTED_NODES), fields["context"]
    if kind is None:
        kind, context = (tuple, None) if fields["fields"] is None else (classes.Record, fields["fields"])
    return pytree.TreeSpec(kind, context, fields["children"])


def _expression(fields: dict[str, Any]) -> Any:
    """Sympy would evaluate a string, so it gets none."""
    match fields:
        case {"symbol": str(name)}:
            return sympy.Symbol(name, integer=True)
        case {"numerator": int(numerator), "denominator": int(denominator)}:
            return sympy.Rational(numerator, denominator)
        case {"number": bool() | float() as number}:
            return sympy.sympify(number, strict=True)
    operands = fields["operands"]
    if not all(isinstance(each, sympy.Basic) for each in pytree.tree_leaves(operands)):
        raise ValueError("an expression has an operand that is none")
    return _EXPRESSIONS[fields["function"]](*operands)


def _member(fields: dict[str, Any]) -> Any:
    kind = classes.latest_named(fields["class"], classes.subclasses(enum.Enum))
    if kind is None:
        raise FileError(f"the model has a constant of the class {fields['class']}: define that before loading")
    return kind[fields["name"]]


def _operator(fields: dict[str, Any]) -> Any:
    name = fields["name"]
    if not operators.is_allowed(name):
        raise FileError(f"the file calls {name}, and files may call only tensor operators that do no input or output")
    if (found := operators.find(name)) is None:
        raise FileError(f"the file calls the operator {name}, which this process lacks: register it before loading")
    return found
