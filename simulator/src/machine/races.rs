//! Finding races on shared memory, with vector clocks.
//!
//! Each word remembers its last write, and each warp's last read. An access races with one of those
//! unless a chain of barriers leads from that one to it. So a race is found whether or not this run's
//! order of warps made it go wrong.
//!
//! An *agent* has a time of its own: each warp is one. So is each `mbarrier`, which stands for the
//! tile copies that it counts.

use super::Mask;
use crate::Chip;
use crate::fault::{Fault, Result};
use crate::ptx::Kernel;
use std::collections::HashMap;
use std::ops::Range;

/// The agents below this are warps, and the rest are barriers.
pub const FIRST_BARRIER: usize = 32;
pub const AGENTS: usize = 128;
/// The time of an asynchronous access that has not finished.
const IN_FLIGHT: u32 = u32::MAX;
/// In place of a lane: several lanes, each for itself.
const SEVERAL: u8 = 32;
/// In place of a lane: the warp as a whole, which keeps its own lanes in order.
const WHOLE: u8 = 33;
const WHOLE_WORD: u8 = 0b1111;

/// What someone knows to have happened.
#[derive(Clone)]
pub struct Clock {
    /// For each agent, the time up to which its accesses are ordered before now.
    seen: [u32; AGENTS],
    /// For each warp, the time up to which its writes have also passed a proxy fence.
    fenced: [u32; FIRST_BARRIER],
}

impl Default for Clock {
    fn default() -> Self {
        Self { seen: [0; AGENTS], fenced: [0; FIRST_BARRIER] }
    }
}

impl Clock {
    pub fn join(&mut self, other: &Self) {
        let ours = self.seen.iter_mut().chain(&mut self.fenced);
        let theirs = other.seen.iter().chain(&other.fenced);
        ours.zip(theirs).for_each(|(ours, theirs)| *ours = *theirs.max(ours));
    }
}

/// Who makes an access.
#[derive(Clone, Copy)]
pub struct Thread {
    pub warp: usize,
    /// `None` for an instruction that the warp runs as one.
    pub lane: Option<usize>,
    pub instruction: usize,
}

/// What an access does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
    /// A write of what is there already. It does not race with the write that put it there.
    Rewrite,
    /// It races with ordinary accesses, but not with other atomics.
    Atomic,
    /// An arrival or a wait at an `mbarrier`, which only has to follow its initialisation.
    Signal,
    /// The start of a `cp.async`.
    StartCopy,
    /// These go through the *async proxy*, which sees ordinary writes only after a proxy fence: the
    /// start of a tile copy, its use of a barrier, and the start of a `wgmma`.
    StartTileCopy,
    TileCopySignal,
    StartProduct,
}

#[derive(Clone, Copy, Default)]
struct Access {
    time: u32,
    instruction: u32,
    agent: u8,
    lane: u8,
    /// A bit for each byte of the word that it touched.
    bytes: u8,
    atomic: bool,
}

pub struct Races {
    writes: Vec<Access>,
    /// For the words whose last write left some bytes alone: the last write of each byte.
    byte_writes: HashMap<usize, [Access; 4]>,
    /// For each warp, the lanes that have written since its lanes were last put in order.
    unordered: Vec<Mask>,
    /// For each word, one for each warp.
    reads: Vec<Access>,
    clocks: Vec<Clock>,
    /// Each agent's own time, which moves on whenever it tells others what it has done.
    times: [u32; AGENTS],
    /// The warps of a wave that runs in lockstep, as AMD's do. It is 0 where lanes are independent.
    lockstep: usize,
}

/// Each word that a range of bytes touches, with a bit for each byte touched.
fn words(bytes: Range<usize>) -> impl Iterator<Item = (usize, u8)> {
    (bytes.start / 4..bytes.end.div_ceil(4)).map(move |word| {
        let (from, to) = (bytes.start.saturating_sub(4 * word), (bytes.end - 4 * word).min(4));
        (word, (1u8 << to) - (1u8 << from))
    })
}

