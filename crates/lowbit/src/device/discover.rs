//! Finding devices. CubeCL panics on one that is missing, so each is probed before it is opened.

use super::Device;
use crate::backend::DeviceKind;
use crate::gpu::Gpu;
use crate::{Error, Result};
use cubecl::device::{Device as CubeDevice, WgpuDevice, WgpuDeviceKind};
use cubecl::prelude::Client;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Api {
    Cuda,
    Hip,
    Wgpu,
}

/// Each device is opened once, so that its self-checks run once.
static OPEN: LazyLock<Mutex<HashMap<(Api, usize), Device>>> = LazyLock::new(Mutex::default);

/// wgpu's adapters, hardware first.
static ADAPTERS: LazyLock<Vec<CubeDevice>> = LazyLock::new(|| {
    let mut adapters = CubeDevice::enumerate_all();
    adapters.retain(|device| matches!(device, CubeDevice::Wgpu(_)));
    adapters.sort_by_key(|device| device.to_id().type_id);
    adapters.sort_by_key(is_software);
    adapters
});

fn is_software(device: &CubeDevice) -> bool {
    matches!(device, CubeDevice::Wgpu(WgpuDevice { kind: WgpuDeviceKind::Cpu, .. }))
}

/// What kind of device a client that lowbit did not open is on.
pub(super) fn kind_of(client: &Client) -> DeviceKind {
    let name = &client.properties().identity.name;
    let software =
        ["llvmpipe", "SwiftShader", "Basic Render"].iter().any(|known| name.contains(known));
    if software { DeviceKind::Software } else { DeviceKind::Gpu }
}

impl Api {
    pub(super) const ALL: [Self; 3] = [Self::Cuda, Self::Hip, Self::Wgpu];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Wgpu => "wgpu",
        }
    }

    fn is_built(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Hip => cfg!(feature = "hip"),
            Self::Wgpu => cfg!(feature = "wgpu"),
        }
    }

    fn find(self, index: usize) -> Option<CubeDevice> {
        match self {
            _ if !self.is_built() || index > u16::MAX.into() => None,
            Self::Cuda => CubeDevice::cuda(index).ok(),
            Self::Hip => CubeDevice::rocm(index).ok(),
            Self::Wgpu => ADAPTERS.get(index).cloned(),
        }
    }

    pub(super) fn count(self) -> usize {
        (0..).map_while(|index| self.find(index)).count()
    }

    pub(super) fn has_hardware(self) -> bool {
        self.find(0).is_some_and(|device| !is_software(&device))
    }

    pub(super) fn open(self, index: usize) -> Result<Device> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&(self, index)) {
            return Ok(device.clone());
        }
        let name = format!("{}:{index}", self.name());
        let missing = |reason: String| Error::NoDevice { name: name.clone(), reason };
        let device = self.find(index).ok_or_else(|| missing(self.why_missing()))?;
        if self == Self::Cuda {
            cuda_toolkit().map_err(|reason| missing(reason.into()))?;
        }
        // CubeCL has no fallible way to open a client, and panics on a chip that it does not know.
        let client = std::panic::catch_unwind(|| device.client())
            .map_err(|_| missing("CubeCL's runtime cannot start on it".into()))?;
        let kind = if is_software(&device) { DeviceKind::Software } else { DeviceKind::Gpu };
        Ok(open
            .entry((self, index))
            .or_insert(Device::from_backend(Gpu::new(name, client, kind)))
            .clone())
    }

    fn why_missing(self) -> String {
        match (self.is_built(), self.count()) {
            (false, _) => format!(
                "this build lacks the `{0}` feature; build with `--features {0}`",
                self.name()
            ),
            (_, 0) if self == Self::Wgpu => {
                "no Vulkan, Metal or DirectX 12 adapter was found".into()
            }
            (_, 0) if !self.has_driver() => {
                format!("its driver, {}, was not found", self.drivers()[0])
            }
            (_, count) => format!("this machine has {count} {} devices", self.name()),
        }
    }

    fn drivers(self) -> &'static [&'static str] {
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

    fn has_driver(self) -> bool {
        // SAFETY: these are the vendors' own libraries, whose initialisers every GPU program runs.
        // They are never unloaded, so their finalisers do not run early.
        self.drivers()
            .iter()
            .any(|name| unsafe { libloading::Library::new(name) }.map(std::mem::forget).is_ok())
    }
}

/// Kernels are compiled at run time, which takes more than the driver.
#[cfg(feature = "cuda")]
fn cuda_toolkit() -> Result<(), &'static str> {
    // SAFETY: this only loads NVIDIA's own library, as compiling a kernel would.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err("libnvrtc is not on the library path");
    }
    let headers = cubecl::cuda::install::cuda_path()
        .is_some_and(|path| path.join("include/cuda_runtime.h").exists());
    if headers { Ok(()) } else { Err("CUDA's headers were not found; set CUDA_PATH") }
}

#[cfg(not(feature = "cuda"))]
fn cuda_toolkit() -> Result<(), &'static str> {
    Ok(())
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
