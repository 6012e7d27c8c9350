//! Refusing a tensor that no layout took, and that would be wrong at face value.

use super::no_scale;
use crate::{Checkpoint, Entry, Result};
use safetensors::Dtype;

/// `expects_scales` says that narrow weights of this checkpoint must have a scale.
pub(super) fn check(checkpoint: &Checkpoint, entry: &Entry, expects_scales: bool) -> Result<()> {
    let orphaned = ["_scale", "_scale_inv"]
        .iter()
        .filter_map(|ending| entry.name.strip_suffix(ending))
        .find(|stem| stem.ends_with("weight") && checkpoint.find(stem).is_none());
    if let Some(stem) = orphaned {
        return Err(entry.error(format!("is the scale of {stem:?}, which is missing")));
    }
    let holds_bytes = (entry.is(Dtype::U8) || entry.is(Dtype::I8)) && entry.shape.len() > 1;
    if !(entry.is_narrow() || holds_bytes) || entry.is_empty() {
        return Ok(());
    }
    let ambiguous = |other: &str| {
        Err(entry.error(format!(
            "is ambiguous: {other:?} may be its scale, in a layout that lowbit does not know"
        )))
    };
    let Some(module) = entry.name.strip_suffix("weight") else {
        // ModelOpt's stacked experts have their blocks across the rows, under such a name.
        let scales = ["_weight_scale", ".scale", ".scales"].map(|it| [entry.name, it].concat());
        let found = scales.iter().find(|name| checkpoint.find(name).is_some());
        return found.map_or(Ok(()), |other| ambiguous(other));
    };
    let scales_weights = |name: &&String| {
        let rest = &name[module.len()..];
        rest == "scale" || rest == "scales" || rest.contains("scale") && rest.contains("weight")
    };
    match checkpoint.names_from(module).find(scales_weights) {
        Some(other) if !other.ends_with("_scale_2") => ambiguous(other),
        other if other.is_some() || expects_scales && entry.is_narrow() => {
            Err(no_scale(entry, &format!("{}_scale", entry.name)))
        }
        _ => Ok(()),
    }
}
