//! An operand in shared memory. It is decoded once on its way there, for all the waves that read it.

use super::registers::Tile;
use super::tiling::{TileShape, unit_row};
use crate::packing::{copy, part};
use crate::view::{ScaleType, ViewType};
use crate::{Words, require};
use cubecl::prelude::*;
use lowbit_formats::Format;

/// Where an operand's scales are applied. Each way is exact, or rounds as dequantizing does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    None,
    /// Each of the view's rows has one scale in this tile. It is kept beside the codes, as the row's
    /// *factor*, and applied in f32.
    ByRow,
    /// A code times its one-byte scale is exactly a bf16. Any whole-tensor scale is the factor.
    Folded {
        global: bool,
    },
    /// The scale changes within the tile and may be any f32, so it is multiplied into f32 values.
    Multiplied,
}

/// How a staged operand lies in shared memory.
///
/// Its rows are cut into *panels* of a few words. A panel holds those words of every row, so that
/// lanes which read the same columns of adjacent rows read adjacent banks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Storage {
    pub shape: TileShape,
    /// bf16, f16 or f32.
    pub format: Format,
    /// Each value is the sum of this many stored ones.
    pub terms: usize,
    pub scaling: Scaling,
    /// Whether words are written one at a time.
    scattered: bool,
}

/// A comptime distance in a staged operand, which becomes part of an instruction.
///
/// Its column shares no set bit with the column that it is counted from, or else that one starts a
/// panel. So the two never carry into another panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Offset {
    pub term: usize,
    pub row: usize,
    pub col: usize,
}

/// The word that holds a row and column of the first term. This also runs at compile time.
#[cube]
fn word_at(row: usize, col: usize, #[comptime] storage: Storage) -> usize {
    let (panel, per_word) = (storage.panel_words(), 32 / storage.format.bits() as usize);
    col / (per_word * panel) * storage.panel_stride() + row * panel + col / per_word % panel
}

impl Storage {
    /// The words from a place to `cols` columns past an offset from it.
    fn distance(self, offset: Offset, cols: usize) -> usize {
        offset.term * self.term_stride() + word_at(offset.row, offset.col + cols, self)
    }

    pub fn new(shape: TileShape, kind: ViewType) -> Self {
        let scaling = match kind.scales {
            None => Scaling::None,
            Some(ScaleType { width: None, .. }) => Scaling::ByRow,
            Some(ScaleType { format: Format::E8M0 | Format::E4M3, global, .. }) => {
                Scaling::Folded { global }
            }
            Some(ScaleType { width: Some(width), .. }) if width.is_multiple_of(shape.cols) => {
                Scaling::ByRow
            }
            Some(_) => Scaling::Multiplied,
        };
        let values = if scaling == Scaling::Multiplied { Format::F32 } else { kind.format };
        let terms = (values.mantissa_bits as usize + 1).div_ceil(8);
        let (format, terms) = match shape.tiling.mma {
            Some(mma) if mma.x == Format::F16 => (Format::F16, 1),
            None if terms > 1 => (Format::F32, 1),
            _ => (Format::BF16, terms),
        };
        Self { shape, format, terms, scaling, scattered: shape.transposed }
    }

    /// The f32 values of a tile from the registers.
    pub fn of_tile(shape: TileShape) -> Self {
        Self { shape, format: Format::F32, terms: 1, scaling: Scaling::None, scattered: true }
    }

    pub fn has_factors(self) -> bool {
        matches!(self.scaling, Scaling::ByRow | Scaling::Folded { global: true })
    }

    /// Whether the factors change along the sum of a product.
    pub fn has_depth_factors(self) -> bool {
        self.has_factors() && self.shape.transposed
    }

    /// The words that `len` values fill.
    pub fn words(self, len: usize) -> usize {
        len * self.format.bits() as usize / 32
    }

    /// The words that one lane reads together.
    fn lane_words(self) -> usize {
        let tiling = self.shape.tiling;
        tiling.mma.map_or(4, |_| self.words(tiling.chunk(self.shape.depth())))
    }

    /// The words that one access moves.
    pub fn access(self) -> usize {
        if self.scattered { 1 } else { self.lane_words() }
    }

    fn panel_words(self) -> usize {
        let tiling = self.shape.tiling;
        self.lane_words() * tiling.mma.map_or(1, |_| tiling.lanes())
    }

    /// Four spare words put the same row of adjacent panels in different banks.
    fn panel_stride(self) -> usize {
        self.shape.height() * self.panel_words() + 4
    }

    fn term_stride(self) -> usize {
        self.words(self.shape.depth()).div_ceil(self.panel_words()) * self.panel_stride()
    }

    pub fn bytes(self) -> usize {
        4 * (self.terms * self.term_stride() + self.factors().next_multiple_of(4))
    }

