//! Finding out whether a WebGPU adapter has plane operations. CUDA and HIP targets always do.

use super::Gpu;
use cubecl::ir::{DeviceProperties, features::Plane};
use lowbit_kernels::isa::Target;

/// WebGPU allows no narrower subgroup.
const NARROWEST: usize = 4;

/// `target`, with the planes of the adapter that runs it. CubeCL hides those of a software adapter,
/// unless they are `forced`.
pub(super) fn with_adapters_planes(
    target: Target,
    device: &DeviceProperties,
    forced: bool,
) -> Target {
    if target.is_native() || !(forced || device.features.plane.contains(Plane::Ops)) {
        return target;
    }
    // A driver picks a size for each kernel, so only the least can be relied on.
    target.with_planes(match (device.hardware.plane_size_min, device.hardware.plane_size_max) {
        // CubeCL makes this range up when an adapter reports none.
        (8, 128) => NARROWEST,
        (least, _) => least as usize,
    })
}

impl Gpu {
    /// The same device, using the plane operations that CubeCL hides on a software adapter.
    pub(crate) fn forcing_planes(self) -> Self {
        let Some(client) = self.client() else { return self };
        let target = with_adapters_planes(self.target, client.properties(), true);
        self.retargeted(target)
    }

    /// The planes that a model of another chip may use here. Models are written for WebGPU, and
    /// lack the full-warp masks that CUDA's shuffles need.
    pub(super) fn planes_for_models(&self) -> usize {
        if self.target.is_native() { 1 } else { self.target.plane_width() }
    }
}
