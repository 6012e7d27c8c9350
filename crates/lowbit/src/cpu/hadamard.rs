//! The rotation on the host. Each step is a plain loop over all the values, which the compiler vectorises.

use crate::tensor::Hadamard;
use lowbit_formats::codec::SIGN;
use lowbit_kernels::hadamard::{Signs, normalizer, rotation_input, rotation_result};
use pulp::{Arch, Simd, WithSimd};

const LARGEST_BLOCK: usize = 128;

/// A rotation whose size has been checked, with the sign bit of each column. Shorter blocks repeat theirs.
pub(crate) struct HostRotation {
    size: usize,
    before: [u32; LARGEST_BLOCK],
    after: [u32; LARGEST_BLOCK],
}

impl HostRotation {
    pub(crate) fn new(rotation: Hadamard) -> Self {
        let signs = |when| {
            let negates = |col| rotation.when() == when && rotation.negates(col);
            std::array::from_fn(|col| if negates(col) { SIGN } else { 0 })
        };
        Self { size: rotation.size(), before: signs(Signs::Before), after: signs(Signs::After) }
    }

    /// Rotates whole blocks of f32 bits.
    pub(crate) fn apply(&self, values: &mut [u32]) {
        Arch::new().dispatch(Blocks { rotation: self, values });
    }

    #[inline(always)]
    fn blocks(&self, values: &mut [u32]) {
        for values in values.chunks_mut(LARGEST_BLOCK) {
            for (value, &sign) in values.iter_mut().zip(&self.before) {
                *value = rotation_input(*value, sign).to_bits();
            }
        }
        let sums: &mut [f32] = bytemuck::cast_slice_mut(values);
        if self.size > 64 {
            butterfly::<64>(sums);
        }
        if self.size > 32 {
            butterfly::<32>(sums);
        }
        if self.size > 16 {
            butterfly::<16>(sums);
        }
        butterfly::<8>(sums);
        butterfly::<4>(sums);
        butterfly::<2>(sums);
        butterfly::<1>(sums);
        let normalizer = normalizer(self.size);
        for values in values.chunks_mut(LARGEST_BLOCK) {
            for (value, &sign) in values.iter_mut().zip(&self.after) {
                *value = rotation_result(f32::from_bits(*value), sign, normalizer);
            }
        }
    }
}

/// One stage, between values that are `GAP` apart.
#[inline(always)]
fn butterfly<const GAP: usize>(values: &mut [f32]) {
    for [low, high] in values.as_chunks_mut::<GAP>().0.as_chunks_mut::<2>().0 {
        for i in 0..GAP {
            (low[i], high[i]) = (low[i] + high[i], low[i] - high[i]);
        }
    }
}

struct Blocks<'a> {
    rotation: &'a HostRotation,
    values: &'a mut [u32],
}

impl WithSimd for Blocks<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        self.rotation.blocks(self.values);
    }
}
