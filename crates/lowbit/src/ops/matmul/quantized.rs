//! A product whose result is quantized.

use super::op::MatmulPlan;
use super::problem::{Problem, Quantizing};
use super::{Matmul, MatmulOp};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::ops::quantize::{QuantizeOp, check_needs_no_scale};
use crate::runtime::{Io, Launcher, Op, Prepared, Runs};
use crate::tensor::{Operand, Output, Quantized, Spec, Tensor, check_rows_writable};
use lowbit_formats::{Block, DType, Overflow, Scheme};

/// A product whose result has the bits that quantizing its f32 result gives. See [`Matmul::quantize`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct QuantizedMatmul<'a> {
    product: Matmul<'a>,
    scheme: Scheme,
    amax: Option<f32>,
    overflow: Overflow,
}

impl<'a> Matmul<'a> {
    /// Quantizes the result along N, after all the other options.
    ///
    /// A scale that spans rows cannot be known before the product is, so `nvfp4`, `fp8-tensor` and
    /// `fp8-block` take it from [`QuantizedMatmul::amax`] or from an existing output. A result that it
    /// cannot reach becomes NaN.
    ///
    /// ```
    /// use lowbit::{Activation, DType, Device, Matmul, Scheme};
    ///
    /// let device = Device::auto()?;
    /// let (x, w) = (device.tensor(&[1.0f32; 32], [1, 32])?, device.tensor(&[0.5f32; 64], [2, 32])?);
    /// let y = Matmul::new(&x, &w).activation(Activation::Relu).quantize(Scheme::MXFP8).run()?;
    /// assert_eq!(y.dequantize(DType::F32)?.to_vec::<f32>()?, [16.0; 2]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    pub fn quantize(self, scheme: Scheme) -> QuantizedMatmul<'a> {
        QuantizedMatmul { product: self, scheme, amax: None, overflow: Overflow::NonFinite }
    }
}

impl<'a> QuantizedMatmul<'a> {
    /// Gives each scale that spans rows of a new result the value that this largest magnitude takes.
    pub fn amax(self, amax: f32) -> Self {
        Self { amax: Some(amax), ..self }
    }

    /// Stores the largest value that there is, in place of NaN, for a result that is out of reach.
    pub fn saturate(self) -> Self {
        Self { overflow: Overflow::Saturate, ..self }
    }

    /// Multiplies into a new tensor.
    ///
    /// # Errors
    /// Those of [`Matmul::run`]. [`Error::Scales`] if there is no amax though a scale spans rows, or
    /// one though none does, or if the codes have no NaN for what is out of reach.
    pub fn run(&self) -> Result<Quantized> {
        let (device, scheme) = (self.product.a.device(), self.scheme);
        let spec = self.op().outputs(&self.product.specs())?.remove(0);
        let mut result = match self.amax {
            Some(amax) => Quantized::zeros_with_amax(device, scheme, spec.shape(), amax)?,
            None if scheme.shares_scales_between_rows() => {
                return Err(Error::Scales(format!(
                    "{scheme} has a scale that spans rows, which cannot be known before the product is: give an `amax`, or run into a tensor that has its scales"
                )));
            }
            None => Quantized::zeros(device, scheme, spec.shape())?,
        };
        Self { amax: None, ..self.clone() }.run_into(result.output()?)?;
        Ok(result)
    }

    /// Multiplies into existing rows. Their scales that span rows stay as they are.
    ///
    /// # Errors
    /// Those of [`QuantizedMatmul::prepare_into`] and [`Prepared::run`].
    pub fn run_into(&self, output: Output) -> Result<()> {
        self.prepare_into(output.spec())?.run(&self.operands(), &mut [output])
    }

    /// Plans the product once, for inputs like these and such an output.
    ///
    /// # Errors
    /// Those of [`Device::prepare_into`]. [`Error::Scales`] if an amax was given, since the output
    /// has its scales already.
    pub fn prepare_into(&self, output: Spec) -> Result<Prepared<QuantizedMatmulOp>> {
        if self.amax.is_some() {
            return Err(Error::Scales(
                "an existing output keeps its scales, so it takes no amax".into(),
            ));
        }
        self.product.a.device().prepare_into(self.op(), &self.product.specs(), &[output])
    }

    /// The operation, without its inputs.
    pub fn op(&self) -> QuantizedMatmulOp {
        QuantizedMatmulOp {
            product: self.product.op(),
            scheme: self.scheme,
            overflow: self.overflow,
        }
    }

