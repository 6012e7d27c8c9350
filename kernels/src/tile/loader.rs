//! Bringing a tile of a view to shared memory.

use super::registers::{Index, check_units};
use super::shares::{Share, Shares};
use super::staged::{Offset, Scaling, Staged, Storage};
use super::tiling::{SIDE, TileShape};
use crate::isa::widen::{halves, take_bf16, widen_to_bf16};
use crate::packing::{RUN, copy, part, words_for};
use crate::view::{AnyView, AnyViewExpand, ViewType};
use crate::{Scales, require};
use cubecl::{prelude::*, unexpanded};
use lowbit_formats::Format;

/// A row that no view has. It is read as zeros, and writes to it are dropped.
pub const NO_ROW: usize = u32::MAX as usize;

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
    shares: Shares,
    #[cube(comptime)]
    kind: ViewType,
}

impl Storage {
    /// The run of a row whose scale also serves its run number `j`.
    fn scale_run(self, shares: Shares, j: usize) -> usize {
        if self.scaling == Scaling::ByRow { 0 } else { j - j % shares.runs_together }
    }
}

/// No chip gives a unit more registers than this.
const MOST_WORDS: usize = 256;

/// Refuses a tile that cannot fit, which would otherwise take minutes to compile first. `words` is
/// each unit's share of its codes.
#[cube]
fn require_room(
    #[comptime] shape: TileShape,
    #[comptime] kind: ViewType,
    #[comptime] words: usize,
) {
    let target = comptime![shape.tiling.target()];
    let (bytes, room) = comptime![(shape.shared_bytes(kind), target.shared_bytes())];
    // A WebGPU adapter may have more than its target promises, and refuses what it lacks at once.
    require(
        comptime![bytes <= room || !target.is_native()],
        comptime![format!(
            "a tile of {} by {} takes {bytes} bytes of shared memory, and the chip has {room}",
            shape.rows, shape.cols
        )],
    );
    require(
        words <= MOST_WORDS,
        comptime![format!(
            "a tile of {} by {} takes {words} registers of each unit, and {MOST_WORDS} is the most",
            shape.rows, shape.cols
        )],
    );
}

