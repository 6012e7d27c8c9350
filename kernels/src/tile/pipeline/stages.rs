//! An operand's tiles in shared memory, as packed codes, in a ring of stages.

use super::plan::{Feed, PipelinePlan};
use crate::Words;
use crate::isa::{convert::halve_as_fnuz, copy::start_copy, mma::BAND};
use crate::packing::{RUN, access_width, copy, part, word_of, words_for};
use crate::require;
use crate::tile::{Exchange, Role, Work};
use crate::view::AnyView;
use cubecl::prelude::*;

/// Copies move *chunks* of four words.
#[derive(CubeType)]
pub(super) struct Stages<'a> {
    pub view: &'a AnyView,
    pub work: &'a Work,
    pub shared: Words,
    #[cube(comptime)]
    pub role: Role,
    #[cube(comptime)]
    pub plan: PipelinePlan,
}

/// Where a chunk lies in a stage.
#[derive(CubeType)]
struct Chunk {
    row: usize,
    word: usize,
}

impl PipelinePlan {
    /// The chunks in one row of a stage.
    fn row_chunks(self, role: Role) -> usize {
        words_for(self.depth, self.operand(role).format) / 4
    }

    fn stage_chunks(self, role: Role) -> usize {
        self.tile_rows(role) * self.row_chunks(role)
    }

    /// The chunks that each unit copies into a stage.
    fn unit_chunks(self, role: Role) -> usize {
        self.stage_chunks(role).div_ceil(self.units())
    }

    /// Whether codes can go to shared memory without passing through registers.
    fn copies_directly(self, role: Role) -> bool {
        self.target.copies_asynchronously() && self.feed(role) != Feed::Halved
    }

    fn words(self, role: Role) -> usize {
        4 * self.stages * self.stage_chunks(role)
    }

    /// The operand whose stages the epilogue may reuse: the one with more of them.
    pub(super) fn lender(self) -> Role {
        let (x, w) = (Role::Activations, Role::Weights);
        if self.words(w) > self.words(x) { w } else { x }
    }

    /// How the units regroup their sums for a quantized output.
    pub fn exchange(self) -> Exchange {
        let role = self.lender();
        let width = access_width(RUN, self.operand(role).format);
        Exchange::reusing(self.tile(), self.units(), self.words(role), width)
    }

    /// The shared memory of all stages.
    pub(super) fn stage_bytes(self) -> usize {
        16 * self.stages * (self.stage_chunks(Role::Activations) + self.stage_chunks(Role::Weights))
    }
}