    /// The inputs, in the order in which [`QuantizedMatmul::op`] takes them.
    pub fn operands(&self) -> Vec<Operand<'a>> {
        self.product.operands()
    }
}

/// [`QuantizedMatmul`] as an [`Op`]. It reads the output's scales that span rows, and writes the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantizedMatmulOp {
    /// The product, whose output is f32.
    pub product: MatmulOp,
    /// The scheme, whose blocks lie along N.
    pub scheme: Scheme,
    /// What becomes of a result that is out of reach.
    pub overflow: Overflow,
}

/// How a [`QuantizedMatmulOp`] runs.
pub struct QuantizedMatmulPlan {
    product: MatmulPlan,
    /// None if the product's kernels quantize.
    afterwards: Option<Afterwards>,
}

/// The f32 result, and what quantizes it.
struct Afterwards {
    values: Tensor,
    /// None on the host if scales span rows, which quantize would not hold the values to.
    quantize: Option<Prepared<QuantizeOp>>,
}

/// The longest block that the kernel which sums slices holds in one unit.
const LONGEST_BLOCK: u32 = 128;

impl QuantizedMatmulOp {
    fn run(&self, plan: &mut QuantizedMatmulPlan, io: Io<Self>) -> Result<()> {
        let (device, output) = (io.inputs[0].device(), &mut io.outputs[0]);
        let Some(Afterwards { values, quantize }) = &mut plan.afterwards else {
            return plan.product.run(device, io.inputs, output);
        };
        plan.product.run(device, io.inputs, &mut values.output()?)?;
        match quantize {
            Some(quantize) => quantize.run(&[(&*values).into()], &mut [output.reborrow()]),
            None => write_rows(values, output, self.overflow),
        }
    }
}

/// Quantizes f32 values on the host, as a kernel's view does.
pub(super) fn write_rows(values: &Tensor, output: &mut Output, overflow: Overflow) -> Result<()> {
    let (reader, mut writer) = (Operand::from(values).reader()?, output.quantizer(overflow)?);
    let mut buffer = vec![0.0; values.layout().cols()];
    (0..values.layout().rows()).try_for_each(|row| {
        reader.values(row, 0, &mut buffer)?;
        writer.row(row, &buffer)
    })
}

impl Op for QuantizedMatmulOp {
    type Plan = QuantizedMatmulPlan;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let found = self.product.output;
        if found != DType::F32 {
            return Err(Error::Type {
                role: "a product that is quantized",
                expected: "f32",
                found,
            });
        }
        check_rows_writable(self.scheme, self.scheme.scale_dtype(), self.overflow)?;
        Ok(vec![Spec::quantized(self.scheme, self.product.outputs(inputs)?[0].shape())?])
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<Self::Plan> {
        let Self { scheme, overflow, .. } = *self;
        let (problem, fixed) =
            (Problem::new(&self.product, inputs, Runs::Many)?, scheme.shares_scales_between_rows());
        let short = matches!(scheme.block(), Block::Tile { cols: ..=LONGEST_BLOCK, .. });
        if problem.result.is_empty() || device.backend().gpu().is_some() && (fixed || short) {
            let problem = Problem { quantized: Some(Quantizing { scheme, overflow }), ..problem };
            let product = MatmulPlan::of(problem, inputs, &outputs[0], device, Runs::Many)?;
            return Ok(QuantizedMatmulPlan { product, afterwards: None });
        }
        let plain = [Spec::with_layout(DType::F32, problem.result.clone())];
        let quantize =
            (!fixed).then(|| device.prepare_into(QuantizeOp::new(scheme), &plain, outputs));
        let afterwards =
            Afterwards { values: device.uncleared(&plain[0])?, quantize: quantize.transpose()? };
        let product = MatmulPlan::of(problem, inputs, &plain[0], device, Runs::Many)?;
        Ok(QuantizedMatmulPlan { product, afterwards: Some(afterwards) })
    }

    fn plan_once(
        &self,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        _: &[Operand],
    ) -> Result<Self::Plan> {
        // A new result would have scales that nobody chose.
        check_needs_no_scale(self.scheme)?;
        self.plan(inputs, outputs, device)
    }

    fn launch(&self, plan: &mut Self::Plan, _: &Launcher, io: Io<Self>) -> Result<()> {
        self.run(plan, io)
    }

    fn host(&self, plan: &mut Self::Plan, io: Io<Self>) -> Result<()> {
        self.run(plan, io)
    }
}
