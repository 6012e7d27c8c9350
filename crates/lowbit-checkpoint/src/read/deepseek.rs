//! DeepSeek V4: the scales of `NAME.weight` are `NAME.scale`. Dense layers are FP8 in square blocks.
//! Experts are MXFP4, with two codes in each I8.

use super::{Reader, module_of, scaled};
use crate::{Entry, Result, Weight};
use safetensors::Dtype;

pub(super) fn weight<'a>(reader: &Reader<'a>, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
    let may_be_codes = (codes.is_narrow() || codes.is(Dtype::I8)) && scaled::has_rows(&codes);
    let module = module_of(codes.name).filter(|_| may_be_codes);
    // Many layouts have a `scale`, and some divide by it. Only the config or E8M0 marks this one.
    let is_deepseeks = |scales: &Entry| reader.declared.deepseek || scales.is(Dtype::F8_E8M0);
    let scales = module.and_then(|module| reader.find(module, "scale")).filter(is_deepseeks);
    scales.map(|scales| scaled::join(reader, codes, scales, None)).transpose()
}
