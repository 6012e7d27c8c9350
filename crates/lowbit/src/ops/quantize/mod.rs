//! Quantizing.

mod host;
mod host_blocks;
mod launch;
mod packing;
mod parts;
pub(super) mod self_check;
mod transcode;

pub(crate) use launch::Tiling;
pub use packing::Packing;

use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::gpu::Gpu;
use crate::memory::Buffer;
use crate::runtime::mirror::copy;
use crate::tensor::{Layout, Quantized, Scaling, Tensor, row_alignment};
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{Block, DType, Scheme, codec, exact::Floats};

/// A quantization with options. [`Tensor::quantize`] is the short way.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Quantize<'a> {
    input: &'a Tensor,
    scheme: Scheme,
    given: Option<(&'a Tensor, Option<&'a Tensor>)>,
    global: Option<&'a Tensor>,
    amax: Option<&'a Tensor>,
    seed: Option<u64>,
}

impl<'a> Quantize<'a> {
    /// Takes each block's scale from its amax, and rounds to nearest, ties to even.
    pub fn new(input: &'a Tensor, scheme: Scheme) -> Self {
        Self { input, scheme, given: None, global: None, amax: None, seed: None }
    }

    /// Uses scales that already exist, as [`Quantized::from_parts`] takes them. Values past their
    /// reach saturate. A block whose scale is zero or not finite gets zero codes.
    pub fn scales(self, scales: &'a Tensor, global: Option<&'a Tensor>) -> Self {
        Self { given: Some((scales, global)), amax: None, ..self }
    }

    /// Takes the whole-tensor scale from a known amax, which is one float on the input's device. That
    /// saves a pass over the input, and tensors that are given the same amax get the same scale.
    /// Values past the amax may saturate. Of this and [`Quantize::scales`], the last call counts.
    ///
    /// ```
    /// # use lowbit::{Device, Quantize, Scheme};
    /// # let device = Device::host();
    /// let (rows, amax) = (device.tensor(&[1.0f32; 32], [2, 16])?, device.tensor(&[896.0f32], [])?);
    /// let quantized = Quantize::new(&rows, Scheme::FP8_TENSOR).amax(&amax).run()?;
    /// assert_eq!(quantized.scales().to_vec::<f32>()?, [896.0 / 448.0]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// Running gives [`Error::Scales`] if the scheme has no whole-tensor scale, or if `amax` is not
    /// one value. Of the presets, `fp8-tensor` and `nvfp4` have such a scale.
    pub fn amax(self, amax: &'a Tensor) -> Self {
        Self { amax: Some(amax), given: None, ..self }
    }

    /// Calls `then` with the known amax turned into the scale that it stands for.
    fn with_scale_of<T>(
        self,
        amax: &Tensor,
        then: impl FnOnce(Quantize) -> Result<T>,
    ) -> Result<T> {
        let scheme = self.scheme;
        if scheme.block() != Block::Tensor && scheme.global().is_none() {
            return Err(Error::Scales(format!("{scheme} has no whole-tensor scale for an amax")));
        } else if amax.len() != 1 {
            return Err(Error::Scales(format!("an amax is one value, not {:?}", amax.shape())));
        }
        self.input.check_beside(amax)?;
        // A tensor whose only value is the amax has just that scale.
        let alone = amax.reshape([1])?.quantize(scheme)?;
        let given = (scheme.block() == Block::Tensor).then_some((alone.scales(), None));
        then(Quantize { given, global: alone.global_scale(), amax: None, ..self })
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
        if let Some(amax) = self.amax {
            return self.with_scale_of(amax, |it| it.run_both_ways());
        }
        let Self { input, scheme, seed, global, .. } = self;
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
                    Ok::<_, Error>(QuantizeWork {
                        seed,
                        global,
                        ..QuantizeWork::new(input, scheme)?
                    })
                };
                let (rows, columns) = (work(input)?, work(&transposed)?);
                let [first, second] = compute_both(&rows, &columns)?;
                Ok((rows.assemble(first)?.0, columns.assemble(second)?.0))
            }
            _ => Ok((self.clone().run()?, Quantize { input: &transposed, ..self }.run()?)),
        }
    }

    fn launch(self, amax: bool) -> Result<(Quantized, Option<Tensor>)> {
        if let Some(known) = self.amax {
            return self.with_scale_of(known, |it| it.launch(amax));
        }
        let Self { input, scheme, seed, global, .. } = self;
        let given = self
            .given
            .map(|(scales, global)| Scaling::new(input, scheme, scales, global))
            .transpose()?;
        let work = QuantizeWork {
            given: given.as_ref(),
            global,
            seed,
            amax,
            ..QuantizeWork::new(input, scheme)?
        };
        let buffers = if input.is_empty() {
            work.empty()?
        } else if work.ignores_rows() {
            let buffers = compute(&QuantizeWork {
                input: &input.reshape([input.len()])?,
                pitch: input.len(),
                ..work
            })?;
            QuantizeBuffers {
                scale_pitch: scheme.scale_shape(input.shape()).pop().unwrap_or(1),
                ..buffers
            }
        } else {
            compute(&work)?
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

/// A quantization into rows of codes that are `pitch` apart and padded with zeros.
#[derive(Clone, Debug)]
pub(crate) struct QuantizeWork<'a> {
    /// What is read.
    pub input: &'a Tensor,
    /// How it is quantized.
    pub scheme: Scheme,
    /// Scales to use in place of computed ones.
    pub given: Option<&'a Scaling>,
    /// The f32 whole-tensor scale to compute block scales under, in place of the input's own.
    pub global: Option<&'a Tensor>,
    /// The seed of stochastic rounding.
    pub seed: Option<u64>,
    /// Whether the input's amax is wanted.
    pub amax: bool,
    /// The distance between rows of codes.
    pub pitch: usize,
}

impl QuantizeWork<'_> {
    /// Whether blocks are tiles of an input whose columns, not its rows, are dense in memory.
    pub(crate) fn runs_down_columns(&self) -> bool {
        matches!(self.scheme.block(), Block::Tile { .. }) && self.input.layout().is_transposed()
    }
}

