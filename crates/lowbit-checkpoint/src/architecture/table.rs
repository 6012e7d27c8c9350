//! All that lowbit knows of architectures. `scripts/check_loaders.py` checks each row in the loaders.

use super::{Architecture, Fault, Layers, Spelling, Stack, packed, spans_rows};
use crate::Loader::{Transformers, Vllm};
use lowbit::Block;

/// Tables that are looked up, besides those with "embed" or "embd" in their names.
pub(super) const EMBEDDINGS: &[&str] = &["wte", "wpe", "shared", "relative_position_bias_table"];
/// Modules that make up an output head. A tied head is in no file.
#[rustfmt::skip]
pub(super) const HEADS: &[&str] = &[
    "lm_head", "embed_out", "proj_out", "cls", "predictions", "classifier", "pre_classifier",
    "score", "qa_outputs", "pooler", "head", "vocab_transform", "vocab_projector",
    "generator_predictions", "generator_lm_head", "discriminator_predictions", "text_projection",
    "visual_projection",
];
/// Routers, and the small matrices that gate a block or set a state-space model's step.
#[rustfmt::skip]
pub(super) const GATES: &[&str] = &[
    "gate", "router", "ffn_gate_inp", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba",
    "x_proj", "dt_proj",
];
/// Models beside the language model, and the projectors from them into it.
#[rustfmt::skip]
pub(super) const TOWERS: &[&str] = &[
    "vision_tower", "vision_model", "visual", "audio_tower", "multi_modal_projector", "connector",
    "embed_vision", "embed_audio", "mtp",
];
/// The names of linear layers in architectures that have no row.
pub(super) const OTHER_LINEAR: &str = "wq wk wv wo qkv to_q to_k to_v linear1 linear2 W_pack";
/// Layers that a file holds already joined.
#[rustfmt::skip]
pub(super) const HOLDS_QKV: &[&str] = &[
    "qkv_proj", "query_key_value", "c_attn", "Wqkv", "in_proj_qkv", "in_proj_qkvz",
];
pub(super) const HOLDS_GATE_AND_UP: &[&str] = &["gate_up_proj", "input_linear", "Wi"];
/// The endings of tensors that hold a matrix for each expert.
pub(super) const STACKS: [(&str, Stack); 7] = [
    ("experts.gate_up_proj", Stack::GateUp),
    ("experts.down_proj", Stack::Down),
    ("experts.up_proj", Stack::Other),
    ("experts.gate_proj", Stack::Other),
    ("block_sparse_moe.input_linear.weight", Stack::Other),
    ("block_sparse_moe.output_linear.weight", Stack::Other),
    ("_exps.weight", Stack::Other),
];

const ATTENTION: &str = "q_proj+k_proj+v_proj o_proj out_proj dense qkv_proj query_key_value";
const CROSS_ATTENTION: &str = "q_proj k_proj+v_proj out_proj";
const GATED: &str = "gate_proj+up_proj down_proj";

