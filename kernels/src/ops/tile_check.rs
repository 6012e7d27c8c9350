//! A kernel that uses each way to multiply and reduce tiles, for a device to check itself with.

use crate::tile::{self, Tiling};
use crate::view::{AnyView, AnyViewMut};
use cubecl::prelude::*;
use lowbit_formats::Format;

/// The columns of `x`. They are read in chunks of four, and the product's in chunks of eight.
pub const DEPTH: usize = 48;
/// The rows of `w`.
pub const WIDTH: usize = 32;

/// With `P = X·Wᵀ`, writes `P·W` plus the maximum and the sum of each row of `P`. It takes one cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn tile_check(x: &AnyView, w: &AnyView, y: &mut AnyViewMut, #[comptime] tiling: Tiling) {
    let (left, right) = (tiling.shape(tiling.rows(), DEPTH), tiling.shape(WIDTH, DEPTH));
    let product = tile::mma(&x.tile(0usize, 0usize, left), &w.tile(0usize, 0usize, right));
    let folds = product.row_max().zip(&product.row_sum(), |max, sum| max + sum);
    let mut sums = tile::Tile::zeros(DEPTH, tiling).zip(&folds, |_zero, folds| folds);
    let turned = w.tile(0usize, 0usize, right.transposed());
    tile::mma_tile_into(&mut sums, &product, &turned, Format::BF16);
    y.store(0usize, 0usize, &sums);
}
