//! What a case saw: a digest of its exact results, and the paths that its operations took.

use std::cell::RefCell;
use std::collections::BTreeSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Default)]
pub(crate) struct Trace {
    pub digest: Option<u64>,
    pub paths: BTreeSet<String>,
}

thread_local! {
    static CURRENT: RefCell<Trace> = RefCell::default();
}

/// Adds a result that every device must give, bit for bit.
pub(crate) fn exact(bytes: &[u8]) {
    CURRENT
        .with_borrow_mut(|it| it.digest = Some(xxh3_64_with_seed(bytes, it.digest.unwrap_or(0))));
}

pub(crate) fn exact_words(words: impl Iterator<Item = u32>) {
    exact(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
}

pub(crate) fn path(path: &impl std::fmt::Display) {
    CURRENT.with_borrow_mut(|trace| trace.paths.insert(path.to_string()));
}

/// Runs `work` with a trace of its own, whatever else the thread runs while it waits.
pub(crate) async fn traced<T>(work: impl Future<Output = T>) -> (T, Trace) {
    let (mut work, mut trace) = (std::pin::pin!(work), Trace::default());
    let outcome = std::future::poll_fn(|context| {
        let outer = CURRENT.replace(std::mem::take(&mut trace));
        let poll = work.as_mut().poll(context);
        trace = CURRENT.replace(outer);
        poll
    });
    (outcome.await, trace)
}

/// Leaves what `work` reads out of the digest, as devices may differ in it.
pub(crate) async fn inexact<T>(work: impl Future<Output = T>) -> T {
    traced(work).await.0
}
