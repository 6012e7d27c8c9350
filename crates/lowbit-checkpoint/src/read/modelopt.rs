//! ModelOpt's config, and its exports that cannot be read. Its tensors are read by [`super::scaled`].

use super::Reader;
use super::methods::{Declared, MX_TILE, Outcome, members, size};
use crate::container::Shard;
use crate::{Result, Weight};
use serde_json::Value;

/// The metadata entry in which a single-file export keeps its config.
pub(super) const METADATA: &str = "quantization_config";

pub(super) fn declare(config: &Value, declared: &mut Declared) -> Outcome {
    // `MIXED_PRECISION` names an algorithm for each layer.
    for settings in members(&config["quantized_layers"]).chain([config]) {
        let Some(name) = settings["quant_algo"].as_str() else { continue };
        let upper = name.to_uppercase();
        let has = |words: &[&str]| words.iter().any(|word| upper.contains(word));
        // AWQ and SVDQuant fold a scale of the activations into the weights.
        if has(&["AWQ", "SVD"]) || settings["pre_quant_scale"] == true {
            return Err(format!("the algorithm {name:?} with its pre_quant_scale"));
        } else if has(&["INT"]) || !has(&["FP8", "FP4", "MIXED_PRECISION"]) {
            return Err(format!("the algorithm {name:?}"));
        } else if has(&["FP8_PB_WO"])
            && let Some(side) = size(&settings["group_size"])
        {
            // Other layers of a mixed model may be MXFP8.
            declared.tiles.extend([(side, side), MX_TILE]);
        }
    }
    Ok(())
}

pub(super) fn is_single_file_export(shard: &Shard) -> bool {
    let config = shard.metadata_entry(METADATA).and_then(|it| serde_json::from_str(it).ok());
    config.is_some_and(|config: Value| config["quant_algo"].is_string())
}

/// A single-file export may have had its NVFP4 scales put in cuBLAS's tiles, and does not record it.
/// Scales that are whole tiles have the same shape either way.
pub(super) fn check_single_file(reader: &Reader, weight: &Weight) -> Result<()> {
    let whole_tiles = weight.scales.is_some_and(
        |scales| matches!(scales.shape, [rows, cols] if rows.is_multiple_of(128) && cols.is_multiple_of(4)),
    );
    let mut shards = reader.checkpoint.shards.iter().filter(|it| it.path == weight.codes.path);
    if weight.global.is_some() && whole_tiles && shards.any(is_single_file_export) {
        return Err(weight.codes.error(
            "is ambiguous: ModelOpt's single-file export does not say whether its scales are in rows or in cuBLAS's tiles",
        ));
    }
    Ok(())
}
