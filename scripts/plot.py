"""Draws the manual's charts as SVG, from the output of the programs that measured them.

Usage: plot.py speed OUT.svg TABLES...   the tables that lowbit-bench prints
       plot.py losses OUT.svg CSV        what the `train` example prints
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

BLUE, GREY = "#1d5fb8", "#555555"
# The start of a table's title, the start of a row's work, and what the chart calls it.
HEADLINES = [
    ("host", "f32 to e4m3", "Host: cast f32 to E4M3"),
    ("host", "quantize fp8-row", "Host: quantize fp8-row"),
    ("host", "quantize mxfp4", "Host: quantize MXFP4"),
    ("wgpu", "quantize f32 to fp8-tensor", "WebGPU: quantize fp8-tensor"),
    ("wgpu", "quantize f32 to mxfp4", "WebGPU: quantize MXFP4"),
    ("Burn on wgpu", "M = 1, fp8-row", "WebGPU: FP8 layer, M = 1"),
    ("Burn on wgpu", "M = 1, mxfp4", "WebGPU: MXFP4 layer, M = 1"),
    ("Burn on wgpu", "M = 64, fp8-row", "WebGPU: FP8 layer, M = 64"),
    ("Burn on wgpu", "M = 64, mxfp4", "WebGPU: MXFP4 layer, M = 64"),
    ("Burn on host", "M = 1, mxfp4", "Host: MXFP4 layer, M = 1"),
    ("Burn on host", "M = 64, mxfp4", "Host: MXFP4 layer, M = 64"),
]


def speed(axes: Axes, lines: list[str]) -> None:
    title, ratios = "", defaultdict[str, list[tuple[float, str]]](list)
    for line in filter(None, lines):
        if not line.startswith("|"):
            title = line
            continue
        work, _, peer, _, ratio = (cell.strip() for cell in line.split("|")[1:6])
        for table, start, name in HEADLINES:
            if title.startswith(table) and work == start and peer != "the direct call":
                ratios[name].append((float(ratio.rstrip("×")), peer))
    if missing := [name for *_, name in HEADLINES if name not in ratios]:
        sys.exit(f"error: the tables lack {missing}")
    # Of several peers or runs, the one that flatters lowbit least.
    least = {name: min(ratios[name]) for *_, name in reversed(HEADLINES)}
    bars = axes.barh(list(least), [ratio for ratio, _ in least.values()], color=BLUE, height=0.6)
    axes.bar_label(bars, [f"{ratio:.1f}×  {peer}" for ratio, peer in least.values()], padding=4)
    axes.axvline(1, color=GREY, linewidth=1, zorder=0)
    axes.margins(x=0.5)
    axes.set_xlabel("times as fast as the fastest peer, which each bar names")


def losses(axes: Axes, lines: list[str]) -> None:
    runs = defaultdict[str, dict[int, float]](dict)
    for row in csv.DictReader(lines):
        runs[row["run"]][int(row["step"])] = float(row["loss"])
    for name, curve in runs.items():
        steps, values = list(curve), list(curve.values())
        label = f"{name}: {values[-1]:.3f}"
        if name == "f32":
            axes.plot(steps, values, label=label, color="#bbbbbb", linewidth=5)
        else:
            axes.plot(steps, values, label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="held-out loss, nats for each byte")
    axes.legend(frameon=False)


def main() -> None:
    if len(sys.argv) < 4 or sys.argv[1] not in ("speed", "losses"):
        sys.exit(__doc__)
    kind, output, *inputs = sys.argv[1:]
    lines = [line for path in inputs for line in Path(path).read_text("utf-8").splitlines()]
    plt.rcParams["svg.fonttype"], plt.rcParams["svg.hashsalt"] = "none", "lowbit"
    figure, axes = plt.subplots(figsize=(8.5, 4), layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    (speed if kind == "speed" else losses)(axes, lines)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
