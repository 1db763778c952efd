"""What this build is, and what it can do."""

from typing import NamedTuple

import torch

from torch_kiln import _core

VERSION = _core.version()


class Features(NamedTuple):
    """Torch-TensorRT's flags, as they hold for Kiln."""

    dynamo_frontend: bool = True
    torchscript_frontend: bool = True
    torch_tensorrt_runtime: bool = True
    refit: bool = True
    fx_frontend: bool = False
    qdp_plugin: bool = False
    windows_cross_compile: bool = False
    tensorrt_rtx: bool = False
    trtllm_for_nccl: bool = False
    native_trt_collectives: bool = False


ENABLED_FEATURES = Features()


def get_build_info() -> str:
    """The versions of Kiln and of PyTorch."""
    return f"Kiln {VERSION}, PyTorch {torch.__version__}"


def dump_build_info() -> None:
    """Prints them."""
    print(get_build_info())  # noqa: T201
