//! MLX: codes fill U32 words from the low bits, so their bytes are in lowbit's order. `NAME.scales`
//! holds a byte for each block.

use super::{Reader, module_of, widened};
use crate::weight::Storage;
use crate::{Entry, Result, Weight};
use lowbit::Scheme;
use safetensors::Dtype;

/// Each mode, by the words that share a scale. As these differ, shapes settle a layer's mode, whether
/// it has the config's default or an override. mlx-lm infers it in the same way.
const MODES: [(usize, Scheme); 3] = [(2, Scheme::NVFP4), (4, Scheme::MXFP4), (8, Scheme::MXFP8)];

pub(super) fn weight<'a>(reader: &Reader<'a>, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let Some(module) = module_of(codes.name).filter(|_| codes.is(Dtype::U32)) else {
        return Ok(None);
    };
    let scales = match reader.find(module, "scales") {
        None if !reader.declared.mlx => return Ok(None),
        _ => reader.scale(&codes, module, "scales")?,
    };
    if !scales.is(Dtype::U8) {
        return Err(codes.error("is in MLX's affine mode, which is integer quantization"));
    }
    let fits = |(words, _): &(usize, Scheme)| scales.len() * words == codes.len();
    let Some((_, scheme)) = MODES.into_iter().find(fits) else {
        return Err(scales.error(format!(
            "has shape {:?}, which fits no mode of MLX on words of shape {:?}",
            scales.shape, codes.shape
        )));
    };
    let shape = widened(&codes, 32 / scheme.element().bits() as usize);
    Ok(Some(Weight {
        global: scheme.global().and_then(|_| reader.find(module, "global_scale")),
        storage: Storage { global_is_amax: true, ..Storage::default() },
        ..Weight::new(codes, shape, scheme, Some(scales))
    }))
}
