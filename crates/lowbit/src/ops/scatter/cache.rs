//! A tensor that is filled in place, row after row.

use super::{Positions, ScatterRowsOp, problem, reach};
use crate::error::{Error, Result, shape_error};
use crate::tensor::{Operand, Tensor, Value};
use lowbit_formats::Overflow;

/// Storage `[..., capacity, D]`, plain or quantized, whose first `len` rows of each matrix are filled.
///
/// Appending quantizes only the new rows, and changes no bit of the others. It gives the bits that
/// quantizing all the rows at once does, under the same scales where those span rows.
///
/// ```
/// use lowbit::{Cache, Device, Quantized, Scheme};
///
/// let device = Device::auto()?;
/// let mut keys = Cache::new(Quantized::zeros(&device, Scheme::MXFP4, [100, 32])?)?;
/// keys.append(&device.tensor(&[1.0f32; 2 * 32], [2, 32])?)?;
/// keys.append(&device.tensor(&[3.0f32; 32], [1, 32])?)?;
/// let scores = device.tensor(&[1.0f32; 32], [1, 32])?.matmul(&keys.filled())?;
/// assert_eq!(scores.to_vec::<f32>()?, [32.0, 32.0, 96.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Debug)]
pub struct Cache {
    storage: Value,
    len: usize,
    overflow: Overflow,
}

impl Cache {
    /// An empty cache in this storage, such as [`Quantized::zeros`](crate::Quantized::zeros) gives.
    ///
    /// # Errors
    /// As [`Cache::with_len`].
    pub fn new(storage: impl Into<Value>) -> Result<Self> {
        Self::with_len(storage, 0)
    }

    /// A cache in storage whose first `len` rows are filled already.
    ///
    /// # Errors
    /// If the storage has no axis of rows or too few of them, or if another tensor shares its memory.
    pub fn with_len(storage: impl Into<Value>, len: usize) -> Result<Self> {
        let mut storage = storage.into();
        match storage.output()?.shape() {
            &[.., capacity, _] if len > capacity => {
                return Err(Error::Full { len: 0, added: len, capacity });
            }
            [_, _, ..] => {}
            shape => {
                return Err(shape_error!("a cache needs an axis of rows, and {shape:?} has none"));
            }
        }
        Ok(Self { storage, len, overflow: Overflow::NonFinite })
    }

    /// Stores the largest value that there is for one that is out of reach. Appending then checks no
    /// values, and so never waits.
    #[must_use]
    pub fn saturating(self) -> Self {
        Self { overflow: Overflow::Saturate, ..self }
    }

    /// The rows that are filled.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no row is filled.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The rows that there is room for.
    pub fn capacity(&self) -> usize {
        self.storage().layout().height()
    }

    /// Writes `rows`, `[..., t, D]`, after the filled ones.
    ///
    /// Where a scale spans rows, it first reads the new rows back and checks them, which waits for the
    /// device. In a plain cache, a value that overflows is stored as infinity or NaN.
    ///
    /// # Errors
    /// [`Error::Full`] if there is no room. [`Error::OutOfReach`] if a scale that spans rows cannot reach
    /// some value, as it cannot NaN or infinity. [`Error::NotWritable`] while a view from
    /// [`Cache::filled`] lives. After any error the cache is as it was.
    pub fn append(&mut self, rows: &Tensor) -> Result<()> {
        let device = self.storage.output()?.device().clone();
        device.check_same(rows.device())?;
        let shared =
            self.storage().quantized().filter(|it| it.scheme().shares_scales_between_rows());
        let checked = shared.filter(|_| self.overflow == Overflow::NonFinite);
        // Rows that pass the check give the same bits either way, and some codes have no NaN.
        let overflow = if checked.is_some() { Overflow::Saturate } else { self.overflow };
        let positions = Positions::From(self.len);
        let (op, inputs) =
            (ScatterRowsOp { cache: self.storage.spec(), positions, overflow }, [rows.spec()]);
        if let Some(storage) = checked {
            problem::check(&op, &inputs)?;
            reach::check(rows, storage, self.len)?;
        }
        device.prepare(op, &inputs)?.run(&[rows.into()], &mut [self.storage.output()?])?;
        self.len += rows.layout().height();
        Ok(())
    }

    /// Forgets the rows from `len` on, if it has any.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// A view of the filled rows, for attention or a product. Drop it before the next append.
    pub fn filled(&self) -> Value {
        let axis = self.storage().shape().len() - 2;
        let view = match &self.storage {
            Value::Tensor(tensor) => tensor.slice(axis, 0..self.len).map(Value::from),
            Value::Quantized(quantized) => quantized.covering(axis, 0..self.len).map(Value::from),
        };
        view.expect("the length is never past the capacity")
    }

    /// All of the storage, filled or not.
    pub fn storage(&self) -> Operand<'_> {
        (&self.storage).into()
    }

    /// Gives the storage back.
    pub fn into_storage(self) -> Value {
        self.storage
    }
}
