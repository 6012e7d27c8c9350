"""Quantizing with the `compressed-tensors` library, as the tools built on it do."""

from typing import Any

import torch
from compressed_tensors.compressors.base import compress_module, decompress_module
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

# Each of lowbit's schemes, as that library's preset or arguments.
SCHEMES: dict[str, str | dict[str, Any]] = {
    "fp8-tensor": "FP8",
    "fp8-row": "FP8_DYNAMIC",
    "fp8-group": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [1, 128]},
    "fp8-block": "FP8_BLOCK",
    "mxfp8": "MXFP8A16",
    "mxfp6": "MXFP6A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}


def arguments(scheme: str) -> Any:
    given = SCHEMES[scheme]
    if isinstance(given, str):
        return preset_name_to_scheme(given, ["Linear"]).weights
    return QuantizationArgs(**given)


def block_amax(weight: Any, args: Any) -> Any:
    n, k = weight.shape
    if args.strategy == "tensor":
        return weight.abs().amax().reshape(1)
    rows, cols = args.block_structure or (1, args.group_size or k)
    padded = torch.nn.functional.pad(weight.abs(), (0, -k % cols, 0, -n % rows))
    return padded.reshape(-1, rows, padded.shape[1] // cols, cols).amax(dim=(1, 3))


@torch.no_grad()  # type: ignore[untyped-decorator]
def compress(weight: Any, scheme: str) -> Any:
    """A linear module that holds `weight` as codes and scales."""
    args = arguments(scheme)
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    initialize_module_for_quantization(
        module, QuantizationScheme(targets=["Linear"], weights=args), force_zero_point=False
    )
    amax, whole = block_amax(weight, args), None
    if args.strategy == "tensor_group":
        whole = generate_gparam(-amax.amax(), amax.amax())
        module.weight_global_scale.copy_(whole)
    module.weight_scale.copy_(calculate_qparams(-amax, amax, args, whole)[0])
    compress_module(module)
    return module


def decompressed(module: Any) -> Any:
    decompress_module(module)
    return module.weight.data