impl Races {
    pub fn new(bytes: usize, warps: usize, chip: Chip) -> Self {
        Self {
            writes: vec![Access::default(); bytes.div_ceil(4)],
            byte_writes: HashMap::new(),
            unordered: vec![0; warps],
            reads: vec![Access::default(); bytes.div_ceil(4) * warps],
            clocks: vec![Clock::default(); warps],
            times: [0; AGENTS],
            lockstep: if matches!(chip, Chip::Amd(_)) { chip.warp_size() / 32 } else { 0 },
        }
    }

    /// Orders all that has happened before the next block, which is cheaper than forgetting it.
    pub fn start_block(&mut self) {
        let now = self.times.iter().copied().max().unwrap_or(0);
        self.clocks.fill(Clock { seen: [now; AGENTS], fenced: [now; FIRST_BARRIER] });
        self.times = [now + 1; AGENTS];
        self.unordered.fill(0);
    }

    /// Orders what these lanes of a warp have done so far before whoever acquires `into`.
    pub fn release(&mut self, warp: usize, lanes: Mask, into: &mut Clock) {
        self.speak_for_warp(warp, lanes);
        into.join(&self.clocks[warp]);
    }

    /// Orders the copies that a barrier has counted before whoever acquires `into`.
    pub fn release_copies(&mut self, barrier: usize, into: &mut Clock) {
        into.seen[barrier] = self.times[barrier];
        self.times[barrier] += 1;
    }

    /// Some lanes act for the whole warp. That covers its latest accesses, unless other lanes have
    /// written with no `__syncwarp` since.
    fn speak_for_warp(&mut self, warp: usize, lanes: Mask) {
        if self.unordered[warp] & !lanes == 0 {
            self.order_lanes(warp);
        }
    }

    pub fn acquire(&mut self, warp: usize, from: &Clock) {
        self.clocks[warp].join(from);
    }

    /// Orders what a warp's lanes have done so far before what they do next.
    pub fn order_lanes(&mut self, warp: usize) {
        self.clocks[warp].seen[warp] = self.times[warp];
        self.times[warp] += 1;
        self.unordered[warp] = 0;
    }

    /// Shows the async proxy every write that is ordered before these lanes.
    pub fn fence_proxy(&mut self, warp: usize, lanes: Mask) {
        self.speak_for_warp(warp, lanes);
        let Clock { seen, fenced } = &mut self.clocks[warp];
        fenced.copy_from_slice(&seen[..FIRST_BARRIER]);
    }

    #[inline]
    fn is_before(&self, earlier: Access, now: Access) -> bool {
        let (agent, warp) = (usize::from(earlier.agent), usize::from(now.agent));
        let same_thread = || {
            agent == warp
                && (earlier.lane == now.lane || earlier.lane == WHOLE || now.lane == WHOLE)
        };
        let same_wave = || self.lockstep > 0 && agent / self.lockstep == warp / self.lockstep;
        earlier.time <= self.clocks[warp].seen[agent]
            || earlier.bytes & now.bytes == 0
            || earlier.atomic && now.atomic
            || earlier.time != IN_FLIGHT && (same_thread() || same_wave())
    }

    fn access_by(&self, thread: Thread) -> Access {
        Access {
            time: self.times[thread.warp],
            instruction: thread.instruction as u32,
            agent: thread.warp as u8,
            lane: thread.lane.map_or(WHOLE, |lane| lane as u8),
            ..Access::default()
        }
    }