#[cube]
impl<'a> Stages<'a> {
    pub fn new(
        view: &'a AnyView,
        work: &'a Work,
        #[comptime] role: Role,
        #[comptime] plan: PipelinePlan,
    ) -> Stages<'a> {
        let whole_chunks = comptime![view.codes.aligned && view.codes.words.width.words() % 4 == 0];
        require(
            comptime![whole_chunks && plan.operand(role).describes(view.kind)],
            comptime![
                "a pipeline takes the views that `Launcher::pipeline` gave with its plan"
                    .to_owned()
            ],
        );
        let width = comptime![access_width(RUN, plan.operand(role).format)];
        Stages::<'a> { view, work, shared: Words::shared(plan.words(role), width), role, plan }
    }

    /// Where word `word` of a row lies. Chunks are permuted by the row, so that eight rows which
    /// are read at the same column fall in different banks.
    fn place(&self, stage: usize, row: usize, word: usize) -> usize {
        let (role, plan) = comptime![(self.role, self.plan)];
        let chunks = plan.row_chunks(role);
        let swizzled =
            if chunks.is_power_of_two() { word ^ (row % 8 * chunks.min(8) / 8 * 4) } else { word };
        (stage * plan.stage_chunks(role) + row * chunks) * 4 + swizzled
    }

    /// The tile's row that a row of a stage holds. A lane's rows of weights are adjacent in the
    /// tile, and a fragment apart here, so that both operands are read in the same pattern.
    pub fn tile_row(&self, row: usize) -> usize {
        let mma = comptime![self.plan.mma];
        if comptime![self.role == Role::Weights && mma.band_rows() > 1] {
            row / BAND * BAND + row % mma.strip() * mma.band_rows() + row % BAND / mma.strip()
        } else {
            row
        }
    }

    /// This unit's chunk number `i`. Surplus ones repeat the last.
    fn chunk(&self, #[comptime] i: usize) -> Chunk {
        let (role, plan) = comptime![(self.role, self.plan)];
        let (total, per_row) = (plan.stage_chunks(role), plan.row_chunks(role));
        let chunk = UNIT_POS as usize + i * plan.units();
        let chunk =
            if (i + 1) * plan.units() > total { usize::min(chunk, total - 1) } else { chunk };
        Chunk { row: chunk / per_row, word: chunk % per_row * 4 }
    }

    /// Whether this unit's chunk number `i` is its own to write.
    fn owns(&self, #[comptime] i: usize) -> bool {
        let (role, plan) = comptime![(self.role, self.plan)];
        let whole = (i + 1) * plan.units() <= plan.stage_chunks(role);
        (UNIT_POS as usize + i * plan.units() < plan.stage_chunks(role)) | whole
    }

    /// Starts loading the tile at column `k` into a stage. Past the end of the slice it is zero.
    /// What is returned goes to [`Stages::finish_load`].
    pub fn start_load(&mut self, stage: usize, k: usize) -> Array<u32> {
        let (role, plan) = comptime![(self.role, self.plan)];
        let format = plan.operand(role).format;
        let end = word_of((self.work.k_end + (RUN - 1)) / RUN * RUN, format);
        let mut held = Array::<u32>::new(4 * plan.unit_chunks(role));
        #[unroll]
        for i in 0..plan.unit_chunks(role) {
            let chunk = self.chunk(i);
            let along = word_of(k, format) + chunk.word;
            let present = along < end;
            let row_start = word_of(
                self.view.codes.index(self.work.row(role, self.tile_row(chunk.row)), 0usize),
                format,
            );
            let from = row_start + select(present, along, 0usize);
            if plan.copies_directly(role) {
                if self.owns(i) {
                    let to = self.place(stage, chunk.row, chunk.word);
                    start_copy(
                        &mut self.shared,
                        to,
                        &self.view.codes.words,
                        from,
                        present,
                        plan.target,
                    );
                }
            } else {
                copy::<u32>(
                    &self.view.codes.words.read_if(present, from, 4usize),
                    0usize,
                    &mut held,
                    4 * i,
                    4usize,
                );
            }
        }
        held
    }

    /// Writes out what [`Stages::start_load`] left in registers.
    pub fn finish_load(&mut self, held: &Array<u32>, stage: usize) {
        let (role, plan) = comptime![(self.role, self.plan)];
        if !plan.copies_directly(role) {
            #[unroll]
            for i in 0..plan.unit_chunks(role) {
                let chunk = self.chunk(i);
                let mut words = part::<u32>(held, 4 * i, 4usize);
                if comptime![plan.feed(role) == Feed::Halved] {
                    #[unroll]
                    for j in 0..4usize {
                        words[j] = halve_as_fnuz(words[j], plan.operand(role).format);
                    }
                }
                if self.owns(i) {
                    let to = self.place(stage, chunk.row, chunk.word);
                    self.shared.write(to, &words, 4usize);
                }
            }
        }
    }

    /// The codes of run number `run` of the row that is `below` rows, a multiple of eight, under
    /// `row`. Being comptime, that distance becomes part of the instruction.
    pub fn run(
        &self,
        stage: usize,
        row: usize,
        #[comptime] below: usize,
        run: usize,
    ) -> Array<u32> {
        let (role, plan) = comptime![(self.role, self.plan)];
        let format = plan.operand(role).format;
        let (count, width) = comptime![(words_for(RUN, format), access_width(RUN, format))];
        let mut words = Array::<u32>::new(count);
        #[unroll]
        for i in 0..count / width {
            let piece = self.shared.read_past(
                self.place(stage, row, run * count + i * width),
                below * plan.row_chunks(role) * 4,
                width,
            );
            copy::<u32>(&piece, 0usize, &mut words, i * width, width);
        }
        words
    }
}
