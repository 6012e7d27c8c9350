//! What a quantized folder says of its activations and its key-value cache, when its weights are
//! quantized anew. Each setting is kept if it is still true, and else removed with its tensors.

use crate::{Checkpoint, Contents, Entry};
use serde_json::Value;

/// The last part of the name of a tensor that holds a calibrated scale.
pub(crate) const ACTIVATION_TENSORS: &[&str] =
    &["input_scale", "input_global_scale", "input_zero_point"];
pub(crate) const CACHE_TENSORS: &[&str] =
    &["k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale"];

/// The settings that have no place in the new config, and their tensors.
#[derive(Default)]
pub(crate) struct Removed<'a> {
    pub settings: Vec<String>,
    pub tensors: Vec<Entry<'a>>,
}

/// The `input_activations` that all groups of a compressed-tensors config share, and their weights.
fn shared_activations(config: &Value) -> Option<(&Value, Vec<&Value>)> {
    let groups = config["config_groups"].as_object()?;
    let first = &groups.values().next()?["input_activations"];
    let is_shared = groups.values().all(|group| group["input_activations"] == *first);
    let weights = groups.values().map(|group| &group["weights"]).collect();
    (is_shared && !first.is_null() && config["quant_method"] == "compressed-tensors")
        .then_some((first, weights))
}

/// Whether a loader pairs these two kinds of weights with the same activations.
fn take_the_same_activations(old: &Value, group: &Value) -> bool {
    // vLLM pairs experts' activations with one kind of weights alone.
    let (new, is_dense) = (&group["weights"], !group["targets"].to_string().contains(".experts"));
    let unblocked = |weights: &Value| {
        is_dense && (weights["strategy"] == "tensor" || weights["strategy"] == "channel")
    };
    let same = |key: &str| old[key] == new[key];
    same("num_bits")
        && (unblocked(old) && unblocked(new)
            || ["strategy", "group_size", "block_structure"].into_iter().all(same))
}

/// Adds to the `new` config the settings of `input` that still hold, and gives the rest. With
/// `keep_activations`, the same layers are quantized as before, and no other activations were asked for.
pub(crate) fn carry_over<'a>(
    input: &Checkpoint,
    contents: &Contents<'a>,
    new: &mut Value,
    keep_activations: bool,
) -> Removed<'a> {
    let (Some(old), mut removed) = (input.config.quantization(), Removed::default()) else {
        return Removed::default();
    };
    let is_cache =
        |entry: &Entry| entry.name.rsplit('.').next().is_some_and(|it| CACHE_TENSORS.contains(&it));
    let (of_cache, of_activations) =
        input.calibration_among(contents).into_iter().partition(is_cache);
    let mut remove = |setting: &str, announced: bool, tensors: Vec<Entry<'a>>| {
        if announced || !tensors.is_empty() {
            let scales = format!(" and its {} calibrated scales", tensors.len());
            let scales = if tensors.is_empty() { "" } else { &scales };
            removed.settings.push(format!("the input's quantization of {setting}{scales}"));
            removed.tensors.extend(tensors);
        }
    };

    let activations =
        |group: &Value| Some(group["input_activations"].clone()).filter(|it| !it.is_null());
    let mut groups = old["config_groups"].as_object().into_iter().flatten();
    let announced = groups.any(|(_, group)| activations(group).is_some())
        || old["activation_scheme"].is_string();
    let is_compressed = new["quant_method"] == "compressed-tensors";
    let fits = |weights: &Value| {
        let mut groups = new["config_groups"].as_object().into_iter().flatten();
        groups.all(|(_, group)| take_the_same_activations(weights, group))
    };
    let fitting = shared_activations(old).filter(|(_, weights)| {
        keep_activations && is_compressed && weights.iter().all(|it| fits(it))
    });
    match fitting {
        Some((kept, _)) => {
            for (_, group) in new["config_groups"].as_object_mut().into_iter().flatten() {
                group["input_activations"] = kept.clone();
            }
        }
        // DeepSeek's layout always has dynamic activations.
        None if new["activation_scheme"].is_string()
            && new["activation_scheme"] == old["activation_scheme"] => {}
        None => remove("activations", announced, of_activations),
    }

    // The cache does not depend on the weights, but each layout has its own way to describe it.
    let cache = &old["kv_cache_scheme"];
    if cache.is_object() && old["quant_method"] == new["quant_method"] {
        new["kv_cache_scheme"] = cache.clone();
    } else {
        remove(
            "the key-value cache",
            !cache.is_null() || old["kv_cache_quant_algo"].is_string(),
            of_cache,
        );
    }
    removed
}