/// What quantizing wrote.
pub(crate) struct QuantizeBuffers {
    /// The codes.
    pub codes: Buffer,
    /// The scales, unless they were given.
    pub scales: Option<Buffer>,
    /// The distance between rows of scales.
    pub scale_pitch: usize,
    /// The whole-tensor f32 scale, if one was computed.
    pub global: Option<Buffer>,
    /// The f32 amax, if it was wanted.
    pub amax: Option<Buffer>,
}

impl<'a> QuantizeWork<'a> {
    /// The work of quantizing with no options.
    pub(crate) fn new(input: &'a Tensor, scheme: Scheme) -> Result<Self> {
        input.check_signed("the input of quantize")?;
        if input.shape().is_empty() && scheme.block() != Block::Tensor {
            return Err(shape_error!("{scheme} needs a tensor with at least one axis"));
        }
        let pitch = input.layout().cols().next_multiple_of(row_alignment(scheme.element()));
        Ok(Self { input, scheme, given: None, global: None, seed: None, amax: false, pitch })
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
            global: match self.global {
                Some(given) => Some(given.buffer().clone()),
                None => scheme.global().and(computed(filled(global, &[])?)),
            },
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

fn compute(work: &QuantizeWork) -> Result<QuantizeBuffers> {
    let device = work.input.device();
    let Some(gpu) = device.backend().gpu() else { return host::quantize(work) };
    match device.launcher()?.quantize_target(work, false)? {
        Some(target) => launch::quantize(device.launcher()?, work, target),
        None => on_host(gpu, work),
    }
}

fn compute_both(rows: &QuantizeWork, columns: &QuantizeWork) -> Result<[QuantizeBuffers; 2]> {
    let device = rows.input.device();
    let Some(gpu) = device.backend().gpu() else { return host::quantize_both(rows, columns) };
    match device.launcher()?.quantize_target(rows, true)? {
        Some(target) => launch::quantize_both(device.launcher()?, rows, columns, target),
        None => Ok([on_host(gpu, rows)?, on_host(gpu, columns)?]),
    }
}

fn on_host(gpu: &Gpu, work: &QuantizeWork) -> Result<QuantizeBuffers> {
    let host = Device::host();
    let (input, given) =
        (work.input.mirrored(&host)?, work.given.map(|it| it.mirrored(&host)).transpose()?);
    let global = work.global.map(|it| it.mirrored(&host)).transpose()?;
    let (given, global) = (given.as_ref(), global.as_ref());
    let result = host::quantize(&QuantizeWork { input: &input, given, global, ..*work })?;
    let back = |buffer: Buffer| copy(&buffer, host.backend(), gpu);
    Ok(QuantizeBuffers {
        codes: back(result.codes)?,
        scales: result.scales.map(back).transpose()?,
        scale_pitch: result.scale_pitch,
        global: result.global.map(back).transpose()?,
        amax: result.amax.map(back).transpose()?,
    })
}
