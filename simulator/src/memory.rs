//! The device's global memory.

use crate::fault::{Fault, Result};
use std::ops::Range;

/// What fresh memory holds. It is NaN in f32, f16, bf16 and OCP's FP8.
pub const POISON: u8 = 0xFF;
/// An address is an allocation's number, and then this many bits of offset.
const OFFSET_BITS: u32 = 36;
/// The numbers below this one are left for the windows onto other kinds of memory.
const FIRST: usize = 16;

/// Every allocation. An address is never used twice, so a stale pointer is always caught.
///
/// Bytes are stored XORed with [`POISON`]. Zeroed pages then read as poison, and the operating
/// system need not provide the pages that are never written.
#[derive(Default)]
pub struct Memory {
    allocations: Vec<Vec<u8>>,
    pub used: usize,
}

fn split(address: u64) -> (usize, usize) {
    let number = ((address >> OFFSET_BITS) as usize).wrapping_sub(FIRST);
    (number, (address & ((1 << OFFSET_BITS) - 1)) as usize)
}

impl Memory {
    /// The address of `size` new bytes, if this process can have them.
    pub fn allocate(&mut self, size: usize) -> Option<u64> {
        let bytes = bytemuck::try_zeroed_vec(size).ok().filter(|_| size < 1 << OFFSET_BITS)?;
        self.allocations.push(bytes);
        self.used += size;
        Some(((self.allocations.len() - 1 + FIRST) as u64) << OFFSET_BITS)
    }

    /// Frees the allocation that starts at `address`. Gives false if there is none.
    pub fn free(&mut self, address: u64) -> bool {
        let (number, offset) = split(address);
        let allocation = self.allocations.get_mut(number).filter(|_| offset == 0);
        let size = allocation.map_or(0, |bytes| std::mem::take(bytes).len());
        self.used -= size;
        size > 0
    }

    #[inline]
    fn locate(&self, address: u64, len: usize) -> Result<(usize, Range<usize>)> {
        let (number, offset) = split(address);
        match self.allocations.get(number).map_or(0, Vec::len) {
            0 => Err(Fault::OutOfBounds(format!("{address:#x} is in no allocation"))),
            size if offset.saturating_add(len) > size => Err(Fault::OutOfBounds(format!(
                "{len} bytes at offset {offset} of an allocation of {size}"
            ))),
            _ => Ok((number, offset..offset + len)),
        }
    }

    #[inline]
    pub fn read(&self, address: u64, into: &mut [u8]) -> Result {
        let (number, range) = self.locate(address, into.len())?;
        into.iter_mut()
            .zip(&self.allocations[number][range])
            .for_each(|(to, from)| *to = from ^ POISON);
        Ok(())
    }

    #[inline]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result {
        let (number, range) = self.locate(address, bytes.len())?;
        self.allocations[number][range]
            .iter_mut()
            .zip(bytes)
            .for_each(|(to, from)| *to = from ^ POISON);
        Ok(())
    }
}
