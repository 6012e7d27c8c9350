//! Refusing to compile a kernel that breaks a rule.

use cubecl::prelude::*;

/// Makes the kernel fail to compile unless `holds`. The error that the user gets quotes `rule`.
///
/// Expansion goes on after a broken rule, so the code that follows must not panic on it.
#[cube]
pub fn require(#[comptime] holds: bool, #[comptime] rule: String) {
    if !holds {
        push_validation_error(rule);
    }
}
