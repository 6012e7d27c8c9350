//! Quantizing.

use crate::backend::{QuantizeBuffers, QuantizeWork, Scaling};
use crate::error::shape_error;
use crate::quantized::row_alignment;
use crate::{Error, Layout, Quantized, Result, Tensor};
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{Block, DType, Scheme, codec, exact::Floats};

/// A quantization with options. [`Tensor::quantize`] is the short way.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Quantize<'a> {
    input: &'a Tensor,
    scheme: Scheme,
    given: Option<(&'a Tensor, Option<&'a Tensor>)>,
    seed: Option<u64>,
}

impl<'a> Quantize<'a> {
    /// Takes each block's scale from its amax, and rounds to nearest, ties to even.
    pub fn new(input: &'a Tensor, scheme: Scheme) -> Self {
        Self { input, scheme, given: None, seed: None }
    }

    /// Uses scales that already exist, as [`Quantized::from_parts`] takes them. Values past their
    /// reach saturate. A block whose scale is zero or not finite gets zero codes.
    pub fn scales(self, scales: &'a Tensor, global: Option<&'a Tensor>) -> Self {
        Self { given: Some((scales, global)), ..self }
    }

    /// Rounds stochastically, by a function of `seed` and each value's row-major index.
    pub fn stochastic(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Quantizes.
    pub fn run(self) -> Result<Quantized> {
        Ok(self.launch(false)?.0)
    }

    /// Quantizes, and in the same pass takes the largest magnitude of the input, as delayed scaling
    /// needs. It is an f32 scalar on the device, and NaN if any value is.
    pub fn run_with_amax(self) -> Result<(Quantized, Tensor)> {
        let (quantized, amax) = self.launch(true)?;
        Ok((quantized, amax.expect("a backend writes the amax that it is asked for")))
    }

    /// Quantizes the tensor and its transpose, as a backward pass needs: the results are those of
    /// quantizing each. Tiles are read from memory once for both.
    pub fn run_both_ways(self) -> Result<(Quantized, Quantized)> {
        let Self { input, scheme, seed, .. } = self;
        let transposed = input.transpose()?;
        match scheme.block() {
            Block::Tensor if seed.is_none() => {
                let rows = self.run()?;
                let columns =
                    Quantized::from_parts(scheme, &rows.codes.transpose()?, rows.scales(), None)?;
                Ok((rows, columns))
            }
            Block::Row | Block::Tile { .. } if self.given.is_some() => {
                Err(Error::Scales(format!("given scales of {scheme} fit one axis, not both")))
            }
            Block::Tile { .. } if !input.is_empty() => {
                let work = |input| {
                    Ok::<_, Error>(QuantizeWork { seed, ..QuantizeWork::new(input, scheme)? })
                };
                let (rows, columns) = (work(input)?, work(&transposed)?);
                let [first, second] = input.device().backend().quantize_both(&rows, &columns)?;
                Ok((rows.assemble(first)?.0, columns.assemble(second)?.0))
            }
            _ => Ok((self.clone().run()?, Quantize { input: &transposed, ..self }.run()?)),
        }
    }

    fn launch(self, amax: bool) -> Result<(Quantized, Option<Tensor>)> {
        let Self { input, scheme, seed, .. } = self;
        let given = self
            .given
            .map(|(scales, global)| Scaling::new(input, scheme, scales, global))
            .transpose()?;
        let work =
            QuantizeWork { given: given.as_ref(), seed, amax, ..QuantizeWork::new(input, scheme)? };
        let backend = input.device().backend();
        let buffers = if input.is_empty() {
            work.empty()?
        } else if work.ignores_rows() {
            let buffers = backend.quantize(&QuantizeWork {
                input: &input.reshape([input.len()])?,
                pitch: input.len(),
                ..work
            })?;
            QuantizeBuffers {
                scale_pitch: scheme.scale_shape(input.shape()).pop().unwrap_or(1),
                ..buffers
            }
        } else {
            backend.quantize(&work)?
        };
        work.assemble(buffers)
    }
}

impl Tensor {
    /// The tensor in a scheme, with blocks along the last axis. See [`Quantize`] for the options.
    pub fn quantize(&self, scheme: Scheme) -> Result<Quantized> {
        Quantize::new(self, scheme).run()
    }
}

impl<'a> QuantizeWork<'a> {
    /// The work of quantizing with no options.
    pub(crate) fn new(input: &'a Tensor, scheme: Scheme) -> Result<Self> {
        input.check_signed("the input of quantize")?;
        if input.shape().is_empty() && scheme.block() != Block::Tensor {
            return Err(shape_error!("{scheme} needs a tensor with at least one axis"));
        }
        let pitch = input.layout().cols().next_multiple_of(row_alignment(scheme.element()));
        Ok(Self { input, scheme, given: None, seed: None, amax: false, pitch })
    }

    /// Whether the tensor gives the same bytes as one long row, which costs less when rows are short.
    fn ignores_rows(&self) -> bool {
        let layout = self.input.layout();
        let blocks_adjoin = match self.scheme.block() {
            Block::Tensor => true,
            Block::Tile { rows: 1, cols } => {
                self.given.is_none() && self.pitch.is_multiple_of(cols as usize)
            }
            _ => false,
        };
        blocks_adjoin && layout.is_dense() && layout.cols() == self.pitch
    }

    /// The buffers of a tensor with no values, whose blocks, if it has any, are as if zero.
    pub(crate) fn empty(&self) -> Result<QuantizeBuffers> {
        let (device, scheme) = (self.input.device(), self.scheme);
        let filled = |bits: u32, shape: &[usize]| {
            let one = device.tensor(&[f32::from_bits(bits)], [])?;
            one.broadcast(shape)?.contiguous()
        };
        let global = global_scale(0, scheme, Floats::Ieee);
        let scale =
            codec::decode(scale_code(0, global, scheme, Floats::Ieee), scheme.scale_format());
        let scales =
            filled(scale, &scheme.scale_shape(self.input.shape()))?.cast(scheme.scale_dtype())?;
        let computed = |tensor: Tensor| self.given.is_none().then(|| tensor.buffer().clone());
        Ok(QuantizeBuffers {
            codes: device.backend().zeros(0)?,
            scale_pitch: scales.layout().cols(),
            scales: computed(scales),
            global: scheme.global().and(computed(filled(global, &[])?)),
            amax: self.amax.then_some(filled(0, &[])?.buffer().clone()),
        })
    }

    /// Gives shapes to the buffers that this work wrote. The second result is the amax.
    pub(crate) fn assemble(&self, buffers: QuantizeBuffers) -> Result<(Quantized, Option<Tensor>)> {
        let (input, scheme) = (self.input, self.scheme);
        let scalar = |buffer| input.sibling(buffer, DType::F32, Layout::dense([])?);
        let layout = Layout::pitched(input.shape().to_vec(), self.pitch)?.zero_padded(self.pitch);
        let codes = input.sibling(buffers.codes, scheme.element(), layout)?;
        let scaling = match (self.given, buffers.scales) {
            (Some(given), _) => given.clone(),
            (None, scales) => {
                let layout =
                    Layout::pitched(scheme.scale_shape(input.shape()), buffers.scale_pitch)?;
                let scales = scales.expect("a backend writes the scales that it is not given");
                Scaling {
                    scales: input.sibling(scales, scheme.scale_dtype(), layout)?,
                    block: scheme.block(),
                    global: buffers.global.map(scalar).transpose()?.zip(scheme.global()),
                    inverted: false,
                }
            }
        };
        Ok((Quantized { codes, scaling, scheme }, buffers.amax.map(scalar).transpose()?))
    }
}
