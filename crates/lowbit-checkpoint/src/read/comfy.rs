//! ComfyUI. A layer's format is JSON, either in the bytes of `NAME.comfy_quant` or in the file's
//! `_quantization_metadata`. Older files have one `scaled_fp8` tensor, and a `NAME.scale_weight` for
//! each layer.
//!
//! NVFP4 and MXFP8 have ModelOpt's names, but their scales are in cuBLAS's tiles, and NVFP4 has its
//! first code in the high nibble. Shapes need not show either, so only the marks can tell.

use super::{Reader, modelopt, module_of, widened};
use crate::weight::Storage;
use crate::{Checkpoint, Entry, Error, Result, Weight};
use lowbit::{Block, Scheme};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::HashMap;

pub(super) const METADATA: &str = "_quantization_metadata";
pub(super) const LAYER_MARK: &str = "comfy_quant";
pub(super) const OLD_MARK: &str = "scaled_fp8";
pub(super) const OLD_SCALE: &str = "scale_weight";
/// The settings of a layer that leave the meaning of its codes alone.
const HARMLESS: [&str; 5] =
    ["format", "full_precision_matrix_mult", "group_size", "orig_dtype", "orig_shape"];

type Settings = Map<String, Value>;

/// What a file says of its layers, other than in their own `comfy_quant` tensors.
#[derive(Default, Deserialize)]
pub(super) struct Marks {
    #[serde(default)]
    layers: HashMap<String, Settings>,
    #[serde(skip)]
    has_old_mark: bool,
    #[serde(skip)]
    has_any: bool,
}

impl Marks {
    pub(super) fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let has = |mark| checkpoint.entries().any(|it| it.name.rsplit('.').next() == Some(mark));
        let has_old_mark = has(OLD_MARK);
        let mut marks =
            Self { has_old_mark, has_any: has_old_mark || has(LAYER_MARK), ..Self::default() };
        // ModelOpt can write the same entry over codes that are in its own order.
        for shard in checkpoint.shards.iter().filter(|it| !modelopt::is_single_file_export(it)) {
            let Some(text) = shard.metadata_entry(METADATA) else { continue };
            let listed: Self = serde_json::from_str(text).map_err(|error| {
                Error::damaged("ComfyUI file", &shard.path, format!("its {METADATA}: {error}"))
            })?;
            marks.layers.extend(listed.layers);
            marks.has_any = true;
        }
        Ok(marks)
    }

    pub(super) fn any(&self) -> bool {
        self.has_any
    }

    /// The metadata may name a layer without a prefix that its tensors have, such as
    /// `model.diffusion_model.`. The longest name that fits is taken.
    fn listed(&self, module: &str) -> Option<&Settings> {
        let whole = module.strip_suffix('.');
        let mut names = std::iter::successors(whole, |name| Some(name.split_once('.')?.1));
        names.find_map(|name| self.layers.get(name))
    }

    /// Refuses block scales that have no mark in a ComfyUI file, as they could be in either order.
    pub(super) fn check_unmarked(&self, weight: &Weight) -> Result<()> {
        if self.has_any && matches!(weight.scheme.block(), Block::Tile { .. }) {
            return Err(weight.codes.error("is in a ComfyUI file, which does not give its format"));
        }
        Ok(())
    }
}

/// The format that a layer is marked with, if it is marked.
fn format_of(reader: &Reader, codes: &Entry, module: &str) -> Result<Option<String>> {
    let parse = |mark: Entry| {
        serde_json::from_slice(mark.bytes).map_err(|_| mark.error("does not hold a JSON object"))
    };
    // ComfyUI lets the metadata replace a layer's own mark, if the name is the same.
    let exact = module.strip_suffix('.').and_then(|name| reader.comfy.layers.get(name));
    let own: Option<Settings> = reader.find(module, LAYER_MARK).map(parse).transpose()?;
    let Some(settings) = exact.or(own.as_ref()).or_else(|| reader.comfy.listed(module)) else {
        return Ok(None);
    };
    let unknown =
        |(key, value): &(&String, &Value)| !HARMLESS.contains(&key.as_str()) && **value != false;
    match (settings.iter().find(unknown), settings.get("format").and_then(Value::as_str)) {
        (Some((key, _)), _) => {
            Err(codes.error(format!("has ComfyUI's setting {key:?}, which lowbit cannot apply")))
        }
        (None, Some(format)) => Ok(Some(format.to_owned())),
        (None, None) => Err(codes.error("has a ComfyUI mark that names no format")),
    }
}

pub(super) fn weight<'a>(reader: &Reader<'a>, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let Some(module) = module_of(codes.name).filter(|_| reader.comfy.has_any) else {
        return Ok(None);
    };
    if let Some(scale) = reader.find(module, OLD_SCALE).filter(|_| reader.comfy.has_old_mark) {
        return if reader.checkpoint.is_marker(&scale) { Ok(None) } else { fp8(codes, scale) };
    }
    if codes.is_float() && !codes.is_narrow() && reader.find(module, "weight_scale").is_none() {
        return Ok(None);
    }
    let Some(format) = format_of(reader, &codes, module)? else { return Ok(None) };
    let scale = |ending| reader.scale(&codes, codes.name, ending);
    let is_matrix_of = |dtype| codes.is(dtype) && codes.shape.len() == 2;
    let tiled = Storage { tiled_scales: true, ..Storage::default() };
    match &*format {
        "float8_e4m3fn" | "float8_e5m2" => fp8(codes, scale("_scale")?),
        "mxfp8" if is_matrix_of(Dtype::F8_E4M3) => Ok(Some(Weight {
            storage: tiled,
            ..Weight::new(codes, codes.shape.to_vec(), Scheme::MXFP8, Some(scale("_scale")?))
        })),
        "nvfp4" if is_matrix_of(Dtype::U8) => Ok(Some(Weight {
            global: Some(scale("_scale_2")?),
            storage: Storage { high_nibble_first: true, ..tiled },
            ..Weight::new(codes, widened(&codes, 2), Scheme::NVFP4, Some(scale("_scale")?))
        })),
        _ => Err(codes.error(format!(
            "is {:?} of {} in ComfyUI's format {format:?}, which lowbit does not read",
            codes.shape,
            codes.type_name()
        ))),
    }
}

/// FP8 codes with one scale.
fn fp8<'a>(codes: Entry<'a>, scale: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let element = codes.dtype().filter(|element| element.bits() == 8);
    match element.and_then(|element| Scheme::FP8_TENSOR.with_element(element).ok()) {
        Some(scheme) => Ok(Some(Weight::new(codes, codes.shape.to_vec(), scheme, Some(scale)))),
        None => Err(codes.error(format!(
            "is {}, but has ComfyUI's FP8 scale {:?}",
            codes.type_name(),
            scale.name
        ))),
    }
}
