"""Checks that lowbit reads each layout as its producer's own library does, bit for bit.

Usage: check_checkpoints.py LOWBIT [FAMILY...]. Every family needs torch and transformers, and
imports its own library: compressed-tensors, nvidia-modelopt, comfy-kitchen, vllm, amd-quark
(with ninja on the path), mlx-lm or gguf. LOWBIT_DEVICE is honoured.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

LOWBIT, *WANTED = sys.argv[1:]
Checks = Iterator[tuple[str, bool]]


def dequantize(path: Path, dtype: str) -> Path:
    output = path.with_name(f"{path.name}-plain")
    command = [LOWBIT, "dequantize", str(path), str(output), "--dtype", dtype, "--force"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return output


def decoded(path: Path, dtype: str = "f32") -> Any:
    output = dequantize(path, dtype)
    return load_file(output / "model.safetensors" if output.is_dir() else output)


def refused(path: Path, cause: str) -> bool:
    result = subprocess.run([LOWBIT, "inspect", str(path)], capture_output=True, text=True)
    return result.returncode != 0 and cause in result.stderr


def same(ours: Any, theirs: Any) -> bool:
    """Whether two tensors have the same shape, type and bits."""
    alike = ours.shape == theirs.shape and ours.dtype == theirs.dtype
    bits = [tensor.detach().contiguous().view(torch.uint8) for tensor in (ours, theirs)]
    return bool(alike and torch.equal(*bits))


def all_same(ours: Any, theirs: dict[str, Any]) -> bool:
    return bool(theirs) and all(same(ours[name], tensor) for name, tensor in theirs.items())


def save_model(path: Path, quantization: object, tensors: Any) -> Path:
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    save_file(tensors, path / "model.safetensors")
    return path


def random_weight(rows: int = 200, columns: int = 576) -> Any:
    return torch.randn(rows, columns, dtype=torch.bfloat16) * 0.02


def tiny_llama() -> Any:
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def compressed_tensors(folder: Path) -> Checks:
    from producers import SCHEMES, compress, decompressed

    path = folder / "file"
    for scheme in SCHEMES:
        module = compress(random_weight(), scheme)
        save_file({f"a.{name}": value for name, value in module.state_dict().items()}, path)
        yield scheme, same(decoded(path, "bf16")["a.weight"], decompressed(module))


def modelopt(folder: Path) -> Checks:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    path, weight = folder / "file", random_weight()
    codes, scale = FP8QTensor.quantize(weight.float())
    save_file({"a.weight": codes._quantized_data, "a.weight_scale": scale}, path)
    yield "FP8", same(decoded(path)["a.weight"], codes.dequantize(scale=scale))
    codes, scale, whole = NVFP4QTensor.quantize(weight, 16)
    parts = {"a.weight": codes._quantized_data, "a.weight_scale": scale, "a.weight_scale_2": whole}
    save_file(parts, path)
    expected = codes.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
    # Its table of codes has no negative zero.
    yield "NVFP4", torch.equal(decoded(path, "bf16")["a.weight"], expected)

    path, tokens = folder / "blocks", torch.randint(0, 64, (2, 16))
    recipe = mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG
    model = mtq.quantize(tiny_llama(), recipe, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=path)
    stored, expected = load_file(path / "model.safetensors"), {}
    for name, codes in stored.items():
        if (scale := stored.get(f"{name}_scale")) is not None:
            tensor = FP8QTensor(codes.shape, torch.float32, codes)
            grid = scale[:, 0, :, 0]
            expected[name] = tensor.dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
    yield "an export in block FP8", all_same(decoded(path), expected)

    # Calibrating these takes a GPU, so only the config is ModelOpt's.
    for algorithm in "NVFP4_AWQ", "NVFP4_SVD":
        layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": algorithm}}
        mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        config = convert_hf_quant_config_format({"quantization": mixed})
        path = save_model(folder / algorithm, config, parts)
        yield f"{algorithm} in MIXED_PRECISION is refused", refused(path, "pre_quant_scale")


def comfyui(folder: Path) -> Checks:
    from comfy_kitchen import tensor as kitchen

    path = folder / "file"
    layouts = {
        "nvfp4": kitchen.TensorCoreNVFP4Layout,
        "mxfp8": kitchen.TensorCoreMXFP8Layout,
        "float8_e4m3fn": kitchen.TensorCoreFP8Layout,
    }
    for name, layout in layouts.items():
        # Whole tiles, padded scales, and padded codes in several pieces.
        for shape in (256, 512), (160, 96), (2100, 1000):
            codes, parameters = layout.quantize(random_weight(*shape).float())
            expected = layout.dequantize(codes, parameters)
            parts = layout.state_dict_tensors(codes, parameters)
            tensors = {f"a.weight{ending}": part.contiguous() for ending, part in parts.items()}
            mark = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
            save_file(tensors | {"a.comfy_quant": mark}, path)
            by_tensor = same(decoded(path)["a.weight"], expected)
            listing = json.dumps({"layers": {"a": {"format": name}}})
            save_file(tensors, path, {"_quantization_metadata": listing})
            by_metadata = same(decoded(path)["a.weight"], expected)
            yield f"{name} of {shape}, marked in both ways", by_tensor and by_metadata
    mark = torch.empty(0, dtype=torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.scale_weight": parameters.scale, "scaled_fp8": mark}, path)
    yield "scaled_fp8", same(decoded(path)["a.weight"], expected)


def deepseek(folder: Path) -> Checks:
    """DeepSeek has no library, so this takes the decoder that transformers loads V4 with."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def exponents(*shape: int) -> Any:
        return torch.randint(110, 130, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    dense = (torch.randn(256, 384) * 50).to(torch.float8_e4m3fn)
    expert = torch.randint(-128, 128, (200, 288), dtype=torch.int8)
    for name, side, codes, scales in [
        ("FP8 with E8M0 scales", 128, dense, exponents(2, 3)),
        ("FP8 with f32 scales", 128, dense, torch.rand(2, 3)),
        ("FP8 in blocks of 32x32", 32, dense, exponents(8, 12)),
        ("FP4 experts", 128, expert, exponents(200, 18)),
    ]:
        config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [side, side]}
        path = save_model(folder / name, config, {"a.weight": codes, "a.scale": scales})
        expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        yield name, same(decoded(path)["a.weight"], expected)


