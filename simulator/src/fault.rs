//! What a running kernel can do wrong.

/// A fault in a kernel. The chip would stop on some of these, and give wrong results on the rest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("out of bounds: {0}")]
    OutOfBounds(String),
    #[error("misaligned: {0}")]
    Misaligned(String),
    /// An instruction was used against the manual's rules.
    #[error("misuse: {0}")]
    Misuse(String),
    #[error("race: {0}")]
    Race(String),
    #[error("deadlock: {0}")]
    Deadlock(String),
    #[error("trap: {0}")]
    Trap(String),
}

pub type Result<T = (), E = Fault> = std::result::Result<T, E>;

impl Fault {
    /// Adds where it happened.
    pub fn at(mut self, place: impl std::fmt::Display) -> Self {
        let (Self::OutOfBounds(text)
        | Self::Misaligned(text)
        | Self::Misuse(text)
        | Self::Race(text)
        | Self::Deadlock(text)
        | Self::Trap(text)) = &mut self;
        *text = format!("{text}, {place}");
        self
    }
}

/// Returns a fault of the named kind unless a condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err($crate::fault::Fault::$kind(format!($($message)*)));
        }
    };
}

pub(crate) use require;
