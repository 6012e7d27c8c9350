//! Finding the quantized tensors of a checkpoint, from its config and from names, types and shapes.

use crate::calibration::{ACTIVATION_TENSORS, CACHE_TENSORS};
use crate::config::Declared;
use crate::entry::Stored;
use crate::{Checkpoint, Contents, Entry, Result, Weight, blocks, described};
use lowbit::{Block, DType, Global, Scale, ScaleRule, Scheme};
use safetensors::Dtype;
use std::collections::HashSet;

const MX: Scale = Scale::E8M0(ScaleRule::Floor);

impl Checkpoint {
    /// Joins codes to their scales. Where a file does not settle what its values are, this fails.
    pub fn contents(&self) -> Result<Contents<'_>> {
        let reader = Recogniser { checkpoint: self, declared: self.config.declared()? };
        let mut weights = described::read(self)?;
        let names = |weights: &[Weight<'_>]| -> HashSet<String> {
            weights.iter().flat_map(Weight::entries).map(|entry| entry.name.to_owned()).collect()
        };
        let (taken, described) = (names(&weights), weights.len());
        for entry in self.entries().filter(|entry| !taken.contains(entry.name)) {
            weights.extend(reader.weight(entry)?.map(Weight::checked).transpose()?);
        }
        let foreign = weights.split_at(described).1;
        if !self.config.is_lowbits() {
            foreign.iter().try_for_each(|weight| self.check_companions(weight))?;
        }
        weights.sort_by(|a, b| a.name.cmp(&b.name));
        let taken = names(&weights);
        let plain: Vec<_> = self.entries().filter(|entry| !taken.contains(entry.name)).collect();
        // In other layouts, nothing tells a lost scale from codes that never had one.
        let expects_scales = described == 0 && (reader.declared.quantized || !weights.is_empty());
        for entry in &plain {
            reader.check_plain(entry, expects_scales)?;
        }
        Ok(Contents { weights, plain, path: self.path() })
    }

    /// Refuses a weight whose values something else in the file may change.
    fn check_companions(&self, weight: &Weight) -> Result<()> {
        let mut metadata = self.shards.iter().flat_map(|shard| &shard.metadata);
        if metadata.any(|all| all.contains_key("_quantization_metadata")) {
            return Err(weight.codes.error("is in ComfyUI's layout, which lowbit does not read"));
        }
        let (own, module) =
            (weight.entries(), weight.name.strip_suffix("weight").unwrap_or(&weight.name));
        let mut others =
            self.names_from(module).filter(|name| own.iter().all(|it| it.name != *name));
        match others.find(|name| is_unknown_companion(name, &weight.name)) {
            Some(other) => Err(weight
                .codes
                .error(format!("has {other:?} beside it, which lowbit cannot apply"))),
            None => Ok(()),
        }
    }
}

/// Whether a tensor seems to bear on the values of a quantized weight, as AWQ's `pre_quant_scale` does.
/// The weight's own codes and scales must not be asked about.
pub(crate) fn is_unknown_companion(name: &str, weight: &str) -> bool {
    const SIGNS: [&str; 8] =
        ["scale", "zero", "quant", "smooth", "g_idx", "perm", "rotation", "offset"];
    const HARMLESS: [&str; 1] = ["output_scale"];
    let module = weight.strip_suffix("weight").filter(|module| module.ends_with('.'));
    let Some(rest) = module.and_then(|module| name.strip_prefix(module)) else { return false };
    // ModelOpt keeps ranges, which only record how scales were found, in modules of their own.
    let own = rest.split_once("_quantizer.").map_or(rest, |(_, inner)| inner);
    let known = [ACTIVATION_TENSORS, CACHE_TENSORS, &HARMLESS].concat();
    !own.contains('.') && !known.contains(&own) && SIGNS.iter().any(|sign| own.contains(sign))
}

struct Recogniser<'a> {
    checkpoint: &'a Checkpoint,
    declared: Declared,
}

