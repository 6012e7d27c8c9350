//! Grids, and launching kernels on them.

use crate::backend::Device;
use crate::error::{Result, shape_error};
use crate::gpu::{Gpu, Runtime};
use cubecl::prelude::{
    Client, CubeCount, CubeDim, CubeKernel, DeviceProperties, KernelLauncher, KernelSettings,
};
use std::sync::Arc;

/// Launches a kernel that is declared `#[cube(launch, create_dummy_kernel)]`, with bounds checks.
/// On an offline device it is lowered to source instead.
///
/// The first argument is a [`Grid`], and the rest are the kernel's. It evaluates to a [`Result`].
#[macro_export]
macro_rules! launch {
    ($grid:expr, $kernel:ident $(::<$($generic:ty),+>)?, $($argument:expr),* $(,)?) => {{
        let grid: $crate::kernel::Grid = $grid;
        match grid.client() {
            Some(client) => {
                $kernel::launch$(::<$($generic),+>)?(client, grid.cubes(), grid.units(), $($argument),*);
                Ok(())
            }
            None => grid.lower(&$kernel::create_dummy_kernel$(::<$($generic),+>)?(
                grid.offline_properties(), Default::default(), grid.cubes(), grid.units(), $($argument),*
            )),
        }
    }};
}

/// Launches a kernel that is declared `#[cube(launch_unchecked, create_dummy_kernel)]`, with no
/// bounds checks. Its lowered source is cached on disk. On an offline device it is only lowered.
///
/// The first argument is a [`Grid`], and the second the kernel's module and struct, as in
/// `scale_rows::ScaleRows`. Then come its arguments, each an [`Argument`](crate::kernel::Argument),
/// and after a semicolon the comptime ones. It evaluates to a [`Result`].
///
/// # Safety
/// The kernel must stay inside its buffers, and its loops must end.
#[macro_export]
macro_rules! launch_unchecked {
    // Arguments become variables first, so that none can fail once others are registered.
    (@bind $kernel:tt [$($bound:ident)*] [$next:expr $(, $rest:expr)*] $comptime:tt) => {{
        let argument = $next;
        $crate::launch_unchecked!(@bind $kernel [$($bound)* argument] [$($rest),*] $comptime)
    }};
    (@bind [$grid:ident $module:ident $kernel:ident $($generic:ty),*] [$($argument:ident)*] [] [$($comptime:expr),*]) => {
        match $grid.client() {
            Some(client) => {
                $grid.launch_unchecked(client, |settings, client, launcher| {
                    $module::$kernel::<$($generic),*>::new(
                        settings,
                        client.properties_shared(),
                        client.target_properties_shared(),
                        $($crate::kernel::Argument::register($argument, launcher),)*
                        $($comptime),*
                    )
                });
                Ok(())
            }
            None => $grid.lower(&$module::create_dummy_kernel::<$($generic),*>(
                $grid.offline_properties(), Default::default(), $grid.cubes(), $grid.units(),
                $($argument,)* $($comptime),*
            )),
        }
    };
    ($grid:expr, $module:ident::$kernel:ident $(::<$($generic:ty),+>)?, $($argument:expr),* $(,)? $(; $($comptime:expr),* $(,)?)?) => {{
        let grid: $crate::kernel::Grid = $grid;
        $crate::launch_unchecked!(@bind [grid $module $kernel $($($generic),+)?] [] [$($argument),*] [$($($comptime),*)?])
    }};
}

/// The cubes that a kernel runs on. There may be a few more than were asked for, so a kernel
/// guards its stores.
pub struct Grid<'a> {
    gpu: &'a Gpu,
    cubes: CubeCount,
    units: usize,
}

#[doc(hidden)]
impl Grid<'_> {
    pub fn client(&self) -> Option<&Client> {
        self.gpu.client()
    }

    pub fn cubes(&self) -> CubeCount {
        self.cubes.clone()
    }

    pub fn units(&self) -> CubeDim {
        CubeDim::new_1d(self.units as u32)
    }

    pub fn offline_properties(&self) -> Arc<DeviceProperties> {
        match &self.gpu.runtime {
            Runtime::Client(client) => client.properties_shared(),
            Runtime::Offline(properties, _) => properties.clone(),
        }
    }

    /// # Safety
    /// See [`launch_unchecked!`].
    pub unsafe fn launch_unchecked<K: CubeKernel>(
        &self,
        client: &Client,
        build: impl FnOnce(KernelSettings, &Client, &mut KernelLauncher) -> K,
    ) {
        // SAFETY: the caller's promise.
        unsafe { Gpu::launch_unchecked(client, self.cubes(), self.units(), build) }
    }

    pub fn lower(&self, kernel: &dyn CubeKernel) -> Result<()> {
        self.gpu.record(kernel)
    }
}

/// Turns tensors into the arguments of a kernel.
#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub(crate) device: &'a Device,
    pub(crate) gpu: &'a Gpu,
}

impl Device {
    /// The means to launch your own kernels. The host runs none, and gives [`Error::Unsupported`](crate::Error::Unsupported).
    pub fn launcher(&self) -> Result<Launcher<'_>> {
        Ok(Launcher { device: self, gpu: self.gpu()? })
    }
}

impl<'a> Launcher<'a> {
    /// The device that it launches on.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// At least `cubes` cubes of `units` units, numbered by `CUBE_POS`.
    pub fn grid(&self, cubes: usize, units: usize) -> Result<Grid<'a>> {
        let limit = self.gpu.target.max_units();
        if !(1..=limit).contains(&units) {
            return Err(shape_error!(
                "a cube on {} has from 1 to {limit} units, not {units}",
                self.device
            ));
        }
        Ok(Grid { gpu: self.gpu, cubes: self.gpu.grid(cubes)?, units })
    }
}
