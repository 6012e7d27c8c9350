//! On each chip, the cases that reach what is particular to it.

use crate::on;
use lowbit::Target;
use lowbit_tests::{conform, replay_a_graph};

/// Also checks that each of `instructions` is on some product's path.
fn conforms(target: Target, parts: &[&str], instructions: &[&str]) {
    on(target.name(), |device| {
        assert_eq!(device.info().target.map(Target::name), Some(target.name()));
        let paths: Vec<_> = conform(device, parts).into_iter().flat_map(|it| it.paths).collect();
        for instruction in instructions {
            assert!(
                paths.iter().any(|path| path.contains(instruction)),
                "no {instruction} in {paths:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn sm_75_conforms() {
    let parts =
        ["midpoints of e4m3", "mxfp4 across", "one row by mxfp4", "tall/fp8-row by fp8-row"];
    conforms(Target::SM_75, &parts, &["streamed", "tiled"]);
}

#[test]
fn sm_80_conforms() {
    let parts = [
        "midpoints of bf16",
        "every code of e4m3",
        "fp8-row across",
        "tall/fp8-group by fp8-block",
    ];
    conforms(Target::SM_80, &parts, &["m16n8k16.row.col.f32.f16"]);
}

#[test]
fn sm_89_conforms() {
    let parts = [
        "fault/short",
        "midpoints of e5m2",
        "matmul/fp8-group by fp8-block",
        "tall/a long K",
        "fast acc",
    ];
    conforms(Target::SM_89, &parts, &["m16n8k32.row.col.f32.e4m3", "m16n8k16.row.col.f32.bf16"]);
}

#[test]
fn the_products_of_sm_90a_conform() {
    let parts = [
        "tall/a long K",
        "tall/more tiles",
        "tall/ten rows",
        "tall/bf16 by mxfp6",
        "tall/f16 by fp8-block",
        "groups of fp8-group",
        "fast acc",
        "one row by nvfp4",
        "into nvfp4",
    ];
    conforms(
        Target::SM_90A,
        &parts,
        &["m64n128k32.f32.e4m3", "m64n128k16.f32.bf16", "m64n128k16.f32.f16", "mma.sync"],
    );
}

#[test]
fn the_conversions_of_sm_90a_conform() {
    let parts = [
        "cast/every code of",
        "midpoints of e4m3",
        "stochastic e4m3",
        " across",
        "near ties of e4m3 ",
        "limit/a row",
        "rows/scatter to pages",
        "hadamard/fused with mxfp8",
        "hadamard/fused with stochastic",
    ];
    conforms(Target::SM_90A, &parts, &[]);
}

#[test]
fn sm_120a_conforms() {
    let parts = [
        "cast/every code of e2m",
        "midpoints of e2m",
        "midpoints of e3m2",
        "nvfp4 across",
        "tall/f16 by mxfp4",
    ];
    conforms(Target::SM_120A, &parts, &["mma.sync"]);
}

#[test]
fn gfx942_conforms() {
    let parts = [
        "fault/FNUZ",
        "midpoints of e5m2fnuz",
        "rows/append to mxfp6",
        "fp8-row across",
        "matmul/every code",
        "into mxfp8",
        "tall/a long K",
    ];
    conforms(Target::GFX942, &parts, &["mfma_f32_16x16x32_fp8_fp8", "mfma_f32_16x16x16bf16"]);
}

#[test]
fn gfx1201_conforms() {
    let parts = [
        "midpoints of e4m3",
        "every e2m1 to f16",
        "mxfp8 across",
        "matmul/subnormal",
        "tall/a long K",
    ];
    conforms(Target::GFX1201, &parts, &["16x16x16_fp8_fp8", "16x16x16_bf16", "16x16x16_f16"]);
}

#[test]
fn attention_conforms_on_hopper() {
    conforms(Target::SM_90A, &["decode mxfp4", "prompt FNUZ"], &["tiled attention: mma.sync"]);
}

#[test]
fn attention_conforms_on_mi300() {
    conforms(Target::GFX942, &["decode FNUZ", "prompt mxfp4"], &["tiled attention: mfma"]);
}

#[test]
fn the_data_centres_blackwell_takes_adas_kernels() {
    on("sm_100", |device| {
        assert_eq!(device.info().target.map(Target::name), Some("sm_89"));
        conform(device, &["midpoints of e2m1", "tall/fp8-row by fp8-row"]);
        Ok(())
    });
}

#[test]
fn a_cuda_graph_with_tensor_maps_replays() {
    on("sm_90a", |device| replay_a_graph(device, 160));
}

#[test]
fn a_hip_graph_replays() {
    on("gfx1201", |device| replay_a_graph(device, 4));
}

#[test]
fn prepared_operations_write_only_their_parts() {
    on("sm_89", lowbit_tests::write_into_parts);
}
