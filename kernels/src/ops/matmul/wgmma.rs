//! The persistent, warp-specialised product. One unit feeds the copy engine, two warpgroups
//! multiply, and each cube works through many tiles, so that the next tile loads during an epilogue.

use super::problem::{Cursor, Problem};
use crate::Words;
use crate::isa::barrier::Watchdog;
use crate::isa::convert::widen_to_f16;
use crate::isa::tma::address;
use crate::isa::wgmma::{self, A_ROWS, ROW_BYTES, Registers, STEPS, WARPGROUP, descriptor};
use crate::isa::widen::widen_to_bf16;
use crate::packing::{RUN, copy};
use crate::tile::ring::{CONSUMERS, Mapped, Ring, WgmmaPlan};
use crate::tile::{Epilogue, Sums, Work};
use crate::view::{AnyView, scale_or_one};
use cubecl::prelude::*;
use lowbit_formats::Format;

/// Computes every `stride`th tile, from the cube's own number on. `a` and `b` are the operands in
/// the instruction's order.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn wgmma_product(
    a: &Mapped,
    b: &Mapped,
    problem: &Problem,
    epilogue: &mut Epilogue,
    watchdog: &mut Watchdog,
    stride: usize,
    #[comptime] plan: WgmmaPlan,
) {
    let mut ring = Ring::new(plan);
    let first = select(CUBE_POS < stride, CUBE_POS, problem.cubes);
    // 40 + 2 × 232 registers for each of 128 units is nearly all of a multiprocessor's.
    if UNIT_POS as usize >= CONSUMERS * WARPGROUP {
        wgmma::set_registers(comptime![Registers::Keep(40)]);
        if UNIT_POS as usize == CONSUMERS * WARPGROUP {
            let mut cursor = Cursor::start();
            for number in range_stepped(first, problem.cubes, stride) {
                let work = problem.work_of(number, &mut cursor, plan.tile().rows, plan.tile().cols);
                for k in range_stepped(work.k_start, work.k_end, plan.wgmma.depth()) {
                    ring.fill(a, b, &work, k, watchdog);
                }
            }
        }
    } else {
        wgmma::set_registers(comptime![Registers::Claim(232)]);
        consume(a, b, problem, epilogue, &mut ring, watchdog, &Share { first, stride });
    }
}

/// The tiles that one cube computes: every `stride`th, from number `first` on.
#[derive(CubeType)]
struct Share {
    first: usize,
    stride: usize,
}

#[cube]
fn consume(
    a: &Mapped,
    b: &Mapped,
    problem: &Problem,
    epilogue: &mut Epilogue,
    ring: &mut Ring,
    watchdog: &mut Watchdog,
    share: &Share,
) {
    let plan = comptime![ring.plan];
    let instruction = plan.wgmma;
    let outputs = instruction.outputs();
    let top = UNIT_POS as usize / WARPGROUP * A_ROWS;
    let mut cursor = Cursor::start();
    let mut partial = Array::<f32>::new(outputs);
    for number in range_stepped(share.first, problem.cubes, share.stride) {
        let work = problem.work_of(number, &mut cursor, plan.tile().rows, plan.tile().cols);
        let mut sums = Array::<f32>::new(outputs);
        for k in range_stepped(work.k_start, work.k_end, instruction.depth()) {
            // Asked for before the wait, so that they have arrived by the time they are used.
            let scales = stage_scales(&a.view, &b.view, &work, k, plan);
            ring.acquire(watchdog);
            let (a_tile, b_tile) = (ring.a_tile(), ring.b_tile());
            let mut a_operand = Array::<u32>::new(4 * STEPS);
            if instruction.is_fp8() {
                a_operand[0] = descriptor(address(&ring.shared, a_tile + top * ROW_BYTES));
            } else {
                decode_weights(&ring.shared, a_tile, &scales, &mut a_operand, plan);
            }
            let b_operand = descriptor(address(&ring.shared, b_tile));
            if plan.promotes {
                wgmma::multiply(&a_operand, b_operand, &mut partial, false, instruction);
                ring.release();
                #[unroll]
                for i in 0..outputs {
                    sums[i] += partial[i] * scales[i / 2 % 2];
                }
            } else {
                wgmma::multiply(&a_operand, b_operand, &mut sums, true, instruction);
                ring.release();
            }
        }

        let mut finished = Sums::new(&work, plan.exchange());
        #[unroll]
        for eight in 0..outputs / 4 {
            let (first, column) = (4 * eight, wgmma::pair() * 2 + eight * 8);
            #[unroll]
            for i in 0..2usize {
                if plan.swaps() {
                    finished.push(
                        column + i,
                        a_row(0usize, plan),
                        sums[first + i],
                        sums[first + i + 2],
                    );
                } else {
                    finished.push(
                        a_row(i, plan),
                        column,
                        sums[first + 2 * i],
                        sums[first + 2 * i + 1],
                    );
                }
            }
        }
        epilogue.store(finished);
    }
}

