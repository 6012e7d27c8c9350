//! The vendors' drivers: whether each is installed, and its version.

use super::open::Api;
use crate::backend::Device;
use lowbit_kernels::isa::Language;

impl Api {
    pub(super) fn libraries(self) -> &'static [&'static str] {
        match self {
            Self::Cuda if cfg!(windows) => &["nvcuda.dll"],
            Self::Cuda => &["libcuda.so.1"],
            Self::Hip if cfg!(windows) => &["amdhip64_7.dll", "amdhip64_6.dll"],
            Self::Hip => &[
                "libamdhip64.so",
                "libamdhip64.so.7",
                "libamdhip64.so.6",
                "/opt/rocm/lib/libamdhip64.so",
            ],
            Self::Wgpu => &[],
        }
    }

    /// The driver's library. It is never unloaded, so its finalisers do not run early.
    #[cfg(not(target_family = "wasm"))]
    fn library(self) -> Option<std::mem::ManuallyDrop<libloading::Library>> {
        // SAFETY: these are the vendors' own libraries, whose initialisers every GPU program runs.
        let load = |name| unsafe { libloading::Library::new(name) }.ok();
        self.libraries().iter().find_map(load).map(std::mem::ManuallyDrop::new)
    }

    pub(super) fn has_driver(self) -> bool {
        cfg_select! {
            target_family = "wasm" => false,
            _ => self.library().is_some(),
        }
    }
}

#[cfg(not(target_family = "wasm"))]
fn version(api: Api, symbol: &str) -> Option<i32> {
    let (library, mut version) = (api.library()?, 0);
    // SAFETY: both vendors declare this as `int f(int *version)`, and it only writes there.
    let status = unsafe {
        library.get::<unsafe extern "C" fn(*mut i32) -> i32>(symbol.as_bytes()).ok()?(&mut version)
    };
    (status == 0).then_some(version)
}

#[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
fn wgpu_driver(model: &str) -> Option<String> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapters = cubecl::future::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    let info = adapters.iter().map(wgpu::Adapter::get_info).find(|info| info.name == model)?;
    Some(format!("{:?} {} {}", info.backend, info.driver, info.driver_info).trim_end().to_owned())
}

impl Device {
    /// The driver's name and version, where it tells. This asks it, which can take a moment.
    pub fn driver(&self) -> Option<String> {
        let target = self.client().and(self.info().target)?;
        match target.language() {
            #[cfg(not(target_family = "wasm"))]
            Language::Cuda if target.is_native() => version(Api::Cuda, "cuDriverGetVersion")
                .map(|version| format!("CUDA {}.{}", version / 1000, version % 1000 / 10)),
            #[cfg(not(target_family = "wasm"))]
            Language::Hip if target.is_native() => version(Api::Hip, "hipDriverGetVersion")
                .map(|it| format!("HIP {}.{}", it / 10_000_000, it / 100_000 % 100)),
            #[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
            Language::Wgsl | Language::Cuda | Language::Hip => wgpu_driver(&self.info().model),
            #[cfg(any(not(feature = "wgpu"), target_family = "wasm"))]
            Language::Wgsl | Language::Cuda | Language::Hip => None,
        }
    }
}

/// A vendor's driver that is installed, and that this build cannot use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnusedDriver {
    /// The Cargo feature that would use it: `cuda` or `hip`.
    pub feature: &'static str,
}

/// The vendors' drivers that are installed, and whose feature is off.
pub fn unused_drivers() -> Vec<UnusedDriver> {
    let unused = Api::ALL.into_iter().filter(|api| !api.is_built() && api.has_driver());
    unused.map(|api| UnusedDriver { feature: api.name() }).collect()
}
