//! Keeping lowered WGSL for the next process. Lowering is most of a first call's time, and CubeCL
//! stores only the results of its other compilers.

use cubecl::prelude::CubeKernel;
use cubecl_runtime::kernel::PrecompiledSource;

/// The source of the kernel with this hash, unless there is no cache or it cannot be lowered.
#[cfg(not(target_family = "wasm"))]
pub(super) fn source(kernel: &dyn CubeKernel, hash: u128, chip: &str) -> Option<PrecompiledSource> {
    use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};
    use std::sync::{LazyLock, Mutex, PoisonError};

    /// Each kernel's name and text, by its build, its chip and its hash.
    type Sources = Store<(Vec<u8>, String, u128), (String, String)>;
    static STORE: LazyLock<Mutex<Sources>> = LazyLock::new(|| {
        let options = StoreOptions::new().storage(Namespace::scoped("lowbit", "wgsl"));
        Mutex::new(Store::new(options.cache(CacheOption::Lazy)))
    });

    if std::env::var_os("LOWBIT_NO_CACHE").is_some_and(|value| !value.is_empty()) {
        return None;
    }
    // Without an ID, a new build could not be told from an old one.
    let key = (buildid::build_id()?.to_vec(), chip.to_owned(), hash);
    let mut store = STORE.lock().unwrap_or_else(PoisonError::into_inner);
    let (entrypoint_name, source) = store.get_mut(&key).cloned().or_else(|| {
        let lowered =
            lowbit_kernels::source::lower(kernel, lowbit_kernels::isa::Target::WGSL).ok()?;
        log::debug!("lowered {}", lowered.name);
        let entry = (lowered.name, lowered.text);
        if let Err(error) = store.insert(key, entry.clone()) {
            log::debug!("cannot keep it: {}", error.reason());
        }
        Some(entry)
    })?;
    Some(PrecompiledSource { source, entrypoint_name, lang: "wgsl" })
}

/// A browser has no disk.
#[cfg(target_family = "wasm")]
pub(super) fn source(_: &dyn CubeKernel, _: u128, _: &str) -> Option<PrecompiledSource> {
    None
}