/// The tile's row that is this unit's row `i` of A. Decoded weights may take any, and take adjacent
/// ones, so that their outputs pair up along N.
#[cube]
fn a_row(#[comptime] i: usize, #[comptime] plan: WgmmaPlan) -> usize {
    let (top, row) = (UNIT_POS as usize / WARPGROUP * A_ROWS, wgmma::first_row());
    if plan.swaps() { top + row + row % 8 + i } else { top + row + 8 * i }
}

/// The scales of this unit's two rows at each step of a stage, as `[step][row]`.
#[cube]
fn stage_scales(
    a: &AnyView,
    b: &AnyView,
    work: &Work,
    k: usize,
    #[comptime] plan: WgmmaPlan,
) -> Array<f32> {
    // Steps of one block ask for its scale in the same words, so it is loaded once.
    let sharing = plan.a.folded_runs().unwrap_or(STEPS);
    let b_scale = scale_or_one(&b.scales, work.row(plan.b_role(), 0usize), k);
    let mut scales = Array::<f32>::new(2 * STEPS);
    #[unroll]
    for i in 0..2 * STEPS {
        let row = work.row(plan.a_role, a_row(i % 2, plan));
        scales[i] = scale_or_one(&a.scales, row, k + i / 2 / sharing * sharing * RUN) * b_scale;
    }
    scales
}

/// The two codes that start at a bit of a row of the tile of A, in the low bits of the result.
#[cube]
fn pair_at(
    shared: &Words,
    tile: usize,
    row: usize,
    bit: usize,
    #[comptime] plan: WgmmaPlan,
) -> u32 {
    let (shape, bits) = (plan.a_copy(), 2 * plan.a.format.bits());
    let (words, chunks) = (shape.bytes / 4, shape.bytes / 16);
    let swizzle = if shape.is_swizzled() { row % 8 * chunks / 8 * 4 } else { 0usize.runtime() };
    let (start, shift) = (tile / 4 + row * words, (bit % 32) as u32);
    let low = shared.get(start + ((bit / 32) ^ swizzle)) >> shift;
    if 32 % bits == 0 {
        low & ((1u32 << bits) - 1)
    } else {
        let high = shared.get(start + usize::min(bit / 32 + 1, words - 1));
        (low | ((high << 1) << (31u32 - shift))) & ((1u32 << bits) - 1)
    }
}

/// Decodes this unit's weights of a stage into the instruction's registers.
#[cube]
fn decode_weights(
    shared: &Words,
    tile: usize,
    scales: &Array<f32>,
    registers: &mut Array<u32>,
    #[comptime] plan: WgmmaPlan,
) {
    let (format, target) = (plan.a.format, plan.target);
    let bits = format.bits() as usize;

    #[unroll]
    for step in 0..STEPS {
        #[unroll]
        for i in 0..2usize {
            let (row, bit) = (a_row(i, plan), (wgmma::pair() * 2 + step * RUN) * bits);
            let mut codes = Array::<u32>::new(1usize);
            codes[0] = pair_at(shared, tile, row, bit, plan)
                | (pair_at(shared, tile, row, bit + 8 * bits, plan) << (2 * format.bits()));
            let pairs = if comptime![plan.wgmma.a == Format::F16] {
                widen_to_f16(&codes, 4usize, format, target)
            } else {
                widen_to_bf16(
                    &codes,
                    scales[2 * step + i],
                    plan.a.is_folded(),
                    4usize,
                    format,
                    target,
                )
            };
            copy::<u32>(&pairs, 0usize, registers, 4 * step + i, 1usize);
            copy::<u32>(&pairs, 1usize, registers, 4 * step + i + 2, 1usize);
        }
    }
}
