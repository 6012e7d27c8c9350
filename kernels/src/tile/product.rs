//! Products of tiles, on the chip's matrix instruction or on f32 arithmetic.

use super::registers::Tile;
use super::staged::{Offset, Staged, Storage};
use super::tiling::{PLAIN_STEP, TileShape, Tiling, first_col, lane, unit_row};
use crate::isa::convert::{Range, encode};
use crate::isa::mma::{lane_row, multiply_by_rows};
use crate::isa::widen::take_bf16;
use crate::packing::{copy, part};
use crate::require;
use cubecl::prelude::*;
use lowbit_formats::{Format, Overflow};

/// `A·Bᵀ`, with both operands' scales applied. A has its tiling's rows, and as many columns as B.
#[cube]
pub fn mma(a: &Staged, b: &Staged) -> Tile {
    let (left, right) = comptime![(a.storage, b.storage)];
    let mut product = Tile::zeros(right.shape.height(), left.shape.tiling);
    if left.has_depth_factors() || right.has_depth_factors() {
        mma_tile_into(&mut product, &a.to_tile(), b, Format::F32);
    } else {
        add_unscaled(&mut product, a, b);
        if left.has_factors() || right.has_factors() {
            let scaled = product.map_indexed(|row, col, sum| sum * b.factor(col) * a.factor(row));
            product.assign(&scaled);
        }
    }
    product
}

/// Adds [`mma()`] of A and B to `sums`.
#[cube]
pub fn mma_into(sums: &mut Tile, a: &Staged, b: &Staged) {
    if comptime![a.storage.has_factors() || b.storage.has_factors()] {
        check_shapes(&*sums, comptime![a.storage.shape], b);
        sums.update(&mma(a, b), |sum, product| sum + product);
    } else {
        add_unscaled(sums, a, b);
    }
}

/// Adds `A·Bᵀ` to `sums`, where A is in registers, as an earlier product left it.
///
/// A matrix instruction reads 16-bit values, so it rounds A. `precision` is the format whose
/// significand A must keep: bf16 takes one instruction, f16 two and f32 three. A tiling in f16 rounds
/// A to f16, range and all.
#[cube]
pub fn mma_tile_into(sums: &mut Tile, a: &Tile, b: &Staged, #[comptime] precision: Format) {
    let (tiling, right) = comptime![(a.tiling, b.storage)];
    let shape = comptime![tiling.shape(tiling.rows(), a.cols)];
    check_shapes(&*sums, shape, b);
    if comptime![fits(sums.cols, sums.tiling, shape, right.shape)] {
        if right.has_depth_factors() {
            let scaled = a.map_indexed(|_row, col, value| value * b.factor(col));
            add_from_registers(sums, &scaled, b, precision);
        } else if right.has_factors() {
            let mut product = Tile::zeros(right.shape.height(), tiling);
            add_from_registers(&mut product, a, b, precision);
            let scaled = product.map_indexed(|_row, col, sum| sum * b.factor(col));
            sums.update(&scaled, |sum, product| sum + product);
        } else {
            add_from_registers(sums, a, b, precision);
        }
    }
}

fn fits(cols: usize, tiling: Tiling, a: TileShape, b: TileShape) -> bool {
    (a.tiling, b.tiling, a.depth(), b.height()) == (tiling, tiling, b.depth(), cols)
}

#[cube]
fn check_shapes(sums: &Tile, #[comptime] a: TileShape, b: &Staged) {
    let (cols, tiling, b) = comptime![(sums.cols, sums.tiling, b.storage.shape)];
    require(
        comptime![fits(cols, tiling, a, b)],
        comptime![format!(
            "a product takes A of M by K, B of N by K and sums of M by N, under one tiling, \
             not {} by {}, {} by {} and {} by {cols}",
            a.height(),
            a.depth(),
            b.height(),
            b.depth(),
            tiling.rows()
        )],
    );
}

