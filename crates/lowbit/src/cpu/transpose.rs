//! A tile of a tensor, turned so that its columns can be read as rows.

use super::bits::CHUNK;
use std::cell::RefCell;
use std::ops::Range;

/// The side of the squares that are turned at once: one cache line of each row and column.
const SIDE: usize = 16;
/// The most values that a tile should have, to stay in L2.
pub(crate) const BUDGET: usize = 1 << 17;

type Line = [u32; SIDE];

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Aligned(Line);

thread_local! {
    /// The last tile's memory, as faulting in fresh pages costs more than filling them.
    static SPARE: RefCell<Vec<Aligned>> = RefCell::default();
}

/// The values or codes of a tile, column by column.
pub(crate) struct Transposed {
    lines: Vec<Aligned>,
    /// The lines between columns.
    pitch: usize,
}

impl Transposed {
    /// Reads a tile of at most one chunk's width. `fetch` fills a slice from a row and column on.
    pub(crate) fn read(
        fetch: impl Fn(usize, usize, &mut [u32]),
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> Self {
        debug_assert!(cols.len() <= CHUNK);
        // An odd number of cache lines keeps rows, and columns, from sharing cache sets.
        let (pitch, squares) = (rows.len().div_ceil(SIDE) | 1, cols.len().div_ceil(SIDE));
        let (tile_lines, mut lines) = (squares * SIDE * pitch, SPARE.take());
        lines.resize(lines.len().max(tile_lines + SIDE * (squares | 1)), Aligned([0; SIDE]));
        let (tile, panel) = lines.split_at_mut(tile_lines);
        for (down, top) in rows.clone().step_by(SIDE).enumerate() {
            for (row, out) in (top..rows.end).zip(panel.chunks_mut(squares | 1)).take(SIDE) {
                fetch(row, cols.start, &mut bytemuck::cast_slice_mut(out)[..cols.len()]);
            }
            turn(panel, squares, &mut tile[down..], pitch);
        }
        Self { lines, pitch }
    }

    pub(crate) fn column(&self, col: usize) -> &[u32] {
        bytemuck::cast_slice(&self.lines[col * self.pitch..][..self.pitch])
    }
}

impl Drop for Transposed {
    fn drop(&mut self) {
        if self.lines.len() * SIDE <= 4 * BUDGET {
            SPARE.set(std::mem::take(&mut self.lines));
        }
    }
}

/// Writes each column of a panel of squares as one line of `tile`, `pitch` apart.
fn turn(panel: &[Aligned], squares: usize, tile: &mut [Aligned], pitch: usize) {
    #[inline(always)]
    fn each(
        panel: &[Aligned],
        squares: usize,
        tile: &mut [Aligned],
        pitch: usize,
        turn: impl Fn([Line; SIDE]) -> [Line; SIDE],
    ) {
        for square in 0..squares {
            let mut lines = [[0; SIDE]; SIDE];
            for (row, line) in lines.iter_mut().enumerate() {
                *line = panel[row * (squares | 1) + square].0;
            }
            for (col, line) in turn(lines).into_iter().enumerate() {
                tile[(square * SIDE + col) * pitch].0 = line;
            }
        }
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V4::try_new() {
        // Interleaving the first half of the lines with the second, four times, transposes them.
        let picks = [0, 8].map(|half| {
            std::array::from_fn::<_, SIDE, _>(|i| (half + i / 2 + i % 2 * SIDE) as u32)
        });
        return simd.vectorize(
            #[inline(always)]
            || {
                each(
                    panel,
                    squares,
                    tile,
                    pitch,
                    #[inline(always)]
                    |mut lines| {
                        for _ in 0..4 {
                            let old = lines;
                            for (i, line) in lines.iter_mut().enumerate() {
                                let [a, picks, b] =
                                    [old[i / 2], picks[i % 2], old[i / 2 + SIDE / 2]];
                                *line = pulp::cast(simd.avx512f._mm512_permutex2var_epi32(
                                    pulp::cast(a),
                                    pulp::cast(picks),
                                    pulp::cast(b),
                                ));
                            }
                        }
                        lines
                    },
                )
            },
        );
    }
    each(panel, squares, tile, pitch, |lines| {
        std::array::from_fn(|col| lines.map(|line| line[col]))
    });
}