    /// Checks an access against earlier ones, and remembers it.
    #[inline]
    pub fn check(
        &mut self,
        thread: Thread,
        bytes: Range<usize>,
        what: Use,
        kernel: &Kernel,
    ) -> Result {
        use Use::*;
        let (mut now, warps) = (self.access_by(thread), self.clocks.len());
        if matches!(what, StartCopy | StartTileCopy | StartProduct) {
            now.time = IN_FLIGHT;
        }
        now.atomic = what == Atomic;
        for (word, touched) in words(bytes) {
            now.bytes = touched;
            for &write in self.last_writes(word) {
                if !self.is_before(write, now) && (what != Rewrite || write.time == IN_FLIGHT) {
                    return Err(race(word, write, "written", kernel));
                }
                if matches!(what, StartTileCopy | TileCopySignal | StartProduct)
                    && let Some(&fenced) =
                        self.clocks[thread.warp].fenced.get(usize::from(write.agent))
                    && write.time > fenced
                {
                    return Err(unfenced(word, write, kernel));
                }
            }
            match what {
                Read | StartProduct => {
                    let last = &mut self.reads[word * warps + thread.warp];
                    if last.time == now.time && (last.lane != now.lane || last.bytes != now.bytes) {
                        // Only the bytes that both read are known to have several readers.
                        let common = last.bytes & now.bytes;
                        if last.lane != now.lane && common != 0 && now.lane != WHOLE {
                            (last.lane, last.bytes) = (SEVERAL, common);
                        }
                    } else if last.time != IN_FLIGHT {
                        *last = now;
                    }
                }
                Write | Rewrite | Atomic | StartCopy | StartTileCopy => {
                    let reads = &self.reads[word * warps..][..warps];
                    if let Some(&read) = reads.iter().find(|&&read| !self.is_before(read, now)) {
                        return Err(race(word, read, "read", kernel));
                    }
                    self.remember_write(word, now);
                }
                Signal | TileCopySignal => {}
            }
        }
        if let (Write | Rewrite, Some(lane)) = (what, thread.lane) {
            self.unordered[thread.warp] |= 1 << lane;
        }
        Ok(())
    }

    #[inline]
    fn last_writes(&self, word: usize) -> &[Access] {
        match self.writes[word].bytes {
            0 | WHOLE_WORD => &self.writes[word..=word],
            _ => &self.byte_writes[&word],
        }
    }

    #[inline]
    fn remember_write(&mut self, word: usize, now: Access) {
        if now.bytes != WHOLE_WORD {
            let before = self.last_writes(word);
            let of_byte = |byte: usize| {
                let last =
                    if now.bytes >> byte & 1 == 1 { now } else { before[byte % before.len()] };
                Access { bytes: 1 << byte, ..last }
            };
            self.byte_writes.insert(word, std::array::from_fn(of_byte));
        }
        self.writes[word] = now;
    }

    /// A copy has landed. It counts as a write that `agent` has made just now.
    pub fn finish_write(&mut self, agent: usize, bytes: Range<usize>) {
        for (word, _) in words(bytes) {
            (self.writes[word].agent, self.writes[word].time) = (agent as u8, self.times[agent]);
        }
    }

    /// Marks what a `wgmma` reads. Once it is no longer in flight, it counts as a read that the warp
    /// has made just now.
    pub fn mark_read(&mut self, warp: usize, bytes: Range<usize>, in_flight: bool) {
        for (word, _) in words(bytes) {
            self.reads[word * self.clocks.len() + warp].time =
                if in_flight { IN_FLIGHT } else { self.times[warp] };
        }
    }
}

#[cold]
fn race(word: usize, earlier: Access, verb: &str, kernel: &Kernel) -> Fault {
    let (address, source) = (4 * word, &kernel.instructions[earlier.instruction as usize].source);
    Fault::Race(match (earlier.time, usize::from(earlier.agent)) {
        (IN_FLIGHT, _) => format!(
            "shared address {address:#x} is being {verb} by {source}, which is still in flight"
        ),
        (_, FIRST_BARRIER..) => format!(
            "shared address {address:#x} was {verb} by {source}, with no wait for its barrier since"
        ),
        (_, warp) => {
            let lane = if earlier.lane < SEVERAL {
                format!("lane {} of ", earlier.lane)
            } else {
                String::new()
            };
            format!(
                "shared address {address:#x} was {verb} by {source} in {lane}warp {warp}, with no barrier since"
            )
        }
    })
}

#[cold]
fn unfenced(word: usize, write: Access, kernel: &Kernel) -> Fault {
    let (address, source) = (4 * word, &kernel.instructions[write.instruction as usize].source);
    Fault::Race(format!(
        "shared address {address:#x} was written by {source}, with no proxy fence since"
    ))
}
