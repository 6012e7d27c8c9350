//! Choosing tensors by name.

use crate::{Error, Result};
use glob::Pattern;

/// Patterns with `*`, `?` or `[…]`, which match whole names. One with none matches any part.
pub(crate) struct Patterns(Vec<Pattern>);

impl Patterns {
    /// A pattern that matches none of `names` is a slip, and is refused.
    pub(crate) fn new<'a>(
        patterns: impl IntoIterator<Item = &'a String>,
        names: &[&str],
    ) -> Result<Self> {
        let parse = |text: &String| {
            let refuse = |problem: String| Error::Pattern { pattern: text.clone(), problem };
            let whole = if text.contains(['*', '?', '[']) { text } else { &format!("*{text}*") };
            match Pattern::new(whole) {
                Ok(pattern) if names.iter().any(|name| pattern.matches(name)) => Ok(pattern),
                Ok(_) => Err(refuse("matches no matrix".into())),
                Err(error) => Err(refuse(format!("is malformed: {}", error.msg))),
            }
        };
        patterns.into_iter().map(parse).collect::<Result<_>>().map(Self)
    }

    /// The place of the last pattern that matches.
    pub(crate) fn last_match(&self, name: &str) -> Option<usize> {
        self.0.iter().rposition(|pattern| pattern.matches(name))
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.last_match(name).is_some()
    }
}
