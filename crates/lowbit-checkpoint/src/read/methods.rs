//! What each `quant_method` of a config tells a reader. Methods that are not floating point are
//! refused here, because their tensors could pass for ours.

use super::blocks::Tile;
use super::{modelopt, quark};
use crate::config::Config;
use crate::{Error, Result};
use lowbit::DType;
use serde_json::Value;

/// What a config tells a reader that the tensors cannot.
#[derive(Default)]
pub(crate) struct Declared {
    /// Whether the model is said to be quantized.
    pub quantized: bool,
    /// The rows and columns of its blocks.
    pub tiles: Vec<Tile>,
    /// Whether U8 scales are E8M0, whatever their block.
    pub exponent_bytes: bool,
    /// Whether `NAME.scale` multiplies `NAME.weight`, and I8 holds pairs of FP4 codes.
    pub deepseek: bool,
    /// Whether U32 weights are codes.
    pub mlx: bool,
    /// The FP6 types that it names. Their bytes look alike.
    pub fp6: Vec<DType>,
}

/// The error is the part of the config that lowbit does not read.
pub(super) type Outcome = Result<(), String>;
type Declare = fn(&Value, &mut Declared) -> Outcome;

const METHODS: [(&[&str], Declare); 7] = [
    (&["fbgemm_fp8", "mxfp4", "lowbit"], |_, _| Ok(())),
    (&["fp8", "deepseek_v4_fp8"], fp8),
    (&["mxfp8"], mxfp8),
    (&["compressed-tensors", "compressed_tensors"], compressed_tensors),
    (&["modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"], modelopt::declare),
    (&["quark"], quark::declare),
    (&["mlx"], mlx),
];

const MLX_MODES: [&str; 4] = ["affine", "mxfp4", "mxfp8", "nvfp4"];
pub(super) const MX_TILE: Tile = (1, 32);

/// Editors and scripts write 128 as 128.0 and as "128" too.
pub(super) fn size(value: &Value) -> Option<usize> {
    let size = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    (size >= 1.0 && size.fract() == 0.0).then_some(size as usize)
}

pub(super) fn tile(value: &Value) -> Option<Tile> {
    size(&value[0]).zip(size(&value[1]))
}

/// The values of an object, and nothing for anything else.
pub(super) fn members(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

impl Config {
    pub(crate) fn declared(&self) -> Result<Declared> {
        let Some((path, config)) = self.quantization_and_path() else {
            return Ok(Declared::default());
        };
        let method = match config["quant_method"].as_str() {
            Some(method) => method.to_lowercase(),
            None if config["quant_algo"].is_string() => "modelopt".into(),
            None if MLX_MODES.iter().any(|&mode| config["mode"] == mode) => "mlx".into(),
            None => String::new(),
        };
        let tiles = Vec::from_iter(tile(&config["weight_block_size"]));
        let mut declared = Declared { quantized: true, tiles, ..Declared::default() };
        let outcome = match METHODS.iter().find(|(names, _)| names.contains(&&*method)) {
            Some((_, declare)) => declare(config, &mut declared),
            None => Err(format!("the quantization method {}", config["quant_method"])),
        };
        outcome.map(|()| declared).map_err(|what| {
            Error::unsupported(path, format!("names {what}, which lowbit does not read"))
        })
    }
}

fn fp8(config: &Value, declared: &mut Declared) -> Outcome {
    declared.deepseek = true;
    declared.exponent_bytes = config["scale_fmt"] == "ue8m0";
    // `weight_block_size` is that of the dense layers. Others may be MX.
    if declared.exponent_bytes && !declared.tiles.is_empty() {
        declared.tiles.push(MX_TILE);
    }
    Ok(())
}

fn mxfp8(_: &Value, declared: &mut Declared) -> Outcome {
    declared.exponent_bytes = true;
    declared.tiles.push(MX_TILE);
    Ok(())
}

/// Any layer may override the config's mode, so affine layers are refused one by one.
fn mlx(_: &Value, declared: &mut Declared) -> Outcome {
    declared.mlx = true;
    Ok(())
}

fn compressed_tensors(config: &Value, declared: &mut Declared) -> Outcome {
    for weights in members(&config["config_groups"]).map(|group| &group["weights"]) {
        if weights["type"] == "int" || weights["symmetric"] == false {
            return Err("integer or asymmetric weights".into());
        }
        declared.tiles.extend(tile(&weights["block_structure"]));
        declared.tiles.extend(size(&weights["group_size"]).map(|cols| (1, cols)));
    }
    match members(&config["transform_config"]).next() {
        Some(_) => Err("transforms of the weights".into()),
        None => Ok(()),
    }
}