def mxfp8(folder: Path) -> Checks:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from vllm.model_executor.layers.quantization.utils import mxfp8_utils

    codes, scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(random_weight())
    tensors = {"a.weight": codes, "a.weight_scale_inv": scales}
    ours = decoded(save_model(folder / "model", {"quant_method": "mxfp8"}, tensors), "bf16")
    yield "vLLM", same(ours["a.weight"], mxfp8_utils.dequant_mxfp8_to_bf16(codes, scales))
    yield "transformers", same(ours["a.weight"], Fp8Dequantize(None)._dequantize_one(codes, scales))


def quark(folder: Path) -> Checks:
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    def export(scheme: str) -> Any:
        quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme))
        batches = torch.utils.data.DataLoader(torch.randint(0, 64, (2, 16)))
        model = quantizer.freeze(quantizer.quantize_model(tiny_llama(), batches))
        export_safetensors(model, folder / scheme)
        return model

    for scheme in "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "nvfp4", "fp8", "ptpc_fp8":
        # Exporting leaves packed layers, whose quantizers decode them.
        expected = {
            f"{name}.weight": layer.weight_quantizer(layer.weight).float()
            for name, layer in export(scheme).named_modules()
            if getattr(layer, "weight_quantizer", None) is not None
        }
        yield f"an export in {scheme}", all_same(decoded(folder / scheme), expected)
    export("int8")
    yield "an export in int8 is refused", refused(folder / "int8", "int8")


