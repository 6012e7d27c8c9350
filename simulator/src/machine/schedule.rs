//! Choosing what runs next, and noticing when nothing can.

use super::{Block, Mask};
use crate::fault::{Fault, Result, require};
use crate::ptx::{Action, Effect, Meeting, Step};

/// After this many timeouts in a row with no barrier changing, the block is in a deadlock. One alone
/// proves nothing, as a kernel may only be peeking at a barrier.
const TIMEOUTS_TO_REPORT: u32 = 64;
/// After this many, the kernel has no time limit of its own.
const TIMEOUTS_TO_GIVE_UP: u32 = 1 << 16;
/// How far each timeout moves the clock: about a millisecond.
const TIMEOUT_CYCLES: u64 = 1 << 21;
/// A block that runs more instructions than this is taken to be in an endless loop.
const MAX_INSTRUCTIONS: u64 = 1 << 29;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB) >> 32) as usize % limit
    }
}

impl Block<'_> {
    /// Runs the block to its end. Each block draws its own habits from the seed: how long a warp's
    /// turn is, and how soon copies land.
    pub(super) fn run(&mut self) -> Result {
        let longest_turn = [64, 1024, 1 << 20][self.random.below(3)];
        let turns_to_land = [1, 16, usize::MAX][self.random.below(3)];
        let mut order: Vec<_> = (0..self.warps.len()).collect();
        let (mut total, mut timeouts, mut changes) = (0, 0, 0);
        while !order.is_empty() {
            let mut ran = 0;
            for place in 0..order.len() {
                let other = place + self.random.below(order.len() - place);
                order.swap(place, other);
                let turn = 1 + self.random.below(longest_turn);
                ran += self.run_warp(order[place], turn)?;
                if self.random.below(turns_to_land) == 0 {
                    self.land_a_tile()?;
                }
            }
            order.retain(|&warp| !self.warps[warp].paths.is_empty());
            total += ran;
            require!(total < MAX_INSTRUCTIONS, Deadlock, "no end after {total} instructions");
            if ran == 0 && !self.land_a_tile()? {
                timeouts = if changes == self.barriers.changes { timeouts + 1 } else { 1 };
                changes = self.barriers.changes;
                self.time_out(timeouts)?;
            }
        }
        self.clock += total;
        if let Some(counts) = &mut self.counts {
            counts.instructions += total;
        }
        self.finish_copies()
    }

    /// Nothing can run, so the waits that have a time limit reach it.
    fn time_out(&mut self, timeouts: u32) -> Result {
        if timeouts == TIMEOUTS_TO_GIVE_UP || !self.warps.iter().any(|warp| warp.polling) {
            return Err(self.deadlock());
        } else if timeouts == TIMEOUTS_TO_REPORT && self.stall.is_none() {
            self.stall = Some(self.deadlock());
        }
        self.clock += TIMEOUT_CYCLES;
        self.warps.iter_mut().for_each(|warp| warp.timed_out = warp.polling);
        Ok(())
    }

    fn deadlock(&self) -> Fault {
        let mut waiting = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (number, warp) in self.warps.iter().enumerate() {
            warp.paths.iter().for_each(|path| waiting.entry(path.next).or_default().push(number));
        }
        let code = &self.launch.kernel.instructions;
        let places = waiting
            .iter()
            .map(|(&next, warps)| format!("warps {warps:?} wait at {}", code[next].source));
        Fault::Deadlock(places.collect::<Vec<_>>().join(" and "))
    }

    /// Runs a warp for about `turn` instructions, or until all its lanes wait. Gives how many ran.
    fn run_warp(&mut self, number: usize, turn: usize) -> Result<u64> {
        let code = &self.launch.kernel.instructions;
        self.warps[number].paths.iter_mut().for_each(|path| path.blocked = false);
        let mut ran = 0;
        while ran < turn {
            let paths = &mut self.warps[number].paths;
            let ready = (0..paths.len()).filter(|&place| !paths[place].blocked);
            let Some(place) = ready.min_by_key(|&place| code[paths[place].next].rank) else {
                break;
            };
            let path = paths.swap_remove(place);
            // Lanes that have company must stop after each instruction, to see whether they have met.
            let most = if paths.is_empty() { turn - ran } else { 1 };
            ran += self.run_path(number, path.next, path.mask, most).map_err(|fault| {
                fault.at(format!("at {} in warp {number}", code[self.warps[number].current].source))
            })?;
        }
        Ok(ran as u64)
    }

    /// Runs lanes that have been taken off the warp's paths, and puts them back where they get to.
    fn run_path(
        &mut self,
        number: usize,
        mut next: usize,
        mask: Mask,
        most: usize,
    ) -> Result<usize> {
        let code = &self.launch.kernel.instructions;
        for ran in 0..most {
            let (instruction, warp) = (&code[next], &mut self.warps[number]);
            warp.current = next;
            let active = instruction.guard.map_or(mask, |it| mask & warp.registers.lanes_where(it));
            let owned = |register| warp.products.iter().any(|it| it.registers.contains(register));
            require!(
                warp.products.is_empty() || active == 0 || !instruction.registers.iter().any(owned),
                Race,
                "a register is used before the wait for the wgmma that owns it"
            );
            if let Some(used) = warp.used_since_fence.as_mut().filter(|_| active != 0) {
                used.extend(&instruction.registers);
            }
            match &instruction.action {
                _ if active == 0 => {}
                Action::Compute(compute) => compute(&mut warp.registers, active),
                &Action::Branch(target) => {
                    warp.join(target, active);
                    warp.join(next + 1, mask & !active);
                    return Ok(ran + 1);
                }
                Action::Exit => {
                    require!(warp.products.is_empty(), Race, "a wgmma is in flight at the exit");
                    warp.join(next + 1, mask & !active);
                    // Lanes that waited for these need wait no longer.
                    warp.paths.iter_mut().for_each(|path| path.blocked = false);
                    return Ok(ran + 1);
                }
                Action::Effect(meeting, effect) => {
                    if self.meet(number, *meeting, effect, mask, active)? == Step::Blocked {
                        self.warps[number].paths.push(super::warp::Path {
                            next,
                            mask,
                            blocked: true,
                        });
                        return Ok(ran);
                    }
                }
            }
            next += 1;
        }
        self.warps[number].join(next, mask);
        Ok(most)
    }

    /// Runs an effect, if everyone that it needs is there. `mask` is the lanes at the instruction,
    /// and `active` those of them whose guard holds.
    fn meet(
        &mut self,
        number: usize,
        meeting: Meeting,
        effect: &Effect,
        mask: Mask,
        active: Mask,
    ) -> Result<Step> {
        let warp = &self.warps[number];
        let (elsewhere, here) = (warp.live(), warp.current);
        match meeting {
            Meeting::Nobody => effect(self, number, active),
            Meeting::Lanes(members) => {
                let members = warp.registers.words(members);
                let mut wanted = 0;
                for lane in super::lanes(active) {
                    require!(
                        members[lane] >> lane & 1 == 1,
                        Misuse,
                        "lane {lane} is not in its own mask"
                    );
                    wanted |= members[lane];
                }
                let absent = wanted & mask & !active;
                require!(absent == 0, Misuse, "the mask names the absent lanes {absent:#010x}");
                if wanted & elsewhere == 0 {
                    effect(self, number, active)
                } else {
                    Ok(Step::Blocked)
                }
            }
            Meeting::Warps(count) => {
                require!(active == mask, Misuse, "the lanes {:#010x} are absent", mask & !active);
                let first = number / count * count;
                let others =
                    (first..self.warps.len().min(first + count)).filter(|&it| it != number);
                let arrived =
                    |other: usize| self.warps[other].paths.iter().all(|it| it.next == here);
                if elsewhere != 0 || !others.clone().all(arrived) {
                    return Ok(Step::Blocked);
                }
                // For the time of the effect, each warp's live lanes are the ones that take part.
                self.warps[number].join(here, mask);
                others.clone().for_each(|other| self.warps[other].current = here);
                let step = effect(self, first, self.warps[first].live());
                self.warps[number].paths.clear();
                if step == Ok(Step::Done) {
                    for other in others {
                        self.warps[other].paths.iter_mut().for_each(|path| path.next += 1);
                    }
                }
                step
            }
        }
    }
}
