//! Refusing to compile a kernel that breaks a rule.

use cubecl::ir::attributes::EntrypointInterface;
use cubecl::{intrinsic, prelude::*};

/// CubeCL passes a compiler's errors on as text, so a rule is marked to be found there again.
const MARK: &str = "lowbit rule: ";

/// Makes the kernel fail to compile unless `holds`. The error that the user gets quotes `rule`.
///
/// Expansion goes on after a broken rule, so the code that follows must not panic on it.
#[cube]
pub fn require(#[comptime] holds: bool, #[comptime] rule: String) {
    if !holds {
        push_validation_error(comptime![format!("{MARK}{}", rule.replace('\n', " "))]);
    }
}

/// The first rule of [`require()`] that one of CubeCL's error reports quotes, if it quotes any.
pub fn broken_rule(report: &str) -> Option<&str> {
    report.split_once(MARK)?.1.lines().next()
}

/// Refuses an array of `len` items, if `function` reads more of it than that.
#[cube]
pub fn require_items(
    #[comptime] len: usize,
    #[comptime] needed: usize,
    #[comptime] function: &'static str,
) {
    require(
        comptime![len >= needed],
        comptime![format!("`{function}` reads {needed} items of an array that has only {len}")],
    );
}

/// Refuses a kernel whose cubes do not have the `units` that `function` was set up for.
#[cube]
pub fn require_cube_of(#[comptime] units: usize, #[comptime] function: &'static str) {
    intrinsic!(|scope| {
        let entry = scope.state().entry_func;
        let real = entry.get_entrypoint_abi(scope.ctx()).map(|abi| abi.cube_dim.num_elems());
        if let Some(real) = real.filter(|&real| real as usize != units) {
            let rule = format!(
                "`{function}` needs a grid of {units} units a cube, but the cube has {real}"
            );
            require::expand(scope, false, rule);
        }
    })
}
