//! Matrix instructions, behind one geometry.
//!
//! A *strip* is 8 or 16 rows of an operand. Each lane of a wave holds some values of one row of
//! it: row `lane_row`, share `lane_group`. A dot product does not care about the order of its
//! terms, so a lane may feed any values it likes, as long as both operands agree. Kernels give
//! each lane contiguous ones, which load 16 bytes at a time.
//!
//! For each pair of strips, a lane ends with `sums` adjacent outputs: those of activation row
//! `lane_row` against the weight rows from `lane_group * sums` on.

use super::{Target, amd, mma_model, native, ptx};
use cubecl::{intrinsic, prelude::*};
use lowbit_formats::Format;
use std::fmt;

/// A vendor's line of matrix instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    /// NVIDIA's `mma.sync`, m16n8. Activations are A.
    MmaSync,
    /// CDNA's, 16×16. Weights are A, so that a lane's outputs lie along N as they do on NVIDIA.
    Mfma,
    /// RDNA 4's, 16×16. Weights are A.
    Wmma,
}

impl Family {
    pub(crate) const fn wave(self) -> usize {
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
}

impl Mma {
    pub(super) const fn new(family: Family, x: Format, w: Format) -> Self {
        Self { family, x, w }
    }

    /// The units that run it together.
    pub const fn wave(self) -> usize {
        self.family.wave()
    }

    /// The rows of a strip.
    pub const fn strip(self) -> usize {
        if matches!(self.family, Family::MmaSync) {
            8
        } else {
            16
        }
    }

    /// The strips of activations that one instruction takes: 16 rows in all.
    pub const fn x_strips(self) -> usize {
        16 / self.strip()
    }

    /// The lanes that share each row.
    pub const fn groups(self) -> usize {
        self.wave() / self.strip()
    }

    /// The outputs that a lane holds for each pair of strips.
    pub const fn sums(self) -> usize {
        self.strip() / self.groups()
    }

    /// The words of one row that a lane gives to one instruction.
    pub const fn row_registers(self) -> usize {
        if matches!(self.family, Family::Wmma) && self.x.bits() == 16 {
            4
        } else {
            2
        }
    }

    /// The instruction's K.
    pub const fn depth(self) -> usize {
        self.groups() * self.row_registers() * 32 / self.x.bits() as usize
    }

    /// Whether its accumulator keeps only about 13 bits, and so must be emptied into f32 often.
    pub const fn has_short_accumulator(self) -> bool {
        matches!(self.family, Family::MmaSync) && self.x.bits() == 8
    }

    /// The activation strip and the word of its row that go in register `register`.
    pub(super) const fn x_register(self, register: usize) -> (usize, usize) {
        (register % self.x_strips(), register / self.x_strips())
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

/// The extent of one call to [`multiply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fragments {
    /// The instruction.
    pub mma: Mma,
    /// The strips of weights.
    pub w_strips: usize,
    /// The words that a lane holds of each strip of weights.
    pub words: usize,
    /// How many times as many it holds of activations. Each term meets the same weights.
    pub terms: usize,
    /// The units of the cube.
    pub units: usize,
}

impl Fragments {
    /// The outputs that a lane holds.
    pub const fn outputs(self) -> usize {
        self.mma.x_strips() * self.w_strips * self.mma.sums()
    }

    /// The instructions run for each strip of weights.
    pub const fn steps(self) -> usize {
        self.terms * self.words / self.mma.row_registers()
    }
}

/// The row of a strip that this unit holds.
#[cube]
pub fn lane_row(#[comptime] mma: Mma) -> usize {
    let lane = UNIT_POS as usize % mma.wave();
    if comptime![mma.family == Family::MmaSync] {
        lane / mma.groups()
    } else {
        lane % mma.strip()
    }
}

/// Which of its row's lanes this unit is.
#[cube]
pub fn lane_group(#[comptime] mma: Mma) -> usize {
    let lane = UNIT_POS as usize % mma.wave();
    if comptime![mma.family == Family::MmaSync] {
        lane % mma.groups()
    } else {
        lane / mma.strip()
    }
}

/// The word of `x` that goes in a register at a step.
#[cube]
pub(super) fn x_word(
    step: usize,
    #[comptime] register: usize,
    #[comptime] shape: Fragments,
) -> usize {
    let (strip, word) = shape.mma.x_register(register);
    step * shape.mma.row_registers() + (strip * shape.terms * shape.words + word)
}

/// The word of `w` that goes in a register at a step.
#[cube]
pub(super) fn w_word(
    step: usize,
    strip: usize,
    #[comptime] register: usize,
    #[comptime] shape: Fragments,
) -> usize {
    strip * shape.words + step * shape.mma.row_registers() % shape.words + register
}

/// Adds the product of 16 rows of activations and some strips of weights to `sums`, which is
/// `[w strip][x strip][sum]`. `x` is `[x strip][term][word]` and `w` is `[w strip][word]`. Every
/// unit of the cube must call it.
#[cube]
pub fn multiply(
    x: &Array<u32>,
    w: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] shape: Fragments,
    #[comptime] target: Target,
) {
    let mma = shape.mma;
    let per_strip = mma.x_strips() * mma.sums();
    if target.is_native() {
        #[unroll]
        for step in 0..shape.steps() {
            #[unroll]
            for strip in 0..shape.w_strips {
                let mut x_registers = Sequence::<u32>::new();
                let mut w_registers = Sequence::<u32>::new();
                let mut before = Sequence::<f32>::new();
                #[unroll]
                for register in 0..mma.x_strips() * mma.row_registers() {
                    x_registers.push(x[x_word(step, register, shape)]);
                }
                #[unroll]
                for register in 0..mma.row_registers() {
                    w_registers.push(w[w_word(step, strip, register, shape)]);
                }
                #[unroll]
                for i in 0..per_strip {
                    before.push(sums[strip * per_strip + i]);
                }
                let after = instruction(&x_registers, &w_registers, &before, mma);
                #[unroll]
                for i in 0..per_strip {
                    sums[strip * per_strip + i] = after.extract(i);
                }
            }
        }
    } else {
        mma_model::multiply(x, w, sums, shape);
    }
}

/// One instruction. The result has as many elements as `sums`.
#[cube]
fn instruction(
    x: &Sequence<u32>,
    w: &Sequence<u32>,
    sums: &Sequence<f32>,
    #[comptime] mma: Mma,
) -> Vector<f32, Const<8>> {
    intrinsic!(|scope| {
        let (a, b, text) = match mma.family {
            Family::MmaSync => (x, w, ptx::mma(mma)),
            Family::Mfma | Family::Wmma => (w, x, amd::mma(mma)),
        };
        let words = a
            .iter_cloned()
            .chain(b.iter_cloned())
            .map(|word| word.read_value(scope));
        let operands = words
            .chain(sums.iter_cloned().map(|sum| sum.read_value(scope)))
            .collect();
        if mma.family == Family::Wmma {
            native::expression(scope, text, operands)
        } else {
            native::expression::<Vector<f32, Const<4>>>(scope, text, operands)
                .expand
                .into()
        }
    })
}
