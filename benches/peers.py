"""Times PyTorch, torchao and ml_dtypes on a file of f32 values, and prints the seconds as JSON.

The host benchmark runs this with the file, the length of a row and the thread count.
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch._inductor.codegen import cpp_utils
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

# The name that PyTorch and ml_dtypes share for each format.
FORMATS = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
}

Times = dict[str, dict[str, float]]


def seconds(call: Callable[[], Any]) -> float:
    """The median time of warm calls."""
    call()
    times: list[float] = []
    while len(times) < 5 or (len(times) < 101 and sum(times) < 0.5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fp8(x: Any, block: list[int]) -> Any:
    """The steps of torchao's `Float8Tensor.from_hp`."""
    scale = _choose_scale_float8(x, block, torch.float8_e4m3fn)
    return _quantize_affine_float8(x, scale, torch.float8_e4m3fn), scale


def schemes(shape: list[int]) -> dict[str, Callable[[Any], Any]]:
    return {
        "fp8-tensor": lambda x: fp8(x, shape),
        "fp8-row": lambda x: fp8(x, [1, shape[1]]),
        "fp8-group": lambda x: fp8(x, [1, 128]),
        "fp8-block": lambda x: fp8(x, [128, 128]),
        "mxfp8": lambda x: to_mx(x, torch.float8_e4m3fn, 32),
        "mxfp6": lambda x: to_mx(x, "fp6_e2m3", 32),
        "mxfp4": lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda x: nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().amax())),
    }


def time_casts(x: Any, threads: int, times: Times) -> None:
    pool = ThreadPoolExecutor(threads)

    def astype(parts: list[Any], dtype: Any) -> list[Any]:
        return list(pool.map(lambda part: part.astype(dtype), parts))

    parts = np.array_split(x.numpy(), threads)
    for name, theirs in FORMATS.items():
        dtype = getattr(ml_dtypes, theirs)
        codes = astype(parts, dtype)
        times[f"f32 to {name}"]["ml_dtypes"] = seconds(partial(astype, parts, dtype))
        times[f"{name} to f32"]["ml_dtypes"] = seconds(partial(astype, codes, np.float32))
        if dtype := getattr(torch, theirs, None):
            times[f"f32 to {name}"]["PyTorch"] = seconds(partial(x.to, dtype))
            times[f"{name} to f32"]["PyTorch"] = seconds(x.to(dtype).float)


def main() -> None:
    path, cols, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(threads)
    # The CPU compiler has no name for E8M0, which `to_mx` only ever views bytes as.
    cpp_utils.DTYPE_TO_CPP[torch.float8_e8m0fnu] = "uint8_t"
    x = torch.from_numpy(np.fromfile(path, np.float32).reshape(-1, cols)).clone()
    times: Times = defaultdict(dict)
    time_casts(x, threads, times)
    for name, quantize in schemes(list(x.shape)).items():
        times[f"quantize {name}"]["torchao, eager"] = seconds(partial(quantize, x))
        compiled = torch.compile(quantize, dynamic=False)
        for ours, theirs in zip(compiled(x), quantize(x), strict=True):
            # Compiling turns a division into a product, which moves a few ties.
            differ = ours.flatten().view(torch.uint8) != theirs.flatten().view(torch.uint8)
            assert ours.dtype == torch.float32 or differ.float().mean() < 0.05, name
        times[f"quantize {name}"]["torchao, torch.compile"] = seconds(partial(compiled, x))
    for rows in (1, 64):
        for dtype in (torch.float32, torch.bfloat16):
            w = x.to(dtype)
            product = partial(torch.nn.functional.linear, w[:rows].clone(), w)
            times[f"matmul {rows}"][f"PyTorch {str(dtype).removeprefix('torch.')}"] = seconds(
                product
            )
    json.dump(times, sys.stdout)


main()
