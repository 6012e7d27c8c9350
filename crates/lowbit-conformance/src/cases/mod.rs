//! The cases, by subject.

pub(crate) mod attention;
pub(crate) mod cast;
pub(crate) mod epilogue;
pub(crate) mod faults;
pub(crate) mod hadamard;
pub(crate) mod limits;
pub(crate) mod matmul;
pub(crate) mod quantize;
pub(crate) mod rows;
pub(crate) mod tall;
