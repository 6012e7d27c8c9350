//! The values of a GGUF file's metadata.

use serde_json::{Value, json};

/// A value of a GGUF file's metadata, in the type that the file gives it.
#[derive(Clone, Debug, PartialEq)]
pub enum GgufValue {
    /// Type 0.
    U8(u8),
    /// Type 1.
    I8(i8),
    /// Type 2.
    U16(u16),
    /// Type 3.
    I16(i16),
    /// Type 4.
    U32(u32),
    /// Type 5.
    I32(i32),
    /// Type 6.
    F32(f32),
    /// Type 7.
    Bool(bool),
    /// Type 8.
    String(String),
    /// Type 9.
    Array {
        /// The number of the elements' type, which an empty array has too.
        element_type: u32,
        /// The elements.
        values: Vec<GgufValue>,
    },
    /// Type 10.
    U64(u64),
    /// Type 11.
    I64(i64),
    /// Type 12.
    F64(f64),
}

impl GgufValue {
    /// Its value, if it is an integer of any width and is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::U64(value) => Some(value),
            Self::I8(value) => value.try_into().ok(),
            Self::I16(value) => value.try_into().ok(),
            Self::I32(value) => value.try_into().ok(),
            Self::I64(value) => value.try_into().ok(),
            _ => None,
        }
    }

    /// A string as it is, and anything else as JSON.
    pub(crate) fn to_text(&self) -> String {
        match self.to_json() {
            Value::String(text) => text,
            other => other.to_string(),
        }
    }

    fn to_json(&self) -> Value {
        // JSON has no infinity or NaN.
        let float = |x: f64| if x.is_finite() { json!(x) } else { json!(x.to_string()) };
        match self {
            Self::U8(value) => json!(value),
            Self::I8(value) => json!(value),
            Self::U16(value) => json!(value),
            Self::I16(value) => json!(value),
            Self::U32(value) => json!(value),
            Self::I32(value) => json!(value),
            Self::F32(value) => float((*value).into()),
            Self::Bool(value) => json!(value),
            Self::String(value) => json!(value),
            Self::Array { values, .. } => values.iter().map(Self::to_json).collect(),
            Self::U64(value) => json!(value),
            Self::I64(value) => json!(value),
            Self::F64(value) => float(*value),
        }
    }
}