/// Adds the product of two staged operands, leaving out their factors.
#[cube]
fn add_unscaled(sums: &mut Tile, a: &Staged, b: &Staged) {
    let (left, tiling) = comptime![(a.storage, sums.tiling)];
    let depth = left.shape.depth();
    a.check_left();
    check_shapes(&*sums, left.shape, b);
    if comptime![!fits(sums.cols, tiling, left.shape, b.storage.shape)] {
        // The kernel has been refused.
    } else if tiling.has_instruction() {
        let (chunk, rows) = (tiling.chunk(depth), tiling.unit_rows());
        let count = chunk / 2;
        let place = a.locate(unit_row(0usize, tiling), first_col(lane(tiling), depth, tiling));
        let right = locate_right(b);
        #[unroll]
        for first in range_stepped(0usize, tiling.unit_cols(depth), chunk) {
            let col = tiling.col_distance(first, depth);
            let mut words = Array::<u32>::new(left.terms * rows * count);
            #[unroll]
            for i in 0..left.terms * rows {
                let offset =
                    comptime![Offset { term: i / rows, row: i % rows * tiling.row_stride(), col }];
                copy::<u32>(&a.read(place, offset, chunk), 0usize, &mut words, i * count, count);
            }
            add_chunk(sums, &words, left.terms, b, right, col);
        }
    } else {
        for col in range_stepped(0usize, depth, PLAIN_STEP) {
            add_plain_step(sums, a, b, col);
        }
    }
}

#[cube]
fn add_plain_step(sums: &mut Tile, a: &Staged, b: &Staged, col: usize) {
    let (tiling, cols) = comptime![(sums.tiling, sums.cols)];
    let (a_place, b_place) =
        (a.locate(unit_row(0usize, tiling), col), b.locate(sums.col(0usize), col));
    let mut left = Array::<f32>::new(tiling.unit_rows() * PLAIN_STEP);
    #[unroll]
    for i in 0..tiling.unit_rows() {
        let values = a.values(a_place, i * tiling.row_stride(), 0usize, PLAIN_STEP);
        copy::<f32>(&values, 0usize, &mut left, i * PLAIN_STEP, PLAIN_STEP);
    }
    #[unroll]
    for j in 0..tiling.unit_cols(cols) {
        let right = b.values(b_place, tiling.col_distance(j, cols), 0usize, PLAIN_STEP);
        #[unroll]
        for i in 0..tiling.unit_rows() {
            let mut sum = sums.get(i, j);
            #[unroll]
            for k in 0..PLAIN_STEP {
                sum += left[i * PLAIN_STEP + k] * right[k];
            }
            sums.set(i, j, sum);
        }
    }
}

/// Adds the product of a tile and a staged operand, leaving out that one's factors.
#[cube]
fn add_from_registers(sums: &mut Tile, a: &Tile, b: &Staged, #[comptime] precision: Format) {
    let (tiling, depth) = comptime![(a.tiling, a.cols)];
    let (chunk, rows) = (tiling.chunk(depth), tiling.unit_rows());
    if tiling.has_instruction() {
        let format = comptime![b.storage.format];
        let terms = comptime![(precision.mantissa_bits + 1).div_ceil(format.mantissa_bits + 1)];
        let (terms, count) = (terms as usize, chunk / 2);
        let right = locate_right(b);
        #[unroll]
        for step in 0..tiling.unit_cols(depth) / chunk {
            let mut words = Array::<u32>::new(terms * rows * count);
            #[unroll]
            for i in 0..rows {
                let first = i * tiling.unit_cols(depth) + step * chunk;
                let mut rest = part::<f32>(&a.values.array, first, chunk);
                #[unroll]
                for term in 0..terms {
                    let pairs = take_term(&mut rest, chunk, term + 1 == terms, format, tiling);
                    copy::<u32>(&pairs, 0usize, &mut words, (term * rows + i) * count, count);
                }
            }
            add_chunk(sums, &words, terms, b, right, tiling.col_distance(step * chunk, depth));
        }
    } else {
        // Each unit needs whole rows of A, which other units hold parts of.
        let mut staged =
            Staged::new(comptime![Storage::of_tile(tiling.shape(tiling.rows(), depth))]);
        let place = staged.locate(unit_row(0usize, tiling), a.col(0usize));
        sync_cube();
        #[unroll]
        for i in 0..rows {
            #[unroll]
            for j in 0..tiling.unit_cols(depth) {
                let mut word = Array::<u32>::new(1usize);
                word[0] = a.get(i, j).to_bits();
                let (row, col) = (i * tiling.row_stride(), tiling.col_distance(j, depth));
                staged.write(place, comptime![Offset { term: 0, row, col }], &word, 1usize);
            }
        }
        sync_cube();
        add_unscaled(sums, &staged, b);
    }
}

