//! gpt-oss's MXFP4: `NAME_blocks` is `[E, N, K / 32, 16]` bytes, and `NAME_scales` is `[E, N, K / 32]`.

use super::Reader;
use crate::{Entry, Result, Weight};
use lowbit::Scheme;
use safetensors::Dtype;

/// The tensors that the unquantized model holds as `[E, K, N]`.
const TRANSPOSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

pub(super) fn weight<'a>(reader: &Reader<'a>, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let Some(stem) = codes.name.strip_suffix("blocks") else { return Ok(None) };
    let (Some(name), [leading @ .., blocks, 16], true) =
        (stem.strip_suffix(['_', '.']), codes.shape, codes.is(Dtype::U8))
    else {
        return Ok(None);
    };
    let shape = [leading, &[blocks.saturating_mul(32)]].concat();
    let scales = reader.scale(&codes, stem, "scales")?;
    Ok(Some(Weight {
        name: name.to_owned(),
        transposed: TRANSPOSED.iter().any(|ending| name.ends_with(ending)),
        ..Weight::new(codes, shape, Scheme::MXFP4, Some(scales))
    }))
}
