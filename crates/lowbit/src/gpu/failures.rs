//! Turning CubeCL's failures into errors.
//!
//! CubeCL reports nothing when a launch or an allocation fails. It marks the buffers that were to be
//! written, and a read of one gives the cause. So a sync has to ask about each new buffer.

use super::{Gpu, GpuMemory};
use crate::error::{Error, Result};
use crate::memory::{Allocation, Buffer};
use cubecl::server::Handle;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError, Weak};
use std::thread::{self, ThreadId};

/// The buffers that each thread has made or written since its last sync. It does not keep them allocated.
#[derive(Default)]
pub(super) struct Unread(Mutex<Vec<(ThreadId, Weak<Allocation>)>>);

impl Gpu {
    /// A buffer that the next sync will ask about.
    pub(super) fn buffer(&self, handle: Option<Handle>, size: usize) -> Buffer {
        let buffer = Buffer::new(GpuMemory::new(handle, self.client()), size);
        self.watch(&buffer);
        buffer
    }

    /// Has the next sync ask about a buffer.
    pub(crate) fn watch(&self, buffer: &Buffer) {
        let Some(watched) = buffer.watch() else { return };
        let mut unread = self.unread.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Dropped ones are forgotten before the list grows, so a program need never sync.
        if unread.len() == unread.capacity() {
            unread.retain(|(_, buffer)| buffer.strong_count() > 0);
            let alive = unread.len();
            unread.reserve(alive);
        }
        unread.push((thread::current().id(), watched));
    }

    pub(crate) async fn sync_unread(&self) -> Result<()> {
        let client = self.running()?;
        let (own, mut handles) = (thread::current().id(), Vec::new());
        // Another thread's buffers stay on the list, so that its own sync reports them too.
        self.unread.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|(thread, buffer)| {
            let Some(buffer) = buffer.upgrade() else { return false };
            handles.extend(buffer.memory::<GpuMemory>().and_then(|it| it.handle.clone()));
            buffer.watched.store(*thread != own, Ordering::Relaxed);
            *thread != own
        });
        let synced = client.sync_buffers(&handles);
        synced.await.map_err(|error| self.failure(&error))
    }

    /// Waits for all work. It fails only if the device itself has.
    pub(crate) fn drain(&self) -> Result<()> {
        self.wait(async { self.running()?.sync().await.map_err(|error| self.failure(&error)) })
    }

    pub(super) fn out_of_memory(&self) -> Error {
        self.starved.store(true, Ordering::Relaxed);
        Error::OutOfMemory { device: self.info.name.clone() }
    }

    pub(super) fn failure(&self, error: &dyn std::fmt::Display) -> Error {
        let text = error.to_string();
        if let Some(rule) = lowbit_kernels::broken_rule(&text) {
            return Error::Rule(rule.to_owned());
        }
        // CubeCL wraps the cause in each stage that it spoiled, so only the text has it. On wgpu a
        // failed allocation is known by its missing buffer.
        let signs = [
            "out of device memory",
            "out-of-memory",
            "error_out_of_memory",
            "reservation behind it failed",
        ];
        // HIP's errors come as numbers, and 2 is its `hipErrorOutOfMemory`.
        let hip_is_full = text
            .split("failed with status ")
            .skip(1)
            .any(|rest| rest.split(|c: char| !c.is_ascii_digit()).next() == Some("2"));
        if hip_is_full || signs.iter().any(|sign| text.to_lowercase().contains(sign)) {
            return self.out_of_memory();
        }
        // CubeCL nests its reports, with the root cause last. A backtrace or the source may follow.
        let cause = text.rsplit("Caused by:").next().unwrap_or_default();
        let is_cause =
            |line: &&str| !line.starts_with("Backtrace") && !line.starts_with("[Source]");
        let lines: Vec<_> = cause.trim().lines().map(str::trim).take_while(is_cause).collect();
        Error::Device { device: self.info.name.clone(), message: lines.join(" ") }
    }
}
