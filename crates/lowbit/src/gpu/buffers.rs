//! Allocating, writing and reading a GPU's memory.

use super::streams::{self, Users};
use super::{Gpu, MAX_VALUES};
use crate::error::{Error, Result};
use crate::memory::Buffer;
use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use lowbit_formats::Format;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

/// Buffers are rounded up to this, so that a kernel's last access stays inside.
const GRANULE: usize = 128;

/// What a GPU's [`Buffer`] holds. Unchecked kernels trust a buffer's size, so nobody outside this
/// crate can make one. An offline device has no handle.
pub(crate) struct GpuMemory {
    pub(super) handle: Option<Handle>,
    pub(super) client: Option<Client>,
    pub(super) users: Mutex<Users>,
}

impl GpuMemory {
    pub(crate) fn new(handle: Option<Handle>, client: Option<&Client>) -> Self {
        Self { handle, client: client.cloned(), users: Mutex::default() }
    }
}

impl Gpu {
    /// Refuses more values than kernels can index.
    pub(crate) fn check_values(&self, values: usize) -> Result<()> {
        if values > MAX_VALUES {
            Err(self.too_large("values in one tensor", values, MAX_VALUES as u128))
        } else {
            Ok(())
        }
    }

    /// The size to allocate for `len` bytes.
    pub(crate) fn allocation(&self, len: usize) -> Result<usize> {
        if self.starved.swap(false, Ordering::Relaxed)
            && let Some(client) = self.client()
        {
            // The pool keeps what was dropped since, in pages that may not fit what comes next. If
            // it cannot let go of them, the allocation fails and says so.
            let _ = (self.drain(), client.memory_cleanup(), self.drain());
        }
        let limit = self.info.max_buffer_bytes;
        let size =
            len.max(1).checked_next_multiple_of(GRANULE).filter(|&size| size as u64 <= limit);
        size.ok_or_else(|| self.too_large("bytes in one buffer", len, limit.into()))
    }

    /// A buffer of `size` bytes: `start`, and then `fill`.
    pub(crate) fn create(&self, size: usize, start: &[u8], fill: u8) -> Result<Buffer> {
        let upload = |client: &Client| -> Result<Handle> {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(size).map_err(|_| self.out_of_memory())?;
            bytes.extend_from_slice(start);
            bytes.resize(size, fill);
            Ok(client.create(Bytes::from_bytes_vec(bytes)))
        };
        Ok(self.buffer(self.client().map(upload).transpose()?, size))
    }

    pub(crate) fn overwrite(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        let client = self.running()?;
        let handle = handle(buffer).filter(|handle| handle.service == client.service_id());
        let elsewhere = || Error::MixedDevices(self.info.name.clone(), "another".into());
        if bytes.len() > buffer.size() {
            return Err(self.too_large("bytes in this buffer", bytes.len(), buffer.size() as u128));
        }
        client.write(&handle.ok_or_else(elsewhere)?, Bytes::from_bytes_vec(bytes.to_vec()));
        self.watch(buffer);
        Ok(())
    }

    /// Memory for a kernel to write `values` values of `format` in.
    pub(crate) fn output(&self, values: usize, format: Format) -> Result<Buffer> {
        self.check_values(values)?;
        let size =
            self.allocation((values as u64 * u64::from(format.bits())).div_ceil(8) as usize)?;
        if self.settings.poison_outputs {
            return self.create(size, &[], 0xFF);
        }
        Ok(self.buffer(self.client().map(|client| client.empty(size)), size))
    }

    /// At least the first `len` bytes of a buffer.
    pub(crate) async fn fetch(&self, buffer: &Buffer, len: usize) -> Result<Bytes> {
        let client = self.running()?;
        let unread = buffer.size().saturating_sub(len.next_multiple_of(GRANULE));
        let handle =
            handle(buffer).expect("a tensor is on its own device").offset_end(unread as u64);
        let read = client.read_async(vec![handle]).await;
        Ok(read.map_err(|error| self.failure(&error))?.remove(0))
    }
}

/// CubeCL's handle to a buffer, for work on the caller's stream. An offline device has none.
pub(crate) fn handle(buffer: &Buffer) -> Option<Handle> {
    streams::before_use(buffer);
    buffer.memory::<GpuMemory>()?.handle.clone()
}
