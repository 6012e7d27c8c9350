//! Hopper's barriers in shared memory, which count arrivals and bytes. They have no software body:
//! the simulator runs them.

use super::{native, ptx};
use crate::Words;
use cubecl::prelude::*;

/// The size of a barrier.
pub const BARRIER_BYTES: usize = 8;
/// The clock cycles after which a wait gives up: about two seconds. A sound one takes microseconds.
const TIME_LIMIT: u32 = 0xF000_0000;
/// The most that one attempt counts towards that, so that being preempted is not taken for a hang.
const LONGEST_ATTEMPT: u32 = 1 << 20;

/// What a unit can do to a barrier, with one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signal {
    /// Sets the arrivals that complete each phase, and makes that known to the copy engine.
    Init,
    /// Arrives, and makes the phase wait for this many bytes too.
    ArriveExpecting,
    /// Arrives this many times.
    Arrive,
}

/// Signals the barrier at an address in shared memory.
#[cube]
pub fn signal(#[comptime] what: Signal, barrier: u32, number: u32) {
    native::run_on(comptime![ptx::signal(what)], barrier, number);
}

/// What happens when a wait runs out of time. It is chosen at run time, so that a self-check runs
/// the very machine code that later launches do.
#[derive(CubeType, CubeLaunch)]
pub struct Watchdog {
    /// With 0 the kernel traps, which ends the CUDA context. With 1 it sets `flag` and goes on.
    survives: u32,
    flag: Words,
}

/// Waits until the phase of this parity is complete. Gives false if it ran out of time.
#[cube]
pub fn wait(barrier: u32, parity: u32, watchdog: &mut Watchdog) -> bool {
    let mut complete = try_wait(barrier, parity);
    if !complete {
        let mut waited = 0u32;
        let mut before = clock();
        while !complete && waited < TIME_LIMIT {
            complete = try_wait(barrier, parity);
            let now = clock();
            waited += u32::min(now - before, LONGEST_ATTEMPT);
            before = now;
        }
        if !complete {
            if watchdog.survives == 0 {
                native::run(ptx::TRAP.to_owned());
            }
            watchdog.flag.set(0usize, 1u32);
        }
    }
    complete
}

/// One attempt, in which the chip may suspend the unit for a short while.
#[cube]
fn try_wait(barrier: u32, parity: u32) -> bool {
    let mut operands = Sequence::<u32>::new();
    operands.push(barrier);
    operands.push(parity);
    native::poll(ptx::TRY_WAIT.to_owned(), &operands) != 0
}

#[cube]
fn clock() -> u32 {
    native::poll(ptx::CLOCK.to_owned(), &Sequence::<u32>::new())
}

/// Waits for the first `units` units of the cube, which are whole warps, while the others go on.
#[cube]
pub fn sync_first_units(#[comptime] units: usize) {
    native::run(comptime![ptx::sync_units(units)]);
}
