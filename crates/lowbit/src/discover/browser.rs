//! Opening a browser's WebGPU adapter, which cannot be waited for.

use super::open::{Api, OPEN};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::DeviceKind;
use cubecl::device::Device as CubeDevice;
use cubecl::wgpu::{WebGpu, WgpuDevice, try_init_setup_async};
use std::sync::PoisonError;

/// Opens `wgpu:0`, unless it is open.
pub(super) async fn open() -> Result<Device> {
    if let Ok(device) = Api::Wgpu.open(0) {
        return Ok(device);
    }
    let (name, device) = (String::from("wgpu:0"), WgpuDevice::default());
    let setup = match try_init_setup_async::<WebGpu>(&device, Default::default()).await {
        Ok(setup) => setup,
        // Another call may have opened it while this one waited.
        Err(error) => {
            let reason = format!("this browser offers no WebGPU adapter: {error}");
            return Api::Wgpu.open(0).map_err(|_| Error::NoDevice { name, reason });
        }
    };
    if !setup.adapter.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
        let reason = "CubeCL needs WebGPU's timestamp-query, which this adapter lacks".into();
        return Err(Error::NoDevice { name, reason });
    }
    let software = setup.adapter.get_info().device_type == wgpu::DeviceType::Cpu;
    let kind = if software { DeviceKind::Software } else { DeviceKind::Gpu };
    let device = Device::from_backend(Gpu::new(name, CubeDevice::Wgpu(device).client(), kind));
    OPEN.lock().unwrap_or_else(PoisonError::into_inner).insert((Api::Wgpu, 0), device.clone());
    Ok(device)
}
