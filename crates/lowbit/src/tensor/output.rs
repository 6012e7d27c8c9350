//! Exclusive access to a tensor, for an operation to write it.

use super::{Layout, Operand, Quantized, Spec, Tensor, Value};
use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::gpu::streams;
use crate::memory::Buffer;
use lowbit_formats::{Block, DType, Scheme};
use std::ops::Range;

/// Exclusive, writable access to a [`Tensor`] or a [`Quantized`], or to a part of one.
///
/// Only the one owner of some memory gives an output, so no other tensor ever changes. Whoever holds
/// a CubeCL handle to the memory does see the writes.
///
/// ```
/// # use lowbit::{DType, Device};
/// let mut cache = Device::host().zeros(DType::F32, [3, 2])?;
/// cache.rows_mut(1..2)?.writer()?.values(0, 0, &[5.0, 6.0])?;
/// assert_eq!(cache.to_vec::<f32>()?, [0.0, 0.0, 5.0, 6.0, 0.0, 0.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Debug)]
pub struct Output<'a> {
    /// The owner stays mutably borrowed for `'a`.
    view: View<'a>,
    shares_tensor_scale: bool,
}

#[derive(Debug)]
enum View<'a> {
    Borrowed(Operand<'a>),
    /// A part, whose buffers do not count as owners.
    Sliced(Box<Value>),
}

/// The tensors of one output, which can be written at the same time.
pub(crate) struct OutputParts<'a> {
    pub codes: Output<'a>,
    /// The scales of blocks that are smaller than the tensor.
    pub block_scales: Option<Output<'a>>,
    /// The scale that spans the tensor. It is not to be written if others share it.
    pub tensor_scale: Option<Output<'a>>,
}

impl Tensor {
    /// Exclusive access, for an operation to write it.
    ///
    /// # Errors
    /// [`Error::NotWritable`] if a clone or a view shares its memory, if its positions overlap, as
    /// in a broadcast, or if its memory was only lent for reading.
    pub fn output(&mut self) -> Result<Output<'_>> {
        Output::whole((&*self).into())
    }

    /// Exclusive access to a range of the axis before the last.
    ///
    /// # Errors
    /// As [`Tensor::output`] and [`Output::slice`].
    pub fn rows_mut(&mut self, rows: Range<usize>) -> Result<Output<'_>> {
        self.output()?.rows(rows)
    }
}

impl Quantized {
    /// Exclusive access to the codes and scales, for an operation to write them.
    ///
    /// # Errors
    /// As [`Tensor::output`], for each part.
    pub fn output(&mut self) -> Result<Output<'_>> {
        Output::whole((&*self).into())
    }

    /// Exclusive access to a range of the axis before the last.
    ///
    /// # Errors
    /// As [`Tensor::output`] and [`Output::slice`].
    pub fn rows_mut(&mut self, rows: Range<usize>) -> Result<Output<'_>> {
        self.output()?.rows(rows)
    }
}

impl<'a> Output<'a> {
    /// `owner` comes from a mutable borrow.
    fn whole(owner: Operand<'a>) -> Result<Self> {
        for part in owner.parts() {
            if part.buffer().is_read_only() {
                return Err(Error::NotWritable("its memory was lent for reading only"));
            } else if part.layout().may_overlap() {
                return Err(Error::NotWritable("its positions overlap, as in a broadcast"));
            }
        }
        let output = Self { view: View::Borrowed(owner), shares_tensor_scale: false };
        output.claim().map(|()| output)
    }

    /// Access to a copy of `original`, which shares what that does.
    pub(crate) fn like(copy: &'a mut Value, original: &Output) -> Result<Self> {
        Ok(Self { shares_tensor_scale: original.shares_tensor_scale, ..copy.output()? })
    }

    /// Makes it ready for the calling thread to write. This refuses memory that has gained another
    /// owner, as a clone of [`Output::codes`] is, and waits for other threads' work on it.
    pub(crate) fn claim(&self) -> Result<()> {
        let buffers = || self.as_operand().parts().map(Tensor::buffer);
        if !buffers().all(Buffer::has_one_owner) {
            return Err(Error::NotWritable(
                "a clone or a view shares its memory; drop those first",
            ));
        }
        buffers().for_each(streams::before_write);
        Ok(())
    }

