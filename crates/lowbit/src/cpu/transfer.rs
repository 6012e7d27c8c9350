//! Host values to bytes and back, by way of their `CubeElement` implementation.

use crate::error::{Error, Result};
use lowbit_formats::Storable;

/// Refuses a type whose tag disagrees with its size, or with what it tells CubeCL.
pub(crate) fn check_storable<T: Storable>() -> Result<()> {
    let fits = size_of::<T>() == T::DTYPE.bits().div_ceil(8) as usize;
    if fits && T::cube_type() == T::DTYPE.cube_type() {
        return Ok(());
    }
    Err(mismatch::<T>())
}

fn mismatch<T: Storable>() -> Error {
    let (role, expected) = ("a `Storable`'s tag", "the type that its `CubeElement` describes");
    Error::Type { role, expected, found: T::DTYPE }
}

/// The bytes of host values. FP6 and FP4 take one each.
pub(crate) fn bytes_of<T: Storable>(values: &[T]) -> Result<&[u8]> {
    check_storable::<T>()?;
    Some(T::as_bytes(values)).filter(|it| it.len() == size_of_val(values)).ok_or_else(mismatch::<T>)
}

/// The values that [`bytes_of`] gives these bytes for.
pub(crate) fn values_of<T: Storable>(bytes: &[u8]) -> Vec<T> {
    if bytes.as_ptr().cast::<T>().is_aligned() {
        return T::from_bytes(bytes).to_vec();
    }
    // `from_bytes` borrows, so it needs aligned bytes. Those of a mapped file may lie anywhere.
    let aligned: Vec<T> = bytemuck::pod_collect_to_vec(bytes);
    T::from_bytes(bytemuck::cast_slice(&aligned)).to_vec()
}
