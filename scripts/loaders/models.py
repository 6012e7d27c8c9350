"""Tiny random models of transformers' architectures, and inputs for them."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

VOCABULARY = 512


@dataclass(frozen=True)
class Variant:
    """One of the ways in which each architecture is built."""

    head: int
    heads: int
    shared_heads: int
    inner: int
    dtype: Any
    stacked: bool = False

    def sizes(self) -> list[tuple[int, str]]:
        """Each size, under all the names that configs give it."""
        width = self.head * self.heads
        return [
            (width, "hidden_size n_embd d_model dim word_embed_proj_dim pooler_hidden_size"),
            (width, "embed_dim out_hidden_size output_hidden_size pooler_output_size"),
            (width, "projection_size conv_dim vision_output_dim projector_input_dim"),
            (4 * width, "ffn_hidden_size"),
            (self.inner, "intermediate_size ffn_dim hidden_dim d_ff intermediate_size_mlp"),
            (self.inner, "encoder_ffn_dim decoder_ffn_dim shared_intermediate_size"),
            (self.inner, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
            (self.inner, "moe_intermediate_size"),
            (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input"),
            (self.head, "head_dim d_kv global_head_dim"),
            (128, "kv_lora_rank q_lora_rank hidden_size_per_layer_input"),
            (self.heads, "num_attention_heads n_head n_heads num_heads num_kv_heads"),
            (self.heads, "encoder_attention_heads decoder_attention_heads"),
            (self.shared_heads, "num_key_value_heads"),
            (width // 32, "mamba_n_heads mamba_num_heads"),
            (2 * width, "mamba_d_ssm"),
            (2, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers depth"),
            (2, "encoder_layers decoder_layers"),
            (2, "num_experts_per_tok moe_k linear_num_key_heads linear_num_value_heads"),
            (4, "num_local_experts num_experts n_routed_experts moe_num_experts"),
            (1, "n_group topk_group first_k_dense_replace n_groups moe_layer_end_index"),
            (1, "pad_token_id bos_token_id eos_token_id decoder_start_token_id"),
            (1, "cls_token_id sep_token_id forced_eos_token_id"),
        ]


VARIANTS = {
    # Every matrix has several whole blocks of 128x128 each way.
    "whole": Variant(128, 2, 2, 384, torch.bfloat16),
    # Rows are whole blocks of 32, but not of 128, as in SmolLM2.
    "ragged": Variant(64, 3, 1, 320, torch.float32),
    # Matrices are whole blocks, but their heads are not. Experts are saved as they are in memory.
    "stacked": Variant(64, 4, 1, 256, torch.float16, stacked=True),
}
# Lists with an entry for each layer, which a config works out when they are left out.
DERIVED = "layer_types no_rope_layers moe_layers mlp_layer_types full_attn_idxs attention_layers"

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_d_state": 64, "mamba_chunk_size": 8}
LATENT = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 512}
# Where those sizes are not enough, and where a size must differ to bring in every kind of layer.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "beit": {"out_features": None, "out_indices": None},
    "convnext": {"hidden_sizes": [128, 256], "depths": [1, 1], "num_stages": 2},
    "deepseek_v2": {**LATENT, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "deepseek_v3": {**LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": {"head_dim": 128},
    "falcon_h1": {**MAMBA, "mamba_d_head": 64},
    "gemma4_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4": {
        "vision_config": {
            "model_type": "gemma4_vision",
            "num_hidden_layers": 1,
            "position_embedding_size": 16,
        }
    },
    "hunyuan_v1_dense": {"head_dim": 64},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "ministral": {"head_dim": 64},
    "nemotron": {"head_dim": 128, "num_key_value_heads": 1},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "gemma3": {"mm_tokens_per_image": 49},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**MAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"time_step_rank": 16},
    "falcon_mamba": {"time_step_rank": 16},
    "mamba2": {"hidden_size": 256, "num_heads": 8, "head_dim": 64, "chunk_size": 8},
    "nemotron_h": {"chunk_size": 8},
    "qwen3_next": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1]},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
    "t5": {"decoder_start_token_id": 1},
    "swin": {"embed_dim": 128, "depths": [1, 1], "num_heads": [2, 2], "num_layers": 2},
    "whisper": {"max_source_positions": 16, "begin_suppress_tokens": None},
}
# The first of these that has an architecture gives its class.
TASKS = """SPEECH_SEQ_2_SEQ IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC
    IMAGE_CLASSIFICATION"""
# These are built with no head, which is how vLLM takes them.
BARE = ["clip", "siglip", "modernbert", "xlm-roberta", "distilbert", "electra"]


def shrunk(config: Any, variant: Variant) -> dict[str, Any]:
    """The members of a config and of those within it, at tiny sizes."""
    members: dict[str, Any] = config.to_dict()
    for size, names in variant.sizes():
        members |= {name: size for name in names.split() if type(members.get(name)) is int}
    for name in [
        *DERIVED.split(),
        "per_layer_config",
        "stage_names",
        "out_features",
        "out_indices",
    ]:
        members.pop(name, None)
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            members[name] = shrunk(getattr(config, name), variant)
    if config.model_type == "lfm2":
        members |= dict.fromkeys(["conv_dim", "block_dim"], members["hidden_size"])
    elif config.model_type in ("qwen2_vl_text", "qwen2_5_vl_text"):
        members["rope_parameters"]["mrope_section"] = [variant.head // it for it in (4, 8, 8)]
    elif config.model_type in ("mamba", "falcon_mamba"):
        members["intermediate_size"] = 2 * members["hidden_size"]
    return members | SPECIAL.get(config.model_type, {})


def class_of(model_type: str) -> Any:
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS.split()]
    if model_type in BARE:
        tables.clear()
    tables.append(modeling_auto.MODEL_MAPPING_NAMES)
    name = next(table[model_type] for table in tables if model_type in table)
    return getattr(transformers, name if isinstance(name, str) else name[0])


@torch.no_grad()  # type: ignore[untyped-decorator]
def build(model_type: str, variant: Variant, folder: Path) -> None:
    kind = transformers.CONFIG_MAPPING[model_type]
    torch.manual_seed(1)
    model = class_of(model_type)(kind.from_dict(shrunk(kind(), variant)))
    for weight in model.parameters():
        if weight.ndim in (2, 3) and min(weight.shape[-2:]) >= 16:
            # Matrices differ in size, so that a scale which goes to the wrong one shows.
            weight.normal_(std=0.02 * 3 ** float(torch.rand(())))
    stacked = variant.stacked and any("experts.down_proj" in name for name in model.state_dict())
    model.to(variant.dtype).save_pretrained(folder, save_original_format=not stacked)
    # Published checkpoints have one more level in a tower's names, and vLLM needs it.
    tower = re.compile(r"^vision_tower\.(?=embeddings|encoder|\w+_layer?norm|pre_layrnorm|head)")
    file = folder / "model.safetensors"
    tensors = {tower.sub(r"\g<0>vision_model.", k): v.clone() for k, v in load_file(file).items()}
    if model_type == "qwen3_vl_moe" and not stacked:
        # They also have these experts transposed.
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors, file, {"format": "pt"})


def inputs(model: Any) -> dict[str, Any]:
    """The same seeded input for every copy of a model. Language models get text alone."""
    torch.manual_seed(2)
    config, takes = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(2, VOCABULARY, (2, 12))
    given = {"input_ids": tokens} if "input_ids" in takes else {}
    if config.is_encoder_decoder:
        given["decoder_input_ids"] = tokens
    if model.main_input_name == "input_features":
        given["input_features"] = torch.randn(2, 80, 32).to(model.dtype)
    elif model.main_input_name == "input_values":
        given["input_values"] = torch.randn(2, 4000).to(model.dtype)
    elif "pixel_values" in takes and not model.can_generate():
        given["pixel_values"] = torch.randn(2, 3, 224, 224).to(model.dtype)
    return given
