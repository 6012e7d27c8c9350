//! Writing and launching your own portable kernels. `docs/kernels.md` is the guide.

use crate::backend::{Buffer, QuantizeBuffers, QuantizeWork};
use crate::error::shape_error;
use crate::gpu::{Access, Gpu, Tiling};
use crate::quantized::row_alignment;
use crate::{Device, Error, Layout, Quantized, Result, Tensor};
use cubecl::prelude::{Client, CubeCount, CubeDim, CubeKernel, DeviceProperties};
use lowbit_formats::{DType, Element, Format, Scheme};
use lowbit_kernels::packing::{word_group, words_for};
use lowbit_kernels::quantize::BlockOutputArg;
use lowbit_kernels::{InputLaunch, ScalesLaunch, WordsArg};
use std::marker::PhantomData;
use std::sync::Arc;

pub use lowbit_formats::scale::{block_scale_of_code, scale_code};
pub use lowbit_kernels::isa::convert::{Range, decode, encode};
pub use lowbit_kernels::isa::{Target, mma, team};
pub use lowbit_kernels::packing::{RUN, word_of};
pub use lowbit_kernels::quantize::{BlockOutput, Patch};
pub use lowbit_kernels::{Input, Scales, Words};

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
        lowbit_kernels::source::offline_properties(self.gpu.target)
    }

    pub fn lower(&self, kernel: &dyn CubeKernel) -> Result<()> {
        self.gpu.record(kernel)
    }
}

/// Turns tensors into the arguments of a kernel.
pub struct Launcher<'a> {
    device: &'a Device,
    gpu: &'a Gpu,
}

impl Device {
    /// The means to launch your own kernels. The host runs none, and gives [`Error::Unsupported`].
    pub fn launcher(&self) -> Result<Launcher<'_>> {
        Ok(Launcher { device: self, gpu: self.gpu()? })
    }
}

impl<'a> Launcher<'a> {
    /// The comptime target of a kernel that converts these formats.
    pub fn target(&self, formats: &[Format]) -> Target {
        self.gpu.target_for(formats)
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

    fn check_device(&self, tensor: &Tensor) -> Result<()> {
        let shared = self.device.shares_memory_with(tensor.device());
        if shared {
            Ok(())
        } else {
            Err(Error::MixedDevices(self.device.to_string(), tensor.device().to_string()))
        }
    }

    /// An [`Input`] that is loaded in multiples of [`RUN`] values. Any strides will do.
    pub fn input(&self, tensor: &Tensor) -> Result<InputLaunch> {
        self.check_device(tensor)?;
        let format = tensor.check_signed("a kernel's input")?;
        self.gpu.input(tensor, Access::best(tensor, RUN), self.target(&[format]))
    }

    /// The [`Scales`] of a quantized tensor, whose codes are an ordinary input.
    pub fn scales(&self, quantized: &Quantized) -> Result<ScalesLaunch> {
        self.check_device(quantized.codes())?;
        self.gpu.scales(
            &quantized.scaling,
            quantized.codes(),
            self.target(&[quantized.codes().format()]),
        )
    }

    /// A dense tensor for a kernel to fill, and its [`Words`], which are written `len` values at a
    /// time. There is room for the last piece to be whole.
    pub fn output(
        &self,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        len: usize,
    ) -> Result<(Tensor, WordsArg)> {
        let (layout, dtype) = (Layout::dense(shape)?, dtype.unpacked());
        let format = dtype.format().ok_or(Error::Type {
            role: "a kernel's output",
            expected: "a float type",
            found: dtype,
        })?;
        if len == 0 || !len.is_multiple_of(word_group(format)) {
            return Err(shape_error!("{len} values of {dtype} are not whole words"));
        }
        let buffer = self.gpu.output(layout.len().next_multiple_of(len), format)?;
        let words = self.gpu.words(&buffer, words_for(len, format));
        Ok((Tensor::new(self.device.clone(), buffer, dtype, layout)?, words))
    }
}

/// A quantized tensor of element `E`, for a kernel to write in one pass through a [`BlockOutput`].
pub struct Fusion<'a, E> {
    launcher: Launcher<'a>,
    work: QuantizeWork<'a>,
    codes: Buffer,
    scales: Buffer,
    target: Target,
    element: PhantomData<E>,
}

impl<'a, E: Element> Fusion<'a, E> {
    /// Allocates a tensor with the shape and device of `like`, and the blocks and scales of `scheme`.
    /// Each block's scale must follow from that block alone, and the block must fit in registers.
    pub fn new(like: &'a Tensor, scheme: Scheme) -> Result<Self> {
        let launcher = like.device().launcher()?;
        let work = QuantizeWork::new(like, scheme.with_element(E::DTYPE)?)?;
        if like.is_empty() {
            return Err(shape_error!(
                "a fused kernel cannot write the empty shape {:?}",
                like.shape()
            ));
        }
        // The kernel is the caller's, so the host cannot take over from it.
        let proven = launcher.gpu.quantize_target(&work, false)?;
        let target = proven.unwrap_or(launcher.gpu.target.without_conversions());
        let tiling = Tiling::new(launcher.gpu, &work, target);
        if !tiling.holds_blocks() || scheme.global().is_some() {
            let longest = tiling.shape.cols() / row_alignment(E::DTYPE) * row_alignment(E::DTYPE);
            let why = match scheme.block() {
                crate::Block::Row => format!("a row is longer than {longest}"),
                _ => "it needs the whole tensor's amax first".to_owned(),
            };
            return Err(Error::Scales(format!("{scheme} cannot be written in one pass: {why}")));
        }
        let (codes, scales) = (tiling.new_codes()?, tiling.new_scales()?);
        Ok(Self { launcher, work, codes, scales, target, element: PhantomData })
    }

    fn tiling(&self) -> Tiling<'_> {
        Tiling::new(self.launcher.gpu, &self.work, self.target)
    }

    /// The cubes that cover the tensor.
    pub fn grid(&self) -> Result<Grid<'a>> {
        let tiling = self.tiling();
        self.launcher.grid(tiling.cubes(), tiling.shape.units)
    }

    /// An [`Input`] for [`Patch::load`], broadcast to the tensor's shape.
    pub fn input(&self, tensor: &Tensor) -> Result<InputLaunch> {
        self.launcher.input(&tensor.broadcast(self.work.input.shape())?)
    }

    /// The [`BlockOutput`].
    pub fn output(&self) -> Result<BlockOutputArg<E>> {
        self.tiling().quantizer(&self.codes, &self.scales, None).map(BlockOutputArg::new)
    }

    /// The tensor, once the kernel has been launched.
    pub fn finish(self) -> Result<Quantized> {
        let scale_pitch = self.tiling().across;
        let buffers = QuantizeBuffers {
            codes: self.codes,
            scales: Some(self.scales),
            scale_pitch,
            global: None,
            amax: None,
        };
        Ok(self.work.assemble(buffers)?.0)
    }
}
