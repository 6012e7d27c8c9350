"""The manual's table of what runs where."""

from typing import Any

SCHEMES = ["fp8-tensor", "fp8-row", "fp8-group", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
LOADERS = {"transformers": "T", "vllm": "V"}


def render(results: list[dict[str, Any]]) -> str:
    """Architectures with the same results share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for result in results:
        if result["variant"] == "whole":
            marks = [[LOADERS[it] for it in LOADERS if s in result[it]] for s in SCHEMES]
            cells = tuple(" ".join(cell) or "–" for cell in marks)
            rows.setdefault(cells, []).append(f"`{result['name']}`")
    lines = [["Architectures", *SCHEMES], ["---"] * (1 + len(SCHEMES))]
    for cells, names in sorted(rows.items(), key=lambda row: (-len("".join(row[0])), row[0])):
        lines.append([", ".join(sorted(names)), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
