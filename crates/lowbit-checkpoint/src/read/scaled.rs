//! The layouts that name a weight's scales after it: `weight_scale` or `weight_scale_inv`, and for
//! NVFP4 `weight_scale_2` or `weight_global_scale`. They are those of compressed-tensors, ModelOpt,
//! Quark, DeepSeek V3 and `quant_method: mxfp8`.

use super::{MX, Reader, blocks, modelopt, no_scale, quark};
use crate::weight::Storage;
use crate::{Entry, Result, Weight};
use lowbit::{Block, DType, Global, Scale, Scheme};
use safetensors::Dtype;

pub(super) fn weight<'a>(reader: &Reader<'a>, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let packed = codes.name.strip_suffix("_packed").filter(|name| name.ends_with("weight"));
    let name = packed.unwrap_or(codes.name);
    let integer_weights = !codes.is_float() && name.ends_with("weight");
    let stacked_bytes = codes.is(Dtype::I8) && codes.shape.len() > 2;
    let may_be_codes = codes.is_narrow() || codes.is(Dtype::U8) || integer_weights || stacked_bytes;
    if !may_be_codes || !has_rows(&codes) {
        return Ok(None);
    }
    let Some(scales) = one_of(reader, name, ["_scale", "_scale_inv"])? else {
        return packed.map_or(Ok(None), |_| Err(no_scale(&codes, &format!("{name}_scale"))));
    };
    let global = one_of(reader, name, ["_global_scale", "_scale_2"])?;
    if scales.is(Dtype::F8_E4M3) && global.is_none() {
        let ending = if packed.is_some() { "_global_scale" } else { "_scale_2" };
        return Err(no_scale(&codes, &[name, ending].concat()));
    }
    let weight = Weight { name: name.to_owned(), ..join(reader, codes, scales, global)? };
    if packed.is_none() {
        reader.comfy.check_unmarked(&weight)?;
        modelopt::check_single_file(reader, &weight)?;
        quark::check_without_config(reader, &weight)?;
    }
    Ok(Some(weight))
}

pub(super) fn has_rows(codes: &Entry) -> bool {
    !codes.shape.is_empty() && !codes.is_empty()
}

/// The one tensor named `stem` and one of these endings, if there is one.
fn one_of<'a>(reader: &Reader<'a>, stem: &str, endings: [&str; 2]) -> Result<Option<Entry<'a>>> {
    match endings.map(|ending| reader.find(stem, ending)) {
        [Some(first), Some(second)] => {
            Err(first.error(format!("is ambiguous: {:?} could be the scale too", second.name)))
        }
        [first, second] => Ok(first.or(second)),
    }
}

/// Works out the scheme of codes from their types and shapes, and those of their scales.
pub(super) fn join<'a>(
    reader: &Reader<'a>,
    codes: Entry<'a>,
    scales: Entry<'a>,
    global: Option<Entry<'a>>,
) -> Result<Weight<'a>> {
    let scale = match (scales.dtype(), global) {
        (Some(DType::E4M3), Some(global)) if global.name.ends_with("_2") => {
            Scale::E4M3(Global::Multiplies)
        }
        (Some(DType::E4M3), Some(_)) => Scale::E4M3(Global::Divides),
        (_, Some(global)) => return Err(global.error("needs block scales in F8_E4M3")),
        (Some(DType::U8 | DType::E8M0), None) => MX,
        _ => Scale::F32,
    };
    let (element, shape, block) = match codes.dtype().filter(|_| codes.is_narrow()) {
        Some(element) => {
            let block = blocks::infer(codes.shape, &scales, &reader.declared.tiles)?;
            (element, codes.shape.to_vec(), block)
        }
        None => unpacked(reader, &codes, &scales, scale)?,
    };
    // Blocks that are not MX's may have E8M0 scales all the same. They load as floats.
    let exponents = scales.is(Dtype::F8_E8M0) || scale == MX && reader.declared.exponent_bytes;
    let as_floats = exponents && block != Block::Tile { rows: 1, cols: 32 };
    let scheme = Scheme::new(element, block, if as_floats { Scale::F32 } else { scale })
        .map_err(|error| scales.error(format!("cannot be used: {error}")))?;
    let storage = Storage { exponent_bytes: as_floats, ..Storage::default() };
    Ok(Weight { global, storage, ..Weight::new(codes, shape, scheme, Some(scales)) })
}

/// The element, shape and block of codes that are packed in bytes. The number of scales gives the
/// length of a row, and that gives the width of a code.
fn unpacked(
    reader: &Reader,
    codes: &Entry,
    scales: &Entry,
    scale: Scale,
) -> Result<(DType, Vec<usize>, Block)> {
    let signed_bytes =
        codes.is(Dtype::I8) && (scales.is(Dtype::F8_E8M0) || reader.declared.deepseek);
    let width = match scale {
        Scale::E4M3(_) if codes.is(Dtype::U8) => 16,
        MX if codes.is(Dtype::U8) || signed_bytes => 32,
        _ => {
            let (codes_type, scales_type) = (codes.type_name(), scales.type_name());
            return Err(codes.error(format!(
                "is {codes_type} with {scales_type} scales, which is no floating-point scheme"
            )));
        }
    };
    let mut shape = codes.shape.to_vec();
    let last = shape.len() - 1;
    let (bytes, k) = (shape[last], scales.len() / (codes.len() / shape[last]) * width);
    shape[last] = k;
    let element = match () {
        () if 2 * bytes == k => DType::E2M1,
        // compressed-tensors has only this FP6 type. Quark has both, under the name `weight`.
        () if 4 * bytes == 3 * k && scale == MX && codes.name.ends_with("_packed") => DType::E2M3,
        () if 4 * bytes == 3 * k && scale == MX => quark::fp6_element(reader, codes)?,
        () => {
            return Err(scales.error(format!(
                "has shape {:?}, which does not fit packed codes of shape {:?}",
                scales.shape, codes.shape
            )));
        }
    };
    let block = blocks::infer(&shape, scales, &[(1, width)])?;
    Ok((element, shape, block))
}
