"""Times PyTorch's bf16 attention of one shape on CUDA, and prints the seconds as JSON.

The attention benchmark runs this with the batch, heads, KV heads, queries, tokens and head size.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def seconds(call: Callable[[], Any]) -> float:
    """The median time of warm calls, in batches, as lowbit's are timed."""
    times = []
    for _ in range(12):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(32):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 32)
    return statistics.median(times[1:])


def main() -> None:
    batch, heads, kv_heads, queries, tokens, head_size = map(int, sys.argv[1:7])
    q, k, v = (
        torch.randn(batch, count, rows, head_size, device="cuda", dtype=torch.bfloat16)
        for count, rows in ((heads, queries), (kv_heads, tokens), (kv_heads, tokens))
    )
    # A single query sees every key, so its group can be given as the rows of one head.
    causal = queries > 1
    forms = (
        {"grouped": q}
        if causal
        else {"grouped": q, "folded": q.view(batch, kv_heads, -1, head_size)}
    )
    scores = q[-1, -1, -1].float() @ k[-1, -1].float().t() / head_size**0.5
    expected = scores.softmax(0) @ v[-1, -1].float()

    times = {}
    for form, rows in forms.items():

        def call(rows: Any = rows) -> Any:
            grouped = rows.shape[1] != kv_heads
            return scaled_dot_product_attention(rows, k, v, is_causal=causal, enable_gqa=grouped)

        for backend, choice in BACKENDS.items():
            name = f"PyTorch bf16, {backend}, {form}"
            with sdpa_kernel(choice):
                try:
                    error = (call()[-1, -1, -1].float() - expected).norm() / expected.norm()
                except RuntimeError as refusal:
                    print(f"{name} does not run here: {refusal}", file=sys.stderr)
                    continue
                assert error < 0.02, name
                times[name] = seconds(call)
    json.dump(times, sys.stdout)


main()
