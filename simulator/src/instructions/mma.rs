//! `mma.sync`, and the instructions that move its fragments.
//!
//! The layouts are those of the PTX manual's figures, which CuTe's `MMA_Traits` agree with. A *quad*
//! is four adjacent lanes, which share a row.

use super::load_store::in_shared;
use super::tensor_core::{Adder, Fragment, InRegisters, Reader};
use crate::Chip;
use crate::fault::require;
use crate::float::Float;
use crate::machine::{Mask, Space, Use};
use crate::ptx::{Action, Decoded, Decoder, Meeting};

/// Each warp has 16 rows. Registers go down by eight rows, and then along K by a quad's width.
pub fn a_layout(thread: usize, register: usize) -> (usize, usize) {
    (thread / 32 * 16 + thread % 32 / 4 + register % 2 * 8, register / 2 * 4 + thread % 4)
}

fn b_layout(lane: usize, register: usize) -> (usize, usize) {
    (lane / 4, register * 4 + lane % 4)
}

/// Registers go through a pair of columns, then down by eight rows, and then across by eight.
pub fn sum_layout(thread: usize, register: usize) -> (usize, usize) {
    let row = thread / 32 * 16 + thread % 32 / 4 + register / 2 % 2 * 8;
    (row, register / 4 * 8 + thread % 4 * 2 + register % 2)
}

pub fn mma(op: &mut Decoder) -> Decoded {
    op.needs(&["sync", "aligned", "row", "col", "f32", "f32"])?;
    let depth: usize = op.find(|shape| shape.strip_prefix("m16n8k")?.parse().ok())?;
    let (a, b) = (op.find(Float::named)?, op.find(Float::named)?);
    let words = depth * a.width() as usize / 128;
    let mut fragment = |operand, len: usize, layout| {
        Some(Fragment {
            registers: op.vector(operand).filter(|it| it.len() == len)?,
            warps: 1,
            layout,
        })
    };
    let instruction = InRegisters {
        d: fragment(0, 4, sum_layout as fn(_, _) -> _)?,
        a: (fragment(1, 2 * words, a_layout)?, Reader::new(a)),
        b: (fragment(2, words, b_layout)?, Reader::new(b)),
        c: fragment(3, 4, sum_layout)?,
        // On Hopper and on the data centre's Blackwell, the assembler makes 16-bit work of FP8.
        adder: if a.width() == 8 && !matches!(op.chip, Chip::Nvidia(90..120)) {
            Adder::SHORT
        } else {
            Adder::NVIDIA
        },
    };
    Action::effect(Meeting::Warps(1), move |block, warp, _| instruction.run(block, warp))
}

/// `ldmatrix` and `stmatrix`: 8×8 matrices of 16-bit values. Lanes give the addresses of their rows.
pub fn move_matrices(op: &mut Decoder) -> Decoded {
    op.needs(&["sync", "aligned", "m8n8", "b16"])?;
    let (loads, transposed) = (op.opcode == "ldmatrix", op.has("trans"));
    let space = op.find(Space::named).unwrap_or(Space::Generic);
    let count =
        op.find(|name| name.strip_prefix('x')?.parse().ok()).filter(|it| [1, 2, 4].contains(it))?;
    let registers = op.vector(usize::from(!loads)).filter(|it| it.len() == count)?;
    let address = op.address(usize::from(loads))?;
    Action::effect(Meeting::Warps(1), move |block, warp, mask| {
        require!(mask == Mask::MAX, Misuse, "lanes are absent from a matrix instruction");
        let addresses = address.accessed(block, warp, Mask::MAX >> (32 - 8 * count), space, 16);
        for (matrix, &register) in registers.iter().enumerate() {
            let mut rows = [0; 8];
            for (row, &address) in rows.iter_mut().zip(&addresses[8 * matrix..]) {
                *row = in_shared(space, address)?;
                block.touch_shared(
                    block.thread(warp, None),
                    *row,
                    16,
                    16,
                    if loads { Use::Read } else { Use::Write },
                )?;
            }
            let mut words = *block.warps[warp].registers.words(register);
            for (place, held) in
                bytemuck::cast_slice_mut::<_, [u8; 2]>(&mut words).iter_mut().enumerate()
            {
                let (row, column) =
                    if transposed { (place % 8, place / 8) } else { (place / 8, place % 8) };
                let stored = &mut block.shared[rows[row] + 2 * column..][..2];
                if loads { held.copy_from_slice(stored) } else { stored.copy_from_slice(held) }
            }
            block.warps[warp].registers.set(register, mask, words);
        }
        Ok(())
    })
}
