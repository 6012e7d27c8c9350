//! Hopper's barriers in shared memory, which count arrivals and bytes.
//!
//! The model keeps the same counts, so that a wait which would hang the chip shows up in a test.

use super::tma::address;
use super::{Target, native, ptx};
use crate::Words;
use cubecl::prelude::*;

/// The size of a barrier.
pub const BARRIER_BYTES: usize = 8;

/// What a unit can do to a barrier, with one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signal {
    /// Sets the arrivals that complete each phase, and makes that known to the copy engine.
    Init,
    /// Arrives, and makes the phase wait for this many bytes too.
    ArriveExpecting,
    /// Arrives this many times.
    Arrive,
    /// This many bytes have landed. Only the model says so: on the chip, the copy engine does.
    Landed,
}

/// Signals the barrier `offset` bytes into `shared`, from the units for which `acts` holds. In the
/// model every unit must call it, and at most one of each wave may act on any one barrier.
#[cube]
pub fn signal(
    #[comptime] what: Signal,
    shared: &mut Words,
    offset: usize,
    number: u32,
    acts: bool,
    #[comptime] target: Target,
) {
    if target.is_native() {
        if acts {
            native::run_on(comptime![ptx::signal(what)], address(&*shared, offset, target), number);
        }
    } else {
        for first in range_stepped(0, CUBE_DIM, 32) {
            sync_cube();
            if acts && UNIT_POS / 32 * 32 == first {
                count(what, shared, offset / 4, number);
            }
        }
        sync_cube();
    }
}

/// The first word is the phase, the arrivals of each phase, and those to come, a byte each. The
/// second is the bytes to come.
#[cube]
fn count(#[comptime] what: Signal, shared: &mut Words, word: usize, number: u32) {
    let (state, bytes) = match what {
        Signal::Init => ((number << 8) | (number << 16), 0u32.runtime()),
        Signal::ArriveExpecting => (shared.get(word) - (1u32 << 16), shared.get(word + 1) + number),
        Signal::Arrive => (shared.get(word) - (number << 16), shared.get(word + 1)),
        Signal::Landed => (shared.get(word), shared.get(word + 1) - number),
    };
    let next_phase = (state ^ 1) | ((state & 0xFF00) << 8);
    shared.set(word, select(state >> 16 == 0 && bytes == 0, next_phase, state));
    shared.set(word + 1, bytes);
}

/// Waits until the phase of this parity is complete. The model cannot wait, and gives false where
/// the chip would.
#[cube]
pub fn wait(shared: &Words, offset: usize, parity: u32, #[comptime] target: Target) -> bool {
    if target.is_native() {
        native::run_on(ptx::WAIT_FOR_PHASE.to_owned(), address(shared, offset, target), parity);
        true.runtime()
    } else {
        (shared.get(offset / 4) & 1) != parity
    }
}
