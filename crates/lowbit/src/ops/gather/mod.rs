//! Reading rows of a table by their numbers, as an embedding does.

use super::exact::{ExactOp, Sample, sample_cols, sample_values};
use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::launch_unchecked;
use crate::runtime::{Io, Launcher, Op, Writing};
use crate::tensor::{Operand, Output, Quantized, Spec, Tensor, check_signed, check_wide};
use lowbit_formats::{DType, Overflow};
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::gather::gather_rows;
use std::hash::Hash;

/// [`Quantized::gather_rows`] as an [`Op`]. Its inputs are the table, plain or quantized, and the indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatherRowsOp {
    /// The type written: f32, f16 or bf16.
    pub to: DType,
}

impl Quantized {
    /// The rows of this table `[V, D]` that `indices` of `u32` name, as `[..., D]` of f32, f16 or bf16.
    /// It reads only those rows, and gives the bits that [`Quantized::dequantize`] does.
    ///
    /// The indices are read on the device, so one that is out of range gives a row of NaN.
    ///
    /// ```
    /// # use lowbit::{DType, Device, Scheme};
    /// let device = Device::host();
    /// let table = device.tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?.quantize(Scheme::MXFP4)?;
    /// let rows = table.gather_rows(&device.tensor(&[1u32, 1, 0], [3])?, DType::F32)?;
    /// assert_eq!(rows.to_vec::<f32>()?, [3.0, 4.0, 3.0, 4.0, 1.0, 2.0]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the table is not a matrix, or the types or devices do not fit.
    pub fn gather_rows(&self, indices: &Tensor, to: DType) -> Result<Tensor> {
        GatherRowsOp { to }.run(self.into(), indices)
    }
}

impl Tensor {
    /// [`Quantized::gather_rows`] for a plain table, with the bits that [`Tensor::cast`] gives.
    ///
    /// # Errors
    /// If the table is not a matrix of a signed float type, or the other types or devices do not fit.
    pub fn gather_rows(&self, indices: &Tensor, to: DType) -> Result<Tensor> {
        GatherRowsOp { to }.run(self.into(), indices)
    }
}

impl GatherRowsOp {
    fn run(self, table: Operand, indices: &Tensor) -> Result<Tensor> {
        table.device().run(self, &[table, indices.into()])?.remove(0).into_tensor()
    }

    /// Dequantizing and casting saturate, except that an exact cast keeps infinity.
    fn overflow(self, table: Operand) -> Overflow {
        let formats = self.to.format().zip(table.dtype().format());
        let exact = table.scheme().is_none() && formats.is_some_and(|(to, from)| to.holds(from));
        if exact { Overflow::NonFinite } else { Overflow::Saturate }
    }
}

impl Op for GatherRowsOp {
    /// What the kernel is built for, if one runs.
    type Plan = Option<Target>;
    const FILLS_OUTPUTS: bool = true;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [table, indices] = inputs else {
            return Err(shape_error!(
                "a gather takes a table and indices, not {} inputs",
                inputs.len()
            ));
        };
        check_signed("the table", table.dtype())?;
        check_wide("the gathered rows", self.to)?;
        if indices.dtype() != DType::U32 {
            return Err(Error::Type {
                role: "the indices",
                expected: "u32",
                found: indices.dtype(),
            });
        }
        let &[_, cols] = table.shape() else {
            return Err(shape_error!("the table must be [V, D], not {:?}", table.shape()));
        };
        Ok(vec![Spec::new(self.to, [indices.shape(), &[cols]].concat())?])
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<Self::Plan> {
        self.proven_target(inputs, &outputs[0], device)
    }

    fn launch(&self, plan: &mut Self::Plan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        plan.map_or(Ok(()), |target| self.launch_for(gpu, target, io.inputs, &mut io.outputs[0]))
    }

    fn host(&self, _: &mut Self::Plan, io: Io<Self>) -> Result<()> {
        let (table, indices) = (io.inputs[0].reader()?, io.inputs[1].reader()?);
        let (height, across) = (io.inputs[0].layout().rows(), io.inputs[1].layout().cols());
        io.outputs[0].writer()?.overflow(self.overflow(io.inputs[0])).fill(|row, col, values| {
            let mut index = [0];
            indices.integers(row / across, row % across, &mut index)?;
            if index[0] as usize >= height {
                values.fill(f32::NAN);
                return Ok(());
            }
            table.values(index[0] as usize, col, values)
        })
    }
}

impl ExactOp for GatherRowsOp {
    const NAME: &'static str = "gather";

    fn options(&self) -> impl Hash + 'static {}

    fn sample(&self, inputs: &[Spec]) -> Result<Sample<Self>> {
        let (host, cols) = (Device::host(), sample_cols(&inputs[0]));
        let table = sample_values(&inputs[0], &[5, cols], 6.0)?;
        let indices = host.tensor(&[4u32, 0, 5, 2, 2, 1], [6])?;
        let output = host.zeros(self.to, [6, cols])?.into();
        Ok(Sample { op: *self, inputs: vec![table, indices.into()], output })
    }

    fn launch_for(
        &self,
        gpu: &Launcher,
        target: Target,
        inputs: &[Operand],
        output: &mut Output,
    ) -> Result<()> {
        let grid = gpu.grid_of_runs(output.as_operand())?;
        let (table, indices) = (gpu.any_view(inputs[0], target)?, gpu.int_view(inputs[1])?);
        let writing = Writing::default().overflow(self.overflow(inputs[0]));
        let output = gpu.any_view_mut(output, writing, target)?;
        // SAFETY: the kernel touches memory only through views, which keep inside their tensors.
        unsafe { launch_unchecked!(grid, gather_rows::GatherRows, table, indices, output) }
    }
}
