//! Keeping writes in place in order between threads.
//!
//! CubeCL gives each thread a stream of its own, and makes a launch wait only for the work that came
//! before its buffers were allocated. That is enough for a tensor that is written once. One that is
//! written again must wait for other streams' reads and writes of it, and later readers for that write.
//!
//! A program that keeps to one thread never waits here.

use super::GpuMemory;
use crate::memory::Buffer;
use cubecl::prelude::Client;
use cubecl_environment::stream::StreamId;
use smallvec::SmallVec;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Bounds the list of a buffer that many short-lived threads read.
const MAX_USERS: usize = 256;

/// The streams that may still have work queued on a buffer.
#[derive(Default)]
pub(crate) struct Users {
    streams: SmallVec<[StreamId; 2]>,
    /// The one that has written it in place, if nobody has waited for that yet.
    writer: Option<StreamId>,
}

/// Waits for the work that a stream has been given, unless it is the caller's own.
pub(crate) fn wait_for(stream: StreamId, client: &Client) {
    // A browser has one stream, so this never blocks there.
    if stream != StreamId::current() {
        // A failure stays with the buffers that it spoiled, and their next read reports it.
        let _ = cubecl::future::block_on(stream.executes(|| client.sync()));
    }
}

fn users_of(buffer: &Buffer) -> Option<(MutexGuard<'_, Users>, &Client)> {
    let memory = buffer.memory::<GpuMemory>()?;
    let users: &Mutex<Users> = &memory.users;
    Some((users.lock().unwrap_or_else(PoisonError::into_inner), memory.client.as_ref()?))
}

/// Records that the caller's stream is about to use a buffer, after any write of it elsewhere.
pub(super) fn before_use(buffer: &Buffer) {
    let Some((mut users, client)) = users_of(buffer) else { return };
    let own = StreamId::current();
    if let Some(writer) = users.writer.take_if(|writer| *writer != own) {
        wait_for(writer, client);
    }
    if !users.streams.contains(&own) {
        if users.streams.len() == MAX_USERS {
            wait_for(users.streams.remove(0), client);
        }
        users.streams.push(own);
    }
}

/// Records that the caller's stream is about to write a buffer, after every use of it elsewhere.
pub(crate) fn before_write(buffer: &Buffer) {
    let Some((mut users, client)) = users_of(buffer) else { return };
    let own = StreamId::current();
    users.streams.drain(..).for_each(|stream| wait_for(stream, client));
    users.streams.push(own);
    users.writer = Some(own);
}

/// Leaves the first write of a new buffer to CubeCL, which orders it without blocking a thread.
pub(crate) fn written_when_new(buffer: &Buffer) {
    if let Some((mut users, _)) = users_of(buffer) {
        users.writer = None;
    }
}