/// Llama and its many descendants. A model has only some of these.
const LLAMA: &[Layers] = &[
    ("layers.#.self_attn", ATTENTION),
    ("layers.#.self_attn", "q_a_proj+kv_a_proj_with_mqa q_b_proj kv_b_proj"),
    ("layers.#.attention", "query_key_value dense"),
    ("layers.#.linear_attn", "in_proj_qkvz in_proj_qkv+in_proj_z out_proj"),
    ("layers.#.mamba", "in_proj out_proj"),
    ("layers.#.conv", "in_proj out_proj"),
    ("layers.#.mlp", GATED),
    ("layers.#.mlp", "gate_up_proj fc1 fc2 c_fc c_proj dense_h_to_4h dense_4h_to_h"),
    ("layers.#.mlp.experts.#", GATED),
    ("layers.#.mlp.experts.#", "w1+w3 w2"),
    ("layers.#.mlp.shared_expert", GATED),
    ("layers.#.mlp.shared_experts", GATED),
    ("layers.#.feed_forward", GATED),
    ("layers.#.feed_forward", "w1+w3 w2"),
    ("layers.#.feed_forward.experts.#", GATED),
    ("layers.#.feed_forward.shared_expert", GATED),
    ("layers.#.block_sparse_moe.experts.#", "w1+w3 w2"),
    ("layers.#.shared_mlp", "input_linear output_linear"),
];
const GPT: &[Layers] = &[
    ("h.#.attn", "q_proj+k_proj+v_proj out_proj c_attn c_proj"),
    ("h.#.attn.attention", ATTENTION),
    ("h.#.self_attention", "query_key_value dense"),
    ("h.#.mlp", "c_fc c_proj fc_in fc_out dense_h_to_4h dense_4h_to_h"),
    ("blocks.#.attn", "Wqkv out_proj"),
    ("blocks.#.ffn", "up_proj down_proj"),
];
const MAMBA: &[Layers] = &[
    ("layers.#.mixer", "in_proj out_proj q_proj+k_proj+v_proj o_proj up_proj down_proj"),
    ("layers.#.mixer.experts.#", "up_proj down_proj"),
    ("layers.#.mixer.shared_experts", "up_proj down_proj"),
];
const BERT: &[Layers] = &[
    ("layer.#.attention.self", "query+key+value query_proj+key_proj+value_proj"),
    ("layer.#.attention.attention", "query+key+value"),
    ("layer.#.attention.attn", "q+k+v o"),
    ("layer.#.attention", "q_lin+k_lin+v_lin out_lin"),
    ("layer.#.attention.output", "dense"),
    ("layer.#.intermediate", "dense"),
    ("layer.#.output", "dense"),
    ("layer.#.ffn", "lin1 lin2"),
    ("layer.#.mlp", "fc1 fc2"),
];
const BART: &[Layers] = &[
    ("encoder.layers.#.self_attn", ATTENTION),
    ("encoder.layers.#", "fc1 fc2"),
    ("decoder.layers.#.self_attn", ATTENTION),
    ("decoder.layers.#.encoder_attn", CROSS_ATTENTION),
    ("decoder.layers.#", "fc1 fc2"),
];
const T5: &[Layers] = &[
    ("encoder.block.#.layer.#.SelfAttention", "q k v o"),
    ("encoder.block.#.layer.#.DenseReluDense", "wi wi_0 wi_1 wo"),
    ("decoder.block.#.layer.#.SelfAttention", "q k v o"),
    ("decoder.block.#.layer.#.EncDecAttention", "q k v o"),
    ("decoder.block.#.layer.#.DenseReluDense", "wi wi_0 wi_1 wo"),
];
const CLIP: &[Layers] = &[
    ("text_model.encoder.layers.#.self_attn", ATTENTION),
    ("text_model.encoder.layers.#.mlp", "fc1 fc2"),
    ("vision_model.encoder.layers.#.self_attn", ATTENTION),
    ("vision_model.encoder.layers.#.mlp", "fc1 fc2"),
];

