"""Loading a converted model in vLLM, and decoding what its kernels are handed."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from .vllm_on_h100 import loaded

# vLLM keeps some scales in the model's type, and the dequantized copy is rounded to that too.
ROUNDING = 2**-6
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E2M3 = [m / 8 for m in range(8)] + [(1 + m / 8) * 2**e for e in range(3) for m in range(8)]


class HandedOver(Exception):
    """Ends an experts' layer's preparation, with the tensors that were about to be repacked."""


def values_of(codes: Any, count: int) -> Any:
    """Rows of at least `count` values, from FP8 codes or from bytes of FP6 or FP4 codes."""
    if codes.dtype == torch.float8_e4m3fn:
        return codes.float()
    packed = codes.view(torch.uint8)
    width = 6 if packed.shape[-1] * 4 == count * 3 else 4
    bits = (packed[..., None] >> torch.arange(8) & 1).reshape(*packed.shape[:-1], -1, width)
    magnitudes = torch.tensor(E2M3 if width == 6 else E2M1, dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])[(bits << torch.arange(width)).sum(-1)]


def decode(codes: Any, scales: Any, whole: Any, like: Any, block_rows: int) -> Any:
    """One matrix, less any padding that vLLM gave it."""
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales, width = 2.0 ** (scales.view(torch.uint8).float() - 127), 32
    else:
        width = 16 if scales.dtype == torch.float8_e4m3fn else 128
    values = values_of(codes, like.shape[-1])
    if block_rows > 1 or width < 128:
        scales = scales.float().repeat_interleave(block_rows, 0).repeat_interleave(width, 1)
        scales = scales[: values.shape[0], : values.shape[1]]
    else:
        scales = scales.float().reshape(-1, 1)
    return (values * scales * whole)[:, : like.shape[1]]


def block_rows(layer: Any) -> int:
    return int((getattr(layer, "weight_block_size", None) or [1])[0])


def linear_weights(layer: Any, plain: Any) -> Iterator[tuple[Any, Any]]:
    method = getattr(layer, "scheme", layer.quant_method)
    for kernel in vars(method).values():
        if hasattr(kernel, "process_weights_after_loading"):
            kernel.process_weights_after_loading = lambda _: None
    layer.quant_method.process_weights_after_loading(layer)
    scales = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
    turned = getattr(layer, "processed_weight_dims", None) == (0, 1)
    codes, whole = (
        layer.weight.T if turned else layer.weight,
        getattr(layer, "weight_global_scale", 1),
    )
    yield decode(codes, scales, whole, plain.weight, block_rows(layer)), plain.weight


def expert_weights(layer: Any, plain: Any) -> Iterator[tuple[Any, Any]]:
    def stop(*_: object, **given: object) -> None:
        raise HandedOver(given)

    modules = [sys.modules[kind.__module__] for kind in type(layer.quant_method).__mro__]
    for module in modules:
        for name in [name for name in vars(module) if name.endswith("moe_kernel_format")]:
            patch.object(module, name, stop).start()
    try:
        layer.quant_method.process_weights_after_loading(layer)
        given = {}
    except HandedOver as handed:
        given = handed.args[0]
    for name in "w13", "w2":
        codes = given.get(name, getattr(layer, f"{name}_weight"))
        scales: Any = given.get(f"{name}_scale", getattr(layer, f"{name}_weight_scale", None))
        wholes = given.get(f"{name}_scale_2", torch.ones(len(codes)))
        for expert, expected in enumerate(getattr(plain, f"{name}_weight")):
            parts = codes[expert], scales[expert], wholes[expert]
            actual = decode(*parts, expected, block_rows(layer))
            # Padding has only zeros, and may lie between the gate's rows and the others.
            yield actual[actual.any(1)], expected[expected.any(1)]


def load(folder: Path) -> Any:
    with loaded(folder) as model:
        return model


def check(converted: Path, dequantized: Path) -> None:
    """Asserts that every parameter, once decoded, is the dequantized copy's."""
    plain = dict(load(dequantized).named_modules())
    with loaded(converted) as model:
        quantized = 0
        for name, layer in model.named_modules():
            own = dict(layer.named_parameters(recurse=False))
            theirs = dict(plain[name].named_parameters(recurse=False)) if name in plain else {}
            pairs = [(own[key], theirs[key]) for key in own.keys() & theirs.keys()]
            if any("weight_scale" in key for key in own):
                weights = expert_weights if "w2_weight" in theirs else linear_weights
                pairs = [pair for pair in pairs if pair[0].element_size() > 1]
                pairs = [(a[..., : b.shape[-1]], b) for a, b in pairs if a.shape == b.shape]
                pairs += weights(layer, plain[name])
                quantized += 1
            for actual, expected in pairs:
                difference = (actual.float() - expected.float()).norm()
                assert difference <= ROUNDING * expected.float().norm(), f"{name} differs"
        assert quantized, "no layer is quantized"
