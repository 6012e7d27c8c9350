//! The `quantization_config` of each layout.

use super::compressed_format;
use crate::described;
use lowbit::{Block, DType, Scheme};
use serde_json::{Map, Value, json};

pub(crate) fn lowbit(version: u32) -> Value {
    json!({"quant_method": described::KEY, "version": version})
}

pub(crate) fn deepseek(plain_modules: &[String]) -> Value {
    json!({
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": plain_modules,
    })
}

pub(crate) fn gpt_oss() -> Value {
    let plain =
        ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
    json!({"quant_method": "mxfp4", "modules_to_not_convert": plain})
}

/// Layers that compressed-tensors' config describes together.
#[derive(Clone)]
pub(crate) struct Group {
    pub scheme: Scheme,
    /// Whether their inputs are rounded to FP8.
    pub activations: bool,
    /// Whether they are routed experts.
    pub experts: bool,
    /// Whether any row ends inside a block.
    pub ragged: bool,
    pub targets: Vec<String>,
}

fn floats(mut arguments: Value, bits: u32, dynamic: bool) -> Value {
    (arguments["num_bits"], arguments["dynamic"]) = (json!(bits), json!(dynamic));
    (arguments["type"], arguments["symmetric"]) = (json!("float"), json!(true));
    arguments
}

impl Group {
    fn weights(&self) -> Value {
        let blocks = match (self.scheme.block(), self.scheme.scale_dtype()) {
            (Block::Tensor, _) => json!({"strategy": "tensor"}),
            (Block::Row, _) => json!({"strategy": "channel"}),
            (Block::Tile { cols, .. }, DType::E8M0) => {
                json!({"strategy": "group", "group_size": cols, "scale_dtype": "torch.uint8"})
            }
            (Block::Tile { cols, .. }, DType::E4M3) => {
                json!({"strategy": "tensor_group", "group_size": cols, "scale_dtype": "torch.float8_e4m3fn"})
            }
            // Groups must be whole, and blocks need not be.
            (Block::Tile { rows: 1, cols }, _) if !self.ragged => {
                json!({"strategy": "group", "group_size": cols})
            }
            (Block::Tile { rows, cols }, _) => {
                json!({"strategy": "block", "block_structure": [rows, cols]})
            }
        };
        floats(blocks, self.scheme.element().bits(), false)
    }

    /// FP8 activations, in the blocks that vLLM's kernels pair with these weights.
    fn input_activations(&self) -> Value {
        let blocks = match (self.scheme.block(), self.scheme.scale_dtype()) {
            (Block::Tensor, _) if self.experts => json!({"strategy": "tensor"}),
            (Block::Tile { cols, .. }, DType::E8M0) => {
                json!({"strategy": "group", "group_size": cols, "scale_dtype": "torch.uint8"})
            }
            (Block::Tile { cols, .. }, _) => json!({"strategy": "group", "group_size": cols}),
            _ => json!({"strategy": "token"}),
        };
        floats(blocks, 8, true)
    }
}

pub(crate) fn compressed_tensors(groups: &[Group], ignored: &[String]) -> Value {
    let describe = |(number, group): (usize, &Group)| {
        let format = compressed_format(group.scheme);
        let mut described =
            json!({"targets": group.targets, "format": format, "weights": group.weights()});
        if group.activations {
            described["input_activations"] = group.input_activations();
        }
        (format!("group_{number}"), described)
    };
    let first = compressed_format(groups[0].scheme);
    let is_uniform = groups.iter().all(|group| compressed_format(group.scheme) == first);
    json!({
        "quant_method": "compressed-tensors",
        "format": first.filter(|_| is_uniform).unwrap_or("mixed-precision"),
        "quantization_status": "compressed",
        "config_groups": groups.iter().enumerate().map(describe).collect::<Map<_, _>>(),
        "ignore": ignored,
    })
}
