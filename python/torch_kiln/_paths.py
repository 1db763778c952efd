"""Torch-TensorRT's private module paths, which its examples and tests import from. Each leads to a module of Kiln's."""

import importlib
import sys

# From a module that has the names, to its other paths. All are below torch_kiln.
_PATHS = {
    "_config.input": ["_Input"],
    "_config.device": ["_Device"],
    "_config.enums": ["_enums"],
    "_backend": ["dynamo.backend", "dynamo.backend.backends"],
    "_building.engine_cache": ["dynamo._engine_cache"],
    "_config.settings": ["dynamo._settings"],
    "_lowering.net": ["dynamo._SourceIR", "dynamo.conversion._ConversionContext"],
    "dynamo": ["dynamo._compiler", "dynamo._tracer", "dynamo._exporter", "dynamo._refit"],
    "dynamo.conversion": ["dynamo.conversion._ConverterRegistry", "dynamo.types"],
    "dynamo.debug": ["dynamo.debug._Debugger"],
    "dynamo.lowering": [
        "dynamo.lowering._decompositions",
        "dynamo.lowering.passes",
        "dynamo.lowering.passes._aten_lowering_pass",
        "dynamo.lowering.passes.pass_utils",
    ],
    "dynamo.runtime": [
        "dynamo.runtime._MutableTorchTensorRTModule",
        "dynamo.runtime._PythonTorchTensorRTModule",
        "dynamo.runtime._ResourceAllocator",
        "dynamo.runtime._TorchTensorRTModule",
    ],
}


def add_paths() -> None:
    """Makes each importable, and an attribute of its parent unless that has a function of the name."""
    for name, paths in _PATHS.items():
        module = importlib.import_module(f"{__package__}.{name}")
        for path in (f"{__package__}.{each}" for each in paths):
            sys.modules[path] = module
            parent, _, last = path.rpartition(".")
            vars(sys.modules[parent]).setdefault(last, module)
