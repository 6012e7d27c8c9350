"""Checks MX quantization against torchao's `to_mx`, for every element and scale rule.

Run it from the repository, with a Python that has torch and torchao. LOWBIT_DEVICE is honoured.
"""

import subprocess
import sys

import numpy as np
import torch
from numpy.typing import NDArray
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

BLOCK = 32
# Each element's name in torchao, its width and its largest value.
ELEMENTS = {
    "e4m3": (torch.float8_e4m3fn, 8, 448.0),
    "e5m2": (torch.float8_e5m2, 8, 57344.0),
    "e2m3": ("fp6_e2m3", 6, 7.5),
    "e3m2": ("fp6_e3m2", 6, 28.0),
    "e2m1": (torch.float4_e2m1fn_x2, 4, 6.0),
}
COMMAND = ["cargo", "run", "--quiet", "--package", "lowbit-tests", "--example", "quantize_bytes"]


def blocks() -> NDArray[np.float32]:
    """Blocks of every magnitude in f32 and in bf16, and blocks whose amax is where a rule steps."""
    random = np.random.default_rng(1)
    powers = random.integers(-140, 125, size=(1 << 15, 1))
    spread = (random.standard_normal((1 << 15, BLOCK)) * 2.0**powers).astype(np.float32)
    coarse = (spread.view(np.uint32) & 0xFFFF0000).view(np.float32)
    steps = np.outer([1, 1.5, 1.75, 1.875, 1.9375], 2.0 ** np.arange(-60, 60)).astype(np.float32)
    near = (steps.view(np.int32).reshape(-1, 1) + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    stepping = near.reshape(-1, 1) * np.linspace(1, -0.9, BLOCK, dtype=np.float32)
    return np.concatenate([spread, coarse, stepping, np.zeros((1, BLOCK), np.float32)])


def unpack(packed: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    bits = np.unpackbits(packed, bitorder="little").reshape(-1, width)
    return np.packbits(bits, axis=1, bitorder="little").reshape(-1, BLOCK)


def check(values: NDArray[np.float32], element: str, rule: str) -> bool:
    dtype, width, largest = ELEMENTS[element]
    command = [*COMMAND, "mxfp8", element, rule]
    output = subprocess.run(command, input=values.tobytes(), stdout=subprocess.PIPE, check=True)
    packed, scales = np.split(np.frombuffer(output.stdout, np.uint8), [values.size * width // 8])
    theirs = to_mx(torch.from_numpy(values), dtype, BLOCK, ScaleCalculationMode(rule))
    their_scales, their_codes = (part.view(torch.uint8).numpy().ravel() for part in theirs)
    their_codes = unpack(their_codes, 4 if width == 4 else 8)
    equal = (scales == their_scales) & (unpack(packed, width) == their_codes).all(axis=1)

    # The two corners where lowbit follows the formulas, and torchao strays from them.
    fraction = np.frexp(np.abs(values).max(axis=1).astype(np.float64) / largest)[0]
    just_above = (rule == "rceil") & (fraction > 0.5) & (fraction < 0.5 + 2.0**-17)
    corner = (scales == 0) | just_above
    print(
        f"{element} {rule}: {equal.sum()} of {len(equal)} blocks are equal,",
        f"{(~equal & corner).sum()} differ in a corner, {(~equal & ~corner).sum()} elsewhere",
    )
    return bool((equal | corner).all())


def main() -> int:
    values, rules = blocks(), ["floor", "ceil", "rceil", "even"]
    results = [check(values, element, rule) for element in ELEMENTS for rule in rules]
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
