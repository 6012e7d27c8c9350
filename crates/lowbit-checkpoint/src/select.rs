//! Choosing tensors by name.

use crate::{Error, Result};
use glob::Pattern;

pub(crate) fn is_embedding(name: &str) -> bool {
    let module = name.rsplit('.').nth(1).unwrap_or(name);
    module.contains("embed")
        || module.contains("embd")
        || ["wte", "wpe", "shared", "relative_attention_bias"].contains(&module)
}

/// Whether a matrix with this name is neither an embedding nor the output head.
pub fn is_layer(name: &str) -> bool {
    !is_embedding(name) && !name.contains("lm_head") && name != "output.weight"
}

/// Patterns with `*`, `?` or `[…]`, which match whole names. One with none matches any part.
pub(crate) struct Patterns(Vec<Pattern>);

impl Patterns {
    /// A pattern that matches none of `names` is a slip, and is refused.
    pub(crate) fn new(patterns: &[String], names: &[&str]) -> Result<Self> {
        let parse = |text: &String| {
            let refuse = |problem: String| Error::Pattern { pattern: text.clone(), problem };
            let whole = if text.contains(['*', '?', '[']) { text } else { &format!("*{text}*") };
            match Pattern::new(whole) {
                Ok(pattern) if names.iter().any(|name| pattern.matches(name)) => Ok(pattern),
                Ok(_) => Err(refuse("matches no matrix".into())),
                Err(error) => Err(refuse(format!("is malformed: {}", error.msg))),
            }
        };
        patterns.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }
}
