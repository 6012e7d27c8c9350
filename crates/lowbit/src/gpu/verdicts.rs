//! What the self-checks of a device have found.

use std::any::TypeId;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard, PoisonError};
use xxhash_rust::xxh3::Xxh3Default;

/// Each check that has run, by [`Verdicts::digest`] of its key, and why it failed if it did.
#[derive(Default)]
pub(crate) struct Verdicts {
    checks: Mutex<HashMap<u128, Option<String>>>,
    /// A bit for each type whose casts have passed both ways. Each view of a launch asks for this.
    pub sound_conversions: AtomicU32,
}

impl Verdicts {
    /// Keys of any type share the table. No two will ever have the same 128 bits.
    pub(crate) fn digest<K: Hash + 'static>(key: &K) -> u128 {
        let mut hasher = Xxh3Default::new();
        (TypeId::of::<K>(), key).hash(&mut hasher);
        hasher.digest128()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, HashMap<u128, Option<String>>> {
        self.checks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
