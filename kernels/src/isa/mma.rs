//! Matrix instructions, behind one geometry.
//!
//! One instruction multiplies a *band* of 16 rows of weights by a *strip* of 8 or 16 rows of
//! activations. Weights are always its A operand: that is the wide side when activations are few,
//! and its awkward register order costs nothing when weights are decoded into it.
//!
//! A lane holds some values of one row of the strip, and of one or two rows of the band. A dot
//! product does not care about the order of its terms, so a lane may feed any values it likes, as
//! long as both operands agree. Kernels give each lane contiguous ones, which load 16 bytes at a
//! time.

use super::{Target, amd, mma_model, native, ptx};
use crate::requirement::{require, require_cube_of, require_items};
use cubecl::{intrinsic, prelude::*};
use lowbit_formats::Format;
use std::fmt;

/// The rows of weights that one instruction takes.
pub const BAND: usize = 16;

/// A vendor's line of matrix instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Family {
    /// NVIDIA's `mma.sync`, m16n8.
    MmaSync,
    /// CDNA's, 16×16.
    Mfma,
    /// RDNA 4's, 16×16.
    Wmma,
}

impl Family {
    pub(super) const fn wave(self) -> usize {
        if matches!(self, Self::Mfma) { 64 } else { 32 }
    }
}

/// One matrix instruction, accumulating in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mma {
    pub(super) family: Family,
    /// The format that it reads activations as.
    pub x: Format,
    /// The format that it reads weights as.
    pub w: Format,
    /// Whether its accumulator keeps only about 13 bits, and so must be emptied into f32 often.
    pub short_accumulator: bool,
}

impl Mma {
    pub(super) const fn new(family: Family, x: Format, w: Format, short_accumulator: bool) -> Self {
        Self { family, x, w, short_accumulator }
    }

    /// The units that run it together.
    pub const fn wave(self) -> usize {
        self.family.wave()
    }

    /// The rows of a strip.
    pub const fn strip(self) -> usize {
        if matches!(self.family, Family::MmaSync) { 8 } else { 16 }
    }

    /// The rows of a band that each lane holds: adjacent ones, from `lane_row * band_rows` on.
    pub const fn band_rows(self) -> usize {
        BAND / self.strip()
    }

    /// The lanes that share each row.
    pub const fn groups(self) -> usize {
        self.wave() / self.strip()
    }

    /// How far apart the lanes of a row are.
    pub const fn group_stride(self) -> usize {
        if matches!(self.family, Family::MmaSync) { 1 } else { self.strip() }
    }

    /// The outputs that a lane holds for each band and strip.
    pub const fn sums(self) -> usize {
        BAND / self.groups()
    }

    /// The words of one row that a lane gives to one instruction.
    pub const fn row_registers(self) -> usize {
        if matches!(self.family, Family::Wmma) && self.x.bits() == 16 { 4 } else { 2 }
    }

    /// The instruction's K.
    pub const fn depth(self) -> usize {
        self.groups() * self.row_registers() * 32 / self.x.bits() as usize
    }

    /// The registers of weights.
    pub(super) const fn w_registers(self) -> usize {
        self.band_rows() * self.row_registers()
    }

    /// Which of a lane's rows of weights, and which of its words, goes in a register.
    pub(super) const fn w_register(self, register: usize) -> (usize, usize) {
        (register % self.band_rows(), register / self.band_rows())
    }
}

impl fmt::Display for Mma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&if self.family == Family::MmaSync {
            ptx::mma_name(*self)
        } else {
            amd::mma_name(*self)
        })
    }
}

/// The extent of one call to [`multiply()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fragments {
    /// The instruction.
    pub mma: Mma,
    /// The bands of weights.
    pub bands: usize,
    /// The words that a lane holds of each row of weights.
    pub words: usize,
    /// How many times as many it holds of activations. Each term meets the same weights.
    pub terms: usize,
    /// The units of the cube.
    pub units: usize,
}

impl Fragments {
    /// The outputs that a lane holds.
    pub const fn outputs(self) -> usize {
        self.bands * self.mma.sums()
    }

    /// The instructions run for each band.
    pub const fn steps(self) -> usize {
        self.terms * self.words / self.mma.row_registers()
    }
}

/// The row of a strip that this unit holds.
#[cube]
pub fn lane_row(#[comptime] mma: Mma) -> usize {
    let lane = UNIT_POS as usize % mma.wave();
    if comptime![mma.family == Family::MmaSync] { lane / mma.groups() } else { lane % mma.strip() }
}

/// Which of its row's lanes this unit is.
#[cube]
pub fn lane_group(#[comptime] mma: Mma) -> usize {
    let lane = UNIT_POS as usize % mma.wave();
    if comptime![mma.family == Family::MmaSync] { lane % mma.groups() } else { lane / mma.strip() }
}

/// The row of activations and the row of weights whose product is this unit's output number `i`.
/// Outputs `2j` and `2j + 1` are of adjacent rows of weights.
#[cube]
pub fn output_place(#[comptime] i: usize, #[comptime] mma: Mma) -> (usize, usize) {
    let (band_start, sum) = (i / mma.sums() * BAND, i % mma.sums());
    if comptime![mma.family == Family::MmaSync] {
        (lane_group(mma) * 2 + sum / 2, lane_row(mma) * 2 + (band_start + sum % 2))
    } else {
        (lane_row(mma), lane_group(mma) * mma.sums() + (band_start + sum))
    }
}

