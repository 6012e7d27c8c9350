//! Work on blocks of values that share a scale. Left to itself, the compiler vectorises across
//! short blocks, with gathers, so these loops spell their vectors out.

use lowbit_formats::codec::{INFINITY, MAGNITUDE};
use lowbit_formats::scale::is_divisor;
use pulp::{Arch, Simd, WithSimd};

/// One pass over a block of f32 bits, with its partner: a scale or an amax.
trait Step<T> {
    fn run<S: Simd>(simd: S, vectors: &mut [S::u32s], rest: &mut [u32], partner: T);
}

struct Blocks<'a, P, K> {
    values: &'a mut [u32],
    width: usize,
    partners: P,
    _step: K,
}

impl<P: Iterator, K: Step<P::Item>> WithSimd for Blocks<'_, P, K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // With the width a constant, short blocks need no loop of their own.
        match self.width {
            16 => self.each(simd, 16),
            32 => self.each(simd, 32),
            width => self.each(simd, width),
        }
    }
}

impl<P: Iterator, K: Step<P::Item>> Blocks<'_, P, K> {
    #[inline(always)]
    fn each<S: Simd>(mut self, simd: S, width: usize) {
        let mut blocks = self.values.chunks_exact_mut(width);
        for (block, partner) in blocks.by_ref().zip(self.partners.by_ref()) {
            let (vectors, rest) = S::as_mut_simd_u32s(&mut block[..width]);
            K::run(simd, vectors, rest, partner);
        }
        if let Some(partner) = self.partners.next() {
            let (vectors, rest) = S::as_mut_simd_u32s(blocks.into_remainder());
            K::run(simd, vectors, rest, partner);
        }
    }
}

struct Multiply;

impl Step<&u32> for Multiply {
    #[inline(always)]
    fn run<S: Simd>(simd: S, vectors: &mut [S::u32s], rest: &mut [u32], &scale: &u32) {
        let scale = f32::from_bits(scale);
        for vector in vectors {
            *vector = pulp::cast(simd.mul_f32s(pulp::cast(*vector), simd.splat_f32s(scale)));
        }
        for value in rest {
            *value = (f32::from_bits(*value) * scale).to_bits();
        }
    }
}

struct Divide;

impl Step<&u32> for Divide {
    #[inline(always)]
    fn run<S: Simd>(simd: S, vectors: &mut [S::u32s], rest: &mut [u32], &scale: &u32) {
        if !is_divisor(scale) {
            vectors.fill(simd.splat_u32s(0));
            return rest.fill(0);
        }
        let scale = f32::from_bits(scale);
        for vector in vectors {
            *vector = pulp::cast(simd.div_f32s(pulp::cast(*vector), simd.splat_f32s(scale)));
        }
        for value in rest {
            *value = (f32::from_bits(*value) / scale).to_bits();
        }
    }
}

struct RaiseAmax;

impl Step<&mut u32> for RaiseAmax {
    #[inline(always)]
    fn run<S: Simd>(simd: S, vectors: &mut [S::u32s], rest: &mut [u32], amax: &mut u32) {
        let mut largest = simd.splat_u32s(*amax);
        for vector in vectors {
            largest = simd.max_u32s(largest, simd.and_u32s(*vector, simd.splat_u32s(MAGNITUDE)));
        }
        *amax = simd
            .reduce_max_f32s(pulp::cast(simd.min_u32s(largest, simd.splat_u32s(INFINITY))))
            .to_bits();
        for value in rest {
            *amax = (*value & MAGNITUDE).clamp(*amax, INFINITY);
        }
    }
}

/// Multiplies each block of `width` values by its scale.
pub(crate) fn multiply(values: &mut [u32], width: usize, scales: &[u32]) {
    Arch::new().dispatch(Blocks { values, width, partners: scales.iter(), _step: Multiply });
}

/// Divides each block of `width` values by its scale. A scale that is no divisor gives zeros.
pub(crate) fn divide(values: &mut [u32], width: usize, scales: &[u32]) {
    Arch::new().dispatch(Blocks { values, width, partners: scales.iter(), _step: Divide });
}

/// Raises each amax to the largest magnitude of its block of `width` values. NaN counts as infinity.
pub(crate) fn raise_amax(values: &mut [u32], width: usize, amax: &mut [u32]) {
    Arch::new().dispatch(Blocks { values, width, partners: amax.iter_mut(), _step: RaiseAmax });
}
