//! Writing an output by way of scratch memory, where an operation cannot write its layout directly.

use crate::backend::Device;
use crate::cpu::bits::CHUNK;
use crate::cpu::lanes::Encoding;
use crate::cpu::reader::Reader;
use crate::cpu::values_in_whole_bytes;
use crate::error::Result;
use crate::gpu::arguments;
use crate::launch_unchecked;
use crate::runtime::{Access, Launcher};
use crate::tensor::{Layout, Output, Spec, Tensor};
use lowbit_kernels::ops::store::{Region, RegionLaunch, STORE_UNITS, StoreAxisLaunch, store};

/// Scratch that an operation writes in place of a plain output, if it needs any.
pub(crate) enum Staging {
    /// The output is written directly.
    Direct,
    Scratch(Tensor),
    /// The result is known in advance.
    Constant(Tensor),
}

impl Staging {
    /// Scratch for `output`, in a layout that suits the operation.
    pub(crate) fn new(device: &Device, output: &Spec, layout: Layout) -> Result<Self> {
        Ok(Self::Scratch(device.uncleared(&Spec::with_layout(output.dtype(), layout))?))
    }

    /// For a result that is the f32 with these bits, everywhere.
    pub(crate) fn filled(device: &Device, output: &Spec, bits: u32) -> Result<Self> {
        if output.layout().is_empty() {
            return Ok(Self::Direct);
        }
        Ok(Self::Constant(device.tensor(&[f32::from_bits(bits)], [])?.broadcast(output.shape())?))
    }

    /// Whether the host can write an existing output as one run of bytes, in rows of `pitch`.
    pub(crate) fn host_writes(output: &Spec, pitch: usize) -> bool {
        let (layout, whole) = (output.layout(), values_in_whole_bytes(output.dtype()));
        layout.has_pitch(pitch) && layout.padded_cols() == pitch && layout.stays_aligned(whole)
    }

    /// What the operation is to write.
    pub(crate) fn target<'a>(&'a mut self, output: Output<'a>) -> Result<Output<'a>> {
        match self {
            Self::Scratch(scratch) => scratch.output(),
            Self::Direct | Self::Constant(_) => Ok(output),
        }
    }

    /// Copies the scratch to the output.
    pub(crate) fn finish(&self, device: &Device, output: &mut Output) -> Result<()> {
        let (Self::Scratch(scratch) | Self::Constant(scratch)) = self else { return Ok(()) };
        match device.is_host() {
            true => copy_rows(scratch, output),
            false => launch(device.launcher()?, scratch, output.codes()),
        }
    }
}

/// This also clears the padding of each row, as the output may be new memory.
fn copy_rows(scratch: &Tensor, output: &mut Output) -> Result<()> {
    let (reader, mut codes) = (Reader::new(scratch), [0; CHUNK]);
    let (cols, padded_cols) = (output.layout().cols(), output.layout().padded_cols());
    let mut writer = output.writer()?;
    for row in 0..scratch.layout().rows() {
        for col in (0..padded_cols).step_by(CHUNK) {
            let codes = &mut codes[..CHUNK.min(padded_cols - col)];
            let (inside, padding) = codes.split_at_mut(codes.len().min(cols.saturating_sub(col)));
            if !inside.is_empty() {
                reader.codes(row, col, inside);
            }
            padding.fill(0);
            writer.write(row, col, codes, Encoding::Raw);
        }
    }
    Ok(())
}

fn launch(launcher: Launcher, scratch: &Tensor, output: &Tensor) -> Result<()> {
    let (gpu, from, to) = (launcher.gpu, scratch.layout(), output.layout());
    gpu.check_values(to.end())?;
    let mut order: Vec<_> = (0..to.shape().len()).filter(|&axis| to.shape()[axis] > 1).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(to.strides()[axis]));
    let axis = |&i: &usize| StoreAxisLaunch::new(to.shape()[i], from.strides()[i], to.strides()[i]);
    let one_value = order.is_empty().then(|| StoreAxisLaunch::new(1, 0, 1));
    let region =
        RegionLaunch::new(order.iter().map(axis).chain(one_value).collect(), to.offset(), to.len());
    let source = scratch.with_layout(Layout::padded([from.end()], 1)?)?;
    let (source, words) =
        (gpu.input(&source, Access::Gather, gpu.target)?, gpu.words(output.buffer(), 1));
    let grid = launcher.grid(to.len().div_ceil(STORE_UNITS), STORE_UNITS)?;
    // SAFETY: the kernel has no loop. Both tensors have the shape that was planned, and it touches
    // only words that hold their values.
    unsafe { launch_unchecked!(grid, store::Store, source, region, words) }
}

arguments!(ReadOnly: RegionLaunch => Region);
