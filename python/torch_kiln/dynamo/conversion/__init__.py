"""What a converter that was written for Torch-TensorRT imports."""

from torch_kiln._lowering.converters import ConverterPriority
from torch_kiln._lowering.converters import converter as dynamo_tensorrt_converter
from torch_kiln._lowering.net import ConversionContext, SourceIR
from torch_kiln.dynamo.conversion import impl
from torch_kiln.dynamo.conversion.converter_utils import TRTTensor, args_bounds_check, enforce_tensor_types

__all__ = [
    "ConversionContext",
    "ConverterPriority",
    "SourceIR",
    "TRTTensor",
    "args_bounds_check",
    "dynamo_tensorrt_converter",
    "enforce_tensor_types",
    "impl",
]
