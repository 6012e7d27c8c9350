//! Lowering a kernel to source text, with no device.

use crate::isa::{Language, Target};
use cubecl::ir::{DeviceIdentity, HardwareProperties, MemoryDeviceProperties, features::Features};
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::{Cuda, Hip};
use cubecl_runtime::compiler::Compiler;
use std::sync::Arc;

/// Why a kernel could not be lowered.
#[derive(Debug, thiserror::Error)]
pub enum LoweringError {
    /// CubeCL's compiler refused it.
    #[error("{0}")]
    Compiler(String),
    /// The WGSL compiler is part of CubeCL's wgpu runtime.
    #[error("lowering to WGSL needs the `wgpu` feature")]
    NoWgsl,
}

/// What CubeCL is told of a chip that is not there.
pub fn offline_properties(target: Target) -> Arc<DeviceProperties> {
    let wave = target.compiled_plane_size() as u32;
    let units = target.max_units() as u32;
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: wave,
        plane_size_max: wave,
        max_bindings: if target.is_native() { 32 } else { 7 },
        max_shared_memory_size: target.shared_bytes(),
        max_cube_count: (65_535, 65_535, 65_535),
        max_units_per_cube: units,
        max_cube_dim: (units, units, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: if target.is_native() { VectorSize::MAX } else { 4 },
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity {
        name: target.name().into(),
        fingerprint: target.name().into(),
        physical: None,
    };
    let memory = MemoryDeviceProperties::new(u64::MAX, 256);
    Arc::new(DeviceProperties::new(
        Features::default(),
        memory,
        hardware,
        TimingMethod::System,
        identity,
    ))
}

/// The source of one kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelSource {
    /// The name of its entry point.
    pub name: String,
    /// WGSL, CUDA C++ or HIP C++.
    pub text: String,
    /// The shared memory that each cube takes.
    pub shared_bytes: usize,
}

/// The source that CubeCL would hand to the target's compiler.
pub fn lower(kernel: &dyn CubeKernel, target: Target) -> Result<KernelSource, LoweringError> {
    let options = CompilationOptions {
        warp_size: target.compiled_plane_size(),
        supports_features: CppSupportedFeatures {
            grid_constants: target.language() == Language::Cuda,
            ..Default::default()
        },
        ..Default::default()
    };
    match target.language() {
        Language::Cuda => {
            compile::<CppCompiler<Cuda>>(kernel, &options, |it| it.shared_memory_size)
        }
        Language::Hip => compile::<CppCompiler<Hip>>(kernel, &options, |it| it.shared_memory_size),
        #[cfg(feature = "wgpu")]
        Language::Wgsl => {
            compile::<cubecl::wgpu::WgslCompiler>(kernel, &Default::default(), |it| {
                it.shared_memory_size
            })
        }
        #[cfg(not(feature = "wgpu"))]
        Language::Wgsl => Err(LoweringError::NoWgsl),
    }
}

fn compile<C: Compiler + Default>(
    kernel: &dyn CubeKernel,
    options: &C::CompilationOptions,
    shared_bytes: impl Fn(&C::Representation) -> usize,
) -> Result<KernelSource, LoweringError> {
    let definition = kernel.define();
    let name = definition.settings.kernel_name.clone();
    let compiled = C::default()
        .compile(definition, options)
        .map_err(|error| LoweringError::Compiler(error.to_string()))?;
    Ok(KernelSource { name, text: compiled.to_string(), shared_bytes: shared_bytes(&compiled) })
}
