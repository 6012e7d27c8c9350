//! The block Hadamard rotation by itself.

use super::exact::{ExactOp, Sample, sample_cols, sample_values};
use crate::backend::Device;
use crate::cpu::hadamard::HostRotation;
use crate::error::{Result, shape_error};
use crate::launch_unchecked;
use crate::runtime::{Io, Launcher, Op, Writing};
use crate::tensor::{Hadamard, Operand, Output, Spec, Tensor, check_signed, check_wide};
use lowbit_formats::DType;
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::hadamard::rotate_blocks;
use std::hash::Hash;

const UNITS: usize = 128;

impl Tensor {
    /// The tensor under a [`Hadamard`] rotation, or under the plain one of a block size. The result is
    /// rounded once to `to`, which is f32, f16 or bf16. Overflow gives infinity.
    ///
    /// # Errors
    /// If the size is not 16, 32, 64 or 128, if the last axis is not whole blocks, or if a type does not fit.
    pub fn hadamard(&self, rotation: impl Into<Hadamard>, to: DType) -> Result<Tensor> {
        let op = HadamardOp { rotation: rotation.into(), to };
        self.device().run(op, &[self.into()])?.remove(0).into_tensor()
    }
}

/// [`Tensor::hadamard`] as an [`Op`]. Its one input may also be quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HadamardOp {
    /// The rotation.
    pub rotation: Hadamard,
    /// The type written: f32, f16 or bf16.
    pub to: DType,
}

impl Op for HadamardOp {
    /// What the kernel is built for, if one runs.
    type Plan = Option<Target>;
    const FILLS_OUTPUTS: bool = true;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [input] = inputs else {
            return Err(shape_error!("a rotation takes one input, not {}", inputs.len()));
        };
        check_signed("the input of a rotation", input.dtype())?;
        check_wide("the result of a rotation", self.to)?;
        self.rotation.check(input.shape())?;
        Ok(vec![Spec::new(self.to, input.shape())?])
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<Self::Plan> {
        self.proven_target(inputs, &outputs[0], device)
    }

    fn launch(&self, plan: &mut Self::Plan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        plan.map_or(Ok(()), |target| self.launch_for(gpu, target, io.inputs, &mut io.outputs[0]))
    }

    fn host(&self, _: &mut Self::Plan, io: Io<Self>) -> Result<()> {
        let (input, rotation) = (io.inputs[0].reader()?, HostRotation::new(self.rotation));
        let saturates = io.inputs[0].scheme().is_some();
        io.outputs[0].writer()?.fill(|row, col, values| {
            input.values(row, col, values)?;
            if saturates {
                // A kernel reads the bits that dequantizing gives, and those are never infinite.
                values.iter_mut().for_each(|value| *value = value.clamp(f32::MIN, f32::MAX));
            }
            rotation.apply(bytemuck::cast_slice_mut(values));
            Ok(())
        })
    }
}

impl ExactOp for HadamardOp {
    const NAME: &'static str = "Hadamard rotation";

    fn options(&self) -> impl Hash + 'static {
        self.rotation.kind()
    }

    fn sample(&self, inputs: &[Spec]) -> Result<Sample<Self>> {
        let shape = [3, sample_cols(&inputs[0])];
        let output = Device::host().zeros(self.to, shape)?.into();
        Ok(Sample { op: *self, inputs: vec![sample_values(&inputs[0], &shape, 6.0)?], output })
    }

    fn launch_for(
        &self,
        gpu: &Launcher,
        target: Target,
        inputs: &[Operand],
        output: &mut Output,
    ) -> Result<()> {
        let grid =
            gpu.grid((output.layout().len() / self.rotation.size()).div_ceil(UNITS), UNITS)?;
        let (input, rotation) = (gpu.any_view(inputs[0], target)?, self.rotation.argument()?);
        let output = gpu.any_view_mut(output, Writing::default(), target)?;
        // SAFETY: the kernel touches memory only through views, which keep inside their tensors.
        unsafe { launch_unchecked!(grid, rotate_blocks::RotateBlocks, input, rotation, output) }
    }
}
