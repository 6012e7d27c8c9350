"""Checks checkpoints against their producers' libraries, in both directions.

Usage: check_checkpoints.py LOWBIT MODEL, where MODEL is the folder of a Llama-family model. It
needs torch, transformers, accelerate, compressed-tensors, nvidia-modelopt and gguf.
LOWBIT_DEVICE is honoured.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from producers import SCHEMES, compress, decompressed
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LOWBIT, MODEL = sys.argv[1:]
PROMPT = "The capital of France is"
# transformers rounds scales and products to bf16.
ROUNDING = 2**-7
Checks = Iterator[tuple[str, bool]]


def lowbit(*arguments: object) -> None:
    command = [LOWBIT, *map(str, arguments), "--force"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def decoded(path: Path, dtype: str) -> Any:
    output = path.with_name("plain" if path.is_dir() else "plain.safetensors")
    lowbit("dequantize", path, output, "--dtype", dtype)
    files = output.glob("*.safetensors") if path.is_dir() else [output]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def reading(folder: Path) -> Checks:
    path = folder / "theirs"
    for scheme in SCHEMES:
        module = compress(torch.randn(200, 576, dtype=torch.bfloat16) * 0.02, scheme)
        save_file({f"a.{name}": value for name, value in module.state_dict().items()}, path)
        same = torch.equal(decoded(path, "bf16")["a.weight"], decompressed(module))
        yield f"compressed-tensors' {scheme}", same

    weight = torch.randn(200, 576, dtype=torch.bfloat16) * 0.02
    codes, scale = FP8QTensor.quantize(weight.float())
    save_file({"a.weight": codes._quantized_data, "a.weight_scale": scale}, path)
    same = torch.equal(decoded(path, "f32")["a.weight"], codes.dequantize(scale=scale))
    yield "ModelOpt's FP8", same
    codes, scale, whole = NVFP4QTensor.quantize(weight, 16)
    parts = {"a.weight": codes._quantized_data, "a.weight_scale": scale, "a.weight_scale_2": whole}
    save_file(parts, path)
    expected = codes.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
    yield "ModelOpt's NVFP4", torch.equal(decoded(path, "bf16")["a.weight"], expected)

    blocks = torch.randint(0, 256, (3, 40, 90, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 40, 90), dtype=torch.uint8)
    save_file({"up_blocks": blocks, "up_scales": scales}, path)
    expected = convert_moe_packed_tensors(blocks, scales).transpose(1, 2)
    yield "gpt-oss's MXFP4", torch.equal(decoded(path, "bf16")["up"], expected)

    types, random = gguf.GGMLQuantizationType, np.random.default_rng(1)
    mxfp4 = gguf.quantize(random.normal(size=(2, 30, 576)).astype(np.float32), types.MXFP4)
    nvfp4 = random.integers(0, 128, size=(30, 36 * 9), dtype=np.uint8)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("mx.weight", mxfp4, raw_dtype=types.MXFP4)
    writer.add_tensor("nv.weight", nvfp4, raw_dtype=types.NVFP4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ours = decoded(path, "f32")
    for name, data, kind in [("mx", mxfp4, types.MXFP4), ("nv", nvfp4, types.NVFP4)]:
        same = np.array_equal(ours[f"{name}.weight"].numpy(), gguf.dequantize(data, kind))
        yield f"GGUF's {kind.name}", same


def difference(model: Any, path: Path) -> float:
    """How far a loaded model's weights are from those that lowbit decodes."""
    theirs, ours = model.state_dict(), decoded(path, "f32")
    return max(float((theirs[name] - w).abs().max() / w.abs().max()) for name, w in ours.items())


def writing(folder: Path) -> Checks:
    tokenizer, path = AutoTokenizer.from_pretrained(MODEL), folder / "ours"
    for scheme in SCHEMES:
        lowbit("quantize", MODEL, path, "--scheme", scheme)
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        prompt = tokenizer(PROMPT, return_tensors="pt")
        text = tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
        yield f"transformers on {scheme}: {text!r}", difference(model, path) <= ROUNDING

    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "whole", max_shard_size="1MB")
    lowbit("quantize", folder / "whole", path, "--scheme", "fp8-block", "--layout", "deepseek")
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    yield "transformers on DeepSeek's layout, in shards", difference(model, path) <= ROUNDING

    lowbit("quantize", folder / "whole", path, "--scheme", "fp8-row", "--element", "e5m2")
    refused = False
    try:
        AutoModelForCausalLM.from_pretrained(path)
    except RuntimeError:
        refused = True
    yield "transformers refuses lowbit's own layout", refused


def main() -> None:
    torch.manual_seed(1)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for checks in reading(Path(folder)), writing(Path(folder)):
            for name, passed in checks:
                print("ok    " if passed else "FAILED", name, flush=True)
                failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
