//! The built-in products' epilogue, for a user's kernel.

use super::Writable;
use crate::error::{Result, shape_error};
use crate::runtime::{Access, Launcher, Writing};
use crate::tensor::{Tensor, check_signed};
use lowbit_formats::Overflow;
use lowbit_kernels::packing::RUN;
use lowbit_kernels::tile::{
    Activation, AddendLaunch, DestinationArgs, EpilogueLaunch, FormulaLaunch,
};

/// What an [`Epilogue`](super::tile::Epilogue) computes: `activation(alpha·sum + beta·C + bias)`.
/// By default that is the sum.
#[derive(Clone, Copy, Debug)]
pub struct EpilogueOptions<'a> {
    /// The factor of the sum.
    pub alpha: f32,
    /// The factor of C: 1 by default. With zero, C is not read.
    pub beta: f32,
    /// A tensor that broadcasts to the output.
    pub c: Option<&'a Tensor>,
    /// One value for each column.
    pub bias: Option<&'a Tensor>,
    /// What is applied last.
    pub activation: Option<Activation>,
    /// What becomes of a value that is out of range, if not what [`Writing::overflow`] says.
    pub overflow: Option<Overflow>,
}

impl Default for EpilogueOptions<'_> {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 1.0, c: None, bias: None, activation: None, overflow: None }
    }
}

impl Launcher<'_> {
    /// An [`Epilogue`](super::tile::Epilogue) that writes a plain or quantized tensor, with any
    /// strides. Scales that span rows stay as they are, as in [`Launcher::any_view_mut`].
    ///
    /// # Errors
    /// If C or the bias does not fit the output, is not of a signed float type, or is on another
    /// device. Also those of [`Launcher::view_mut`].
    pub fn epilogue(
        &self,
        output: &mut impl Writable,
        options: EpilogueOptions,
    ) -> Result<EpilogueLaunch> {
        let mut output = output.writable()?;
        let format = check_signed("the output of an epilogue", output.dtype())?;
        let (target, cols) = (self.target(&[format]), output.layout().cols());
        if let Some(bias) = options.bias.filter(|bias| bias.shape() != [cols]) {
            return Err(shape_error!("the bias has shape {:?}, but N is {cols}", bias.shape()));
        }
        let c = options.c.map(|c| (c, options.beta)).filter(|_| options.beta != 0.0);
        let addends =
            c.into_iter().chain(options.bias.map(|bias| (bias, 1.0))).map(|(tensor, factor)| {
                self.device.check_same(tensor.device())?;
                check_signed("C and the bias", tensor.dtype())?;
                let spread = tensor.broadcast(output.shape())?;
                Ok(AddendLaunch::new(self.gpu.input(&spread, Access::Gather, target)?, factor))
            });
        let addends = addends.collect::<Result<_>>()?;
        let formula = FormulaLaunch::new(
            options.alpha,
            None.into(),
            None.into(),
            addends,
            options.activation,
        );

        // A unit holds its sums in pairs, which fill a word only if they are wide.
        let writing = Writing::multiples_of(if format.is_narrow() { RUN } else { 2 });
        let writing = options.overflow.map_or(writing, |overflow| writing.overflow(overflow));
        let view = self.any_view_mut(&mut output, writing, target)?;
        output.as_operand().parts().for_each(|part| self.gpu.watch(part.buffer()));
        let run_len = view.writes.multiple;
        Ok(EpilogueLaunch::new(DestinationArgs::View(view), formula, run_len))
    }
}
