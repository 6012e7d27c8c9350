//! Low-precision elements for plain CubeCL kernels, as words that hold several.
//!
//! The functions convert in software, which gives the same bits on every device. Each has a twin
//! whose name ends in `_on`, which uses the instructions of a [`Target`].

use crate::isa::Target;
use crate::isa::convert::{Range, decode, encode};
use crate::packing::{RUN, word_group, words_for};
use crate::require;
use cubecl::ir::ConstantValue;
use cubecl::{intrinsic, prelude::*};
use lowbit_formats::{DType, Element, Format, Overflow};
use pliron::r#type::TypeHandle;
use std::marker::PhantomData;

/// A `u32` word of packed `E` values, the first in the lowest bits. A kernel can take
/// `&[Packed<E>]`, `&mut [Packed<E>]` or `&Tensor<Packed<E>>`.
///
/// ```
/// use cubecl::prelude::*;
/// use lowbit_formats::Element;
/// use lowbit_kernels::packed::{Packed, pack, unpack};
///
/// #[cube(launch)]
/// fn double<E: Element>(x: &[Packed<E>], y: &mut [Packed<E>]) {
///     if ABSOLUTE_POS < x.len() {
///         let mut values = unpack::<E>(x[ABSOLUTE_POS]);
///         #[unroll]
///         for i in 0..values.len() {
///             values[i] *= 2.0f32;
///         }
///         y[ABSOLUTE_POS] = pack::<E>(&values);
///     }
/// }
/// # fn main() {}
/// ```
///
/// FP6 codes straddle words, so they are read and written only as runs, with [`load_run()`] and
/// [`store_run()`].
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Packed<E>(u32, PhantomData<E>);

impl<E: Element> CubeType for Packed<E> {
    type ExpandType = NativeExpand<Self>;
}

impl<E: Element> CubeDebug for Packed<E> {}

impl<E: Element> NativeAssign for Packed<E> {}

impl<E: Element> CubePrimitive for Packed<E> {
    type Scalar = u32;
    type Size = Const<1>;
    type WithScalar<S: Scalar> = S;

    fn __expand_as_type(scope: &Scope) -> TypeHandle {
        u32::__expand_as_type(scope)
    }

    fn from_const_value(value: ConstantValue) -> Self {
        Self(u32::from_const_value(value), PhantomData)
    }
}

/// A target with no instructions of its own. Its code compiles in every language.
const SOFTWARE: Target = Target::WGSL;
/// Rounding is as in `Tensor::cast`.
const SATURATING: Range = Range::Any(Overflow::Saturate);

/// The bits of a word.
#[cube]
pub fn to_bits<E: Element>(word: Packed<E>) -> u32 {
    intrinsic!(|_| word.expand.into())
}

/// The word with these bits.
#[cube]
pub fn from_bits<E: Element>(bits: u32) -> Packed<E> {
    intrinsic!(|_| bits.expand.into())
}

/// Refuses a format that has no whole number of codes in a word.
#[cube]
fn require_no_straddling(#[comptime] format: Format) {
    require(
        comptime![32 % format.bits() == 0],
        comptime![format!(
            "{} codes straddle words, so they need `load_run` and `store_run`",
            DType::from(format)
        )],
    );
}

/// The values of a word: 8 of FP4, 4 of FP8, or 2 of a 16-bit type.
#[cube]
pub fn unpack<E: Element>(word: Packed<E>) -> Array<f32> {
    unpack_on::<E>(word, SOFTWARE)
}

/// [`unpack()`], with the instructions of `target`.
#[cube]
pub fn unpack_on<E: Element>(word: Packed<E>, #[comptime] target: Target) -> Array<f32> {
    let format = comptime![E::FORMAT];
    require_no_straddling(format);
    let mut words = Array::<u32>::new(1usize);
    words[0] = to_bits::<E>(word);
    decode(&words, comptime![word_group(format)], format, target)
}

/// As many values as fill a word, rounded to nearest, ties to even. Overflow saturates.
#[cube]
pub fn pack<E: Element>(values: &Array<f32>) -> Packed<E> {
    pack_on::<E>(values, SOFTWARE)
}

/// [`pack()`], with the instructions of `target`.
#[cube]
pub fn pack_on<E: Element>(values: &Array<f32>, #[comptime] target: Target) -> Packed<E> {
    let format = comptime![E::FORMAT];
    require_no_straddling(format);
    let (given, len) = (values.len(), comptime![word_group(format)]);
    require(
        comptime![given == len],
        comptime![format!("a word of {} holds {len} values, not {given}", DType::from(format))],
    );
    let words = encode(values, len, format, SATURATING, target);
    from_bits::<E>(words[0])
}

/// The [`RUN`] values from number `run * RUN` on, in any format.
#[cube]
pub fn load_run<E: Element>(words: &[Packed<E>], run: usize) -> Array<f32> {
    load_run_on::<E>(words, run, SOFTWARE)
}

/// [`load_run()`], with the instructions of `target`.
#[cube]
pub fn load_run_on<E: Element>(
    words: &[Packed<E>],
    run: usize,
    #[comptime] target: Target,
) -> Array<f32> {
    let count = comptime![words_for(RUN, E::FORMAT)];
    let mut codes = Array::<u32>::new(count);
    #[unroll]
    for i in 0..count {
        // A tensor may end inside its last run. The values past its end are then unspecified.
        codes[i] = to_bits::<E>(words[usize::min(run * count + i, words.len() - 1)]);
    }
    decode(&codes, RUN, comptime![E::FORMAT], target)
}

/// Writes [`RUN`] values from number `run * RUN` on, in any format, rounded as [`pack()`] does.
/// Words past the end of `words` are dropped.
#[cube]
pub fn store_run<E: Element>(words: &mut [Packed<E>], run: usize, values: &Array<f32>) {
    store_run_on::<E>(words, run, values, SOFTWARE);
}

/// [`store_run()`], with the instructions of `target`.
#[cube]
pub fn store_run_on<E: Element>(
    words: &mut [Packed<E>],
    run: usize,
    values: &Array<f32>,
    #[comptime] target: Target,
) {
    let count = comptime![words_for(RUN, E::FORMAT)];
    let codes = encode(values, RUN, comptime![E::FORMAT], SATURATING, target);
    #[unroll]
    for i in 0..count {
        if run * count + i < words.len() {
            words[run * count + i] = from_bits::<E>(codes[i]);
        }
    }
}