#[cube]
impl Loader {
    /// A loader of tiles of this shape, which holds zeros.
    pub fn new(view: &AnyView, #[comptime] shape: TileShape) -> Loader {
        let kind = comptime![view.kind];
        require(
            comptime![[shape.rows, shape.cols].iter().all(|&it| it > 0 && it % SIDE == 0)],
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
        let shares = comptime![Shares::new(shape, kind)];
        let runs = shares.rows() * shares.runs();
        let words = comptime![runs * words_for(RUN, kind.format)];
        require_room(shape, kind, words);
        Loader {
            codes: Array::<u32>::new(words),
            scale_words: Array::<u32>::new(runs),
            scale_shifts: Array::<u32>::new(runs),
            shares,
            kind,
        }
    }

    /// Starts loading tile `(i, j)`, counted in tiles. What lies outside the view is zero.
    pub fn fetch(&mut self, view: &AnyView, i: usize, j: usize) {
        let rows = comptime![self.shares.shape.rows];
        self.fetch_rows(view, j, |row| i * rows + row);
    }

    /// Starts loading this unit's row number `i` from a row of the view.
    #[allow(dead_code, reason = "only its expansion is called")]
    fn fetch_row(&mut self, view: &AnyView, #[comptime] i: usize, row: usize, j: usize) {
        let (shares, kind) = comptime![(self.shares, self.kind)];
        let storage = comptime![Storage::new(shares.shape, kind)];
        let count = comptime![words_for(RUN, kind.format)];
        let share = Share::new(shares);
        let col = j * shares.shape.cols + share.col;
        // Code 0 is a finite scale in every format, so absent values stay zero.
        #[unroll]
        for run in i * shares.runs()..(i + 1) * shares.runs() {
            copy::<u32>(&Array::<u32>::new(count), 0usize, &mut self.codes, run * count, count);
            self.scale_words[run] = 0u32;
        }
        require(comptime![view.kind == kind], comptime![ANOTHER_VIEW.to_owned()]);
        if comptime![view.kind == kind] {
            if share.has_row(i) && row < view.rows {
                let first = view.codes.locate(row, col);
                #[unroll]
                for run in 0..shares.runs() {
                    let (slot, past) = (i * shares.runs() + run, shares.past(run));
                    if share.has_run(run) && col + past < view.cols {
                        let codes = view.codes.load_past(&first, past);
                        copy::<u32>(&codes, 0usize, &mut self.codes, slot * count, count);
                        if storage.scale_run(shares, run) == run {
                            self.fetch_scale(&view.scales, slot, row, col + past);
                        }
                    }
                }
            }
        }
    }

    #[allow(dead_code, reason = "only its expansion is called")]
    fn fetch_scale(
        &mut self,
        scales: &ComptimeOption<Scales>,
        #[comptime] slot: usize,
        row: usize,
        col: usize,
    ) {
        #[comptime]
        match scales {
            ComptimeOption::Some(scales) => {
                let fetched = scales.fetch(row, col);
                self.scale_words[slot] = fetched.word;
                self.scale_shifts[slot] = fetched.shift;
            }
            ComptimeOption::None => {}
        }
    }

    /// Decodes what was last fetched from `view` into shared memory. Each place in a kernel that
    /// calls this has memory of its own, which its next call there overwrites.
    pub fn stage(&self, view: &AnyView) -> Staged {
        let (shares, kind) = comptime![(self.shares, self.kind)];
        require(comptime![view.kind == kind], comptime![ANOTHER_VIEW.to_owned()]);
        let storage = comptime![Storage::new(shares.shape, kind)];
        let mut staged = Staged::new(storage);
        let share = Share::new(shares);
        let first = if shares.shape.transposed {
            staged.locate(share.col, share.row)
        } else {
            staged.locate(share.row, share.col)
        };
        // Other waves may still be reading the tile that was here before.
        sync_cube();
        #[unroll]
        for i in range_stepped(0usize, shares.rows(), shares.rows_together()) {
            #[unroll]
            for run in 0..shares.runs() {
                if share.has_row(i) && share.has_run(run) {
                    let (below, past) = (shares.below(i), shares.past(run));
                    let words = self.decode(view, &share, i, run, &mut staged);
                    if shares.shape.transposed {
                        let next_row = self.decode(view, &share, i + 1, run, &mut staged);
                        write_transposed(&mut staged, first, past, below, &words, &next_row);
                    } else {
                        let count = storage.words(RUN);
                        #[unroll]
                        for term in 0..storage.terms {
                            let offset = comptime![Offset { term, row: below, col: past }];
                            staged.write(
                                first,
                                offset,
                                &part::<u32>(&words, term * count, count),
                                RUN,
                            );
                        }
                    }
                }
            }
        }
        sync_cube();
        staged
    }

    /// A run of this unit's row number `i` as it is staged, term after term. The row's first run also
    /// stores its factor.
    fn decode(
        &self,
        view: &AnyView,
        share: &Share,
        #[comptime] i: usize,
        #[comptime] run: usize,
        staged: &mut Staged,
    ) -> Array<u32> {
        let (storage, shares, format) = comptime![(staged.storage, self.shares, self.kind.format)];
        let (target, count) = (storage.shape.tiling.target, storage.words(RUN));
        let coded = comptime![words_for(RUN, format)];
        let codes = part::<u32>(&self.codes, (i * shares.runs() + run) * coded, coded);
        let slot = i * shares.runs() + storage.scale_run(shares, run);
        let stored = self.scale_words[slot] >> self.scale_shifts[slot];
        let (scale, factor) = split_scale(&view.scales, stored, storage.scaling);
        if storage.has_factors() && run == 0 {
            if share.col == 0 {
                staged.factors.set(share.row(i), factor.to_bits());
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

/// Writes a run of two adjacent rows as two adjacent columns, from `top` and `col` past `first` on.
#[cube]
fn write_transposed(
    staged: &mut Staged,
    first: usize,
    #[comptime] top: usize,
    #[comptime] col: usize,
    upper: &Array<u32>,
    lower: &Array<u32>,
) {
    let storage = comptime![staged.storage];
    #[unroll]
    for term in 0..storage.terms {
        #[unroll]
        for i in 0..RUN {
            let mut pair = Array::<u32>::new(storage.words(2usize));
            let word = storage.words(term * RUN + i);
            if comptime![storage.format == Format::F32] {
                pair[0] = upper[word];
                pair[1] = lower[word];
            } else {
                pair[0] = halves(upper[word], lower[word], i % 2, storage.shape.tiling.target);
            }
            staged.write(first, comptime![Offset { term, row: top + i, col }], &pair, 2usize);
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
        let share = Share::__expand_new(scope, self.shares);
        for i in 0..self.shares.rows() {
            let row = row_of(scope, share.__expand_row_method(scope, i));
            self.__expand_fetch_row_method(scope, view, i, row, j);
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
