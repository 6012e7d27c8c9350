//! The ways in which stored codes and scales differ from a [`lowbit::Quantized`]'s.

use std::ops::Range;

/// By default, codes are packed from the low bits and scales are in row-major order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Storage {
    /// The first of two FP4 codes is in a byte's high nibble.
    pub high_nibble_first: bool,
    /// The scales of a matrix are bytes in cuBLAS's tiles. See [`untile`].
    pub tiled_scales: bool,
    /// U8 scales are E8M0, though the scheme's scales are floats.
    pub exponent_bytes: bool,
    /// The global scale is stored as the largest magnitude, which is [`NVFP4_RANGE`] times it.
    pub global_is_amax: bool,
}

/// The largest E2M1 code times the largest E4M3 scale.
pub(super) const NVFP4_RANGE: f32 = 6.0 * 448.0;
const TILE_ROWS: usize = 128;
const TILE_COLS: usize = 4;

/// The shape of so many rows and columns of scales, once they are padded to whole tiles.
pub(super) fn tiled_shape(rows: usize, cols: usize) -> Vec<usize> {
    vec![rows.next_multiple_of(TILE_ROWS), cols.next_multiple_of(TILE_COLS)]
}

/// Whole rows of `cols` scales each, out of cuBLAS's tiles.
///
/// Tiles of 128 rows by 4 columns are stored one after another, in row-major order. Within a tile,
/// rows are in the order 0, 32, 64, 96, 1, 33, 65, 97, 2 and so on.
pub(super) fn untile(tiles: &[u8], rows: Range<usize>, cols: usize) -> Vec<u8> {
    let (tile_rows, across) = (tiles.as_chunks::<TILE_COLS>().0, cols.div_ceil(TILE_COLS));
    let mut scales = Vec::with_capacity(rows.len() * cols + TILE_COLS);
    for row in rows {
        let first = row / TILE_ROWS * across * TILE_ROWS + row % 32 * 4 + row % TILE_ROWS / 32;
        let end = scales.len() + cols;
        for tile in 0..across {
            scales.extend(tile_rows[first + tile * TILE_ROWS]);
        }
        scales.truncate(end);
    }
    scales
}

pub(super) fn swap_nibbles(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().map(|byte| byte.rotate_left(4)).collect()
}
