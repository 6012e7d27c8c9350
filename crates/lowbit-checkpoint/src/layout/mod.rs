//! The layouts that are written: what each can hold, and its tensors.

pub(crate) mod config;

use crate::architecture::Stack;
use crate::container::Planned;
use crate::described::{self, SCALES, global_ending};
use crate::entry::stored_type;
use crate::read::blocks::even_rival;
use lowbit::{Block, DType, Global, Scale, Scheme};
use safetensors::Dtype;
use std::fmt;

/// How quantized tensors are named, shaped and announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// The layout of the `compressed-tensors` library, which `transformers` and vLLM load.
    CompressedTensors,
    /// DeepSeek's, for `fp8-block` on whole blocks.
    DeepSeek,
    /// gpt-oss's, for its stacked experts in `mxfp4`.
    GptOss,
    /// lowbit's own, which holds every scheme and shape.
    Lowbit,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::CompressedTensors => "compressed-tensors",
            Self::DeepSeek => "deepseek",
            Self::GptOss => "gpt-oss",
            Self::Lowbit => described::KEY,
        })
    }
}

impl std::str::FromStr for Layout {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let all = [Self::CompressedTensors, Self::DeepSeek, Self::GptOss, Self::Lowbit];
        let found = all.into_iter().find(|layout| layout.to_string().eq_ignore_ascii_case(name));
        found.ok_or("expected compressed-tensors, deepseek, gpt-oss or lowbit")
    }
}

/// The name of a scheme in compressed-tensors, if that reads it back correctly.
fn compressed_format(scheme: Scheme) -> Option<&'static str> {
    let width = if let Block::Tile { cols, .. } = scheme.block() { cols } else { 0 };
    match (scheme.element(), scheme.scale(), width) {
        (DType::E4M3, Scale::F32 | Scale::PowerOfTwo(_), _) => Some("float-quantized"),
        (DType::E4M3, Scale::E8M0(_), 32) => Some("mxfp8-quantized"),
        (DType::E2M3, Scale::E8M0(_), 32) => Some("mxfp6-pack-quantized"),
        (DType::E2M1, Scale::E8M0(_), 32) => Some("mxfp4-pack-quantized"),
        (DType::E2M1, Scale::E4M3(Global::Divides), 16) => Some("nvfp4-pack-quantized"),
        _ => None,
    }
}

impl Layout {
    /// `scheme`, with its whole-tensor scale as this layout stores it.
    pub(crate) fn adapt(self, scheme: Scheme) -> Scheme {
        let divided = Scheme::new(scheme.element(), scheme.block(), Scale::E4M3(Global::Divides));
        let wanted = self == Self::CompressedTensors && scheme.global().is_some();
        divided.ok().filter(|_| wanted).unwrap_or(scheme)
    }

    /// Why this layout cannot hold a tensor, if it cannot. With no config, readers go by shapes.
    pub(crate) fn objection(
        self,
        name: &str,
        shape: &[usize],
        scheme: Scheme,
        has_config: bool,
    ) -> Option<String> {
        let (rows, cols) = match (self, scheme.block()) {
            (Self::Lowbit, _) => return None,
            (_, Block::Tile { rows, cols }) => (rows as usize, cols as usize),
            _ => (1, 1),
        };
        let (n, k) = match (self, shape) {
            (Self::GptOss, &[_, n, k])
                if Stack::of(name).is_some_and(|it| it.0 != Stack::Other) =>
            {
                (n, k)
            }
            (Self::GptOss, _) => return Some("it takes only stacked experts".into()),
            (_, &[n, k]) if name.ends_with(".weight") => (n, k),
            _ => return Some("it takes only matrices named *.weight".into()),
        };
        let fits = match self {
            Self::GptOss => compressed_format(scheme) == compressed_format(Scheme::MXFP4),
            Self::DeepSeek => {
                (scheme.element(), rows, cols) == (DType::E4M3, 128, 128)
                    && scheme.scale_dtype() == DType::F32
            }
            _ => compressed_format(scheme).is_some(),
        };
        let unclear = !has_config && even_rival(n, k, (rows, cols)).is_some();
        let needs_whole = self == Self::DeepSeek || scheme.scale_dtype() != DType::F32 || unclear;
        if !fits && self == Self::CompressedTensors && scheme == Scheme::NVFP4 {
            Some("it divides by the whole-tensor scale, and inverting that would round it".into())
        } else if !fits {
            Some(format!("it has no {scheme}"))
        } else if needs_whole && (n % rows != 0 || k % cols != 0) {
            Some(format!("shape {shape:?} is ragged against blocks of {rows}x{cols}"))
        } else {
            None
        }
    }

    /// The codes, the scales and any whole-tensor scale of a tensor.
    pub(crate) fn tensors(self, name: &str, shape: &[usize], scheme: Scheme) -> Vec<Planned> {
        let planned =
            |ending, dtype, shape| Planned { name: [name, ending].concat(), dtype, shape };
        let (bits, len) = (scheme.element().bits() as usize, shape.iter().product::<usize>());
        let dtype = if bits == 8 { stored_type(scheme.element()) } else { Dtype::U8 };
        let codes = match self {
            // A loader that skips an unknown method must trip on the shape, and not run garbage.
            Self::Lowbit => planned("", dtype, vec![(len * bits).div_ceil(8)]),
            Self::GptOss => planned("_blocks", dtype, vec![shape[0], shape[1], shape[2] / 32, 16]),
            _ if bits == 8 => planned("", dtype, shape.to_vec()),
            _ => planned("_packed", dtype, vec![shape[0], shape[1] * bits / 8]),
        };
        let scale_type = match scheme.scale_dtype() {
            DType::E8M0 => Dtype::U8,
            other => stored_type(other),
        };
        let scale_shape = Some(scheme.scale_shape(shape)).filter(|shape| !shape.is_empty());
        let ending = match self {
            Self::DeepSeek => "_scale_inv",
            Self::GptOss => "_scales",
            _ => SCALES,
        };
        let scales = planned(ending, scale_type, scale_shape.unwrap_or(vec![1]));
        let global = scheme.global().map(|it| planned(global_ending(it), Dtype::F32, vec![1]));
        [codes, scales].into_iter().chain(global).collect()
    }
}
