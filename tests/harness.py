"""Compiles a function or a module, and compares it with eager PyTorch."""

import copy
import dataclasses
import os

import pytest
import torch
from torch.utils import _pytree as pytree

import torch_kiln

# One arena would hide overruns from a sanitizer.
SEPARATE_BUFFERS = "KILN_TEST_SEPARATE_BUFFERS" in os.environ
GPU_ARCHITECTURE = int(os.environ.get("KILN_TEST_ARCHITECTURE", "0"))
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-4, torch.float64: 1e-9}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def as_module(model):
    return model if isinstance(model, torch.nn.Module) else Function(model)


def assert_same(actual, expected, tolerance=None):
    """Compares structure, types, sizes and values. Integers and booleans must be equal."""
    (got, structure), (wanted, expected_structure) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert structure == expected_structure
    for mine, theirs in zip(got, wanted, strict=True):
        if isinstance(theirs, torch.Tensor):
            limit = (tolerance or TOLERANCES[theirs.dtype.to_real()]) if theirs.dtype.to_real() in TOLERANCES else 0
            torch.testing.assert_close(mine.cpu(), theirs.cpu(), rtol=limit, atol=limit, equal_nan=True)
        else:
            assert type(mine) is type(theirs)
            assert mine == (pytest.approx(theirs, 1e-5, nan_ok=True) if isinstance(theirs, float) else theirs)


@dataclasses.dataclass(frozen=True)
class Target:
    device: str
    simulator: str = ""

    @property
    def settings(self):
        return {
            "device": self.device,
            "simulator": self.simulator,
            "disable_tf32": True,
            "separate_buffers": SEPARATE_BUFFERS,
            "gpu_architecture": GPU_ARCHITECTURE,
        }

    def place(self, value):
        """Copies tensors to the device, and keeps their strides, their offsets and which of them share memory."""
        storages, tensors = {}, {}

        def one(tensor):
            storage = tensor.untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = storage.clone().to(device=torch.device(self.device))
            placed = tensor.new_empty(0, device=self.device)
            placed.set_(storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
            return tensors.setdefault(id(tensor), placed)

        return pytree.tree_map_only(torch.Tensor, one, value)

    def export(self, model, args, kwargs=None, dynamic_shapes=None):
        module = as_module(copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model).to(self.device)
        return torch.export.export(module, *self.place((tuple(args), kwargs or {})), dynamic_shapes=dynamic_shapes)

    def compile(self, model, args, kwargs=None, dynamic_shapes=None, **settings):
        """Compiles a copy of the model, by default with nothing left in PyTorch."""
        settings = {**self.settings, "require_full_compilation": True, **settings}
        return torch_kiln.dynamo.compile(self.export(model, args, kwargs, dynamic_shapes), **settings)

    def compare(self, compiled, model, runs, kwargs=None, tolerance=None):
        """Compares the results of each run, and what it leaves in its arguments, with eager's on the CPU."""
        for args in runs:
            (mine, my_kwargs), (theirs, their_kwargs) = (each.place((args, kwargs or {})) for each in (self, CPU))
            with torch.no_grad():
                assert_same(compiled(*mine, **my_kwargs), model(*theirs, **their_kwargs), tolerance)
            assert_same(mine, theirs, tolerance)

    def check(self, model, *runs, kwargs=None, dynamic_shapes=None, tolerance=None, **settings):
        """Compiles once, at the first run's arguments, and compares all runs. Each run is a tuple of CPU tensors.

        PyTorch takes a result that is a view of an argument or another result, so a converter's test clones it.
        """
        compiled = self.compile(model, runs[0], kwargs, dynamic_shapes, **settings)
        self.compare(compiled, model, runs, kwargs, tolerance)
        return compiled


CPU = Target("cpu")
