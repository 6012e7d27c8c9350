"""Times `lowbit quantize` beside the same conversion through PyTorch and compressed-tensors.

Usage: time_checkpoints.py LOWBIT FILE, where FILE is a model's safetensors file. Each time is the
best of three, from reading the input to flushing the output. Python's imports are left out.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from producers import SCHEMES, compress
from safetensors.torch import load_file, save_file

LOWBIT, FILE = sys.argv[1:]


def ours(scheme: str, output: Path) -> None:
    command = [LOWBIT, "quantize", FILE, str(output), "--scheme", scheme]
    command += ["--layout", "compressed-tensors"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def theirs(scheme: str, output: Path) -> None:
    tensors: dict[str, Any] = {}
    for name, tensor in load_file(FILE).items():
        if tensor.ndim == 2 and "embed" not in name and "lm_head" not in name:
            parts = compress(tensor, scheme).state_dict().items()
            tensors |= {name.removesuffix("weight") + key: value for key, value in parts}
        else:
            tensors[name] = tensor
    save_file(tensors, output)
    with output.open("rb") as file:
        os.fsync(file.fileno())


def timed(convert: Callable[[str, Path], None], scheme: str) -> tuple[float, set[str]]:
    """The seconds of a conversion, and the names that it writes."""
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            output, start = Path(folder) / "out", time.perf_counter()
            convert(scheme, output)
            times.append(time.perf_counter() - start)
            names = set(load_file(output))
    return min(times), names


def main() -> None:
    print("| Scheme | lowbit, s | compressed-tensors, s | Ratio |\n|---|--:|--:|--:|")
    for scheme in SCHEMES:
        (seconds, names), (peer, peer_names) = timed(ours, scheme), timed(theirs, scheme)
        if names != peer_names:
            sys.exit(f"error: the outputs differ in {sorted(names ^ peer_names)[:3]}")
        print(f"| {scheme} | {seconds:.2f} | {peer:.2f} | {peer / seconds:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
