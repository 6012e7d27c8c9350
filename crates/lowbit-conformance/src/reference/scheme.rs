//! Quantizing, block by block, with the host's IEEE f32 arithmetic.

use super::Float;
use lowbit::{Block, DType, Global, Overflow, Scale, ScaleRule, Scheme};

/// A quantized tensor, in row-major order.
#[derive(Clone, Debug)]
pub struct Blocks {
    scheme: Scheme,
    /// The block of each value.
    owners: Vec<usize>,
    /// The code of each value.
    pub codes: Vec<u32>,
    /// The stored scale of each block.
    pub scales: Vec<f32>,
    /// The whole-tensor scale of a two-level scheme.
    pub global: Option<f32>,
}

/// The block of each value, and the number of blocks.
fn owners(shape: &[usize], block: Block) -> (Vec<usize>, usize) {
    let from_end = |axis: usize| shape.iter().rev().nth(axis).copied().unwrap_or(1);
    let (len, cols, height) = (shape.iter().product::<usize>(), from_end(0), from_end(1));
    let matrices: usize = shape.iter().rev().skip(2).product();
    match block {
        Block::Tensor => (vec![0; len], 1),
        Block::Row => ((0..len).map(|i| i / cols).collect(), matrices * height),
        Block::Tile { rows, cols: width } => {
            let (rows, width) = (rows as usize, width as usize);
            let (down, across) = (height.div_ceil(rows), cols.div_ceil(width));
            let owner = |i: usize| {
                (i / cols / height * down + i / cols % height / rows) * across + i % cols / width
            };
            ((0..len).map(owner).collect(), matrices * down * across)
        }
    }
}

/// The exponent that a rule gives, from -127 to 127.
fn exponent(amax: f32, element: Float, rule: ScaleRule) -> i32 {
    let floor_log2 =
        |value: f64| (-200..200).rfind(|&power| 2f64.powi(power) <= value).unwrap_or(-200);
    let ceil_log2 =
        |value: f64| (-200..200).find(|&power| 2f64.powi(power) >= value).unwrap_or(200);
    let (amax, emax) = (f64::from(amax), floor_log2(element.max()));
    let exponent = match rule {
        ScaleRule::Floor => floor_log2(amax) - emax,
        ScaleRule::Ceil => ceil_log2(amax) - emax,
        ScaleRule::RatioCeil => ceil_log2(amax / element.max()),
        ScaleRule::Even => {
            let unit = 2f64.powi(floor_log2(amax) - element.mantissa as i32);
            floor_log2((amax / unit).round_ties_even() * unit) - emax
        }
    };
    exponent.clamp(-127, 127)
}

fn stored_scale(amax: f32, global: f32, scheme: Scheme) -> f32 {
    let element = Float::of(scheme.element());
    let ratio = amax / element.max() as f32;
    let e4m3 = |value: f32| Float::of(DType::E4M3).round(value.into()).max(2f64.powi(-9)) as f32;
    match scheme.scale() {
        _ if !amax.is_finite() => f32::NAN,
        Scale::F32 => ratio.max(f32::MIN_POSITIVE),
        Scale::PowerOfTwo(rule) => 2f64.powi(exponent(amax, element, rule).max(-126)) as f32,
        Scale::E8M0(rule) => 2f64.powi(exponent(amax, element, rule)) as f32,
        Scale::E4M3(Global::Multiplies) => e4m3(ratio / global),
        Scale::E4M3(Global::Divides) => e4m3(ratio * global),
    }
}

impl Blocks {
    /// Quantizes `values`, taking each block's scale from its amax.
    pub fn quantize(values: &[f32], shape: &[usize], scheme: Scheme) -> Self {
        Self::with_amax(values, shape, scheme, None)
    }

    /// Quantizes `values`, taking the whole-tensor scale from a `known` amax if there is one.
    pub fn with_amax(values: &[f32], shape: &[usize], scheme: Scheme, known: Option<f32>) -> Self {
        let (owners, count) = owners(shape, scheme.block());
        let mut amax = vec![0f32; count];
        for (value, &owner) in values.iter().zip(&owners) {
            amax[owner] = amax[owner].max(if value.is_nan() { f32::INFINITY } else { value.abs() });
        }
        let finite_amax = values
            .iter()
            .filter(|value| value.is_finite())
            .fold(0f32, |amax, value| amax.max(value.abs()));
        let finite_amax = known.unwrap_or(finite_amax);
        if let (Block::Tensor, Some(known)) = (scheme.block(), known) {
            amax[0] = known;
        }
        let range = 448.0 * Float::of(scheme.element()).max() as f32;
        let global = match scheme.scale() {
            Scale::E4M3(Global::Multiplies) => Some((finite_amax / range).max(f32::MIN_POSITIVE)),
            Scale::E4M3(Global::Divides) => {
                Some((range / finite_amax).min(1.0 / f32::MIN_POSITIVE))
            }
            _ => None,
        };
        let scales =
            amax.iter().map(|&amax| stored_scale(amax, global.unwrap_or(1.0), scheme)).collect();
        Self::with_scales(values, shape, scheme, scales, global)
    }

    /// Quantizes `values` with these scales.
    pub fn with_scales(
        values: &[f32],
        shape: &[usize],
        scheme: Scheme,
        scales: Vec<f32>,
        global: Option<f32>,
    ) -> Self {
        let blocks = Self::from_codes(Vec::new(), shape, scheme, scales, global);
        let code = |(i, value): (usize, &f32)| match blocks.scale_of(i) {
            scale if !scale.is_finite() || scale == 0.0 => 0,
            scale => {
                Float::of(scheme.element()).nearest((value / scale).into(), Overflow::Saturate)
            }
        };
        Self { codes: values.iter().enumerate().map(code).collect(), ..blocks }
    }

    /// Joins codes to their scales.
    pub fn from_codes(
        codes: Vec<u32>,
        shape: &[usize],
        scheme: Scheme,
        scales: Vec<f32>,
        global: Option<f32>,
    ) -> Self {
        Self { scheme, owners: owners(shape, scheme.block()).0, codes, scales, global }
    }

    /// The f32 that multiplies the code at an index.
    pub fn scale_of(&self, index: usize) -> f32 {
        let stored = self.scales[self.owners[index]];
        let scale = match (self.scheme.scale(), self.global) {
            (Scale::E4M3(Global::Multiplies), Some(global)) => stored * global,
            (Scale::E4M3(Global::Divides), Some(global)) => stored / global,
            _ => return stored,
        };
        if stored != 0.0 && scale.abs() < f32::MIN_POSITIVE {
            f32::MIN_POSITIVE.copysign(scale)
        } else {
            scale
        }
    }

    /// The f32 product of each code and its scale.
    pub fn dequantize(&self) -> Vec<f32> {
        let element = Float::of(self.scheme.element());
        self.codes
            .iter()
            .enumerate()
            .map(|(i, &code)| element.value(code) as f32 * self.scale_of(i))
            .collect()
    }
}
