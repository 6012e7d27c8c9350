//! The trait that every device is behind. It has memory and synchronisation, and no operations:
//! those are [`Op`](crate::Op)s.

pub use crate::gpu::Gpu;
pub use crate::memory::{Buffer, DeviceInfo, DeviceKind, Exclusive};

use crate::error::{Error, Result};
use std::{fmt, future::ready, pin::Pin, sync::Arc};

/// A result that the device has yet to give.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// CUDA, HIP, wgpu or the host.
pub trait Backend: Send + Sync + 'static {
    /// What the device is and can do.
    fn info(&self) -> &DeviceInfo;

    /// Copies bytes to the device.
    fn upload(&self, bytes: &[u8]) -> Result<Buffer>;

    /// Allocates `len` zero bytes.
    fn zeros(&self, len: usize) -> Result<Buffer>;

    /// Overwrites the start of a buffer. It brings back results that the host has computed, so the
    /// host itself needs none.
    fn write(&self, buffer: Exclusive, bytes: &[u8]) -> Result<()> {
        let _ = (buffer, bytes);
        let action = "overwrite a buffer".into();
        Err(Error::Unsupported { device: self.info().name.clone(), action })
    }

    /// Waits for a buffer to be written, and shows its first `len` bytes to `visit`.
    fn read(&self, buffer: &Buffer, len: usize, visit: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// Waits for all work.
    fn sync(&self) -> Result<()>;

    /// [`Backend::read`], without blocking.
    fn read_async<'a>(&'a self, buffer: &'a Buffer, len: usize) -> Pending<'a, Vec<u8>> {
        let mut copy = Vec::new();
        let read = self.read(buffer, len, &mut |bytes| copy = bytes.to_vec());
        Box::pin(ready(read.map(|()| copy)))
    }

    /// [`Backend::sync`], without blocking.
    fn sync_async(&self) -> Pending<'_, ()> {
        Box::pin(ready(self.sync()))
    }

    /// What launches kernels, on a device that runs them.
    fn gpu(&self) -> Option<&Gpu> {
        None
    }
}

impl Backend for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        self.create(self.allocation(bytes.len())?, bytes, 0)
    }

    fn zeros(&self, len: usize) -> Result<Buffer> {
        self.create(self.allocation(len)?, &[], 0)
    }

    fn read(&self, buffer: &Buffer, len: usize, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.wait(self.fetch(buffer, len)).map(|bytes| visit(&bytes[..len]))
    }

    fn write(&self, buffer: Exclusive, bytes: &[u8]) -> Result<()> {
        self.overwrite(buffer.buffer(), bytes)
    }

    fn sync(&self) -> Result<()> {
        self.wait(self.sync_async())
    }

    fn read_async<'a>(&'a self, buffer: &'a Buffer, len: usize) -> Pending<'a, Vec<u8>> {
        Box::pin(async move { Ok(self.fetch(buffer, len).await?[..len].to_vec()) })
    }

    fn sync_async(&self) -> Pending<'_, ()> {
        Box::pin(self.sync_unread())
    }

    fn gpu(&self) -> Option<&Gpu> {
        Some(self)
    }
}

/// A place where tensors live and operations run. Clones share it, also between threads.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
}

impl Device {
    /// Wraps any backend.
    pub fn from_backend(backend: impl Backend) -> Self {
        Self { backend: Arc::new(backend) }
    }

    /// What it is and can do.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// The backend behind it.
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Waits for all work.
    ///
    /// # Errors
    /// If the device has had a fault, or if a tensor that was made since the last call, and has not
    /// been dropped, could not be computed.
    pub fn sync(&self) -> Result<()> {
        self.backend.sync()
    }

    /// [`Device::sync`], without blocking.
    pub async fn sync_async(&self) -> Result<()> {
        self.backend.sync_async().await
    }

    /// Blocks on work that reads from this device.
    pub(crate) fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.backend.gpu() {
            Some(gpu) => gpu.wait(work),
            None => cubecl::future::block_on(work),
        }
    }

    pub(crate) fn gpu(&self) -> Result<&Gpu> {
        self.backend.gpu().ok_or_else(|| Error::Unsupported {
            device: self.to_string(),
            action: "run CubeCL kernels: choose cuda, hip or wgpu".into(),
        })
    }

    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        // A GPU speaks for itself, whatever the backend around it says.
        fn memory(device: &Device) -> (bool, &str) {
            let gpu = device.backend.gpu();
            (gpu.is_some(), &gpu.map_or(device.info(), |gpu| &gpu.info).memory_id)
        }
        Arc::ptr_eq(&self.backend, &other.backend) || memory(self) == memory(other)
    }

    /// Refuses an operand's device if it is not this one.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if self.shares_memory_with(other) {
            return Ok(());
        }
        Err(Error::MixedDevices(self.to_string(), other.to_string()))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.info().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
