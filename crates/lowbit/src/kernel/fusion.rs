//! Quantizing the result of a user's kernel, in the same pass.

use crate::error::{Error, Result, shape_error};
use crate::memory::Buffer;
use crate::ops::quantize::{QuantizeBuffers, QuantizeWork, Tiling};
use crate::runtime::{Grid, Launcher};
use crate::tensor::{Quantized, Tensor, row_alignment};
use lowbit_formats::{Block, Element, Scheme};
use lowbit_kernels::InputLaunch;
use lowbit_kernels::isa::Target;
use lowbit_kernels::quantize::BlockOutputArg;
use std::marker::PhantomData;

/// A quantized tensor of element `E`, for a kernel to write in one pass through a [`BlockOutput`](super::BlockOutput).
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
    /// `E` stands in for the scheme's element, and must be as wide.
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
        let proven = launcher.quantize_target(&work, false)?;
        let target = proven.unwrap_or(launcher.gpu.target.without_conversions().with_planes(1));
        let tiling = Tiling::new(launcher, &work, target);
        if !tiling.holds_blocks() || scheme.global().is_some() {
            let longest = tiling.shape.cols() / row_alignment(E::DTYPE) * row_alignment(E::DTYPE);
            let why = match scheme.block() {
                Block::Row => format!("a row is longer than {longest}"),
                _ => "it needs the whole tensor's amax first".to_owned(),
            };
            return Err(Error::Scales(format!("{scheme} cannot be written in one pass: {why}")));
        }
        scheme.check_width(E::DTYPE)?;
        let (codes, scales) = (tiling.new_codes()?, tiling.new_scales()?);
        Ok(Self { launcher, work, codes, scales, target, element: PhantomData })
    }

    fn tiling(&self) -> Tiling<'_> {
        Tiling::new(self.launcher, &self.work, self.target)
    }

    /// The cubes that cover the tensor.
    pub fn grid(&self) -> Result<Grid<'a>> {
        let tiling = self.tiling();
        self.launcher.grid(tiling.cubes(), tiling.shape.units)
    }

    /// An [`Input`](super::Input) for [`Patch::load`](super::Patch::load), broadcast to the tensor's shape.
    pub fn input(&self, tensor: &Tensor) -> Result<InputLaunch> {
        self.launcher.input(&tensor.broadcast(self.work.input.shape())?)
    }

    /// The [`BlockOutput`](super::BlockOutput).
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
