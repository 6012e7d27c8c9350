//! What a quantization is asked for.

use crate::Layout;
use lowbit::Scheme;
use std::fmt;

/// A program that loads a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loader {
    /// Hugging Face's `transformers`.
    Transformers,
    /// vLLM.
    Vllm,
    /// lowbit, which reads every layout that it writes.
    Lowbit,
}

impl fmt::Display for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Transformers => "transformers",
            Self::Vllm => "vllm",
            Self::Lowbit => "lowbit",
        })
    }
}

impl std::str::FromStr for Loader {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Transformers, Self::Vllm, Self::Lowbit].into_iter();
        all.find(|loader| loader.to_string().eq_ignore_ascii_case(name))
            .ok_or("expected transformers, vllm or lowbit")
    }
}

/// How to quantize a checkpoint. Start from a scheme, as in
/// `QuantizeOptions { activations: true, ..Scheme::FP8_ROW.into() }`.
///
/// A pattern with `*`, `?` or `[…]` matches whole names, and one with none matches any part of a name.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizeOptions {
    /// The scheme.
    pub scheme: Scheme,
    /// Other schemes, for the matrices that match a pattern. The last match counts.
    pub schemes: Vec<(String, Scheme)>,
    /// Where the model must run. If it cannot, it is refused. With none given, it must be right in
    /// each of `transformers` and vLLM that knows its architecture, or else takes lowbit's layout.
    pub loaders: Vec<Loader>,
    /// The layout. By default it is the first that is right in those loaders.
    pub layout: Option<Layout>,
    /// Whether the config tells loaders to round activations to FP8 as they run.
    pub activations: bool,
    /// Patterns for matrices to take as well as the linear layers.
    pub include: Vec<String>,
    /// Patterns for matrices to leave as they are, also if they are included.
    pub exclude: Vec<String>,
}

impl From<Scheme> for QuantizeOptions {
    fn from(scheme: Scheme) -> Self {
        Self {
            scheme,
            schemes: Vec::new(),
            loaders: Vec::new(),
            layout: None,
            activations: false,
            include: Vec::new(),
            exclude: Vec::new(),
        }
    }
}
