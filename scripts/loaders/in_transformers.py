"""Loading a converted model in transformers, beside its dequantized copy."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import finegrained_fp8

from .models import inputs

# The loader rounds scales, and their products with codes, to the model's type.
WEIGHT_ROUNDING = 2**-6
OUTPUT_ROUNDING = 0.04
# What FP8 activations add to that.
ACTIVATION_ROUNDING = 0.2


def open_folder(folder: Path, **options: object) -> Any:
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, **options)


def load(folder: Path, **options: object) -> Any:
    model, found = open_folder(folder, output_loading_info=True, **options)
    lost = [*found["missing_keys"], *found["unexpected_keys"]]
    assert not lost, f"it drops or initialises {sorted(lost)[0]}"
    return model.eval()


@torch.no_grad()  # type: ignore[untyped-decorator]
def output(model: Any) -> Any:
    given = inputs(model)
    # Users call these first, and they reach an encoder without calling the whole model.
    if model.config.is_encoder_decoder:
        model.generate(given[model.main_input_name], max_new_tokens=1)
    elif hasattr(model, "get_text_features"):
        model.get_text_features(given["input_ids"])
    return model(**given)[0].float()


def distance(actual: Any, expected: Any) -> float:
    return float((actual.float() - expected.float()).norm() / (expected.float().norm() + 1e-30))


def check_replaced_layers(model: Any, config: dict[str, Any], expected: set[str]) -> None:
    """With no GPU, DeepSeek's layout is decoded on load. With one, these layers are replaced."""
    with torch.device("meta"):
        empty = type(model)(model.config)
    settings = transformers.FineGrainedFP8Config.from_dict(config)
    finegrained_fp8.replace_with_fp8_linear(empty, settings.modules_to_not_convert, settings, True)
    replaced = {name for name, it in empty.named_parameters() if it.dtype == torch.float8_e4m3fn}
    assert replaced == expected, f"on a GPU it would misread {sorted(replaced ^ expected)[0]}"


def check_copy(original: dict[str, Any], copy: Any) -> set[str]:
    """Asserts that a dequantized copy is near the original. Gives the weights that have changed."""
    weights = copy.state_dict()
    moved = {name: distance(weights[name], it.to(weights[name])) for name, it in original.items()}
    assert max(moved.values()) < 0.2, (
        f"{max(moved, key=moved.__getitem__)} is far from the original"
    )
    return {name for name in moved if moved[name] > 0}


def check(original: dict[str, Any], converted: Path, dequantized: Path) -> None:
    """Asserts that a model has its dequantized copy's weights, and gives its output."""
    config = json.loads((converted / "config.json").read_text())["quantization_config"]
    model = load(converted)
    copy = load(dequantized, dtype=model.dtype)
    # A mix of schemes is decoded only in the first call.
    actual, expected = output(model), output(copy)
    weights = model.state_dict()
    for name, weight in copy.state_dict().items():
        # Llama 4's experts are held stacked only when they are not quantized.
        if name in weights or weight.ndim < 3:
            assert distance(weights[name], weight) <= WEIGHT_ROUNDING, f"{name} differs"
    rounded = "input_activations" in json.dumps(config)
    # Rounding can send a token to another expert, so the typical token is what counts.
    typical = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
    assert typical <= OUTPUT_ROUNDING + rounded * ACTIVATION_ROUNDING, (
        f"outputs are {typical} apart"
    )

    # The copy must itself be near the original, or both could be wrong alike.
    changed = check_copy(original, copy)
    if config["quant_method"] == "fp8":
        check_replaced_layers(copy, config, changed)