    fn factors(self) -> usize {
        if self.has_factors() { self.shape.rows } else { 1 }
    }
}

impl TileShape {
    /// The shared memory that a tile of this shape takes, when it is staged from such a view.
    pub fn shared_bytes(self, kind: ViewType) -> usize {
        Storage::new(self, kind).bytes()
    }
}

/// A tile of a view in shared memory, with its scales, ready to be multiplied.
#[derive(CubeType)]
pub struct Staged {
    words: Words,
    /// The f32 factor of each of the view's rows.
    pub(super) factors: Words,
    #[cube(comptime)]
    pub(super) storage: Storage,
}

#[cube]
impl Staged {
    pub(super) fn new(#[comptime] storage: Storage) -> Staged {
        Staged {
            words: Words::shared(storage.terms * storage.term_stride(), storage.access()),
            factors: Words::shared(storage.factors(), 1usize),
            storage,
        }
    }

    /// The values in registers, with their scales applied. It must have its tiling's rows.
    pub fn to_tile(&self) -> Tile {
        let storage = comptime![self.storage];
        let (shape, tiling) = (storage.shape, storage.shape.tiling);
        self.check_left();
        let mut tile = Tile::zeros(shape.depth(), tiling);
        let chunk = tiling.chunk(shape.depth());
        let start = self.locate(unit_row(0usize, tiling), tile.col(0usize));
        #[unroll]
        for i in 0..tiling.unit_rows() {
            #[unroll]
            for first in range_stepped(0usize, tiling.unit_cols(shape.depth()), chunk) {
                let past = tiling.col_distance(first, shape.depth());
                let values = self.values(start, i * tiling.row_stride(), past, chunk);
                #[unroll]
                for j in 0..chunk {
                    let view_row =
                        if shape.transposed { tile.col(first + j) } else { unit_row(i, tiling) };
                    tile.set(i, first + j, values[j] * self.factor(view_row));
                }
            }
        }
        tile
    }

    /// The rows of a product's left operand become those of a tile.
    pub(super) fn check_left(&self) {
        let shape = comptime![self.storage.shape];
        let (found, needed) = (shape.height(), shape.tiling.rows());
        require(
            found == needed,
            comptime![format!(
                "a left operand, or a tile that goes to registers, has its tiling's {needed} rows, not {found}"
            )],
        );
    }

    /// The place of a row and column, which reads and writes count from.
    pub(super) fn locate(&self, row: usize, col: usize) -> usize {
        word_at(row, col, comptime![self.storage])
    }

    /// Writes `len` values as they are stored.
    pub(super) fn write(
        &mut self,
        place: usize,
        #[comptime] offset: Offset,
        words: &Array<u32>,
        #[comptime] len: usize,
    ) {
        let storage = comptime![self.storage];
        let (count, access) = (storage.words(len), storage.access());
        #[unroll]
        for word in range_stepped(0usize, count, access) {
            let past = storage.distance(offset, word * len / count);
            self.words.write_past(place, past, &part::<u32>(words, word, access), access);
        }
    }

    /// Reads `len` values as they are stored.
    pub(super) fn read(
        &self,
        place: usize,
        #[comptime] offset: Offset,
        #[comptime] len: usize,
    ) -> Array<u32> {
        let storage = comptime![self.storage];
        let count = storage.words(len);
        let piece = count.min(storage.lane_words());
        let mut words = Array::<u32>::new(count);
        #[unroll]
        for word in range_stepped(0usize, count, piece) {
            let read =
                self.words.read_past(place, storage.distance(offset, word * len / count), piece);
            copy::<u32>(&read, 0usize, &mut words, word, piece);
        }
        words
    }

    /// Reads `len` values as f32, without their factor, from `row` rows and `col` columns past a place.
    pub(super) fn values(
        &self,
        place: usize,
        #[comptime] row: usize,
        #[comptime] col: usize,
        #[comptime] len: usize,
    ) -> Array<f32> {
        let storage = comptime![self.storage];
        let (format, target) = (storage.format, storage.shape.tiling.target);
        let mut values = Array::<f32>::new(len);
        #[unroll]
        for term in 0..storage.terms {
            let words = self.read(place, comptime![Offset { term, row, col }], len);
            let decoded = crate::isa::convert::decode(&words, len, format, target);
            #[unroll]
            for i in 0..len {
                values[i] = if term == 0 { decoded[i] } else { values[i] + decoded[i] };
            }
        }
        values
    }

    /// What is still to multiply the values that came from a row of the view's tile.
    pub(super) fn factor(&self, row: usize) -> f32 {
        if comptime![self.storage.has_factors()] {
            f32::from_bits(self.factors.get(row))
        } else {
            1.0f32.runtime()
        }
    }
}
