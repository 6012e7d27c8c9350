//! The program behind `scripts/simulate`.

use std::process::Command;

/// Its exit code, and what it printed to stderr.
fn simulate(arguments: &[&str]) -> (Option<i32>, String) {
    let tools = tempfile::tempdir().unwrap();
    std::fs::create_dir(tools.path().join("cuda")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
    let output = command.arg("--tools").arg(tools.path()).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_command_keeps_its_arguments_and_its_exit_code_and_is_warned_about_times() {
    let (code, said) = simulate(&["sm_90a", "--", "sh", "-c", "exit $1", "--seed", "7"]);
    assert!(code == Some(7) && said.contains("times mean nothing"), "{code:?} {said}");
    assert!(said.contains("nothing was checked"), "{said}");
}

#[test]
fn what_is_missing_or_unknown_is_named() {
    for (arguments, cause) in [
        (&["h100", "devices"][..], "\"h100\" is unknown"),
        (&["sm_80", "--"], "expected a command"),
        (&["sm_80", "--", "no-such-program"], "cannot run \"no-such-program\""),
        (&["gfx942", "devices"], "clang is missing"),
        (&["--plant", "trap", "sm_80", "devices"], "expected OLD=>NEW"),
        (&["--plant", "a=>b", "sm_80", "--", "true"], "nothing was planted"),
    ] {
        let (code, said) = simulate(arguments);
        assert!(code != Some(0) && said.contains(cause), "{arguments:?}: {said}");
    }
}
