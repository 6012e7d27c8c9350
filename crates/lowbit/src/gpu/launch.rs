//! Launching lowbit's kernels, under names that caches on disk can tell apart.
//!
//! CubeCL's stable hash of a kernel leaves out which variant each optional argument is, so a
//! stochastic cast has the hash of a plain one. Its generated launchers take no other name, so
//! arguments are registered here.

use cubecl::ir::{DeviceProperties, ElemType};
use cubecl::prelude::*;
use cubecl_runtime::kernel::PrecompiledSource;
use lowbit_kernels::isa::barrier;
use lowbit_kernels::ops::quantize::{Partials, PartialsLaunch};
use lowbit_kernels::ops::{cast, matmul};
use lowbit_kernels::{Input, Scales, Words, quantize, rounding};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_128;

/// Launches a kernel on `cubes` cubes of `units` units. Its arguments are variables, so that none
/// can fail once others are registered. The comptime ones follow a semicolon.
///
/// Bounds are not checked. That is sound because each kernel keeps to the extents in its arguments,
/// and its loops end with them. `Tensor::new` checks every layout against its buffer, `Gpu::input`
/// grants wide accesses only where they fit, and outputs are allocated for the extents passed.
macro_rules! launch {
    ($gpu:expr, $module:ident::$kernel:ident, $cubes:expr, $units:expr, $($argument:ident),* $(; $($comptime:expr),*)?) => {{
        use cubecl::prelude::*;
        use $crate::gpu::{Runtime, launch::{Argument, Named}};
        let (count, units) = ($gpu.grid($cubes)?, CubeDim::new_1d($units as u32));
        match &$gpu.runtime {
            Runtime::Client(client) => {
                let settings = KernelSettings::new(units.into(), ExecutionMode::Unchecked, AddressType::U32);
                let mut launcher = KernelLauncher::new(settings.clone());
                launcher.with_scope(|scope| scope.device_properties(client.properties()));
                let kernel = $module::$kernel::new(
                    settings.clone(),
                    client.properties_shared(),
                    client.target_properties_shared(),
                    $(Argument::register($argument, &mut launcher),)*
                    $($($comptime),*)?
                );
                launcher.launch(count, Named::new(kernel, settings, client), client)
            }
            Runtime::Offline(properties, _) => $gpu.record(&$module::create_dummy_kernel(
                properties.clone(), Default::default(), count, units, $($argument,)* $($($comptime),*)?
            ))?,
        }
    }};
}

pub(super) use launch;

/// A kernel that is known by a hash of its whole description.
pub(super) struct Named<K> {
    kernel: K,
    settings: KernelSettings,
    hash: u128,
    /// The device, if CubeCL gives it WGSL.
    wgsl: Option<Arc<DeviceProperties>>,
}

impl<K: CubeKernel> Named<K> {
    pub(super) fn new(kernel: K, settings: KernelSettings, client: &Client) -> Self {
        thread_local! {
            /// Describing a kernel costs more than launching it.
            static HASHES: RefCell<HashMap<KernelId, u128>> = RefCell::default();
        }
        let describe = |id: &KernelId| xxh3_128(id.stable_format().as_bytes()) ^ id.stable_hash();
        let hash =
            HASHES.with_borrow_mut(|all| *all.entry(kernel.id()).or_insert_with_key(describe));
        let wgsl = (client.name() == "wgpu<wgsl>").then(|| client.properties_shared());
        Self { kernel, settings, hash, wgsl }
    }
}

impl<K: CubeKernel> KernelMetadata for Named<K> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn id(&self) -> KernelId {
        let KernelSettings { cube_dim, execution_mode, address_type, .. } = self.settings;
        let id = KernelId::new::<K>().address_type(address_type).mode(execution_mode);
        id.cube_dim(cube_dim).info(self.hash)
    }

    fn address_type(&self) -> ElemType {
        self.kernel.address_type()
    }
}

impl<K: CubeKernel> CubeKernel for Named<K> {
    /// With a source, only the settings are read. Without one, CubeCL lowers the kernel itself.
    fn define(&self) -> KernelDefinition {
        match self.source() {
            Some(_) => KernelBuilder::new(self.settings.clone()).build(),
            None => self.kernel.define(),
        }
    }

    fn source(&self) -> Option<PrecompiledSource> {
        super::wgsl_cache::source(
            &self.kernel,
            self.hash,
            &self.wgsl.as_ref()?.identity.fingerprint,
        )
    }
}

/// A kernel's argument, which knows its parameter's type and whether it is written.
pub(super) trait Argument: Sized {
    type Parameter: LaunchArg<RuntimeArg = Self>;
    /// A launch that fails spoils what it may have written.
    const ACCESS: BufferIOAttr;

    fn register(
        self,
        launcher: &mut KernelLauncher,
    ) -> <Self::Parameter as LaunchArg>::CompilationArg {
        launcher.declare_io(Self::ACCESS);
        Self::Parameter::register(self, launcher)
    }
}

macro_rules! arguments {
    ($access:ident: $($argument:ty => $parameter:ty),*) => {$(
        impl Argument for $argument {
            type Parameter = $parameter;
            const ACCESS: BufferIOAttr = BufferIOAttr::$access;
        }
    )*};
}

arguments!(ReadOnly:
    usize => usize,
    lowbit_kernels::InputLaunch => Input,
    lowbit_kernels::ScalesLaunch => Scales,
    ComptimeOptionArgs<Scales> => ComptimeOption<Scales>,
    ComptimeOptionArgs<rounding::Seed> => ComptimeOption<rounding::Seed>,
    cast::ExtentLaunch => cast::Extent,
    quantize::PatchesLaunch => quantize::Patches,
    matmul::OperandLaunch => matmul::Operand,
    matmul::MappedLaunch => matmul::Mapped,
    matmul::ProblemLaunch => matmul::Problem
);
arguments!(ReadWrite:
    lowbit_kernels::WordsArg => Words,
    quantize::CodesLaunch => quantize::Codes,
    quantize::QuantizerLaunch => quantize::Quantizer,
    PartialsLaunch => Partials,
    ComptimeOptionArgs<Partials> => ComptimeOption<Partials>,
    matmul::EpilogueLaunch => matmul::Epilogue,
    barrier::WatchdogLaunch => barrier::Watchdog
);
