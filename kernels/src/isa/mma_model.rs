//! A model of the matrix instructions, written from the vendors' register layouts and not from the
//! geometry that kernels use: the PTX manual's fragment figures for `mma.m16n8k16` and
//! `mma.m16n8k32`, and AMD's Matrix Instruction Calculator for CDNA 3 and RDNA 4.
//!
//! Lanes publish their registers in shared memory, and each then computes its own part of D.

use super::mma::{Family, Fragments, Mma, register_output, w_word};
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_formats::codec::{self, INFINITY, SIGN};

/// The fraction bits that a short accumulator keeps, below its largest term.
const SHORT_BITS: u32 = 13;

impl Fragments {
    /// The shared memory that the model takes for each call.
    pub fn model_bytes(self) -> usize {
        4 * self.units * (self.mma.row_registers() + self.bands * self.mma.w_registers())
    }

    /// An upper bound on the loop iterations that the model runs for each call.
    pub fn model_iterations(self) -> usize {
        let words = self.mma.groups() * self.mma.row_registers();
        self.steps() * (2 + self.outputs() * (2 + 3 * (words + 1)))
    }
}

/// The row and column of D that a lane holds in a register.
#[cube]
fn d_element(lane: usize, register: usize, #[comptime] mma: Mma) -> (usize, usize) {
    match mma.family {
        Family::MmaSync => (lane / 4 + register / 2 * 8, lane % 4 * 2 + register % 2),
        Family::Mfma => (lane / 16 * 4 + register, lane % 16),
        Family::Wmma => (lane / 16 * 8 + register, lane % 16),
    }
}

/// The lane and register that hold word `word` along K of a row of A.
#[cube]
fn a_place(row: usize, word: usize, #[comptime] mma: Mma) -> (usize, usize) {
    match mma.family {
        Family::MmaSync => (row % 8 * 4 + word % 4, word / 4 * 2 + row / 8),
        Family::Mfma => (word / 2 * 16 + row, word % 2),
        Family::Wmma => (word / 2 % 2 * 16 + row, word / 4 * 2 + word % 2),
    }
}

/// The lane and register that hold word `word` along K of a column of B.
#[cube]
fn b_place(column: usize, word: usize, #[comptime] mma: Mma) -> (usize, usize) {
    match mma.family {
        Family::MmaSync => (column * 4 + word % 4, word / 4),
        _ => a_place(column, word, mma),
    }
}

/// The products of the codes in two words.
#[cube]
fn products(a: u32, b: u32, #[comptime] formats: (Format, Format)) -> Array<f32> {
    let bits = formats.0.bits();
    let mut products = Array::<f32>::new(4usize);
    #[unroll]
    for i in 0..32 / bits {
        let first = f32::from_bits(codec::decode(a >> (i * bits), formats.0));
        products[i as usize] = first * f32::from_bits(codec::decode(b >> (i * bits), formats.1));
    }
    products
}

/// `value`, less the bits that lie more than [`SHORT_BITS`] below the binade `top`.
#[cube]
fn truncate(value: f32, top: u32) -> f32 {
    let bits = value.to_bits();
    let dropped = ((top - (bits & INFINITY)) >> 23) + (23 - SHORT_BITS);
    let kept = select(dropped > 23, SIGN, u32::MAX << u32::min(dropped, 23));
    f32::from_bits(select(top == INFINITY, bits, bits & kept))
}

/// `before` plus the dot product of two rows of `words` words, as one instruction adds them.
#[cube]
fn dot(
    before: f32,
    a: &Array<u32>,
    b: &Array<u32>,
    #[comptime] words: usize,
    #[comptime] formats: (Format, Format),
    #[comptime] short: bool,
) -> f32 {
    let mut top = before.to_bits() & INFINITY;
    let mut sum = before;
    if short {
        for word in 0..words {
            let terms = products(a[word], b[word], formats);
            #[unroll]
            for i in 0..4usize {
                top = u32::max(top, terms[i].to_bits() & INFINITY);
            }
        }
        sum = truncate(before, top);
    }
    for word in 0..words {
        let terms = products(a[word], b[word], formats);
        #[unroll]
        for i in 0..4usize {
            sum += if short { truncate(terms[i], top) } else { terms[i] };
        }
    }
    if short { truncate(sum, sum.to_bits() & INFINITY) } else { sum }
}

/// One element of D.
#[cube]
fn accumulate(
    before: f32,
    registers: &[u32],
    band: usize,
    register: usize,
    #[comptime] shape: Fragments,
) -> f32 {
    let mma = shape.mma;
    let words = mma.groups() * mma.row_registers();
    let lane = UNIT_POS as usize % mma.wave();
    let (row, column) = d_element(lane, register, mma);
    let mut a = Array::<u32>::new(words);
    let mut b = Array::<u32>::new(words);
    for word in 0..words {
        let (w, x) = (a_place(row, word, mma), b_place(column, word, mma));
        let w_register = band * mma.w_registers() + w.1 + mma.row_registers();
        a[word] = registers[w_register * shape.units + (UNIT_POS as usize - lane) + w.0];
        b[word] = registers[x.1 * shape.units + (UNIT_POS as usize - lane) + x.0];
    }
    dot(before, &a, &b, words, (mma.w, mma.x), mma.short_accumulator)
}

/// The software body of [`super::mma::multiply`].
#[cube]
pub(super) fn multiply(
    x: &Array<u32>,
    w: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] shape: Fragments,
) {
    let mut registers = Shared::<[u32]>::new_slice(shape.model_bytes() / 4);
    let unit = UNIT_POS as usize;
    let mma = shape.mma;
    for step in 0..shape.steps() {
        #[unroll]
        for register in 0..mma.row_registers() {
            registers[unit + register * shape.units] = x[step * mma.row_registers() + register];
        }
        #[unroll]
        for band in 0..shape.bands {
            #[unroll]
            for register in 0..mma.w_registers() {
                let slot = mma.row_registers() + band * mma.w_registers() + register;
                registers[unit + slot * shape.units] = w[w_word(step, band, register, shape)];
            }
        }
        sync_cube();
        for i in 0..shape.outputs() {
            let (band, register) = (i / mma.sums(), i % mma.sums());
            let output = band * mma.sums() + register_output(register, mma);
            sums[output] = accumulate(sums[output], &registers, band, register, shape);
        }
        sync_cube();
    }
}
