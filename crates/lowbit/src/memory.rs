//! Memory on some device, and who owns it.

use lowbit_formats::DType;
use lowbit_kernels::isa::Target;
use std::any::Any;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

/// Memory that belongs to some backend. Clones share it.
pub struct Buffer {
    allocation: Arc<Allocation>,
    /// False only inside an `Output`, which borrows the one owner.
    owns: bool,
}

/// What the clones of a [`Buffer`] share.
pub(crate) struct Allocation {
    memory: UnsafeCell<Box<dyn Any + Send + Sync>>,
    len: usize,
    /// The `Arc`'s own count would include whoever only watches or borrows the memory.
    owners: AtomicUsize,
    read_only: bool,
    /// Whether it has a [`WriteLease`].
    leased: AtomicBool,
    /// Whether the next sync will ask about it.
    pub(crate) watched: AtomicBool,
}

// SAFETY: the memory is `Sync`, and only `Buffer::memory_mut` gives more than a shared reference.
unsafe impl Sync for Allocation {}
impl std::panic::RefUnwindSafe for Allocation {}

impl Allocation {
    pub(crate) fn memory<T: Any>(&self) -> Option<&T> {
        // SAFETY: a caller of `Buffer::memory_mut` promises that nobody gets here meanwhile.
        unsafe { &**self.memory.get() }.downcast_ref()
    }
}

impl Buffer {
    /// Wraps a backend's own handle to `len` bytes.
    pub fn new(memory: impl Any + Send + Sync, len: usize) -> Self {
        Self::of(Box::new(memory), len, false)
    }

    /// Wraps memory that the caller has lent for reading.
    pub(crate) fn read_only(memory: impl Any + Send + Sync, len: usize) -> Self {
        Self::of(Box::new(memory), len, true)
    }

    fn of(memory: Box<dyn Any + Send + Sync>, len: usize, read_only: bool) -> Self {
        let (memory, owners, watched) = (memory.into(), 1.into(), false.into());
        let allocation =
            Allocation { memory, len, owners, read_only, leased: false.into(), watched };
        Self { allocation: Arc::new(allocation), owns: true }
    }

    /// The backend's own handle, if it is a `T`.
    pub fn memory<T: Any>(&self) -> Option<&T> {
        self.allocation.memory()
    }

    /// The backend's own handle, for writing.
    ///
    /// # Safety
    /// Nothing else may reach this memory while the result lives.
    #[allow(clippy::mut_from_ref, reason = "the caller proves that the access is exclusive")]
    pub(crate) unsafe fn memory_mut<T: Any>(&self) -> Option<&mut T> {
        // SAFETY: the caller's promise.
        unsafe { &mut **self.allocation.memory.get() }.downcast_mut()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.allocation.len
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.allocation.read_only
    }

    pub(crate) fn is_leased(&self) -> bool {
        self.allocation.leased.load(Ordering::Relaxed)
    }

    pub(crate) fn has_one_owner(&self) -> bool {
        self.allocation.owners.load(Ordering::Acquire) == 1
    }

    /// Stops counting this handle as an owner. Its clones still count.
    pub(crate) fn disown(&mut self) {
        if std::mem::take(&mut self.owns) {
            self.allocation.owners.fetch_sub(1, Ordering::Release);
        }
    }

    /// Marks it as watched. If it was not, gives a handle that does not keep it allocated.
    pub(crate) fn watch(&self) -> Option<Weak<Allocation>> {
        let was_watched = self.allocation.watched.swap(true, Ordering::Relaxed);
        (!was_watched).then(|| Arc::downgrade(&self.allocation))
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        self.allocation.owners.fetch_add(1, Ordering::Relaxed);
        Self { allocation: self.allocation.clone(), owns: true }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.disown();
    }
}

/// A buffer that no tensor but its one owner can see. Only lowbit makes one.
pub struct Exclusive<'a>(pub(crate) &'a Buffer);

impl Exclusive<'_> {
    /// The buffer.
    pub fn buffer(&self) -> &Buffer {
        self.0
    }
}

/// A kernel's argument that will write a buffer. While it lives, no other argument may use that.
pub(crate) struct WriteLease(Buffer);

impl WriteLease {
    pub(crate) fn new(buffer: &Buffer) -> Self {
        buffer.allocation.leased.store(true, Ordering::Relaxed);
        Self(buffer.clone())
    }
}

impl Drop for WriteLease {
    fn drop(&mut self) {
        self.0.allocation.leased.store(false, Ordering::Relaxed);
    }
}

/// What kind of processor a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// A GPU.
    Gpu,
    /// A GPU driver that runs on the CPU, such as lavapipe.
    Software,
    /// The CPU, with no driver.
    Host,
}

/// What a device is and can do.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The name that selects it, such as `cuda:0`.
    pub name: String,
    /// What its maker calls it.
    pub model: String,
    /// What kind of processor it is.
    pub kind: DeviceKind,
    /// What kernels are lowered for. The host runs none.
    pub target: Option<Target>,
    /// The types that it converts in hardware, each with its instruction.
    pub conversions: Vec<(DType, String)>,
    /// The instructions that it multiplies with.
    pub products: Vec<String>,
    /// How many adjacent units its kernels exchange registers between: 1 with no plane operations.
    pub plane_width: usize,
    /// The size of the largest buffer, in bytes.
    pub max_buffer_bytes: u64,
    /// Equal for devices that share their buffers.
    pub memory_id: String,
}
