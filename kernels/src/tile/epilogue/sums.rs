//! The finished sums of a cube's tile, wherever its units happen to hold them.

use super::Exchange;
use crate::Words;
use crate::tile::{Index, Work};
use crate::view::Float;
use cubecl::{prelude::*, unexpanded};

/// Two sums that are side by side in a row of the tile.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Pair {
    /// The first one's row and column in the tile.
    pub down: usize,
    pub across: usize,
    pub first: f32,
    pub second: f32,
}

/// The sums of a cube's tile, each with its place. Give them to
/// [`Epilogue::store`](super::Epilogue::store), or visit them with [`Sums::for_each`].
#[derive(CubeType)]
pub struct Sums<'a> {
    pub(super) work: &'a Work,
    pub(super) pairs: Sequence<Pair>,
    /// Shared memory that the product no longer needs.
    pub(super) memory: ComptimeOption<Words>,
    #[cube(comptime)]
    pub(super) exchange: Exchange,
}

#[cube]
impl<'a> Sums<'a> {
    /// No sums yet, for a kernel that has its own main loop.
    pub fn new(work: &'a Work, #[comptime] exchange: Exchange) -> Sums<'a> {
        Sums::<'a> {
            work,
            pairs: Sequence::<Pair>::new(),
            memory: ComptimeOption::new_None(),
            exchange,
        }
    }

    /// Adds two sums that are side by side, from an even column of the tile on. Call it only in
    /// unrolled loops, and until the units have given every place of the tile once.
    pub fn push(&mut self, down: usize, across: usize, first: f32, second: f32) {
        self.pairs.push(Pair { down, across, first, second });
    }

    /// Hands over the memory that [`Exchange::reusing`] was told of.
    pub fn reusing(self, memory: Words) -> Sums<'a> {
        let exchange = comptime![self.exchange];
        Sums::<'a> {
            work: self.work,
            pairs: self.pairs,
            memory: ComptimeOption::new_Some(memory),
            exchange,
        }
    }

    /// This unit's sum number `i`.
    #[allow(dead_code, reason = "only its expansion is called")]
    fn entry(&self, #[comptime] i: usize) -> Entry {
        let pair = self.pairs.index(comptime![i / 2]);
        let (row, col) = (self.work.m_start + pair.down, self.work.n_start + pair.across + i % 2);
        Entry {
            exists: row < self.work.m && col < self.work.n,
            row: self.work.output_first + row,
            col,
            sum: if i % 2 == 0 { pair.first } else { pair.second },
        }
    }
}

/// One sum, and its place in the output.
#[derive(CubeType)]
#[allow(dead_code, reason = "only its expansion is read")]
struct Entry {
    exists: bool,
    row: usize,
    col: usize,
    sum: f32,
}

// `#[cube]` cannot declare a function that takes a closure, so this has its two halves written out.
impl Sums<'_> {
    /// Calls `f(row, col, sum)` once for each output that the tile holds, in the unit that holds it.
    /// Units make different numbers of calls, so `f` must have no barrier.
    #[allow(unused_variables)]
    pub fn for_each(&self, f: impl FnMut(usize, usize, f32)) {
        unexpanded!()
    }
}

impl SumsExpand<'_> {
    pub fn __expand_for_each_method(
        &self,
        scope: &Scope,
        mut f: impl FnMut(&Scope, Index, Index, Float),
    ) {
        for i in 0..2 * self.pairs.len() {
            let EntryExpand { exists, row, col, sum } = self.__expand_entry_method(scope, i);
            cubecl::frontend::branch::if_expand(scope, exists, |scope| f(scope, row, col, sum));
        }
    }
}
