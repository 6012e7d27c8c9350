"""Checks `lowbit cast` against ml_dtypes and NVIDIA's own conversion headers.

source scripts/tools.sh
$LOWBIT_TOOLS/python/bin/python scripts/check_codec.py target/release/lowbit [DEVICE]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# Each format's type in ml_dtypes, its width, and its name in a safetensors file.
FORMATS = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 8, "F8_E4M3"),
    "e5m2": (ml_dtypes.float8_e5m2, 8, "F8_E5M2"),
    "e4m3fnuz": (ml_dtypes.float8_e4m3fnuz, 8, "F8_E4M3FNUZ"),
    "e5m2fnuz": (ml_dtypes.float8_e5m2fnuz, 8, "F8_E5M2FNUZ"),
    "e2m3": (ml_dtypes.float6_e2m3fn, 6, "F6_E2M3"),
    "e3m2": (ml_dtypes.float6_e3m2fn, 6, "F6_E3M2"),
    "e2m1": (ml_dtypes.float4_e2m1fn, 4, "F4"),
    "e8m0": (ml_dtypes.float8_e8m0fnu, 8, "F8_E8M0"),
}
NVIDIA_FORMATS = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]


class Lowbit:
    """The command line, fed one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.files = [folder / "in", folder / "out"]
        self.command = [sys.argv[1], "cast", *map(str, self.files), "--force"]
        self.command += ["--device", sys.argv[2] if len(sys.argv) > 2 else "host"]

    def cast(self, data: bytes, dtype: str, count: int, *options: str) -> bytes:
        entry = {"dtype": dtype, "shape": [count], "data_offsets": [0, len(data)]}
        header = json.dumps({"x": entry}).encode()
        self.files[0].write_bytes(len(header).to_bytes(8, "little") + header + data)
        subprocess.run([*self.command, *options], check=True, stdout=subprocess.DEVNULL)
        result = self.files[1].read_bytes()
        return result[8 + int.from_bytes(result[:8], "little") :]

    def encode(self, values: Floats, name: str, *options: str) -> Bytes:
        packed = self.cast(values.tobytes(), "F32", len(values), "--to", name, *options)
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
        return np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little").ravel()

    def decode(self, codes: Bytes, name: str) -> Floats:
        _, width, dtype = FORMATS[name]
        bits = np.unpackbits(codes[:, None], axis=1, count=width, bitorder="little")
        packed = np.packbits(bits.ravel(), bitorder="little").tobytes()
        return np.frombuffer(self.cast(packed, dtype, len(codes), "--to", "f32"), np.float32)


def inputs() -> Floats:
    """Every bf16, which holds every tie, with its neighbours; every f16; and random bits."""
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    noise = np.random.default_rng(1).integers(1 << 32, size=1 << 21, dtype=np.uint32)
    words = np.concatenate([tops, tops + 1, tops - 1, halves.view(np.uint32), noise])
    return words.view(np.float32)


def same(actual: Floats, expected: Floats) -> NDArray[np.bool_]:
    equal: NDArray[np.bool_] = actual.view(np.uint32) == expected.view(np.uint32)
    return equal | (np.isnan(actual) & np.isnan(expected))


def agrees(what: str, matches: NDArray[np.bool_]) -> bool:
    print(f"{what}: {matches.sum()} of {len(matches)} agree")
    return bool(matches.all())


def check_ml_dtypes(lowbit: Lowbit, values: Floats) -> list[bool]:
    results = []
    for name, (dtype, width, _) in FORMATS.items():
        codes = np.arange(1 << width, dtype=np.uint8)
        decoded = same(lowbit.decode(codes, name), codes.view(dtype).astype(np.float32))
        results.append(agrees(f"ml_dtypes, from {name}", decoded))

        # ml_dtypes never saturates FP8, makes a zero of NaN in FP6 and FP4, and makes NaN of an
        # E8M0's zero and negatives.
        shared = ~np.isnan(values) if width < 8 else np.full(len(values), True)
        if name == "e8m0":
            shared = ~(values <= 0)
        ours = lowbit.encode(values, name, "--no-saturate").view(dtype).astype(np.float32)
        encoded = same(ours, values.astype(dtype).astype(np.float32))
        results.append(agrees(f"ml_dtypes, to {name}", encoded[shared]))
    return results


def check_nvidia(lowbit: Lowbit, values: Floats, folder: Path) -> list[bool]:
    headers = Path(os.environ["LOWBIT_TOOLS"]) / "cuda" / "include"
    program, source = folder / "convert", Path(__file__).with_name("nvidia_convert.cpp")
    subprocess.run(["g++", "-O2", "-I", headers, source, "-o", program], check=True)
    output = subprocess.run([program], input=values.tobytes(), capture_output=True, check=True)
    theirs = np.frombuffer(output.stdout, np.uint8).reshape(len(values), len(NVIDIA_FORMATS))
    return [
        agrees(f"NVIDIA, saturating to {name}", lowbit.encode(values, name) == theirs[:, column])
        for column, name in enumerate(NVIDIA_FORMATS)
    ]


def main() -> int:
    with tempfile.TemporaryDirectory() as name, np.errstate(all="ignore"):
        lowbit, values = Lowbit(Path(name)), inputs()
        results = check_ml_dtypes(lowbit, values) + check_nvidia(lowbit, values, Path(name))
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
