//! Knowing what lowbit itself wrote in another tool's layout. It quantized plain weights, so whatever
//! lies beside them is an ordinary parameter of the model, under any name.

use crate::Checkpoint;
use crate::container::Shard;
use serde_json::Value;

/// Words in the names of tensors that quantizers add. A lone file with such a companion was never
/// readable, so refusing it loses nothing that lowbit wrote.
const QUANTIZERS_WORDS: [&str; 8] =
    ["scale", "zero", "quant", "smooth", "g_idx", "perm", "rotation", "offset"];

/// Companions that are part of a weight's values, whoever wrote them.
const PART_OF_THE_WEIGHT: [&str; 4] = ["pre_quant_scale", "svdquant", "zero_point", "g_idx"];

/// The evidence that lowbit wrote a checkpoint.
pub(super) enum Written {
    ByItsConfig,
    /// This is weaker, since another writer could have the same habits.
    ByItsStyle,
    Elsewhere,
}

impl Written {
    pub(super) fn new(checkpoint: &Checkpoint) -> Self {
        match checkpoint.describing_config().quantization() {
            _ if !checkpoint.shards.iter().all(Shard::is_in_lowbits_style) => Self::Elsewhere,
            Some(config) if is_lowbits(config) => Self::ByItsConfig,
            None => Self::ByItsStyle,
            _ => Self::Elsewhere,
        }
    }

    /// `ending` is a companion's name within its layer.
    pub(super) fn is_ordinary_parameter(&self, ending: &str) -> bool {
        match self {
            Self::ByItsConfig => !PART_OF_THE_WEIGHT.iter().any(|word| ending.contains(word)),
            Self::ByItsStyle => !QUANTIZERS_WORDS.iter().any(|word| ending.contains(word)),
            Self::Elsewhere => false,
        }
    }
}

/// Whether a config has the members that lowbit writes. Some other writers' configs have them too.
fn is_lowbits(config: &Value) -> bool {
    match config["quant_method"].as_str() {
        Some("compressed-tensors") => {
            config["version"].is_null() && config["config_groups"]["group_0"]["format"].is_string()
        }
        Some("fp8") => {
            config["fmt"].is_string()
                && config["modules_to_not_convert"].is_array()
                && config.as_object().is_some_and(|it| it.len() == 5)
        }
        _ => false,
    }
}
