//! The other tensors of a quantized layer. One that is not known to leave the weight's values alone
//! stops the read, since it may be a part of them, as AWQ's `pre_quant_scale` is.

use super::{module_of, ours};
use crate::calibration::{ACTIVATION_TENSORS, CACHE_TENSORS};
use crate::{Checkpoint, Contents, Entry, Result, Weight};
use std::collections::HashSet;

/// Parameters that a layer has whether or not it is quantized.
const PARAMETERS: &[&str] = &["bias", "e_score_correction_bias", "expert_bias"];
/// What other producers call their calibration of activations and of the key-value cache.
const OTHER_CALIBRATION: &[&str] = &[
    "activation_scale",
    "input_scale_2",
    "input_scale_ub",
    "output_scale",
    "scale_input",
    "k_bias",
    "v_bias",
    "k_zero_point",
    "v_zero_point",
];
/// What ModelOpt keeps in `weight_quantizer` and its like. These only record how scales were found.
const RANGES: &[&str] = &["_amax", "_global_amax"];

/// What the names of a weight's companions start with. `experts.up_proj` has no module of its own,
/// and its bias is `experts.up_proj_bias`.
fn prefix(weight: &str) -> String {
    module_of(weight).map_or_else(|| format!("{weight}_"), str::to_owned)
}

fn is_calibration(ending: &str) -> bool {
    match ending.split_once("_quantizer.") {
        Some((quantizer, inner)) => !quantizer.contains('.') && RANGES.contains(&inner),
        None => [ACTIVATION_TENSORS, CACHE_TENSORS, OTHER_CALIBRATION]
            .iter()
            .any(|known| known.contains(&ending)),
    }
}

/// Whether a tensor belongs to the layer of a quantized weight, and is not known to leave its values
/// alone. The weight's own codes and scales must not be asked about.
pub(crate) fn is_unknown_companion(name: &str, weight: &str) -> bool {
    let Some(ending) = name.strip_prefix(&prefix(weight)) else { return false };
    // A sub-module is a layer of its own, unless it is the state of a quantizer or of the weight.
    let in_submodule = ending
        .split_once('.')
        .is_some_and(|(module, _)| module != "weight" && !module.ends_with("_quantizer"));
    !in_submodule && !PARAMETERS.contains(&ending) && !is_calibration(ending)
}

/// Refuses a weight that has an unknown companion among the `plain` tensors.
pub(super) fn check(checkpoint: &Checkpoint, weights: &[Weight], plain: &[Entry]) -> Result<()> {
    let plain: HashSet<_> = plain.iter().map(|entry| entry.name).collect();
    let ours = ours::Written::new(checkpoint);
    for weight in weights {
        let prefix = prefix(&weight.name);
        let unknown = checkpoint.names_from(&prefix).find(|name| {
            plain.contains(name.as_str())
                && is_unknown_companion(name, &weight.name)
                && !ours.is_ordinary_parameter(&name[prefix.len()..])
        });
        if let Some(name) = unknown {
            return Err(weight
                .codes
                .error(format!("has {name:?} beside it, which lowbit cannot apply")));
        }
    }
    Ok(())
}

impl Checkpoint {
    /// The calibrated scales of activations and of the key-value cache, such as `input_scale`.
    /// [`dequantize`](crate::dequantize()) removes them, because a plain model has no such
    /// parameters, and vLLM refuses a tensor that has none.
    ///
    /// # Errors
    /// As for [`Checkpoint::contents`].
    pub fn calibration_scales(&self) -> Result<Vec<Entry<'_>>> {
        Ok(self.calibration_among(&self.contents()?))
    }

    pub(crate) fn calibration_among<'a>(&self, contents: &Contents<'a>) -> Vec<Entry<'a>> {
        let mut beside_weights = HashSet::new();
        for prefix in contents.weights.iter().map(|weight| prefix(&weight.name)) {
            let names = self.names_from(&prefix).filter(|it| is_calibration(&it[prefix.len()..]));
            beside_weights.extend(names.cloned());
        }
        // Elsewhere, a model's own parameter may have such a name, as the vector `k_scale` of a norm.
        let config = self.describing_config().quantization();
        let has_cache_scheme = config.is_some_and(|it| it["kv_cache_scheme"].is_object());
        let is_elsewhere = |entry: &Entry| {
            let ending = entry.name.rsplit('.').next().unwrap_or_default();
            ACTIVATION_TENSORS.contains(&ending) && entry.len() == 1
                || CACHE_TENSORS.contains(&ending) && (entry.len() == 1 || has_cache_scheme)
        };
        let plain = contents.plain.iter().copied();
        plain.filter(|entry| beside_weights.contains(entry.name) || is_elsewhere(entry)).collect()
    }
}