def mlx(folder: Path) -> Checks:
    import mlx.core as mx
    from mlx_lm import utils
    from mlx_lm.models import qwen3_moe

    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        head_dim=32,
        num_experts=3,
        num_experts_per_tok=2,
    ).to_dict() | {"rope_theta": 1e4, "num_experts": 3}

    def export(name: str, mode: str, override: object, global_scale: bool = False) -> Any:
        def choose(path: str, _: object) -> object:
            return override if path.endswith("o_proj") else True

        model = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(config))
        model, settings = utils.quantize_model(
            model, config, None, None, mode, global_scale, choose
        )
        utils.save_model(folder / name, model)
        utils.save_config(settings, folder / name / "config.json")
        return model

    def decode(layer: Any) -> Any:
        def matrix(codes: Any, scales: Any, amax: Any = None) -> Any:
            return mx.dequantize(
                codes, scales, mode=layer.mode, global_scale=amax, dtype=mx.float32
            )

        if layer.get("global_scale") is None:
            return torch.from_numpy(np.array(matrix(layer.weight, layer.scales)))
        experts = map(matrix, layer.weight, layer.scales, layer.global_scale)
        return torch.from_numpy(np.array(mx.stack(list(experts))))

    wide = {"mode": "mxfp8", "bits": 8, "group_size": 32}
    for mode, global_scale in ("mxfp4", False), ("mxfp8", False), ("nvfp4", False), ("nvfp4", True):
        name = f"{mode} with an MXFP8 layer" + " and an amax for each expert" * global_scale
        layers = export(name, mode, wide, global_scale).named_modules()
        expected = {f"{path}.weight": decode(layer) for path, layer in layers if "scales" in layer}
        yield name, all_same(decoded(folder / name), expected)
        loaded = utils.load_model(folder / f"{name}-plain")[0].named_modules()
        yield "  mlx-lm loads the plain copy", not any("scales" in layer for _, layer in loaded)
    export("affine", "mxfp4", {"mode": "affine", "bits": 8, "group_size": 64})
    yield "an affine layer is refused", refused(folder / "affine", "affine mode")


def gpt_oss(folder: Path) -> Checks:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # With these sizes gate_up_proj is square, then down_proj is, and then neither.
    for width in 32, 64, 96:
        config = transformers.GptOssConfig(
            vocab_size=64,
            hidden_size=64,
            intermediate_size=width,
            num_hidden_layers=2,
            num_local_experts=4,
            num_attention_heads=2,
            num_key_value_heads=1,
        )
        path, expected = folder / str(width), {}
        transformers.GptOssForCausalLM(config).to(torch.bfloat16).save_pretrained(path)
        tensors = load_file(path / "model.safetensors")
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(0, 256, (*shape, 16)).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(115, 125, shape).byte()
            expected[name] = convert_moe_packed_tensors(blocks, scales)
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        config.quantization_config = {"quant_method": "mxfp4"}
        config.save_pretrained(path)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            dequantize(path, "bf16"), dtype=torch.bfloat16, output_loading_info=True
        )
        right = all_same(model.state_dict(), expected) and not any(report.values())
        yield f"transformers loads the plain copy, with experts of 64 by {width}", right


def ggml(folder: Path) -> Checks:
    import gguf

    types, random = gguf.GGMLQuantizationType, np.random.default_rng(1)
    values = random.normal(size=(2, 1000, 576)).astype(np.float32)
    tensors = {
        types.MXFP4: gguf.quantize(values, types.MXFP4),
        types.NVFP4: random.integers(0, 128, size=(30, 36 * 9), dtype=np.uint8),
        types.Q8_0: gguf.quantize(values, types.Q8_0),
    }
    for most, name in (0, "m.gguf"), (1, "m-00002-of-00003.gguf"):
        writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=most)
        for kind, data in tensors.items():
            writer.add_tensor(f"{kind.name}.weight", data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        ours = decoded(folder / name)
        for kind, data in tensors.items():
            # Its table of FP4 codes has no negative zero.
            equal = np.array_equal(ours[f"{kind.name}.weight"].numpy(), gguf.dequantize(data, kind))
            yield f"{kind.name} through {name}", equal
    (folder / "m-00003-of-00003.gguf").unlink()
    yield "a missing part is named", refused(folder / name, "m-00003-of-00003.gguf")


FAMILIES: dict[str, Callable[[Path], Checks]] = {
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "comfyui": comfyui,
    "deepseek": deepseek,
    "mxfp8": mxfp8,
    "quark": quark,
    "mlx": mlx,
    "gpt-oss": gpt_oss,
    "gguf": ggml,
}


def main() -> None:
    failed = False
    for family in WANTED or FAMILIES:
        torch.manual_seed(1)
        with tempfile.TemporaryDirectory() as folder:
            for name, passed in FAMILIES[family](Path(folder)):
                print("ok    " if passed else "FAILED", f"{family}: {name}", flush=True)
                failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
