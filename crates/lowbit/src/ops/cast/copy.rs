//! Views that copy when they have to.

use super::CastWork;
use crate::error::Result;
use crate::tensor::{Tensor, row_alignment};

impl Tensor {
    /// The same values under another shape. It copies only if they are not dense.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        match self.layout().reshaped(shape.clone())? {
            Some(layout) => self.with_layout(layout),
            None => self.contiguous()?.reshape(shape),
        }
    }

    /// The same values, dense and at the start of their buffer. It copies only if they are not.
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout().is_dense() && self.layout().offset() == 0 {
            Ok(self.clone())
        } else {
            self.repack(self.layout().cols())
        }
    }

    /// A copy whose rows are padded with zeros to `pitch`.
    pub(crate) fn repack(&self, pitch: usize) -> Result<Self> {
        CastWork { input: self, scaling: None, to: self.dtype(), overflow: None, seed: None, pitch }
            .run()
    }

    /// The same values in rows that kernels can read 16 bytes at a time. It copies only if needed.
    pub(crate) fn aligned(&self) -> Result<Self> {
        let alignment = row_alignment(self.dtype());
        if self.layout().is_aligned(alignment) {
            Ok(self.clone())
        } else {
            self.repack(self.layout().cols().next_multiple_of(alignment))
        }
    }
}
