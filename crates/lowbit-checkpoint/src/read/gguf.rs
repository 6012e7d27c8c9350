//! GGUF's MXFP4 and NVFP4. Scales are inside the blocks, and NVFP4 may have a global `NAME.scale`.

use super::Reader;
use crate::entry::Stored;
use crate::{Entry, Result, Weight};

pub(super) fn weight<'a>(reader: &Reader<'a>, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let Stored::Gguf(kind) = codes.stored else { return Ok(None) };
    let Some(scheme) = kind.scheme() else { return Ok(None) };
    let module = codes.name.strip_suffix("weight").filter(|_| scheme.global().is_some());
    let global = module.and_then(|module| reader.find(module, "scale"));
    Ok(Some(Weight { global, ..Weight::new(codes, codes.shape.to_vec(), scheme, None) }))
}
