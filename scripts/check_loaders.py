"""Converts tiny random models of many architectures, and loads each in transformers and in vLLM.

Usage: check_loaders.py LOWBIT [ARCHITECTURE...] [--variant NAME] [--shard I/N] [--save FILE]
       check_loaders.py LOWBIT --table FILE...

Each model is converted in every scheme by default. Where that gives lowbit's layout, the loaders
must fail loudly, and it is converted again for each loader alone. Wherever lowbit says that a model
runs, its weights there must be the dequantized copy's, and in transformers so must its output.
`--table` prints the manual's table from saved results. It needs vllm, transformers and accelerate,
and no GPU. Set TRACEBACKS=1 to see where a loader raised.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import loguru
import torch
import transformers
from loaders import in_transformers, in_vllm, models, table
from loaders.table import LOADERS, SCHEMES

KNOWN = Path(__file__).parent.parent / "crates/lowbit-checkpoint/src/architecture/table.rs"
# These must run in both loaders by default. Llama's other scheme is not in vLLM.
REQUIRED = {name: ["fp8-row"] for name in ["qwen3_moe", "mixtral", "bert", "whisper", "gemma3"]}
REQUIRED |= {"llama": [it for it in SCHEMES if it != "fp8-group"], "gpt_oss": ["mxfp4"]}
MIXED = "--scheme mxfp4 --scheme .1.=fp8-row"
# Other options, of which lowbit may refuse any.
OPTIONS = [
    "--scheme fp8-row --activations",
    "--scheme fp8-tensor --activations",
    "--scheme fp8-block --activations",
    "--scheme mxfp8 --activations",
    "--scheme mxfp6 --activations",
    "--scheme mxfp4 --activations",
    "--scheme fp8-block --layout deepseek",
    "--scheme fp8-block --layout deepseek --exclude .experts.",
    "--scheme fp8-row --for transformers",
    MIXED,
    "--scheme fp8-row --scheme .experts.=mxfp4",
    "--scheme nvfp4 --scheme .experts.=fp8-row",
    "--scheme fp8-row --exclude .0.",
    "--scheme fp8-row --exclude .experts.",
    "--scheme nvfp4 --exclude .experts.",
    "--scheme fp8-row --exclude k_proj --for transformers",
    "--scheme fp8-row --include lm_head --for transformers",
]


def describe(error: Exception) -> str:
    if os.environ.get("TRACEBACKS"):
        traceback.print_exception(error, limit=-8)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def failure_of(check: Callable[[], object]) -> str | None:
    try:
        # The loaders draw progress bars.
        with contextlib.redirect_stderr(io.StringIO()):
            check()
    except Exception as error:
        return describe(error)
    return None


class Trial:
    """One model, and its conversions."""

    def __init__(self, lowbit: str, name: str, variant: str, folder: Path) -> None:
        self.lowbit, self.name, self.variant = lowbit, name, variant
        self.original, self.converted, self.copy = (folder / it for it in ["in", "out", "copy"])
        models.build(name, models.VARIANTS[variant], self.original)
        self.why_not_in_vllm = failure_of(lambda: in_vllm.load(self.original))
        self.weights = in_transformers.load(self.original).state_dict()
        # For each loader, the schemes that ran there.
        self.runs: dict[str, list[str]] = {loader: [] for loader in LOADERS}
        self.conversions = 0

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [self.lowbit, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    def convert(self, options: str) -> dict[str, Any] | None:
        """The report, or nothing if lowbit refuses."""
        for folder in self.converted, self.copy:
            shutil.rmtree(folder, ignore_errors=True)
        done = self.run("quantize", self.original, self.converted, "--json", *options.split())
        if done.returncode:
            assert re.search("This works|matches |no matrix", done.stderr), done.stderr
            return None
        self.run("dequantize", self.converted, self.copy).check_returncode()
        self.conversions += 1
        report: dict[str, Any] = json.loads(done.stdout)
        return report

    def faults_of(self, report: dict[str, Any]) -> Iterator[str]:
        folders = self.converted, self.copy
        opened = functools.partial(in_transformers.open_folder, self.converted)
        if "transformers" not in report["runs_in"] and not failure_of(opened):
            yield "transformers opens a model that is not for it"
        if report["layout"] == "lowbit":
            if not failure_of(lambda: in_vllm.load(self.converted)):
                yield "vllm takes lowbit's layout"
            copy = functools.partial(in_transformers.load, self.copy)
            if why := failure_of(lambda: in_transformers.check_copy(self.weights, copy())):
                yield f"the dequantized copy: {why}"
        checks = {
            "transformers": lambda: in_transformers.check(self.weights, *folders),
            "vllm": lambda: in_vllm.check(*folders),
        }
        for loader in report["runs_in"][:-1]:
            # vLLM lacks some names that transformers can save a model under.
            if loader == "vllm" and self.why_not_in_vllm and self.variant == "stacked":
                continue
            if why := failure_of(checks[loader]):
                yield f"{loader}: {why}"

    def faults(self) -> Iterator[str]:
        for scheme in SCHEMES:
            for options in "", "--for transformers", "--for vllm":
                report = self.convert(f"--scheme {scheme} {options}")
                if not report:
                    assert options, f"{scheme} is refused by default"
                    continue
                yield from (f"{scheme} {options}: {it}" for it in self.faults_of(report))
                for loader in report["runs_in"][:-1]:
                    self.runs[loader].append(scheme)
                if report["layout"] != "lowbit" and not options:
                    break
        required = REQUIRED.get(self.name, []) if self.variant == "whole" else []
        for loader in LOADERS:
            yield from (
                f"{it} is not for {loader}" for it in required if it not in self.runs[loader]
            )
        for options in OPTIONS if self.variant == "whole" else [MIXED]:
            if (report := self.convert(options)) and report["layout"] != "lowbit":
                yield from (f"{options}: {it}" for it in self.faults_of(report))
        if not self.why_not_in_vllm and "not know this" in str(self.convert("--scheme fp8-row")):
            yield "vllm loads this architecture, and lowbit says that it does not"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("lowbit")
    parser.add_argument("architectures", nargs="*")
    parser.add_argument("--variant", action="append", choices=models.VARIANTS)
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--table", nargs="+", type=Path)
    given = parser.parse_args()
    if given.table:
        return print(
            table.render([it for file in given.table for it in json.loads(file.read_text())])
        )

    warnings.simplefilter("ignore")
    loguru.logger.remove()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    names = (
        given.architectures
        or " ".join(re.findall(r'types:\s*"(.*?)"', KNOWN.read_text(), re.S)).split()
    )
    shard, shards = map(int, given.shard.split("/"))
    results, failed = [], 0
    for name in names[shard - 1 :: shards]:
        for variant in given.variant or models.VARIANTS:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    trial = Trial(given.lowbit, name, variant, Path(folder))
                    faults = list(trial.faults())
                except Exception as error:
                    print("FAILED", name, variant, describe(error), flush=True)
                    failed += 1
                    continue
            print(
                "FAILED" if faults else "ok    ",
                name,
                variant,
                f"({trial.conversions} conversions)",
            )
            print("".join(f"    {fault}\n" for fault in faults), end="", flush=True)
            failed += bool(faults)
            results.append({"name": name, "variant": variant, **trial.runs})
    if given.save:
        given.save.write_text(json.dumps(results))
    sys.exit(f"{failed} models failed" if failed else 0)


if __name__ == "__main__":
    main()
