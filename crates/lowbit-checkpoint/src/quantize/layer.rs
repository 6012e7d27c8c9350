//! Quantizing or transcoding one tensor, a piece at a time.

use super::joined::SharedScale;
use super::plan::Objection;
use super::source::{Source, amax_bits};
use crate::architecture::Linear;
use crate::container::Planned;
use crate::described::Description;
use crate::piece::{Piece, block_rows, matrices_start_on_bytes};
use crate::rewrite::{Conversion, Sink};
use crate::{Entry, Layout, Result, Weight};
use lowbit::{Block, DType, Device, Quantize, Quantized, Scale, ScaleRule, Scheme, Tensor};
use std::sync::Arc;

/// What became of one tensor.
#[derive(Clone, Debug)]
pub struct LayerReport {
    /// Its name in the input, or its own if it is one expert's part of a stack.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// The scheme that it was written in.
    pub scheme: Scheme,
    /// The bytes of its codes and scales.
    pub bytes: usize,
    /// The root-mean-square error, relative to the input's values. NaN if codes that were kept are not finite.
    pub error: f64,
}

pub(super) struct Layer<'a> {
    pub source: Source<'a>,
    pub scheme: Scheme,
    /// What it is to another tool's loader.
    pub linear: Option<Linear>,
    /// Whether the config announces FP8 activations for it.
    pub activations: bool,
    /// The source, if its blocks and scales carry over.
    pub kept: Option<&'a Weight<'a>>,
    /// The tensors that it shares a whole-tensor scale with.
    pub shared: Option<Arc<SharedScale<'a>>>,
    layout: Layout,
    device: &'a Device,
}

/// The scheme that takes a weight's codes and scales exactly, if it is as good as `wanted`.
fn exact_twin(weight: &Weight, wanted: Scheme) -> Option<Scheme> {
    let (from, to) = (weight.scheme.element_format(), wanted.element_format());
    let same_scales = match (weight.scheme.scale(), wanted.scale()) {
        (Scale::E4M3(_), Scale::E4M3(_)) => {
            from == to && weight.global.is_none_or(|it| it.len() == 1)
        }
        (from, to) => from == to,
    };
    let fits =
        same_scales && weight.scheme.block() == wanted.block() && from.to_ocp() == to.to_ocp();
    weight.scheme.with_element(wanted.element()).ok().filter(|_| fits)
}

fn scalar(tensor: &Tensor) -> Result<f32> {
    Ok(tensor.cast(DType::F32)?.to_vec()?[0])
}

impl<'a> Layer<'a> {
    /// With `keep_exact`, codes and scales carry over even if `layout` stores such scales another way.
    pub(super) fn new(
        source: Source<'a>,
        scheme: Scheme,
        layout: Layout,
        keep_exact: bool,
        device: &'a Device,
    ) -> Self {
        let twin = source.weight().and_then(|weight| Some((weight, exact_twin(weight, scheme)?)));
        let (kept, twin) = twin.filter(|&(_, it)| keep_exact || layout.adapt(it) == it).unzip();
        let scheme = twin.unwrap_or(layout.adapt(scheme));
        Self {
            source,
            scheme,
            linear: None,
            activations: false,
            kept,
            shared: None,
            layout,
            device,
        }
    }

    /// The name of the module that holds its module.
    pub(super) fn parent(&self) -> &str {
        self.source.name.rsplitn(3, '.').nth(2).unwrap_or("")
    }

    pub(super) fn is_expert(&self) -> bool {
        self.linear.as_ref().is_some_and(Linear::is_expert)
    }

    /// Whether a block has several rows, but not all.
    pub(super) fn spans_rows(&self) -> bool {
        block_rows(self.scheme) > 1
    }

    /// Its scheme as a file shows it, which is without the rule that chose the scales.
    pub(super) fn stored_scheme(&self) -> Scheme {
        let scale = match self.scheme.scale() {
            Scale::PowerOfTwo(_) => Scale::F32,
            Scale::E8M0(_) => Scale::E8M0(ScaleRule::Floor),
            other => other,
        };
        Scheme::new(self.scheme.element(), self.scheme.block(), scale).unwrap_or(self.scheme)
    }

    /// Refuses a tensor that the layout cannot hold.
    pub(super) fn check(&self, has_config: bool) -> Result<(), Objection> {
        let (Source { name, shape, .. }, layout) = (&self.source, self.layout);
        let objection = match () {
            () if !matrices_start_on_bytes(shape, self.scheme) => {
                Some("its matrices would not start on a byte".into())
            }
            () if layout == Layout::GptOss && shape.len() == 3 && !self.source.transposed => {
                Some("it takes only experts that are stored as gpt-oss's are".into())
            }
            () => layout.objection(name, shape, self.scheme, has_config),
        };
        objection.map_or(Ok(()), |why| {
            Err(format!("{name:?} does not fit the {layout} layout: {why}").into())
        })
    }

    /// The largest magnitude that bears on a whole-tensor scale, where pieces or tensors share one.
    fn shared_amax(&self, pieces: &[Piece]) -> Result<Option<f32>> {
        if let Some(group) = &self.shared {
            return group.amax(|source| self.amax(source)).map(Some);
        }
        let whole = self.scheme.block() == Block::Tensor || self.scheme.global().is_some();
        if pieces.len() == 1 || !whole || self.kept.is_some_and(|it| it.scheme == self.scheme) {
            return Ok(None);
        }
        self.amax(&self.source).map(Some)
    }

    /// The largest magnitude of this tensor or one that it is joined with: of the codes if they are
    /// kept, and else of the values.
    fn amax(&self, source: &Source) -> Result<f32> {
        let (host, mut amax) = (Device::host(), 0);
        for piece in &source.pieces(self.scheme) {
            let largest = match self.kept {
                Some(weight) => amax_bits(source.codes(weight, &host, piece)?.codes())?,
                None => source.amax_bits(piece)?,
            };
            amax = amax.max(largest);
        }
        Ok(f32::from_bits(amax))
    }

