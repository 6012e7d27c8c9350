//! A block Hadamard rotation as a value.

use crate::error::{Error, Result, shape_error};
use crate::gpu::arguments;
use cubecl::prelude::{ComptimeOption, ComptimeOptionArgs};
use lowbit_formats::random;
use lowbit_kernels::hadamard::{Rotation, RotationLaunch, Signs, sign_of, signs_of_run};
use lowbit_kernels::packing::RUN;

arguments!(ReadOnly:
    RotationLaunch => Rotation,
    ComptimeOptionArgs<Rotation> => ComptimeOption<Rotation>,
);

/// An orthonormal rotation of each block of values along the last axis: `y = H·S·x / √size`, where `H`
/// is Sylvester's Hadamard matrix and `S` is a diagonal of signs. It spreads an outlier over its block,
/// and rotating both sides of a product alike leaves the product as it was.
///
/// Every device gives the same bits. `docs/formats.md` has the arithmetic.
///
/// ```
/// use lowbit::{DType, Device, Hadamard};
///
/// let x = Device::host().tensor(&[3.0f32; 16], [16])?;
/// assert_eq!(x.hadamard(16, DType::F32)?.to_vec::<f32>()?[..3], [12.0, 0.0, 0.0]);
///
/// let rotation = Hadamard::new(16).signs(7);
/// let back = x.hadamard(rotation, DType::F32)?.hadamard(rotation.inverse(), DType::F32)?;
/// assert_eq!(back.to_vec::<f32>()?, [3.0; 16]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hadamard {
    size: usize,
    seed: Option<u64>,
    inverse: bool,
}

impl From<usize> for Hadamard {
    fn from(size: usize) -> Self {
        Self::new(size)
    }
}

impl Hadamard {
    /// Blocks of 16, 32, 64 or 128 values, with no signs. Such a rotation is its own inverse.
    pub const fn new(size: usize) -> Self {
        Self { size, seed: None, inverse: false }
    }

    /// Negates some columns first, by a function of `seed`. Every block has the same signs.
    pub const fn signs(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The rotation that undoes this one: `x = S·H·y / √size`.
    pub const fn inverse(self) -> Self {
        Self { inverse: !self.inverse, ..self }
    }

    /// The values in a block.
    pub const fn size(self) -> usize {
        self.size
    }

    /// Whether `S` negates this column.
    pub fn negates(self, col: usize) -> bool {
        let ([first, second], col) = (self.keys(), col % self.size.max(1));
        let signs = signs_of_run((col / RUN) as u32, first, second);
        self.seed.is_some() && sign_of(signs, (col % RUN) as u32) != 0
    }

    /// The rotation as the argument of a kernel.
    ///
    /// # Errors
    /// [`Error::Option`] if the size is not 16, 32, 64 or 128.
    pub fn argument(self) -> Result<RotationLaunch> {
        self.check_size()?;
        let [first, second] = self.keys();
        Ok(RotationLaunch::new(first, second, self.size, self.when()))
    }

    fn keys(self) -> [u32; 2] {
        // Another stream than stochastic rounding's, so that one seed can serve both.
        random::keys(self.seed.unwrap_or(0), u32::MAX)
    }

    pub(crate) fn when(self) -> Signs {
        match (self.seed, self.inverse) {
            (None, _) => Signs::None,
            (_, false) => Signs::Before,
            (_, true) => Signs::After,
        }
    }

    /// All that a kernel is compiled to know of it.
    pub(crate) fn kind(self) -> (usize, Signs) {
        (self.size, self.when())
    }

    fn check_size(self) -> Result<()> {
        match self.size {
            16 | 32 | 64 | 128 => Ok(()),
            size => Err(Error::Option(format!(
                "a Hadamard block has 16, 32, 64 or 128 values, not {size}"
            ))),
        }
    }

    /// Refuses a shape whose last axis is not whole blocks.
    pub(crate) fn check(self, shape: &[usize]) -> Result<()> {
        self.check_size()?;
        if shape.last().is_none_or(|cols| !cols.is_multiple_of(self.size)) {
            let size = self.size;
            return Err(shape_error!(
                "the last axis of shape {shape:?} is not whole Hadamard blocks of {size}"
            ));
        }
        Ok(())
    }
}
