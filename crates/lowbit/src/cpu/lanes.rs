//! The codec over slices, compiled for each format and for each instruction set.

use super::bits;
use lowbit_formats::{
    Format, Global, Overflow, Scale, Scheme, codec, exact::Floats, random, scale,
};

/// Runs a block with the widest vector instructions that this CPU has. Only what is inlined into
/// it gets them.
macro_rules! vectorised {
    ($body:expr) => {
        dispatch(
            #[inline(always)]
            || $body,
        )
    };
}

/// The `FnOnce` bound makes the closure need no shim, which would not be inlined.
#[inline(always)]
fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// [`vectorised`], with a run-time format as the constant `$name`, so that the codec folds.
macro_rules! with_format {
    ($format:expr, $name:ident => $body:expr) => {
        with_format!($format, $name => $body; F32 F16 BF16 E4M3 E5M2 E4M3_FNUZ E5M2_FNUZ E2M3 E3M2 E2M1 E8M0)
    };
    ($format:expr, $name:ident => $body:expr; $($each:ident)*) => {
        match $format {
            $(Format::$each => {
                const $name: Format = Format::$each;
                vectorised!($body)
            })*
            _ => unreachable!("every `Format` constant is listed"),
        }
    };
}

/// How values become codes.
#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    /// They are codes already.
    Raw,
    Nearest(Overflow),
    Stochastic(Overflow, u64),
}

impl Encoding {
    pub(crate) fn new(overflow: Overflow, seed: Option<u64>) -> Self {
        seed.map_or(Self::Nearest(overflow), |seed| Self::Stochastic(overflow, seed))
    }
}

/// Decodes the codes from `first` on, `stride` apart, to the bits of f32 values.
pub(crate) fn decode(bytes: &[u8], format: Format, first: usize, stride: usize, out: &mut [u32]) {
    with_format!(format, FORMAT => if stride == 1 {
        bits::load(bytes, FORMAT.bits(), first, out, #[inline(always)] |code| codec::decode(code, FORMAT));
    } else {
        gather(bytes, FORMAT.bits(), first, stride, out);
        for value in out {
            *value = codec::decode(*value, FORMAT);
        }
    })
}

/// Reads the codes from `first` on, `stride` apart.
pub(crate) fn codes(bytes: &[u8], format: Format, first: usize, stride: usize, out: &mut [u32]) {
    with_format!(format, FORMAT => if stride == 1 {
        bits::load(bytes, FORMAT.bits(), first, out, |code| code);
    } else {
        gather(bytes, FORMAT.bits(), first, stride, out);
    })
}

#[inline(always)]
fn gather(bytes: &[u8], width: u32, first: usize, stride: usize, out: &mut [u32]) {
    for (i, out) in out.iter_mut().enumerate() {
        *out = bits::code(bytes, width, first + i * stride);
    }
}

/// Packs the bits of f32 values, the first of which has logical index `index`.
pub(crate) fn encode(
    values: &[u32],
    format: Format,
    encoding: Encoding,
    index: usize,
    out: &mut [u8],
) {
    match encoding {
        Encoding::Raw => {
            with_format!(format, FORMAT => bits::store(values, FORMAT.bits(), out, |code, _| code))
        }
        Encoding::Nearest(overflow) => with_format!(format, FORMAT => {
            bits::store(values, FORMAT.bits(), out, #[inline(always)] |value, _| codec::encode(value, FORMAT, overflow))
        }),
        Encoding::Stochastic(overflow, seed) => {
            let [first, second] = random::keys(seed, (index as u64 >> 32) as u32);
            with_format!(format, FORMAT => bits::store(values, FORMAT.bits(), out, #[inline(always)] |value, position| {
                let random = random::random_bits((index as u32).wrapping_add(position), first, second);
                codec::encode_stochastic(value, random, FORMAT, overflow)
            }))
        }
    }
}

/// The largest magnitude, NaN above all.
pub(crate) fn amax(values: &[u32]) -> u32 {
    vectorised!(values.iter().fold(0, |amax: u32, value| amax.max(value & codec::MAGNITUDE)))
}

/// Replaces each block's amax by the code of its scale.
pub(crate) fn scale_codes(amax: &mut [u32], global: u32, scheme: Scheme) {
    // Each arm knows its kind of scale, so its loop has no branch.
    macro_rules! for_each_kind {
        ($($kind:pat),*) => {
            vectorised!(match scheme.scale() {
                $($kind => for amax in amax {
                    *amax = scale::scale_code(*amax, global, scheme, Floats::Ieee);
                })*
            })
        };
    }
    for_each_kind!(
        Scale::F32,
        Scale::PowerOfTwo(_),
        Scale::E8M0(_),
        Scale::E4M3(Global::Multiplies),
        Scale::E4M3(Global::Divides)
    );
}

/// Combines stored scales with the whole-tensor one.
pub(crate) fn apply_global(scales: &mut [u32], global: u32, convention: Global) {
    vectorised!(for stored in scales {
        *stored = scale::block_scale(*stored, global, Some(convention), Floats::Ieee);
    });
}

/// The largest finite magnitude.
pub(crate) fn finite_amax(values: &[u32]) -> u32 {
    let key = vectorised!(
        values
            .iter()
            .fold(scale::finite_key(0), |key, &value| { key.max(scale::finite_key(value)) })
    );
    scale::magnitude_of_key(key)
}