    /// Names a value that is infinite or NaN. It would spoil every value that shares its scale.
    fn not_finite(&self, values: &[f32], piece: &Piece) -> crate::Error {
        let place =
            values.iter().position(|value| !value.is_finite()).expect("their sum is not finite");
        let mut rest = piece.values().start + place;
        let mut position = self.source.shape.clone();
        for size in position.iter_mut().rev() {
            (*size, rest) = (rest % *size, rest / *size);
        }
        let problem = format!(
            "has {} at {position:?}, which no scale can hold; exclude the tensor",
            values[place]
        );
        crate::Error::tensor(self.inputs()[0].path, &self.source.name, problem)
    }

    /// A piece's codes and scales, and the values that they stand for.
    fn convert(&self, piece: &Piece, amax: Option<f32>) -> Result<(Quantized, Tensor)> {
        let (device, scheme) = (piece.device(self.device), self.scheme);
        let values = self.source.values(&device, piece)?;
        let quantized = match (self.kept, amax) {
            (None, None) => values.quantize(scheme)?,
            (None, Some(amax)) => {
                Quantize::new(&values, scheme).amax(&device.tensor(&[amax], [])?).run()?
            }
            (Some(weight), None) => {
                self.source.codes(weight, &device, piece)?.transcode(scheme.element())?
            }
            (Some(weight), Some(amax)) => {
                transcode_beside(&self.source.codes(weight, &device, piece)?, amax, scheme)?
            }
        };
        Ok((quantized, values))
    }
}

/// Transcodes rows as part of a tensor with one scale, whose largest code decides how that moves.
fn transcode_beside(rows: &Quantized, largest: f32, scheme: Scheme) -> Result<Quantized> {
    let (device, from) = (rows.codes().device(), rows.scheme());
    let code = lowbit::Cast::new(&device.tensor(&[largest], [1, 1])?, from.element())
        .overflow(lowbit::Overflow::NonFinite)
        .run()?;
    let moved =
        Quantized::from_parts(from, &code, rows.scales(), None)?.transcode(scheme.element())?;
    let step = scalar(moved.scales())? / scalar(rows.scales())?;
    let step = device.tensor(&[if step.is_finite() { step } else { 1.0 }], [1])?;
    let codes = Quantize::new(rows.codes(), scheme).scales(&step, None).run()?;
    Ok(Quantized::from_parts(scheme, codes.codes(), moved.scales(), None)?)
}

/// The sums of the squared errors and of the squared values, of f32 bytes.
fn squares(actual: &[u8], expected: &[u8]) -> [f64; 2] {
    const LANES: usize = 8;
    // Sums side by side let the compiler vectorise.
    let (mut errors, mut values) = ([0f64; LANES], [0f64; LANES]);
    let mut add = |lane: usize, actual: [u8; 4], expected: [u8; 4]| {
        let (actual, expected) = (f32::from_le_bytes(actual), f32::from_le_bytes(expected));
        errors[lane] += f64::from(actual - expected).powi(2);
        values[lane] += f64::from(expected).powi(2);
    };
    let [actual, expected] = [actual, expected].map(|it| it.as_chunks().0.as_chunks::<LANES>());
    for (actual, expected) in actual.0.iter().zip(expected.0) {
        for lane in 0..LANES {
            add(lane, actual[lane], expected[lane]);
        }
    }
    actual.1.iter().zip(expected.1).for_each(|(&actual, &expected)| add(0, actual, expected));
    [errors.iter().sum(), values.iter().sum()]
}

impl Conversion for Layer<'_> {
    type Report = LayerReport;

    fn inputs(&self) -> Vec<Entry<'_>> {
        self.source.entries()
    }

    fn outputs(&self) -> Vec<Planned> {
        self.layout.tensors(&self.source.name, &self.source.shape, self.scheme)
    }

    fn description(&self) -> Option<Description> {
        (self.layout == Layout::Lowbit)
            .then(|| Description::new(&self.source.shape, self.scheme, self.source.transposed))
    }

    fn run(&self, sink: &Sink) -> Result<LayerReport> {
        let (scheme, shape, outputs) = (self.scheme, &self.source.shape, self.outputs());
        let pieces = self.source.pieces(scheme);
        let (amax, mut errors, mut signal) = (self.shared_amax(&pieces)?, 0.0, 0.0);
        for piece in &pieces {
            let (quantized, values) = self.convert(piece, amax)?;
            let scales = quantized.scales().cast(scheme.scale_dtype())?;
            sink.write_values(&outputs[0].name, piece.values().start, quantized.codes())?;
            sink.write_values(&outputs[1].name, piece.scales(scheme).start, &scales)?;
            if let Some(global) = quantized.global_scale() {
                sink.write_values(&outputs[2].name, 0, &global.cast(DType::F32)?)?;
            }
            let (actual, expected) = (quantized.dequantize(DType::F32)?, values.cast(DType::F32)?);
            let sums =
                actual.with_bytes(|actual| expected.with_bytes(|it| squares(actual, it)))??;
            if !sums[1].is_finite() && self.kept.is_none() {
                return Err(self.not_finite(&expected.to_vec()?, piece));
            }
            (errors, signal) = (errors + sums[0], signal + sums[1]);
        }
        Ok(LayerReport {
            name: self.source.name.clone(),
            shape: shape.to_vec(),
            scheme,
            bytes: outputs.iter().map(|tensor| tensor.bits() / 8).sum(),
            error: if errors == 0.0 { 0.0 } else { (errors / signal).sqrt() },
        })
    }
}