/// `transformers` gives vision models Llama's names when it loads them.
const VIT_IN_TRANSFORMERS: Spelling = &[
    ("layer.#", "layers.#"),
    ("attention.attention.", "attention."),
    ("attention.self.", "attention."),
    (".query", ".q_proj"),
    (".key", ".k_proj"),
    (".value", ".v_proj"),
    ("attention.output.dense", "attention.o_proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
];

const DECODER: Architecture = Architecture {
    types: "",
    linear: LLAMA,
    has_towers: true,
    spellings: &[],
    expert_parts: Some(["gate_proj", "up_proj", "down_proj"]),
    plain_experts_are_stacked: false,
    takes_deepseeks_layout: true,
    takes_gpt_oss_layout: false,
    in_vllm: true,
    vllm_renumbers_layers: false,
    decoded_on_load: |_| false,
    faults: &[],
};
const OTHER: Architecture =
    Architecture { expert_parts: None, takes_deepseeks_layout: false, ..DECODER };
const NOT_IN_VLLM: Architecture = Architecture { has_towers: false, in_vllm: false, ..OTHER };

/// `generate` calls the encoder by itself, before the whole model has ever been called.
const ENCODER_DECODER: Architecture = Architecture { decoded_on_load: |_| true, ..NOT_IN_VLLM };
/// `transformers` touches each layer's `weight` while it sets these up, and packed codes have another name.
const NEEDS_WEIGHT: Architecture = Architecture { decoded_on_load: packed, ..OTHER };

const MIXTRAL: Architecture = Architecture {
    expert_parts: Some(["w1", "w3", "w2"]),
    faults: &[Fault {
        loader: Vllm,
        layers: &[".mlp.experts."],
        schemes: |_| true,
        what: "needs this architecture saved with its original names",
    }],
    ..DECODER
};

const MAMBA_IN_BLOCKS: Fault = Fault {
    loader: Vllm,
    layers: &[".in_proj."],
    schemes: spans_rows,
    what: "cuts a state-space layer's input projection inside its blocks",
};
const HEADS_IN_BLOCKS: Fault = Fault {
    loader: Vllm,
    layers: &["query_key_value"],
    schemes: spans_rows,
    what: "reorders attention heads, which do not follow the blocks",
};

pub(super) const ARCHITECTURES: &[Architecture] = &[
    Architecture {
        types:
            "llama mistral ministral ministral3 qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo
            olmo2 olmo3 granite cohere cohere2 stablelm starcoder2 smollm3 glm glm4 exaone4 seed_oss
            arcee apertus ernie4_5 hunyuan_v1_dense nemotron helium
            qwen2_moe qwen3_moe olmoe deepseek_v2 deepseek_v3 glm4_moe ernie4_5_moe
            qwen3_next qwen3_5_text qwen3_5_moe_text qwen3_5 qwen3_5_moe",
        ..DECODER
    },
    Architecture { types: "mixtral", ..MIXTRAL },
    Architecture { types: "minimax_m2", spellings: &[&[("block_sparse_moe", "mlp")]], ..MIXTRAL },
    Architecture {
        types: "phimoe",
        spellings: &[&[
            ("block_sparse_moe", "mlp"),
            ("w1", "gate_proj"),
            ("w2", "down_proj"),
            ("w3", "up_proj"),
        ]],
        ..OTHER
    },
    Architecture {
        types: "gemma3 gemma4 llava paligemma mistral3 idefics3 qwen2_vl qwen2_5_vl qwen3_vl
            qwen3_vl_moe qwen2_audio gpt_neox persimmon granitemoe",
        ..OTHER
    },
    Architecture {
        types: "llama4 llama4_text",
        plain_experts_are_stacked: true,
        faults: &[Fault { layers: &[".q_proj.", ".k_proj."], ..HEADS_IN_BLOCKS }],
        takes_deepseeks_layout: false,
        ..DECODER
    },
    Architecture {
        types: "gpt_oss",
        spellings: &[&[("self_attn", "attn")]],
        takes_gpt_oss_layout: true,
        ..OTHER
    },
    Architecture {
        types: "falcon_h1",
        spellings: &[&[(".self_attn", ""), ("layers.#.mamba", "#.mixer")]],
        vllm_renumbers_layers: true,
        faults: &[MAMBA_IN_BLOCKS],
        ..OTHER
    },
    Architecture {
        types: "granitemoehybrid",
        spellings: &[&[("mamba", "mixer")]],
        faults: &[MAMBA_IN_BLOCKS],
        ..OTHER
    },
    Architecture { types: "lfm2", faults: &[MAMBA_IN_BLOCKS], ..OTHER },
    Architecture { types: "jamba bamba", ..NOT_IN_VLLM },
    Architecture {
        types: "mamba2 nemotron_h",
        linear: MAMBA,
        faults: &[MAMBA_IN_BLOCKS],
        ..NEEDS_WEIGHT
    },
    Architecture { types: "mamba falcon_mamba", linear: MAMBA, in_vllm: false, ..NEEDS_WEIGHT },
    Architecture { types: "gptj gpt_bigcode", linear: GPT, ..NEEDS_WEIGHT },
    Architecture { types: "falcon", linear: GPT, faults: &[HEADS_IN_BLOCKS], ..NEEDS_WEIGHT },
    Architecture {
        types: "bloom",
        linear: GPT,
        faults: &[
            HEADS_IN_BLOCKS,
            Fault {
                loader: Vllm,
                layers: &["query_key_value"],
                schemes: |scheme| scheme.block() == Block::Tensor || scheme.global().is_some(),
                what: "raises on a whole-tensor scale in this architecture's attention",
            },
        ],
        ..OTHER
    },
    Architecture { types: "gpt_neo mpt", linear: GPT, ..NOT_IN_VLLM },
    Architecture {
        types: "gpt2",
        linear: GPT,
        faults: &[
            Fault {
                loader: Transformers,
                layers: &[""],
                schemes: |_| true,
                what: "has GPT-2's layers as Conv1D, which it cannot quantize",
            },
            Fault {
                loader: Vllm,
                layers: &[""],
                schemes: |_| true,
                what: "transposes GPT-2's weights but not their scales",
            },
        ],
        ..OTHER
    },
    Architecture { types: "opt", linear: BART, ..OTHER },
    Architecture {
        types: "whisper",
        linear: BART,
        spellings: &[&[("layers.#", "layers.#.layers"), (".fc", ".mlp.fc")]],
        in_vllm: true,
        ..ENCODER_DECODER
    },
    Architecture { types: "bart mbart marian m2m_100", linear: BART, ..ENCODER_DECODER },
    Architecture { types: "t5 mt5", linear: T5, ..ENCODER_DECODER },
    Architecture {
        types: "bert roberta xlm-roberta distilbert electra",
        linear: BERT,
        spellings: &[&[("attention.self", "attention.output")]],
        // sentence-transformers calls `forward` itself, which decodes nothing.
        decoded_on_load: |_| true,
        ..OTHER
    },
    Architecture {
        types: "deberta-v2 mpnet",
        linear: BERT,
        decoded_on_load: |_| true,
        ..NOT_IN_VLLM
    },
    Architecture {
        types: "albert",
        linear: &[
            ("albert_layer_groups.#.albert_layers.#.attention", "query+key+value dense"),
            ("albert_layer_groups.#.albert_layers.#", "ffn ffn_output"),
        ],
        ..NOT_IN_VLLM
    },
    Architecture {
        types: "modernbert",
        linear: &[("layers.#.attn", "Wqkv Wo"), ("layers.#.mlp", "Wi Wo")],
        ..NEEDS_WEIGHT
    },
    Architecture {
        types: "wav2vec2 hubert wavlm",
        linear: &[
            ("layers.#.attention", ATTENTION),
            ("layers.#.feed_forward", "intermediate_dense output_dense"),
        ],
        ..NOT_IN_VLLM
    },
    Architecture {
        types: "vit deit beit",
        linear: BERT,
        spellings: &[VIT_IN_TRANSFORMERS],
        ..NOT_IN_VLLM
    },
    Architecture {
        types: "dinov2",
        linear: BERT,
        faults: &[Fault {
            loader: Transformers,
            layers: &[""],
            schemes: |_| true,
            what: "raises on any quantized model of this architecture",
        }],
        ..NOT_IN_VLLM
    },
    Architecture {
        types: "swin",
        linear: &[
            ("layers.#.blocks.#.attention.self", "query+key+value"),
            ("layers.#.blocks.#.attention.output", "dense"),
            ("layers.#.blocks.#.intermediate", "dense"),
            ("layers.#.blocks.#.output", "dense"),
        ],
        spellings: &[VIT_IN_TRANSFORMERS],
        ..NOT_IN_VLLM
    },
    Architecture {
        types: "convnext",
        linear: &[("stages.#.layers.#", "pwconv1 pwconv2")],
        ..NOT_IN_VLLM
    },
    // Either encoder is often called by itself.
    Architecture { types: "clip siglip", linear: CLIP, in_vllm: true, ..ENCODER_DECODER },
];
