"""Torch-TensorRT's settings that Kiln does not act on. The table in docs/migration.md gives the reason for each."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch_kiln._config.device import NO_DLA
from torch_kiln._config.enums import EngineCapability
from torch_kiln._errors import UnsupportedOperatorError

NO_WINDOWS = "Kiln has no runtime for Windows"
NO_WEIGHT_STREAMING = "Kiln keeps all weights on the device"

# These cannot matter here. Each has Torch-TensorRT's default, for the converters that read it.
ACCEPTED: dict[str, Any] = {
    "allow_complex_guards_as_runtime_asserts": False,
    "allow_shape_tensors": False,
    "attn_bias_is_causal": True,
    "cpu_memory_budget": None,
    "disabled_constant_fold_exclusions": (),
    "enable_experimental_decompositions": False,
    "enable_resource_partitioning": False,
    "hardware_compatible": False,
    "l2_limit_for_tiling": -1,
    "lazy_engine_init": False,
    "max_aux_streams": None,
    "num_avg_timing_iters": 1,
    "prefer_deferred_runtime_asserts_over_guards": False,
    "refit_identical_engine_weights": False,
    "sparse_weights": False,
    "strict": False,
    "tiling_optimization_level": "none",
    "timing_cache_path": None,
    "truncate_double": False,
    "use_complex_decomposition": True,
    "use_distributed_mode_trace": False,
    "use_fast_partitioner": True,
    "use_fp32_acc": False,
    "use_python_runtime": False,
    "version_compatible": False,
}

# The one value that passes, and why no other does.
REFUSED: dict[str, tuple[Any, str]] = {
    "calibrator": (None, "it is an object of TensorRT's"),
    "dla_global_dram_size": (512 << 20, NO_DLA),
    "dla_local_dram_size": (1 << 30, NO_DLA),
    "dla_sram_size": (1 << 20, NO_DLA),
    "enable_cross_compile_for_windows": (False, NO_WINDOWS),
    "enable_weight_streaming": (False, NO_WEIGHT_STREAMING),
    "engine_capability": (EngineCapability.STANDARD, "the other capabilities need NVIDIA's own runtimes"),
    "weight_streaming_budget": (None, NO_WEIGHT_STREAMING),
}

# An older name, the present one, and whether it means the opposite.
RENAMED: dict[str, tuple[str, bool]] = {
    "capability": ("engine_capability", False),
    "make_refittable": ("immutable_weights", True),
    "refit": ("immutable_weights", True),
    "truncate_long_and_double": ("truncate_double", False),
}


def under_present_names(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that have a value. `refit=False` is Torch-TensorRT's default, and promises nothing about weights."""
    present = {name: value for name, value in keywords.items() if name not in RENAMED}
    for old in RENAMED.keys() & keywords.keys():
        new, opposite = RENAMED[old]
        warnings.warn(f"the setting {old} is deprecated: use {new}", DeprecationWarning, stacklevel=2)
        if keywords[old] or not opposite:
            present.setdefault(new, False if opposite else keywords[old])
    return present


def refuse_unless_default(name: str, value: Any) -> None:
    """Scripts often spell out a default, which asks for nothing."""
    default, reason = REFUSED[name]
    if value != default:
        raise UnsupportedOperatorError(f"{name}={value!r} is refused: {reason}")
