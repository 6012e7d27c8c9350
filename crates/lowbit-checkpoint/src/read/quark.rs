//! AMD Quark's config, and what cannot be read without it. Its tensors are read by [`super::scaled`].

use super::methods::{Declared, Outcome, members, size, tile};
use super::{MX, Reader};
use crate::{Entry, Result, Weight};
use lowbit::DType;
use safetensors::Dtype;
use serde_json::Value;

pub(super) fn declare(config: &Value, declared: &mut Declared) -> Outcome {
    if config["export"]["weight_format"] == "fake_quantized" {
        return Err("the weight format \"fake_quantized\"".into());
    }
    // These rotations are applied to a layer's input as it runs, and its weights expect them.
    let is_online = |it: &Value| it["online_r1_rotation"] == true || it["r4"] == true;
    let algorithms = &config["algo_config"];
    if algorithms.as_array().into_iter().flatten().chain([algorithms]).any(is_online) {
        return Err("an online rotation".into());
    }
    declared.exponent_bytes = true;
    let overrides = ["layer_quant_config", "layer_type_quant_config"].map(|key| &config[key]);
    let layers = overrides.into_iter().flat_map(members).chain([&config["global_quant_config"]]);
    let mut weights = layers.map(|layer| &layer["weight"]).filter(|spec| !spec.is_null());
    weights.try_for_each(|spec| declare_weights(spec, declared))
}

fn declare_weights(spec: &Value, declared: &mut Declared) -> Outcome {
    // NVFP4 is FP4 with a second stage that quantizes its scales. Its tensors are as ModelOpt's.
    if let Some([codes, scales]) = spec.as_array().map(Vec::as_slice)
        && codes["dtype"] == "fp4"
        && scales["dtype"] == "fp8_e4m3"
        && scales["is_scale_quant"] == true
    {
        return declare_weights(codes, declared);
    }
    match spec["dtype"].as_str() {
        Some("fp8_e4m3" | "fp8_e5m2" | "fp4" | "bfloat16" | "float16") => {}
        Some("fp6_e2m3") => declared.fp6.push(DType::E2M3),
        Some("fp6_e3m2") => declared.fp6.push(DType::E3M2),
        _ if spec.is_array() => return Err("weights that are quantized in several stages".into()),
        _ => return Err(format!("weights of the type {}", spec["dtype"])),
    }
    if spec["symmetric"] == false {
        return Err("asymmetric weights".into());
    } else if spec["scale_format"] == "e5m3" {
        return Err("scales in E5M3".into());
    }
    // The scales of a square matrix have the same shape along either axis.
    match (spec["qscheme"].as_str(), spec["ch_axis"].as_i64()) {
        (Some("per_channel"), Some(axis @ (1 | -1)))
        | (Some("per_group"), Some(axis @ (0 | -2))) => {
            return Err(format!("scales with ch_axis {axis}"));
        }
        (Some("per_group"), _) => {
            declared.tiles.extend(size(&spec["group_size"]).map(|it| (1, it)))
        }
        (Some("per_block"), _) => declared.tiles.extend(tile(&spec["block_size"])),
        _ => {}
    }
    Ok(())
}

/// Which FP6 type packed codes hold.
pub(super) fn fp6_element(reader: &Reader, codes: &Entry) -> Result<DType> {
    match reader.declared.fp6.split_first() {
        Some((first, rest)) if rest.iter().all(|other| other == first) => Ok(*first),
        _ => Err(codes.error(
            "is ambiguous: it may be E2M3 or E3M2; give a folder whose config names only one",
        )),
    }
}

/// Quark's type `mx` stores each exponent as a signed byte with no bias, under the names and shapes
/// of MXFP4. Read as E8M0, its usual 2^-8 would be 2^121, which no real weight's scale comes near.
pub(super) fn check_without_config(reader: &Reader, weight: &Weight) -> Result<()> {
    const SAMPLE: usize = 4096;
    let suspect =
        !reader.declared.quantized && weight.scheme.scale() == MX && weight.codes.is(Dtype::U8);
    let Some(scales) = weight.scales.filter(|it| suspect && it.is(Dtype::U8)) else {
        return Ok(());
    };
    if scales.bytes.iter().take(SAMPLE).any(|byte| (224..255).contains(byte)) {
        return Err(scales.error(
            "is ambiguous: as E8M0 it holds scales over 2^96, so it may hold signed exponents; give its folder",
        ));
    }
    Ok(())
}