/// Packs the leading 16-bit term of `len` values, and leaves the rest in them. The last is rounded.
#[cube]
fn take_term(
    values: &mut Array<f32>,
    #[comptime] len: usize,
    #[comptime] last: bool,
    #[comptime] format: Format,
    #[comptime] tiling: Tiling,
) -> Array<u32> {
    require(
        comptime![last || format == Format::BF16],
        comptime!["a tiling in f16 keeps no more than f16's precision".to_owned()],
    );
    if last {
        encode(&*values, len, format, comptime![Range::Any(Overflow::NonFinite)], tiling.target)
    } else {
        take_bf16(values, len, tiling.target)
    }
}

/// Where this lane starts to read a right operand. It feeds the instruction the row whose results
/// then go to the lane that holds that column of a tile.
#[cube]
fn locate_right(b: &Staged) -> usize {
    let shape = comptime![b.storage.shape];
    let (tiling, mma) = (shape.tiling, shape.tiling.mma());
    let across = mma.sums() / mma.band_rows();
    let row = first_col(lane_row(mma) / across, shape.height(), tiling) + lane_row(mma) % across;
    b.locate(row, first_col(lane(tiling), shape.depth(), tiling))
}

/// Adds the products over one chunk for each lane, which lies `col` columns past `place` in B.
/// `left` holds this lane's chunk of A as `[term][row][word]`.
#[cube]
fn add_chunk(
    sums: &mut Tile,
    left: &Array<u32>,
    #[comptime] terms: usize,
    b: &Staged,
    place: usize,
    #[comptime] col: usize,
) {
    let (tiling, cols, right) = comptime![(sums.tiling, sums.cols, b.storage)];
    let mma = tiling.mma();
    let (chunk, rows) = (tiling.chunk(right.shape.depth()), tiling.unit_rows());
    // One instruction gives each lane this many columns of this many rows.
    let (down, across) = (mma.band_rows(), mma.sums() / mma.band_rows());
    let (count, registers) = (chunk / 2, mma.row_registers());
    #[unroll]
    for first in range_stepped(0usize, tiling.unit_cols(cols), across) {
        let row = tiling.col_distance(first, cols);
        #[unroll]
        for term in 0..right.terms {
            let words = b.read(place, comptime![Offset { term, row, col }], chunk);
            #[unroll]
            for word in range_stepped(0usize, count, registers) {
                #[unroll]
                for top in range_stepped(0usize, terms * rows, down) {
                    let mut a = Array::<u32>::new(down * registers);
                    let mut held = Array::<f32>::new(down * across);
                    #[unroll]
                    for i in 0..down {
                        copy::<u32>(
                            left,
                            (top + i) * count + word,
                            &mut a,
                            i * registers,
                            registers,
                        );
                        let start = (top + i) % rows * tiling.unit_cols(cols) + first;
                        copy::<f32>(&sums.values.array, start, &mut held, i * across, across);
                    }
                    multiply_by_rows(&a, &part::<u32>(&words, word, registers), &mut held, mma);
                    #[unroll]
                    for i in 0..down * across {
                        sums.set((top + i / across) % rows, first + i % across, held[i]);
                    }
                }
            }
        }
    }
}
