//! `lowbit` itself: devices that cannot run a kernel, and the cache of those that can.

use crate::{api_of, simulation};
use lowbit_simulator::{Settings, Simulation};
use std::path::Path;
use std::process::Command;

struct Printed {
    succeeded: bool,
    out: String,
    errors: String,
}

/// The workspace's tests build the command line with the CUDA and HIP features.
fn lowbit(simulation: &Simulation, folder: &Path, arguments: &[&str]) -> Command {
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("lowbit");
    let mut command = Command::new(program);
    simulation.apply(&mut command).args(arguments).current_dir(folder);
    command.env("XDG_CACHE_HOME", folder).env_remove("LOWBIT_DEVICE").env_remove("LOWBIT_NO_CACHE");
    command
}

fn printed(command: &mut Command) -> Printed {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Printed { succeeded: output.status.success(), out, errors }
}

#[test]
fn hopper_lists_its_warpgroup_products() {
    let (simulation, folder) =
        (simulation("sm_90a", Settings::default()), tempfile::tempdir().unwrap());
    let Printed { out, .. } = printed(&mut lowbit(&simulation, folder.path(), &["devices"]));
    assert!(
        out.contains("product    wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"),
        "{out}"
    );
}

/// The automatic choice must pass the chip over, and naming it must give the cause.
fn is_dead(chip: &str, settings: Settings, path: Option<&str>, cause: &str) {
    let (simulation, folder) = (simulation(chip, settings), tempfile::tempdir().unwrap());
    let run = |arguments: &[&str]| {
        printed(lowbit(&simulation, folder.path(), arguments).envs(path.map(|it| ("PATH", it))))
    };
    let listed = run(&["devices", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&listed.out).expect("only JSON on stdout");
    assert!(listed.succeeded && !report["selected"].as_str().unwrap().starts_with(api_of(chip)));

    let Printed { succeeded, out, errors } = run(&["compare", "--device", api_of(chip)]);
    assert!(
        !succeeded && out.is_empty() && errors.contains(cause) && errors.lines().count() == 1,
        "{out}{errors}"
    );
}

#[test]
fn a_driver_older_than_nvrtc_is_a_dead_device() {
    is_dead(
        "sm_89",
        Settings { max_ptx: Some(8.4), ..Settings::default() },
        None,
        "NVRTC is newer than the driver",
    );
}

#[test]
fn a_chip_that_nvrtc_refuses_is_a_dead_device() {
    is_dead("sm_70", Settings::default(), None, "NVRTC does not know the chip");
}

#[test]
fn hip_without_hipconfig_is_a_dead_device() {
    is_dead("gfx942", Settings::default(), Some("/nowhere"), "hipconfig");
}

fn a_second_process_compiles_nothing(chip: &str) {
    let (simulation, folder) =
        (simulation(chip, Settings::default()), tempfile::tempdir().unwrap());
    let compiled = |cases: &[&str], more: &[&str]| {
        let mut command =
            lowbit(&simulation, folder.path(), &["conform", "--device", api_of(chip)]);
        command.args(cases.iter().flat_map(|case| ["--only", case])).args(more);
        // With this set, CubeCL logs the source of each kernel that it compiles.
        let log = folder.path().join("compiled.log");
        std::fs::write(&log, "").unwrap();
        let Printed { succeeded, out, errors } = printed(command.env("CUBECL_DEBUG_LOG", &log));
        assert!(succeeded && out.contains("times mean nothing"), "{out}{errors}");
        std::fs::read_to_string(log).unwrap().matches("__global__").count()
    };
    let cases = ["midpoints of e2m1", "tall/bf16 by nvfp4"];
    assert!(compiled(&cases, &["--unproven"]) > 0);
    // The self-checks run the kernels that the cases do, so they need none of their own.
    assert_eq!(compiled(&cases, &[]), 0);
    // To CubeCL's own hash, a stochastic cast is the same kernel as a plain one.
    assert!(compiled(&["stochastic e2m1"], &[]) > 0);
}

#[test]
fn a_second_process_compiles_nothing_for_cuda() {
    a_second_process_compiles_nothing("sm_90a");
}

#[test]
fn a_second_process_compiles_nothing_for_hip() {
    a_second_process_compiles_nothing("gfx1201");
}