/// The output of a band that a register of C or D holds.
#[cube]
pub(super) fn register_output(register: usize, #[comptime] mma: Mma) -> usize {
    if comptime![mma.family == Family::MmaSync] {
        register % 2 * 2 + register / 2
    } else {
        register
    }
}

/// The word of `w` that goes in a register at a step.
#[cube]
pub(super) fn w_word(
    step: usize,
    #[comptime] band: usize,
    #[comptime] register: usize,
    #[comptime] shape: Fragments,
) -> usize {
    let (row, word) = shape.mma.w_register(register);
    step * shape.mma.row_registers() % shape.words
        + ((band * shape.mma.band_rows() + row) * shape.words + word)
}

/// Moves weights that came straight from memory into the instruction's register order, once. Left
/// alone, NVIDIA's assembler moves them again for each strip. `zero` must be 0, and not provably so.
#[cube]
pub fn pin_register_order(w: &mut Array<u32>, zero: u32, #[comptime] shape: Fragments) {
    if shape.mma.band_rows() > 1 {
        #[unroll]
        for i in 0..shape.bands * shape.mma.band_rows() * shape.words {
            w[i] ^= zero;
        }
    }
}

/// Adds the product of one strip and some bands to `sums`, whose order [`output_place()`] gives.
/// `x` is `[term][word]` and `w` is `[band][row][word]`. Every unit of the cube must call it.
#[cube]
pub fn multiply(
    x: &Array<u32>,
    w: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] shape: Fragments,
    #[comptime] target: Target,
) {
    let mma = shape.mma;
    require_whole_instructions(shape);
    require_items(x.len(), shape.terms * shape.words, "mma::multiply");
    require_items(w.len(), shape.bands * mma.band_rows() * shape.words, "mma::multiply");
    require_items(sums.len(), shape.outputs(), "mma::multiply");
    if target.is_native() {
        #[unroll]
        for step in 0..shape.steps() {
            #[unroll]
            for band in 0..shape.bands {
                let mut words = Sequence::<u32>::new();
                let mut before = Sequence::<f32>::new();
                #[unroll]
                for register in 0..mma.w_registers() {
                    words.push(w[w_word(step, band, register, shape)]);
                }
                #[unroll]
                for register in 0..mma.row_registers() {
                    words.push(x[step * mma.row_registers() + register]);
                }
                #[unroll]
                for register in 0..mma.sums() {
                    before.push(sums[register_output(register, mma) + band * mma.sums()]);
                }
                let after = instruction(&words, &before, mma);
                #[unroll]
                for register in 0..mma.sums() {
                    sums[register_output(register, mma) + band * mma.sums()] =
                        after.extract(register);
                }
            }
        }
    } else {
        mma_model::multiply(x, w, sums, shape);
    }
}

#[cube]
fn require_whole_instructions(#[comptime] shape: Fragments) {
    let (words, wave) = comptime![(shape.mma.row_registers(), shape.mma.wave())];
    require(
        comptime![shape.words % words == 0 && shape.units % wave == 0],
        comptime![format!(
            "`mma::multiply` takes multiples of {words} words and {wave} units, not {} and {}",
            shape.words, shape.units
        )],
    );
    require_cube_of(shape.units, "mma::multiply");
}

/// Runs one instruction, the way round in which a lane gets results for the same rows that it holds
/// of the left operand. That is as A on NVIDIA's chips, and as B on AMD's. It has no software body.
///
/// `left` is `[row][word]`, `right` is the words of row [`lane_row()`], and `sums` is `[row][column]`.
/// The lanes of a row take the right operand's rows in order, a few each.
#[cube]
pub fn multiply_by_rows(
    left: &Array<u32>,
    right: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] mma: Mma,
) {
    let left_is_a = comptime![mma.family == Family::MmaSync];
    let mut words = Sequence::<u32>::new();
    let mut before = Sequence::<f32>::new();
    #[unroll]
    for register in 0..mma.w_registers() {
        let (row, word) = mma.w_register(register);
        words.push(if left_is_a { left[row * mma.row_registers() + word] } else { right[word] });
    }
    #[unroll]
    for register in 0..mma.row_registers() {
        words.push(if left_is_a { right[register] } else { left[register] });
    }
    #[unroll]
    for register in 0..mma.sums() {
        before.push(sums[register]);
    }
    let after = instruction(&words, &before, mma);
    #[unroll]
    for register in 0..mma.sums() {
        sums[register] = after.extract(register);
    }
}

/// One instruction, on the registers of A and B and those of C. D has as many elements as C.
#[cube]
fn instruction(
    words: &Sequence<u32>,
    sums: &Sequence<f32>,
    #[comptime] mma: Mma,
) -> Vector<f32, Const<8>> {
    intrinsic!(|scope| {
        let text = if mma.family == Family::MmaSync { ptx::mma(mma) } else { amd::mma(mma) };
        let words = words.iter_cloned().map(|word| word.read_value(scope));
        let operands = words.chain(sums.iter_cloned().map(|sum| sum.read_value(scope))).collect();
        if mma.sums() == 8 {
            native::expression(scope, text, operands)
        } else {
            native::expression::<Vector<f32, Const<4>>>(scope, text, operands).expand.into()
        }
    })
}
