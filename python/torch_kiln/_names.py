"""How messages and files name classes, types and tensors."""

from typing import Any

import torch


def qualified_name(kind: Any) -> str:
    """As in "torch.nn.modules.linear.Linear"."""
    return f"{kind.__module__}.{kind.__qualname__}"


def short_name(constant: Any) -> str:
    """One of PyTorch's types, layouts or devices, as in "float16"."""
    return str(constant).removeprefix("torch.")


def kind_of(tensor: torch.Tensor) -> str:
    """As in "float16[2, 3]"."""
    layout = "" if tensor.layout == torch.strided else f" in {short_name(tensor.layout)}"
    return f"{short_name(tensor.dtype)}{list(tensor.shape)}{layout}"


def printable(text: str) -> str:
    """Escapes control characters, which a name from a model or a file may hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
