"""Checks the logits of the `generate` example against transformers, step by step.

Usage: check_generate.py GENERATE MODEL, where MODEL is the folder of a Llama-family model. Small
random models of the other kinds borrow its tokenizer. It needs torch and transformers.
LOWBIT_DEVICE is honoured.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

GENERATE, MODEL = sys.argv[1:]
# Relative to the largest logit: f32 sums in another order.
TOLERANCE = 1e-4
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
KINDS: list[tuple[str, dict[str, object]]] = [
    ("llama", {"rope_parameters": LLAMA3, "head_dim": 32}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    ("mistral", {}),
    ("qwen2", {}),
]


def matches(name: str, model: Path, scratch: Path) -> bool:
    saved = scratch / "logits.json"
    options = ["--model", model, "--scheme", "none", "--tokens", "12", "--logits", saved]
    subprocess.run([GENERATE, *map(str, options)], check=True, capture_output=True)
    ours = json.loads(saved.read_text())
    logits, tokens = torch.tensor(ours["logits"]), torch.tensor([ours["tokens"][:-1]])
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(tokens).logits
    error = float((logits - theirs[0, -len(logits) :]).abs().max() / logits.abs().max())
    print(f"{name}: {len(logits)} steps differ by at most {error:.1e} of the largest logit")
    return error < TOLERANCE


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    torch.manual_seed(0)
    vocabulary = AutoConfig.from_pretrained(MODEL).vocab_size
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        results = [matches(MODEL, Path(MODEL), scratch)]
        for index, (kind, extra) in enumerate(KINDS):
            config = AutoConfig.for_model(kind, vocab_size=vocabulary, **SMALL, **extra)
            model, folder = AutoModelForCausalLM.from_config(config), scratch / str(index)
            # Biases start at zero, where a missing one would not show.
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
            model.save_pretrained(folder)
            shutil.copy(Path(MODEL, "tokenizer.json"), folder)
            results.append(matches(f"a random {kind}", folder, scratch))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
