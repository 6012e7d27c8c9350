//! Bringing a tile of a view to shared memory.

use super::registers::{Index, check_units};
use super::staged::{Scaling, Staged, Storage};
use super::tiling::{SIDE, TileShape};
use crate::isa::widen::{take_bf16, widen_to_bf16};
use crate::packing::{RUN, copy, part, words_for};
use crate::view::{AnyView, AnyViewExpand, ViewType};
use crate::{Scales, require};
use cubecl::{prelude::*, unexpanded};
use lowbit_formats::Format;

/// A row that no view has. It is read as zeros, and writes to it are dropped.
pub const NO_ROW: usize = u32::MAX as usize;

impl TileShape {
    /// The adjacent rows that a unit loads a run of. Transposing pairs them up, to fill words.
    const fn rows_together(self) -> usize {
        if self.transposed { 2 } else { 1 }
    }

    /// Each *share* is one run of those rows.
    fn shares(self) -> usize {
        self.rows / self.rows_together() * (self.cols / RUN)
    }

    fn unit_shares(self) -> usize {
        self.shares().div_ceil(self.tiling.units()).max(1)
    }

    /// The runs that each unit loads.
    fn loads(self) -> usize {
        self.unit_shares() * self.rows_together()
    }

    fn is_valid(self) -> bool {
        [self.rows, self.cols].iter().all(|&side| side > 0 && side.is_multiple_of(SIDE))
    }
}

/// A tile on its way from a view to shared memory.
///
/// [`Loader::fetch`] starts the loads, and [`Loader::stage`] uses them. Work that a kernel does
/// between the two hides the memory's latency. [`AnyView::tile`] does both at once.
#[derive(CubeType)]
pub struct Loader {
    codes: Array<u32>,
    /// The word that holds each run's scale, and where the scale lies in it. Taking it out would
    /// wait for the load.
    scale_words: Array<u32>,
    scale_shifts: Array<u32>,
    #[cube(comptime)]
    shape: TileShape,
    #[cube(comptime)]
    kind: ViewType,
}

/// Where one of a unit's runs lies in the tile.
#[derive(CubeType)]
struct Load {
    row: usize,
    run: usize,
    /// False for the spare loads of a tile that does not divide between the units.
    exists: bool,
}

#[cube]
fn load_place(#[comptime] load: usize, #[comptime] shape: TileShape) -> Load {
    let (together, units) = (shape.rows_together(), shape.tiling.units());
    let share = UNIT_POS as usize + load / together * units;
    let exists = (share < shape.shares()) | ((load / together + 1) * units <= shape.shares());
    // Adjacent units take what is adjacent in shared memory.
    if shape.transposed {
        let pairs = comptime![(shape.rows / 2).max(1)];
        Load { row: share % pairs * 2 + load % 2, run: share / pairs, exists }
    } else {
        let runs = comptime![(shape.cols / RUN).max(1)];
        Load { row: share / runs, run: share % runs, exists }
    }
}

#[cube]
impl Loader {
    /// A loader of tiles of this shape, which holds zeros.
    pub fn new(view: &AnyView, #[comptime] shape: TileShape) -> Loader {
        let kind = comptime![view.kind];
        require(
            shape.is_valid(),
            comptime![format!(
                "a staged tile's sides are multiples of {SIDE}, not {} by {}",
                shape.rows, shape.cols
            )],
        );
        let in_f16 = comptime![Storage::new(shape, kind).format == Format::F16];
        require(
            comptime![!in_f16 || kind == ViewType { format: Format::F16, scales: None }],
            comptime!["a tiling in f16 stages only plain f16 views".to_owned()],
        );
        check_units(shape.tiling);
        Loader {
            codes: Array::<u32>::new(comptime![shape.loads() * words_for(RUN, kind.format)]),
            scale_words: Array::<u32>::new(shape.loads()),
            scale_shifts: Array::<u32>::new(shape.loads()),
            shape,
            kind,
        }
    }

    /// Starts loading tile `(i, j)`, counted in tiles. What lies outside the view is zero.
    pub fn fetch(&mut self, view: &AnyView, i: usize, j: usize) {
        let rows = comptime![self.shape.rows];
        self.fetch_rows(view, j, |row| i * rows + row);
    }

    #[allow(dead_code, reason = "only its expansion is called")]
    fn fetch_run(&mut self, view: &AnyView, #[comptime] load: usize, row: usize, j: usize) {
        let (shape, kind) = comptime![(self.shape, self.kind)];
        require(comptime![view.kind == kind], comptime![ANOTHER_VIEW.to_owned()]);
        let place = load_place(load, shape);
        let col = j * shape.cols + place.run * RUN;
        let present = place.exists && view.contains(row, col);
        let count = comptime![words_for(RUN, view.kind.format).min(words_for(RUN, kind.format))];
        let codes = view.codes.load_packed_if(present, row, col, RUN);
        copy::<u32>(&codes, 0usize, &mut self.codes, load * count, count);
        #[comptime]
        match &view.scales {
            ComptimeOption::Some(scales) => {
                // Code 0 is a finite scale in every format, so absent values stay zero.
                self.scale_words[load] = 0u32;
                if present {
                    let (word, shift) = scales.fetch(row, col);
                    self.scale_words[load] = word;
                    self.scale_shifts[load] = shift;
                }
            }
            ComptimeOption::None => {}
        }
    }

