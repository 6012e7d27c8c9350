//! Quantizing on the host.

use super::QuantizeOp;
use super::host_blocks::{BlockQuantizer, Rect, Scratch, Source, cut};
use super::host_tasks::Outputs;
use super::plan::Tensors;
use crate::cpu::hadamard::HostRotation;
use crate::cpu::reader::{Reader, ScaleReader};
use crate::cpu::{TASK, lanes};
use crate::error::Result;
use crate::tensor::{BlockGrid, Layout, Output, OutputParts, Tensor};
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{codec, exact::Floats};
use rayon::prelude::*;

/// The scales written for each row: those of the padding of the codes too.
pub(super) fn scale_pitch(op: &QuantizeOp, input: &Layout) -> usize {
    op.pitch(input.cols()).div_ceil(BlockGrid::new(op.scheme.block(), input).width())
}

pub(super) fn quantize(op: &QuantizeOp, tensors: &mut Tensors) -> Result<()> {
    let source = source(op, tensors)?;
    if tensors.inputs[0].is_empty() {
        return Ok(());
    }
    let mut ways = Vec::new();
    for (input, output) in tensors.inputs.iter().zip(&mut tensors.outputs) {
        ways.push((BlockQuantizer::new(op, input), outputs(op, output)?));
    }
    let mut amax = 0;
    match &mut ways[..] {
        [(rows, first), (columns, second)] if op.shares_tiles() => {
            rows.both_ways(columns, &source, first, second)
        }
        ways => {
            for (quantizer, outputs) in ways {
                amax = quantizer.one_way(&source, outputs)?;
            }
        }
    }
    tensors.amax.as_mut().map_or(Ok(()), |output| write_scalar(output, amax))
}

fn write_scalar(output: &mut Output, bits: u32) -> Result<()> {
    output.host_rows(1)?.copy_from_slice(&bits.to_le_bytes());
    Ok(())
}

/// Settles the scales that are known before any block is read, and writes a whole-tensor one.
fn source(op: &QuantizeOp, tensors: &mut Tensors) -> Result<Source> {
    let (scheme, input) = (op.scheme, tensors.inputs[0]);
    if let Some(given) = &tensors.given {
        return Ok(Source::Given(ScaleReader::new(given, input)));
    }
    let measured = tensors.known_amax.as_ref().unwrap_or(input);
    let scale = match &tensors.outputs[0].tensor_scale {
        None => return Ok(Source::Computed(codec::ONE)),
        Some(_) if scheme.global().is_some() => {
            global_scale(amax(op, measured, lanes::finite_amax)?, scheme, Floats::Ieee)
        }
        Some(_) => scale_code(amax(op, measured, lanes::amax)?, codec::ONE, scheme, Floats::Ieee),
    };
    let mut scales = tensors.outputs.iter_mut().flat_map(|output| &mut output.tensor_scale);
    scales.try_for_each(|output| write_scalar(output, scale))?;
    Ok(if scheme.global().is_some() { Source::Computed(scale) } else { Source::Fixed(scale) })
}

/// A pass over a whole tensor, in the order of memory.
fn amax(op: &QuantizeOp, input: &Tensor, of_chunk: impl Fn(&[u32]) -> u32 + Sync) -> Result<u32> {
    let (layout, rotation) = op.amax_pass(input.layout());
    let (input, rotation) = (input.with_layout(layout)?, rotation.map(HostRotation::new));
    let (reader, cols) = (Reader::new(&input), input.layout().cols());
    let tasks = cut(0..input.layout().rows(), (TASK / cols).max(1))
        .flat_map(|rows| cut(0..cols, TASK).map(move |cols| Rect { rows: rows.clone(), cols }));
    let each = tasks.collect::<Vec<_>>().into_par_iter().map(|task| {
        let (mut amax, fetch) = (0, |row, col, out: &mut [u32]| reader.values(row, col, out));
        Scratch::new(rotation.as_ref())
            .chunks(&task, cols, &fetch, |_, _, values| amax = amax.max(of_chunk(values)));
        amax
    });
    Ok(each.max().unwrap_or(0))
}

fn outputs<'b>(op: &QuantizeOp, parts: &'b mut OutputParts) -> Result<Outputs<'b>> {
    // The input may have been flattened, so each pitch follows from the output's own shape.
    let layout = parts.codes.layout();
    let (pitch, scale_pitch) = (op.pitch(layout.cols()), scale_pitch(op, layout));
    let scales = parts.block_scales.as_mut().map(|scales| scales.host_rows(scale_pitch));
    Ok(Outputs {
        codes: parts.codes.host_rows(pitch)?,
        scales: scales.transpose()?.unwrap_or_default(),
    })
}
