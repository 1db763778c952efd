"""The exceptions that Kiln raises. Each is a RuntimeError, as PyTorch's own are."""

import torch

from torch_kiln._core import Fault


class Error(RuntimeError):
    """The base of Kiln's exceptions."""


class InputError(Error, ValueError):
    """A call or a program breaks a rule: structure, rank, type, device or size."""


class IndexOutOfRangeError(Error, IndexError):
    """A tensor holds an index or an offset that is out of range."""


class ModelAssertionError(Error, AssertionError):
    """An assertion of the model on its tensors failed."""


class UnsupportedOperatorError(Error):
    """Something that is valid in PyTorch cannot go into an engine."""


class PlatformError(Error):
    """A GPU, a library or a compiler is missing, or has failed."""


class OutOfMemoryError(Error, torch.OutOfMemoryError):
    """The device has no room."""


class FileError(Error):
    """A file cannot be read or written, or is damaged, foreign or too new."""


class InternalError(Error):
    """A bug in Kiln, or in a converter."""


BY_FAULT: dict[Fault, type[Error]] = {
    Fault.INPUT: InputError,
    Fault.INDEX: IndexOutOfRangeError,
    Fault.ASSERTION: ModelAssertionError,
    Fault.UNSUPPORTED: UnsupportedOperatorError,
    Fault.ENVIRONMENT: PlatformError,
    Fault.OUT_OF_MEMORY: OutOfMemoryError,
    Fault.FILE: FileError,
    Fault.INTERNAL: InternalError,
}

# How a model refuses sizes or values that it was not written for.
MODEL_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError)


def first_line(error: object) -> str:
    """PyTorch follows its messages with pages of advice."""
    return str(error).strip().partition("\n")[0]
