//! Asynchronous copies into shared memory. Until one lands, any use of its bytes is a race.

use super::{Block, Mask, Thread, Use};
use crate::fault::{Result, require};
use crate::tensor_map::{TensorMap, swizzled};

/// One thread's `cp.async`. It lands when the thread waits for it.
pub struct ThreadCopy {
    lane: usize,
    /// How many groups the thread had committed before it.
    group: u32,
    to: usize,
    len: usize,
    bytes: [u8; 16],
}

/// A copy by the copy engine. It lands when the seed says so, in any order.
pub struct TileCopy {
    to: usize,
    bytes: Vec<u8>,
    barrier: usize,
}

impl Block<'_> {
    pub fn start_copy(&mut self, warp: usize, lane: usize, to: usize, data: &[u8]) -> Result {
        let (len, mut bytes) = (data.len(), [0; 16]);
        self.touch_shared(self.thread(warp, Some(lane)), to, len, len, Use::StartCopy)?;
        bytes[..len].copy_from_slice(data);
        let warp = &mut self.warps[warp];
        warp.copies.push(ThreadCopy { lane, group: warp.copy_groups[lane], to, len, bytes });
        Ok(())
    }

    /// Lands these lanes' copies, but for those in their last `pending` groups or in none yet. With
    /// `None`, it lands them all.
    pub fn wait_for_copies(&mut self, number: usize, mask: Mask, pending: Option<u32>) {
        let warp = &mut self.warps[number];
        warp.copies.retain(|&ThreadCopy { lane, group, to, len, ref bytes }| {
            let lands = mask >> lane & 1 == 1
                && pending.is_none_or(|it| group + it < warp.copy_groups[lane]);
            if lands {
                self.shared[to..to + len].copy_from_slice(&bytes[..len]);
                self.races.finish_write(number, to..to + len);
            }
            !lands
        });
    }

    pub fn start_tile_copy(
        &mut self,
        thread: Thread,
        map: &TensorMap,
        corner: &[i64],
        to: usize,
        barrier: usize,
    ) -> Result {
        require!(map.rank as usize == corner.len(), Misuse, "the tensor map has {} axes", map.rank);
        let (tile, span) = (map.tile_at(corner, self.memory)?, map.swizzle as usize);
        self.touch_shared(thread, barrier, 8, 8, Use::TileCopySignal)?;
        self.touch_shared(thread, to, tile.len(), 128, Use::StartTileCopy)?;
        // The swizzle goes by the address, and never moves a chunk out of its own span.
        let mut bytes = vec![0; tile.len()];
        for (number, chunk) in tile.chunks(16).enumerate() {
            bytes[swizzled(to + 16 * number, span) - to..][..16].copy_from_slice(chunk);
        }
        if let Some(counts) = &mut self.counts {
            counts.tile_bytes += bytes.len() as u64;
        }
        self.tile_copies.push(TileCopy { to, bytes, barrier });
        Ok(())
    }

    /// Lands one of the tile copies in flight. Gives false if there is none.
    pub(super) fn land_a_tile(&mut self) -> Result<bool> {
        if self.tile_copies.is_empty() {
            return Ok(false);
        }
        let chosen = self.random.below(self.tile_copies.len());
        let TileCopy { to, bytes, barrier } = self.tile_copies.swap_remove(chosen);
        self.shared[to..to + bytes.len()].copy_from_slice(&bytes);
        let agent = self.agent_of(barrier)?;
        self.races.finish_write(agent, to..to + bytes.len());
        self.count_down(barrier, bytes.len() as i64, 0).map(|()| true)
    }

    /// At the block's end. A tile that landed later would land in another block's memory.
    pub(super) fn finish_copies(&mut self) -> Result {
        (0..self.warps.len()).for_each(|warp| self.wait_for_copies(warp, Mask::MAX, None));
        require!(
            self.tile_copies.is_empty(),
            Race,
            "the block ends while a tile copy is in flight"
        );
        Ok(())
    }
}
