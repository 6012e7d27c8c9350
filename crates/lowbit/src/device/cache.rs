//! Keeping CUDA's and HIP's compiled kernels for the next process.

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use std::sync::Once;

/// Turns on CubeCL's cache on disk, unless the program has already settled CubeCL's configuration.
pub(super) fn enable() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // Entries are keyed by the build. Without an ID, a new build would run an old one's kernels.
        if buildid::build_id().is_some() {
            let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
            config.compilation.cache = true;
            CubeClRuntimeConfig::try_set(config);
        }
    });
}
