//! Working out a tensor's blocks from the shape of its scales.

use crate::piece::matrices;
use crate::weight::significant;
use crate::{Entry, Result};
use lowbit::Block;
use safetensors::Dtype;
use std::collections::BTreeSet;

/// The rows and columns of a block.
pub(crate) type Tile = (usize, usize);

fn block((rows, cols): Tile) -> Block {
    let side = |size: usize| size.try_into().unwrap_or(u32::MAX);
    Block::Tile { rows: side(rows), cols: side(cols) }
}

/// The equal blocks that would give an `n` × `k` matrix as many scales as ragged ones of `tile` do,
/// if a producer might have chosen them.
pub(crate) fn even_rival(n: usize, k: usize, tile: Tile) -> Option<Tile> {
    let (down, across) = (n.div_ceil(tile.0), k.div_ceil(tile.1));
    let (rows, cols) = (n / down, k / across);
    let plausible =
        n.is_multiple_of(down) && k.is_multiple_of(16 * across) && (rows == 1 || rows == cols);
    let differs = down > 1 && rows != tile.0 || across > 1 && cols != tile.1;
    (plausible && differs).then_some((rows, cols))
}

/// The block that gives a tensor of this shape these scales. `declared` are the config's blocks.
pub(crate) fn infer(shape: &[usize], scales: &Entry, declared: &[Tile]) -> Result<Block> {
    // ModelOpt keeps the axes that it reduced over: `[rows, 1, columns, 1]`.
    let (grid, keeps_axes) = match scales.shape {
        [leading @ .., down, 1, across, 1] if scales.shape.len() == shape.len() + 2 => {
            ([leading, &[*down, *across]].concat(), true)
        }
        grid => (grid.to_vec(), false),
    };
    let ([_, n, k], found) = (matrices(shape), significant(&grid));
    let leading = &shape[..shape.len().saturating_sub(2)];
    let fits = |&(rows, cols): &Tile| {
        let last = [n.div_ceil(rows), k.div_ceil(cols)];
        match grid[..] {
            [.., down, across] if [down, across] != last => false,
            _ => significant(&[leading, &last].concat()) == found,
        }
    };
    let ambiguous = |(a, b): Tile, (c, d): Tile| {
        Err(scales.error(format!(
            "is ambiguous: on {shape:?} it fits blocks of both {a}x{b} and {c}x{d}; give a folder whose config names one"
        )))
    };
    // What the scales' own type or name stands for.
    let usual: &[Tile] = match () {
        () if scales.is(Dtype::F8_E4M3) => &[(1, 16)],
        () if scales.size_bytes() == scales.len() => &[(1, 32), (128, 128)],
        () if scales.name.ends_with("_inv") || keeps_axes => &[(128, 128)],
        () => &[],
    };
    let named: BTreeSet<_> = declared.iter().copied().filter(fits).collect();
    match (named.first(), named.last(), usual.iter().copied().find(fits)) {
        (Some(&a), Some(&b), _) if a == b => return Ok(block(a)),
        (.., Some(tile)) if declared.is_empty() || named.contains(&tile) => return Ok(block(tile)),
        _ if scales.len() == 1 => return Ok(Block::Tensor),
        _ if fits(&(1, k)) => return Ok(Block::Row),
        (Some(&a), Some(&b), _) => return ambiguous(a, b),
        _ => {}
    }
    // Sides are powers of two, so only those that cover a whole axis can tie, and they agree.
    let with_rows = |rows| [128, 64, 32, 16].map(|cols| (rows, cols));
    let mut tiles = [1, 128, 64, 32, 16, 8, 4, 2].into_iter().flat_map(with_rows);
    match tiles.find(fits).filter(|_| declared.is_empty()) {
        Some(tile) => even_rival(n, k, tile).map_or(Ok(block(tile)), |even| ambiguous(tile, even)),
        None => Err(scales.error(format!(
            "has shape {:?}, which fits no block{} on a tensor of {shape:?}",
            scales.shape,
            if declared.is_empty() { "" } else { " of the config" }
        ))),
    }
}
