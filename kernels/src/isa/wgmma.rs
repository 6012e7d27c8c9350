//! Hopper's warpgroup product: 64 rows of A by up to 256 of B, with B in shared memory.
//! It has no software body: the simulator runs it.

use super::{native, ptx};
use cubecl::{intrinsic, prelude::*};
use lowbit_formats::Format;
use std::fmt;

/// The units that run one instruction together.
pub const WARPGROUP: usize = 128;
/// The rows of A.
pub const A_ROWS: usize = 64;
/// The bytes of a row of an operand in shared memory, which is also the span of its swizzle.
pub const ROW_BYTES: usize = 128;
/// The bytes of a row that one instruction takes.
pub(super) const STEP_BYTES: usize = 32;
/// The instructions that cover a row.
pub const STEPS: usize = ROW_BYTES / STEP_BYTES;
/// The top word of every descriptor: eight rows are 1024 bytes apart, and the swizzle is mode 1.
pub(super) const DESCRIPTOR_HIGH: u32 = (8 * ROW_BYTES as u32) >> 4 | 1 << 30;

/// One form of the instruction, accumulating in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wgmma {
    /// The format of A. FP8 is read from shared memory, and 16-bit values from registers.
    pub a: Format,
    /// The format of B.
    pub b: Format,
    /// The rows of B: a multiple of 8.
    pub n: usize,
}

impl Wgmma {
    /// Whether it multiplies FP8, and so keeps only about 13 bits of its sums.
    pub const fn is_fp8(self) -> bool {
        self.a.bits() == 8
    }

    /// The outputs that each unit holds.
    pub const fn outputs(self) -> usize {
        A_ROWS * self.n / WARPGROUP
    }

    /// The values along K in a row of shared memory.
    pub const fn depth(self) -> usize {
        ROW_BYTES * 8 / self.b.bits() as usize
    }
}

impl fmt::Display for Wgmma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ptx::wgmma_name(*self))
    }
}

/// The low word of the descriptor of the rows at an address, which is a multiple of 1024. The
/// distance between columns of core matrices is unused under a swizzle, and written as one.
#[cube]
pub fn descriptor(address: u32) -> u32 {
    ((address & 0x3_FFFF) >> 4) | (1u32 << 16)
}

/// The first of this unit's two rows of A, which are eight apart.
#[cube]
pub fn first_row() -> usize {
    let unit = UNIT_POS as usize % WARPGROUP;
    unit / 32 * 16 + unit % 32 / 4
}

/// Which pair of each eight columns this unit holds, of A in registers and of the result.
#[cube]
pub fn pair() -> usize {
    UNIT_POS as usize % 4
}

/// Multiplies whole rows of shared memory, and waits for the result.
///
/// `a` is one descriptor for FP8. Otherwise it is `[step][pair, then four pairs on][row]`. `sums`
/// is `[eight columns][row][column of the pair]`, and is replaced unless `accumulate`.
#[cube]
pub fn multiply(
    a: &Array<u32>,
    b: u32,
    sums: &mut Array<f32>,
    #[comptime] accumulate: bool,
    #[comptime] wgmma: Wgmma,
) {
    let mut operands = Sequence::<u32>::new();
    operands.push(b);
    #[unroll]
    for i in 0..comptime![if wgmma.is_fp8() { 1 } else { 4 * STEPS }] {
        operands.push(a[i]);
    }
    instructions(sums.as_mut_ptr(), &operands, comptime![ptx::wgmma(wgmma, accumulate)]);
}

#[cube]
fn instructions(sums: *mut f32, operands: &Sequence<u32>, #[comptime] text: String) {
    intrinsic!(|scope| {
        let operands = operands.iter_cloned().map(|operand| operand.read_value(scope));
        native::statement(
            scope,
            text,
            std::iter::once(sums.value(scope)).chain(operands).collect(),
        );
    })
}

/// Sets the registers of each unit of this warpgroup. A kernel that calls it fills a multiprocessor.
#[cube]
pub fn set_registers(#[comptime] change: Registers) {
    intrinsic!(|scope| {
        native::prologue(scope, ptx::ONE_CUBE_AT_A_TIME.to_owned());
        native::statement(scope, ptx::set_registers(change), vec![]);
    })
}

/// A new number of registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Registers {
    /// Gives back all but these.
    Keep(usize),
    /// Waits until it can have these.
    Claim(usize),
}
