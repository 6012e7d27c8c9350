//! What a launch did, as a profiler would count it.

use super::{Mask, Space, lanes};
use std::fmt;

const BANKS: u64 = 32;
const SECTOR_BYTES: u64 = 32;

/// Each instruction counts once for a warp of 32.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// PTX instructions, of which the assembler may make more or fewer.
    pub instructions: u64,
    /// The multiply-adds of matrix instructions.
    pub multiply_adds: u64,
    /// The passes through shared memory that would be needed with no conflicts, and those added.
    shared_passes: u64,
    bank_conflicts: u64,
    /// The loads and stores of global memory, and the 32-byte sectors that they touch.
    global_requests: u64,
    sectors: u64,
    /// What the copy engine moved.
    pub tile_bytes: u64,
}

impl Counts {
    /// Counts a warp's access of `len` bytes for each lane.
    pub fn access(&mut self, space: Space, addresses: &[u64; 32], mask: Mask, len: usize) {
        // The distinct units of `size` bytes that these lanes touch in one kind of memory.
        let touched = |mask: Mask, wanted: Space, size: u64| {
            let resolved = lanes(mask).map(|lane| space.resolve(addresses[lane]));
            let starts = resolved.filter(|&(space, _)| space == wanted).map(|(_, start)| start);
            let mut units: Vec<_> = starts
                .flat_map(|it| it / size..it.saturating_add(len as u64).div_ceil(size))
                .collect();
            units.sort_unstable();
            units.dedup();
            units
        };
        let sectors = touched(mask, Space::Global, SECTOR_BYTES).len() as u64;
        self.global_requests += sectors.min(1);
        self.sectors += sectors;

        // One pass serves 128 bytes, so wide accesses go half or a quarter of a warp at a time.
        let together = (128 / len).min(32);
        for first in (0..32).step_by(together) {
            let words = touched(mask & (Mask::MAX >> (32 - together) << first), Space::Shared, 4);
            let in_bank = |bank| words.iter().filter(|&word| word % BANKS == bank).count() as u64;
            let passes = (0..BANKS).map(in_bank).max().unwrap_or(0);
            self.shared_passes += passes.min(1);
            self.bank_conflicts += passes.saturating_sub(1);
        }
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            instructions,
            multiply_adds,
            shared_passes,
            bank_conflicts,
            global_requests,
            sectors,
            tile_bytes,
        } = self;
        write!(
            f,
            "instructions={instructions} matrix_multiply_adds={multiply_adds} shared_passes={shared_passes} \
             bank_conflicts={bank_conflicts} global_requests={global_requests} global_sectors={sectors} tma_bytes={tile_bytes}"
        )
    }
}