    /// Narrows it to a range of one axis.
    ///
    /// # Errors
    /// If the range is not inside the axis. A quantized tensor keeps its rows whole, and its blocks.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let operand = self.as_operand();
        let mut part = match operand.quantized() {
            None => Value::from(operand.codes().slice(axis, range)?),
            Some(_) if Some(axis) == operand.shape().len().checked_sub(1) => {
                return Err(shape_error!("a quantized tensor is written in whole rows"));
            }
            Some(quantized) => quantized.slice(axis, range)?.into(),
        };
        part.parts_mut().for_each(|tensor| tensor.buffer.disown());
        let spans_tensor = |it: Scheme| it.block() == Block::Tensor || it.global().is_some();
        let shares_tensor_scale = operand.scheme().is_some_and(spans_tensor);
        Ok(Self { view: View::Sliced(Box::new(part)), shares_tensor_scale })
    }

    fn rows(self, rows: Range<usize>) -> Result<Self> {
        match self.shape().len().checked_sub(2) {
            Some(axis) => self.slice(axis, rows),
            None => Err(shape_error!("shape {:?} has no axis of rows", self.shape())),
        }
    }

    /// The same access, for a shorter time.
    pub fn reborrow(&mut self) -> Output<'_> {
        Output { view: View::Borrowed(self.as_operand()), ..*self }
    }

    /// What it holds now, for reading.
    pub fn as_operand(&self) -> Operand<'_> {
        match &self.view {
            View::Borrowed(operand) => *operand,
            View::Sliced(value) => (&**value).into(),
        }
    }

    /// Each part has memory of its own, so they can be borrowed together.
    pub(crate) fn split(&mut self) -> OutputParts<'_> {
        fn plain(part: &Tensor) -> Output<'_> {
            Output { view: View::Borrowed(part.into()), shares_tensor_scale: false }
        }
        let whole = self.as_operand();
        let (block_scales, tensor_scale) = match whole.scheme().map(Scheme::block) {
            Some(Block::Tensor) => (None, whole.scales()),
            _ => (whole.scales(), whole.global_scale()),
        };
        OutputParts {
            codes: plain(whole.codes()),
            block_scales: block_scales.map(plain),
            tensor_scale: tensor_scale.map(plain),
        }
    }

    /// The codes alone, as a plain output.
    pub fn codes_mut(&mut self) -> Output<'_> {
        self.split().codes
    }

    /// The scales alone, as a plain output.
    ///
    /// # Errors
    /// If it is not quantized, or if values outside it share its one scale.
    pub fn scales_mut(&mut self) -> Result<Output<'_>> {
        if self.scheme().is_some_and(|scheme| scheme.block() == Block::Tensor) {
            return self.global_scale_mut();
        }
        self.split()
            .block_scales
            .ok_or_else(|| Error::Scales("a plain tensor has no scales".into()))
    }

    /// The scale that spans the whole tensor, as a plain output.
    ///
    /// # Errors
    /// If it has none, or if values outside it share it.
    pub fn global_scale_mut(&mut self) -> Result<Output<'_>> {
        if self.shares_tensor_scale {
            return Err(Error::NotWritable("values outside it share its whole-tensor scale"));
        }
        self.split()
            .tensor_scale
            .ok_or_else(|| Error::Scales("it has no whole-tensor scale".into()))
    }

    /// See [`Spec::shares_tensor_scale`].
    pub fn shares_tensor_scale(&self) -> bool {
        self.shares_tensor_scale
    }

    /// All that is known of it without its memory.
    pub fn spec(&self) -> Spec {
        self.as_operand().spec().sharing_tensor_scale(self.shares_tensor_scale)
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.as_operand().shape()
    }

    /// Where the values, or the codes, lie in their memory.
    pub fn layout(&self) -> &Layout {
        self.as_operand().layout()
    }

    /// The type of the values, or of the codes if it is quantized.
    pub fn dtype(&self) -> DType {
        self.as_operand().dtype()
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.as_operand().device()
    }

    /// The tensor itself, or its codes if it is quantized. While a clone of it lives, writes fail.
    pub fn codes(&self) -> &Tensor {
        self.as_operand().codes()
    }

    /// The scheme, if it is quantized.
    pub fn scheme(&self) -> Option<Scheme> {
        self.as_operand().scheme()
    }
}