impl<'a> Recogniser<'a> {
    /// The one tensor named `stem` and one of these endings, if there is one.
    fn beside(&self, stem: &str, endings: &[&str]) -> Result<Option<Entry<'a>>> {
        let mut found =
            endings.iter().filter_map(|end| self.checkpoint.find(&[stem, end].concat()));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => {
                Err(first.error(format!("is ambiguous: {:?} could be the scale too", second.name)))
            }
            (first, _) => Ok(first),
        }
    }

    /// The weight whose codes these are, if they are codes.
    fn weight(&self, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
        if let Stored::Gguf(kind) = codes.stored {
            let Some(scheme) = kind.scheme() else { return Ok(None) };
            let stem = codes.name.strip_suffix("weight").filter(|_| scheme.global().is_some());
            let global = stem.and_then(|stem| self.checkpoint.find(&format!("{stem}scale")));
            let (name, shape) = (codes.name.to_owned(), codes.shape.to_vec());
            return Ok(Some(Weight {
                name,
                shape,
                scheme,
                transposed: false,
                codes,
                scales: None,
                global,
            }));
        }
        if let Some((name, scales)) = blocks_name(&codes) {
            let scales = self.checkpoint.find(&scales).ok_or_else(|| no_scale(&codes, &scales))?;
            let (leading, blocks) = codes.shape.split_at(codes.shape.len() - 2);
            let shape = [leading, &[blocks[0].saturating_mul(32)]].concat();
            let (name, scheme) = (name.to_owned(), Scheme::MXFP4);
            return Ok(Some(Weight {
                transposed: name.ends_with("experts.gate_up_proj")
                    || name.ends_with("experts.down_proj"),
                name,
                shape,
                scheme,
                codes,
                scales: Some(scales),
                global: None,
            }));
        }

        let packed = codes.name.strip_suffix("_packed").filter(|name| name.ends_with("weight"));
        let name = packed.unwrap_or(codes.name);
        let integer_weights = !codes.is_float() && name.ends_with("weight");
        let may_be_codes = codes.is_narrow() || codes.is(Dtype::U8) || integer_weights;
        if !may_be_codes || codes.shape.is_empty() || codes.is_empty() {
            return Ok(None);
        }
        let Some(scales) = self.beside(name, &["_scale", "_scale_inv"])? else {
            return packed.map_or(Ok(None), |_| Err(no_scale(&codes, &format!("{name}_scale"))));
        };
        let global = self.beside(name, &["_global_scale", "_scale_2"])?;
        let scale = match (scales.dtype(), global) {
            (Some(DType::E4M3), Some(global)) if global.name.ends_with("_2") => {
                Scale::E4M3(Global::Multiplies)
            }
            (Some(DType::E4M3), Some(_)) => Scale::E4M3(Global::Divides),
            (Some(DType::E4M3), None) => {
                let ending = if packed.is_some() { "_global_scale" } else { "_scale_2" };
                return Err(no_scale(&codes, &[name, ending].concat()));
            }
            (_, Some(global)) => return Err(global.error("needs block scales in F8_E4M3")),
            (Some(DType::U8 | DType::E8M0), None) => MX,
            _ => Scale::F32,
        };
        let (element, shape) = unpacked(&codes, &scales, scale)?;
        let block = blocks::infer(&shape, &scales, &self.declared.tiles)?;
        // Blocks that are not MX's may have their powers of two stored as E8M0 all the same.
        let wide = scales.is(Dtype::F8_E8M0) && block != Block::Tile { rows: 1, cols: 32 };
        let scheme = Scheme::new(element, block, if wide { Scale::F32 } else { scale })
            .map_err(|error| scales.error(format!("cannot be used: {error}")))?;
        Ok(Some(Weight {
            name: name.to_owned(),
            transposed: false,
            shape,
            scheme,
            codes,
            scales: Some(scales),
            global,
        }))
    }

    /// Refuses a tensor that would be wrong if it were taken at face value.
    fn check_plain(&self, entry: &Entry, expects_scales: bool) -> Result<()> {
        let orphaned = ["_scale", "_scale_inv"]
            .iter()
            .filter_map(|ending| entry.name.strip_suffix(ending))
            .find(|stem| stem.ends_with("weight") && self.checkpoint.find(stem).is_none());
        if let Some(stem) = orphaned {
            return Err(entry.error(format!("is the scale of {stem:?}, which is missing")));
        }
        let Some(module) = entry.name.strip_suffix("weight") else { return Ok(()) };
        let holds_codes = entry.is_narrow() || entry.is(Dtype::U8) && entry.shape.len() > 1;
        let scales_weights = |name: &&String| {
            let rest = &name[module.len()..];
            rest.contains("scale") && (rest == "scale" || rest.contains("weight"))
        };
        match self.checkpoint.names_from(module).find(scales_weights) {
            _ if !holds_codes || entry.is_empty() => Ok(()),
            Some(other) if !other.ends_with("_scale_2") => Err(entry.error(format!(
                "is ambiguous: {other:?} may be its scale, in a layout that lowbit does not know"
            ))),
            other if other.is_some() || expects_scales && entry.is_narrow() => {
                Err(no_scale(entry, &format!("{}_scale", entry.name)))
            }
            _ => Ok(()),
        }
    }
}

fn no_scale(codes: &Entry, name: &str) -> crate::Error {
    codes.error(format!("is missing its scale, such as {name:?}"))
}

/// The names of the weight and of the scales, if these are gpt-oss's blocks of 32 codes.
fn blocks_name<'a>(codes: &Entry<'a>) -> Option<(&'a str, String)> {
    let stem = codes.name.strip_suffix("blocks")?;
    let fits = codes.is(Dtype::U8) && matches!(codes.shape, [_, .., 16]);
    Some((stem.strip_suffix(['_', '.']).filter(|_| fits)?, format!("{stem}scales")))
}

/// The element of codes, and their shape in values. Bytes are as wide as the scales say.
fn unpacked(codes: &Entry, scales: &Entry, scale: Scale) -> Result<(DType, Vec<usize>)> {
    let mut shape = codes.shape.to_vec();
    let width = match (codes.dtype(), scale) {
        (Some(element), _) if codes.is_narrow() => return Ok((element, shape)),
        (Some(DType::U8), Scale::E4M3(_)) => 16,
        (Some(DType::U8), MX) => 32,
        _ => {
            let (codes_type, scales_type) = (codes.type_name(), scales.type_name());
            return Err(codes.error(format!(
                "is {codes_type} with {scales_type} scales, which is no floating-point scheme"
            )));
        }
    };
    let last = shape.len() - 1;
    let (bytes, k) = (shape[last], scales.len() / (codes.len() / shape[last]) * width);
    shape[last] = k;
    match () {
        () if 2 * bytes == k => Ok((DType::E2M1, shape)),
        () if 4 * bytes == 3 * k && scale == MX => Ok((DType::E2M3, shape)),
        () => Err(scales.error(format!(
            "has shape {:?}, which does not fit packed codes of shape {:?}",
            scales.shape, codes.shape
        ))),
    }
}
