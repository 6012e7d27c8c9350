//! The codec over slices, compiled for each format and for each instruction set.

use super::bits;
use lowbit_formats::{Format, Overflow, codec, random};

/// Runs a block with the widest vector instructions that this CPU has.
macro_rules! vectorised {
    ($body:expr) => {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || $body,
        )
    };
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

pub(super) use vectorised;

/// How values become codes.
#[derive(Clone, Copy)]
pub(super) enum Encoding {
    /// They are codes already.
    Raw,
    Nearest(Overflow),
    Stochastic(Overflow, u64),
}

impl Encoding {
    pub(super) fn new(overflow: Overflow, seed: Option<u64>) -> Self {
        seed.map_or(Self::Nearest(overflow), |seed| {
            Self::Stochastic(overflow, seed)
        })
    }
}

/// Decodes the codes from `first` on, `stride` apart, to the bits of f32 values.
pub(super) fn decode(bytes: &[u8], format: Format, first: usize, stride: usize, out: &mut [u32]) {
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
pub(super) fn codes(bytes: &[u8], format: Format, first: usize, stride: usize, out: &mut [u32]) {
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
pub(super) fn encode(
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

/// Calls `apply` on each block of `width` items and its partner. Common widths are unrolled.
#[inline(always)]
fn blocks<T>(
    items: &mut [u32],
    width: usize,
    partners: impl Iterator<Item = T>,
    apply: impl Fn(&mut [u32], T),
) {
    #[inline(always)]
    fn fixed<const N: usize, T>(
        items: &mut [u32],
        mut partners: impl Iterator<Item = T>,
        apply: impl Fn(&mut [u32], T),
    ) {
        let (whole, rest) = items.as_chunks_mut::<N>();
        for (block, partner) in whole.iter_mut().zip(partners.by_ref()) {
            apply(block, partner);
        }
        if let Some(partner) = partners.next() {
            apply(rest, partner);
        }
    }
    match width {
        16 => fixed::<16, T>(items, partners, apply),
        32 => fixed::<32, T>(items, partners, apply),
        _ => {
            for (block, partner) in items.chunks_mut(width).zip(partners) {
                apply(block, partner);
            }
        }
    }
}

/// Multiplies each block of `width` values by its scale.
pub(super) fn multiply(values: &mut [u32], width: usize, scales: &[u32]) {
    vectorised!(blocks(
        values,
        width,
        scales.iter(),
        #[inline(always)]
        |block, &scale| {
            for value in block {
                *value = (f32::from_bits(*value) * f32::from_bits(scale)).to_bits();
            }
        }
    ))
}

/// Divides each block of `width` values by its scale. A scale that is no divisor gives zeros.
pub(super) fn divide(values: &mut [u32], width: usize, scales: &[u32]) {
    vectorised!(blocks(
        values,
        width,
        scales.iter(),
        #[inline(always)]
        |block, &scale| {
            let keep = if lowbit_formats::scale::is_divisor(scale) {
                u32::MAX
            } else {
                0
            };
            for value in block {
                *value = (f32::from_bits(*value) / f32::from_bits(scale)).to_bits() & keep;
            }
        }
    ))
}

/// Raises each amax to the largest magnitude of its block of `width` values.
pub(super) fn raise_amax(values: &mut [u32], width: usize, amax: &mut [u32]) {
    vectorised!(blocks(
        values,
        width,
        amax.iter_mut(),
        #[inline(always)]
        |block, amax| {
            *amax = block
                .iter()
                .fold(0, |amax: u32, value| amax.max(value & codec::MAGNITUDE))
                .max(*amax);
        }
    ))
}

/// The largest finite magnitude.
pub(super) fn finite_amax(values: &[u32]) -> u32 {
    let finite = |magnitude| {
        if magnitude < codec::INFINITY {
            magnitude
        } else {
            0
        }
    };
    vectorised!(values.iter().fold(0, |amax: u32, value| {
        amax.max(finite(value & codec::MAGNITUDE))
    }))
}
