//! A block's barriers: the sixteen that `bar.sync` names, and the `mbarrier` objects in shared memory.

use super::races::{AGENTS, Clock, FIRST_BARRIER};
use super::{Block, Mask, Thread, Use};
use crate::fault::{Fault, Result, require};
use crate::ptx::Step;
use std::collections::HashMap;

/// The most that an `mbarrier` can count, of arrivals or of bytes.
const MAX_COUNT: i64 = (1 << 20) - 1;

#[derive(Default)]
struct Named {
    /// A bit for each warp that waits, and for each that has been let through and not yet gone on.
    waiting: u32,
    released: u32,
    clock: Clock,
}

/// A phase completes when it expects no more arrivals and no more bytes.
struct Counting {
    agent: usize,
    arrivals_each_phase: i64,
    arrivals: i64,
    bytes: i64,
    phase: u64,
    /// What has been released to it, and what had been when the last phase completed.
    gathered: Clock,
    completed: Clock,
}

#[derive(Default)]
pub struct Barriers {
    named: HashMap<u32, Named>,
    counting: HashMap<usize, Counting>,
    /// How many times any `mbarrier` has been signalled.
    pub changes: u64,
}

impl Barriers {
    fn at(&mut self, address: usize) -> Result<&mut Counting> {
        let unmade = || Fault::Misuse(format!("no mbarrier was initialised at {address:#x}"));
        self.counting.get_mut(&address).ok_or_else(unmade)
    }
}

impl Block<'_> {
    /// Waits at a named barrier for so many warps, or else for all that have not exited.
    pub fn sync(&mut self, warp: usize, name: u32, warps: Option<u32>) -> Result<Step> {
        require!(name < 16, Misuse, "there is no barrier {name}");
        let live = self.warps.iter().filter(|warp| !warp.paths.is_empty()).count() as u32;
        let (barrier, own) = (self.barriers.named.entry(name).or_default(), 1 << warp);
        if (barrier.waiting | barrier.released) & own == 0 {
            barrier.waiting |= own;
            self.races.release(warp, Mask::MAX, &mut barrier.clock);
        }
        if barrier.waiting.count_ones() >= warps.unwrap_or(live) {
            super::lanes(barrier.waiting).for_each(|warp| self.races.acquire(warp, &barrier.clock));
            *barrier = Named { released: barrier.released | barrier.waiting, ..Named::default() };
        }
        let step = if barrier.released & own == 0 { Step::Blocked } else { Step::Done };
        barrier.released &= !own;
        Ok(step)
    }

    pub fn init_barrier(&mut self, thread: Thread, address: usize, arrivals: i64) -> Result {
        require!(
            (1..=MAX_COUNT).contains(&arrivals),
            Misuse,
            "an mbarrier cannot count {arrivals} arrivals"
        );
        self.touch_shared(thread, address, 8, 8, Use::Write)?;
        let next = FIRST_BARRIER + self.barriers.counting.len();
        let agent = self.barriers.counting.get(&address).map_or(next, |old| old.agent);
        require!(agent < AGENTS, Misuse, "only {} mbarriers are simulated", AGENTS - FIRST_BARRIER);
        let (gathered, completed) = Default::default();
        let new = Counting {
            agent,
            arrivals_each_phase: arrivals,
            arrivals,
            bytes: 0,
            phase: 0,
            gathered,
            completed,
        };
        self.barriers.counting.insert(address, new);
        Ok(())
    }

    /// Makes a barrier expect more bytes, and then arrives so many times. Gives the phase before.
    /// `together` is the lanes that run the instruction.
    pub fn arrive(
        &mut self,
        thread: Thread,
        together: Mask,
        address: usize,
        bytes: i64,
        arrivals: i64,
    ) -> Result<u64> {
        self.touch_shared(thread, address, 8, 8, Use::Signal)?;
        let barrier = self.barriers.at(address)?;
        if arrivals > 0 {
            self.races.release(thread.warp, together, &mut barrier.gathered);
        }
        let phase = barrier.phase;
        self.count_down(address, -bytes, arrivals).map(|()| phase)
    }

    /// The agent whose time the copies that a barrier counts are given.
    pub(super) fn agent_of(&mut self, address: usize) -> Result<usize> {
        Ok(self.barriers.at(address)?.agent)
    }

    pub(super) fn count_down(&mut self, address: usize, bytes: i64, arrivals: i64) -> Result {
        self.barriers.changes += 1;
        let barrier = self.barriers.at(address)?;
        barrier.bytes -= bytes;
        barrier.arrivals -= arrivals;
        require!(
            barrier.arrivals >= 0,
            Misuse,
            "too many arrivals in one phase of the mbarrier at {address:#x}"
        );
        require!(
            barrier.bytes.abs() <= MAX_COUNT,
            Misuse,
            "too many bytes for the mbarrier at {address:#x}"
        );
        if barrier.arrivals == 0 && barrier.bytes == 0 {
            self.races.release_copies(barrier.agent, &mut barrier.gathered);
            barrier.completed = barrier.gathered.clone();
            (barrier.phase, barrier.arrivals) = (barrier.phase + 1, barrier.arrivals_each_phase);
        }
        Ok(())
    }

    /// Whether the phase of this parity is over. If so, what led to its end is ordered before the warp.
    pub fn phase_is_over(&mut self, thread: Thread, address: usize, parity: u64) -> Result<bool> {
        self.touch_shared(thread, address, 8, 8, Use::Signal)?;
        let barrier = self.barriers.at(address)?;
        let over = barrier.phase % 2 != parity % 2;
        if over {
            self.races.acquire(thread.warp, &barrier.completed);
        }
        Ok(over)
    }
}
