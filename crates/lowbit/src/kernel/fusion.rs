//! Quantizing the result of a user's kernel, in the same pass.

use crate::error::{Error, Result, shape_error};
use crate::ops::quantize::{Addressing, QuantizeOp, Tiling};
use crate::runtime::{Grid, Launcher};
use crate::tensor::{Quantized, Tensor, row_alignment};
use lowbit_formats::{Block, Element, Scheme};
use lowbit_kernels::InputLaunch;
use lowbit_kernels::quantize::BlockOutputArg;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};

/// A quantized tensor of element `E`, for a kernel to write in one pass through a [`BlockOutput`](super::BlockOutput).
pub struct Fusion<'a, E> {
    launcher: Launcher<'a>,
    tiling: Tiling,
    result: Quantized,
    /// Until a kernel is given the result, it holds whatever its memory held before.
    is_written: AtomicBool,
    element: PhantomData<E>,
}

impl<'a, E: Element> Fusion<'a, E> {
    /// Allocates a tensor with the shape and device of `like`, and the blocks and scales of `scheme`.
    /// Each block's scale must follow from that block alone, and the block must fit in registers.
    /// `E` stands in for the scheme's element, and must be as wide.
    pub fn new(like: &'a Tensor, scheme: Scheme) -> Result<Self> {
        let launcher = like.device().launcher()?;
        let (op, inputs) = (QuantizeOp::new(scheme.with_element(E::DTYPE)?), [like.spec()]);
        let outputs = op.compact_outputs(&inputs, like.device())?;
        if like.is_empty() {
            return Err(shape_error!(
                "a fused kernel cannot write the empty shape {:?}",
                like.shape()
            ));
        }
        // The kernel is the caller's, so the host cannot take over from it.
        let target = match launcher.quantize_target(&op, &inputs, Addressing::COMPACT) {
            Err(Error::SelfCheck { .. }) => {
                launcher.gpu.target.without_conversions().with_planes(1)
            }
            proven => proven?,
        };
        let tiling = Tiling::one_way(&op, like.layout(), launcher.gpu, target);
        if !tiling.holds_blocks() || scheme.global().is_some() {
            let longest = tiling.shape().cols() / row_alignment(E::DTYPE) * row_alignment(E::DTYPE);
            let why = match scheme.block() {
                Block::Row => format!("a row is longer than {longest}"),
                _ => "it needs the whole tensor's amax first".to_owned(),
            };
            return Err(Error::Scales(format!("{scheme} cannot be written in one pass: {why}")));
        }
        scheme.check_width(E::DTYPE)?;
        let result = like.device().uninitialized(&outputs[0])?.into_quantized()?;
        Ok(Self { launcher, tiling, result, is_written: false.into(), element: PhantomData })
    }

    /// The cubes that cover the tensor.
    pub fn grid(&self) -> Result<Grid<'a>> {
        self.launcher.grid(self.tiling.cubes(), self.tiling.shape().units)
    }

    /// An [`Input`](super::Input) for [`Patch::load`](super::Patch::load), broadcast to the tensor's shape.
    pub fn input(&self, tensor: &Tensor) -> Result<InputLaunch> {
        self.launcher.input(&tensor.broadcast(self.result.shape())?)
    }

    /// The [`BlockOutput`](super::BlockOutput).
    pub fn output(&self) -> Result<BlockOutputArg<E>> {
        self.is_written.store(true, Ordering::Relaxed);
        let (codes, scales) = (self.result.codes(), self.result.scales());
        self.tiling.quantizer(self.launcher.gpu, codes, scales, None).map(BlockOutputArg::new)
    }

    /// The tensor, once the kernel has been launched.
    ///
    /// # Errors
    /// [`Error::Rule`] if no kernel was given [`Fusion::output`].
    pub fn finish(self) -> Result<Quantized> {
        if !self.is_written.into_inner() {
            return Err(Error::Rule(
                "a `Fusion` is finished only after a kernel has its `output`".into(),
            ));
        }
        Ok(self.result)
    }
}
