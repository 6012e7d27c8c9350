//! The host's buffers.

use crate::error::{Error, Result};
use crate::memory::Buffer;
use memmap2::MmapMut;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};

/// From this size on, memory is mapped and kept for reuse. Faulting in fresh pages costs more than
/// converting the values that fill them.
const LARGE: usize = 1 << 18;
const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// The most memory that is kept for reuse.
const POOL_BYTES: usize = 128 << 20;

static POOL: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

/// Bytes that are aligned for any element type. New ones hold nothing in particular.
pub(crate) struct Memory {
    storage: Storage,
    len: usize,
}

enum Storage {
    Heap(Vec<u32>),
    Mapped(MmapMut),
}

impl Memory {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let full = || Error::OutOfMemory { device: "host".into() };
        if len < LARGE || cfg!(target_family = "wasm") {
            let words = bytemuck::try_zeroed_vec(len.div_ceil(4)).map_err(|()| full())?;
            return Ok(Self { storage: Storage::Heap(words), len });
        }
        // Whole huge pages fault in faster, and are worth wasting 3% on.
        let huge = len.checked_next_multiple_of(HUGE_PAGE).filter(|size| size - len <= len / 32);
        let size = huge.or(len.checked_next_multiple_of(PAGE)).ok_or_else(full)?;
        let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        let reused = pool.iter().rposition(|map| map.len() == size).map(|index| pool.remove(index));
        drop(pool);
        let emptying_pool = |_| {
            POOL.lock().unwrap_or_else(PoisonError::into_inner).clear();
            map(size)
        };
        let map =
            reused.map_or_else(|| map(size).or_else(emptying_pool), Ok).map_err(|_| full())?;
        Ok(Self { storage: Storage::Mapped(map), len })
    }

    pub(crate) fn of(bytes: &[u8]) -> Result<Self> {
        let mut memory = Self::new(bytes.len())?;
        memory.copy_from_slice(bytes);
        Ok(memory)
    }
}

fn map(size: usize) -> std::io::Result<MmapMut> {
    let map = MmapMut::map_anon(size)?;
    // Only advice: without huge pages the memory is just slower to fault in.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Storage::Mapped(map) =
            std::mem::replace(&mut self.storage, Storage::Heap(Vec::new()))
            && map.len() <= POOL_BYTES
        {
            let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
            pool.push(map);
            while pool.iter().map(|map| map.len()).sum::<usize>() > POOL_BYTES {
                let _unmapped = pool.remove(0);
            }
        }
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(words) => &bytemuck::cast_slice(words)[..self.len],
            Storage::Mapped(map) => &map[..self.len],
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
            Storage::Mapped(map) => &mut map[..self.len],
        }
    }
}

impl From<Memory> for Buffer {
    fn from(memory: Memory) -> Self {
        let len = memory.len;
        Buffer::new(memory, len)
    }
}

/// Memory that belongs to the caller, with no promise of alignment.
struct Lent(bytes::Bytes);

pub(crate) fn lent(memory: impl AsRef<[u8]> + Send + Sync + 'static) -> Buffer {
    let memory = bytes::Bytes::from_owner(memory);
    let len = memory.len();
    Buffer::read_only(Lent(memory), len)
}

/// The bytes of a buffer, if it is the host's.
pub(crate) fn memory_of(buffer: &Buffer) -> Option<&[u8]> {
    let own = buffer.memory::<Memory>().map(Deref::deref);
    own.or_else(|| buffer.memory::<Lent>().map(|lent| &*lent.0))
}

pub(crate) fn bytes(buffer: &Buffer) -> &[u8] {
    memory_of(buffer).expect("operands were checked to be on the host")
}