    /// Decodes what was last fetched from `view` into shared memory. Each place in a kernel that
    /// calls this has memory of its own, which its next call there overwrites.
    pub fn stage(&self, view: &AnyView) -> Staged {
        let (shape, kind) = comptime![(self.shape, self.kind)];
        require(comptime![view.kind == kind], comptime![ANOTHER_VIEW.to_owned()]);
        let storage = comptime![Storage::new(shape, kind)];
        let mut staged = Staged::new(storage);
        let count = storage.words(RUN);
        // Other waves may still be reading the tile that was here before.
        sync_cube();
        #[unroll]
        for share in 0..shape.unit_shares() {
            let load = share * shape.rows_together();
            let place = load_place(load, shape);
            if place.exists {
                let first = self.decode(view, load, &mut staged);
                if shape.transposed {
                    let second = self.decode(view, load + 1, &mut staged);
                    write_transposed(&mut staged, &first, &second, &place);
                } else {
                    #[unroll]
                    for term in 0..storage.terms {
                        let words = part::<u32>(&first, term * count, count);
                        staged.write(term, place.row, place.run * count, &words, count);
                    }
                }
            }
        }
        sync_cube();
        staged
    }

    /// A run as it is staged, term after term. This also stores its row's factor.
    fn decode(&self, view: &AnyView, #[comptime] load: usize, staged: &mut Staged) -> Array<u32> {
        let (storage, format) = comptime![(staged.storage, self.kind.format)];
        let (target, count) = (storage.shape.tiling.target, storage.words(RUN));
        let coded = comptime![words_for(RUN, format)];
        let codes = part::<u32>(&self.codes, load * coded, coded);
        let stored = self.scale_words[load] >> self.scale_shifts[load];
        let (scale, factor) = split_scale(&view.scales, stored, storage.scaling);
        if storage.has_factors() {
            let place = load_place(load, storage.shape);
            if place.run == 0 {
                staged.factors.set(place.row, factor.to_bits());
            }
        }

        let mut words = Array::<u32>::new(storage.terms * count);
        let multiplies = comptime![storage.scaling == Scaling::Multiplied];
        if comptime![format == storage.format] {
            copy::<u32>(&codes, 0usize, &mut words, 0usize, count);
        } else if comptime![format.is_narrow() && !multiplies] {
            let folds = comptime![matches!(storage.scaling, Scaling::Folded { .. })];
            let pairs = widen_to_bf16(&codes, scale, folds, RUN, format, target);
            copy::<u32>(&pairs, 0usize, &mut words, 0usize, count);
        } else {
            let mut values = view.codes.decode(&codes, RUN);
            #[unroll]
            for i in 0..RUN {
                if multiplies {
                    values[i] *= scale;
                }
                if comptime![storage.format == Format::F32] {
                    words[i] = values[i].to_bits();
                }
            }
            if comptime![storage.format != Format::F32] {
                #[unroll]
                for term in 0..storage.terms {
                    let pairs = take_bf16(&mut values, RUN, target);
                    copy::<u32>(&pairs, 0usize, &mut words, term * count, count);
                }
            }
        }
        words
    }
}

const ANOTHER_VIEW: &str = "a loader takes only views of the type that it was made for";

/// From a scale's code, the part that goes into the staged values and the part that is their factor.
#[cube]
fn split_scale(
    scales: &ComptimeOption<Scales>,
    code: u32,
    #[comptime] scaling: Scaling,
) -> (f32, f32) {
    #[comptime]
    match scales {
        ComptimeOption::Some(scales) => {
            let stored = scales.decode(code);
            if comptime![matches!(scaling, Scaling::Folded { .. })] {
                let global = scales.with_global(1.0f32.to_bits());
                (f32::from_bits(stored), f32::from_bits(global))
            } else {
                let scale = f32::from_bits(scales.with_global(stored));
                (scale, scale)
            }
        }
        ComptimeOption::None => (1.0f32.runtime(), 1.0f32.runtime()),
    }
}

/// Writes a run of two adjacent rows as two adjacent columns.
#[cube]
fn write_transposed(staged: &mut Staged, first: &Array<u32>, second: &Array<u32>, place: &Load) {
    let storage = comptime![staged.storage];
    let (count, pair) = (storage.words(RUN), storage.words(2usize));
    #[unroll]
    for term in 0..storage.terms {
        #[unroll]
        for i in 0..RUN {
            let mut words = Array::<u32>::new(pair);
            let word = term * count + storage.words(i);
            if pair == 2 {
                words[0] = first[word];
                words[1] = second[word];
            } else if i % 2 == 0 {
                words[0] = (first[word] & 0xFFFF) | (second[word] << 16);
            } else {
                words[0] = (first[word] >> 16) | (second[word] & 0xFFFF_0000);
            }
            staged.write(term, place.run * RUN + i, place.row / 2 * pair, &words, pair);
        }
    }
}

// `#[cube]` cannot declare a function that takes a closure, so this has its two halves written out.
impl Loader {
    /// [`Loader::fetch`], where `row_of` gives the view's row for each row of the tile, or [`NO_ROW`].
    /// That is how a kernel follows a page table, or leaves out rows that belong to another sequence.
    #[allow(unused_variables)]
    pub fn fetch_rows(&mut self, view: &AnyView, j: usize, row_of: impl Fn(usize) -> usize) {
        unexpanded!()
    }
}

impl LoaderExpand {
    pub fn __expand_fetch_rows_method(
        &mut self,
        scope: &Scope,
        view: &AnyViewExpand,
        j: Index,
        row_of: impl Fn(&Scope, Index) -> Index,
    ) {
        for load in 0..self.shape.loads() {
            let row = row_of(scope, load_place::expand(scope, load, self.shape).row);
            self.__expand_fetch_run_method(scope, view, load, row, j);
        }
    }
}

#[cube]
impl AnyView {
    /// Tile `(i, j)`, counted in tiles, in shared memory. What lies outside the view is zero.
    pub fn tile(&self, i: usize, j: usize, #[comptime] shape: TileShape) -> Staged {
        let mut loader = Loader::new(self, shape);
        loader.fetch(self, i, j);
        loader.stage(self)
    }
}
