"""Times PyTorch's CUDA products of one shape, and prints the seconds as JSON.

The products benchmark runs this with M, N and K.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

# Weights are rotated through at least this many bytes, so that none is still in L2.
ROTATED_BYTES = 128 << 20


def seconds(product: Callable[[Any], Any], weights: Any) -> float:
    """The median time of warm calls, in batches, as lowbit's are timed."""
    copies = [weights.clone() for _ in range(1 + min(64, ROTATED_BYTES // weights.nbytes))]
    times = []
    for batch in range(12):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(32):
            product(copies[(32 * batch + call) % len(copies)].t())
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 32)
    return statistics.median(times[1:])


def main() -> None:
    m, n, k = map(int, sys.argv[1:4])
    x, w = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    times = {"bf16": seconds(lambda weights: x @ weights, w)}
    x8, w8 = ((values * 100).clamp(-448, 448).to(torch.float8_e4m3fn) for values in (x, w))
    expected = x8[:2].float() @ w8.float().t()

    def ones(*shape: int) -> Any:
        return torch.ones(shape, device="cuda")

    down, across = -(-n // 128), -(-k // 128)
    scaled = {
        "fp8-tensor": (ones(), ones(), False),
        "fp8-row": (ones(m, 1), ones(1, n), False),
        "fp8-row-fast": (ones(m, 1), ones(1, n), True),
        "fp8-block": (ones(across, m).t(), ones(down, across).t(), False),
    }
    for name, options in scaled.items():

        def product(weights: Any, options: Any = options) -> Any:
            x_scale, w_scale, fast = options
            return torch._scaled_mm(
                x8, weights, x_scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
            )

        try:
            error = (product(w8.t())[:2].float() - expected).norm() / expected.norm()
        except RuntimeError as refusal:
            print(f"PyTorch has no {name} product of this shape: {refusal}", file=sys.stderr)
            continue
        assert error < 0.02, name
        times[name] = seconds(product, w8)
    json.dump(times, sys.stdout)


main()
