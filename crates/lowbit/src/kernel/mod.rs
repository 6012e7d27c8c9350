//! Writing and launching your own portable kernels. `docs/kernels.md` is the guide.

mod epilogue;
mod fusion;
pub mod packed;
mod tiling;
mod views;

use crate::error::{Error, Result, shape_error};
use crate::runtime::Access;
use crate::tensor::{Layout, Quantized, Tensor};
use lowbit_formats::DType;
use lowbit_kernels::packing::{word_group, words_for};
use lowbit_kernels::{InputLaunch, ScalesLaunch};

pub use crate::gpu::Argument;
pub use crate::ops::matmul::PipelineArguments;
pub use crate::runtime::{Grid, Launcher, Writing};
pub use epilogue::EpilogueOptions;
pub use fusion::Fusion;
pub use lowbit_formats::scale::{block_scale_of_code, scale_code};
pub use lowbit_kernels::hadamard::{Rotation, RotationLaunch};
pub use lowbit_kernels::isa::convert::{Range, decode, encode};
pub use lowbit_kernels::isa::{Target, mma, team};
pub use lowbit_kernels::packing::{RUN, word_of};
pub use lowbit_kernels::quantize::{BlockOutput, Patch};
pub use lowbit_kernels::view::{
    AnyView, AnyViewLaunch, AnyViewMut, AnyViewMutLaunch, IntView, IntViewLaunch, IntViewMut,
    IntViewMutLaunch, Run, ScaleType, Typed, Values, View, ViewMut, ViewType,
};
pub use lowbit_kernels::{
    Axis, Input, Placement, Scales, Words, WordsArg, hadamard, isa, packing, quantize, require,
    require_cube_of, require_items, rounding, row_start, strided, tile, view,
};
pub use packed::Packed;
pub use views::Writable;

impl Launcher<'_> {
    /// An [`Input`] that is loaded in multiples of [`RUN`] values. Any strides will do.
    pub fn input(&self, tensor: &Tensor) -> Result<InputLaunch> {
        self.device.check_same(tensor.device())?;
        let format = tensor.check_signed("a kernel's input")?;
        self.gpu.input(tensor, Access::best(tensor, RUN), self.target(&[format]))
    }

    /// The [`Scales`] of a quantized tensor, whose codes are an ordinary input.
    pub fn scales(&self, quantized: &Quantized) -> Result<ScalesLaunch> {
        self.device.check_same(quantized.codes().device())?;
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
