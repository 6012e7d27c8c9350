//! Reading and writing each kind of memory, with its bounds and alignment checked.

use super::{Block, SHARED_START, Thread, Use};
use crate::fault::{Fault, Result, require};
use std::ops::Range;

/// A generic address shows each kind of memory but global through a window of this many bits.
const WINDOW_BITS: u32 = 36;
pub const CONSTANT_WINDOW: u64 = Space::Constant.window();

/// PTX's state spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Shared,
    Local,
    Parameter,
    Constant,
    Global,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" | "shared::cta" | "shared::cluster" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" => Self::Parameter,
            "const" => Self::Constant,
            _ => return None,
        })
    }

    const fn window(self) -> u64 {
        (self as u64) << WINDOW_BITS
    }

    /// What makes an address in this space generic. Constants' addresses are that already.
    pub fn to_generic(self) -> u64 {
        if matches!(self, Self::Shared | Self::Local | Self::Parameter) { self.window() } else { 0 }
    }

    /// The memory that an address in this space lies in, and where in it.
    #[inline]
    pub fn resolve(self, address: u64) -> (Self, u64) {
        let inner = [Self::Shared, Self::Local, Self::Parameter, Self::Constant];
        let shown = inner.get((address >> WINDOW_BITS).wrapping_sub(1) as usize);
        match (self, shown) {
            (Self::Generic, Some(&space))
            | (Self::Global | Self::Constant, Some(&space @ Self::Constant)) => {
                (space, address - space.window())
            }
            (Self::Generic, None) => (Self::Global, address),
            // Addresses in these have 32 bits, and compilers rely on their wrapping.
            (Self::Shared | Self::Local, _) => (self, address & u64::from(u32::MAX)),
            _ => (self, address),
        }
    }
}

fn within(address: u64, len: usize, size: usize, what: &str) -> Result<Range<usize>> {
    let start = address as usize;
    require!(
        start.saturating_add(len) <= size,
        OutOfBounds,
        "{len} bytes at offset {start} of {size} bytes of {what}"
    );
    Ok(start..start + len)
}

#[inline]
fn aligned(address: u64, alignment: usize) -> Result {
    require!(
        address & (alignment as u64 - 1) == 0,
        Misaligned,
        "{address:#x} is not a multiple of {alignment}"
    );
    Ok(())
}

impl Block<'_> {
    /// Checks a use of shared memory for its bounds, its alignment and races.
    #[inline]
    pub fn touch_shared(
        &mut self,
        thread: Thread,
        address: usize,
        len: usize,
        alignment: usize,
        what: Use,
    ) -> Result {
        let (offset, size) =
            (address as i64 - SHARED_START as i64, self.shared.len() - SHARED_START);
        require!(
            offset >= 0 && address + len <= self.shared.len(),
            OutOfBounds,
            "{len} bytes at offset {offset} of {size} bytes of shared memory"
        );
        aligned(address as u64, alignment)?;
        self.races.check(thread, address..address + len, what, &self.launch.kernel)
    }

    fn local(&mut self, thread: Thread, address: u64, len: usize) -> Result<&mut [u8]> {
        let size = self.launch.kernel.local_bytes;
        let own = &mut self.warps[thread.warp].local[thread.lane.unwrap_or(0) * size..];
        Ok(&mut own[within(address, len, size, "local memory")?])
    }

    /// One access, of a size that is a power of two. `what` is a read or an atomic.
    #[inline]
    pub fn read(
        &mut self,
        thread: Thread,
        space: Space,
        address: u64,
        into: &mut [u8],
        what: Use,
    ) -> Result {
        let ((space, address), len, launch) = (space.resolve(address), into.len(), self.launch);
        aligned(address, len.min(64))?;
        let fixed = |bytes: &'_ [u8], what| within(address, len, bytes.len(), what);
        match space {
            Space::Shared => {
                self.touch_shared(thread, address as usize, len, 1, what)?;
                into.copy_from_slice(&self.shared[address as usize..][..len]);
            }
            Space::Local => into.copy_from_slice(self.local(thread, address, len)?),
            Space::Parameter => {
                into.copy_from_slice(&launch.parameters[fixed(&launch.parameters, "parameters")?])
            }
            Space::Constant => into.copy_from_slice(
                &launch.kernel.constants[fixed(&launch.kernel.constants, "constants")?],
            ),
            Space::Global | Space::Generic => self.memory.read(address, into)?,
        }
        Ok(())
    }

    /// One access, of a size that is a power of two. `what` is a write or an atomic.
    #[inline]
    pub fn write(
        &mut self,
        thread: Thread,
        space: Space,
        address: u64,
        bytes: &[u8],
        what: Use,
    ) -> Result {
        let ((space, address), len) = (space.resolve(address), bytes.len());
        aligned(address, len)?;
        match space {
            Space::Shared => {
                let place = address as usize..address as usize + len;
                let repeats = what == Use::Write && self.shared.get(place.clone()) == Some(bytes);
                self.touch_shared(
                    thread,
                    place.start,
                    len,
                    1,
                    if repeats { Use::Rewrite } else { what },
                )?;
                self.shared[place].copy_from_slice(bytes);
            }
            Space::Local => self.local(thread, address, len)?.copy_from_slice(bytes),
            Space::Parameter | Space::Constant => {
                return Err(Fault::Misuse(
                    "parameters and a module's variables can only be read".into(),
                ));
            }
            Space::Global | Space::Generic => self.memory.write(address, bytes)?,
        }
        Ok(())
    }
}
