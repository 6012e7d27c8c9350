//! The conformance cases, on the host, on every device, and through the model of each chip.

use lowbit::cubecl::future::block_on;
use lowbit::{Device, DeviceKind, Target, Tuning};
use lowbit_conformance::Verdict;
use lowbit_tests::{in_own_process, tool};

/// Runs the cases whose name contains one of `parts`, and reports every failure.
fn conform(device: &Device, parts: &[&str]) {
    let mut cases = lowbit_conformance::cases();
    cases.retain(|case| parts.iter().any(|part| case.name.contains(part)));
    assert!(!cases.is_empty());
    let verdicts: Vec<_> = cases.iter().map(|case| block_on(case.judge(device))).collect();
    let failure = |it: &Verdict| Some(format!("{}: {}", it.name, it.failure.as_ref()?));
    let failures: Vec<_> = verdicts.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "on {device}:\n{}", failures.join("\n"));
    if parts == ALL {
        let digests = verdicts.iter().filter_map(|it| it.digest.as_ref());
        let all = digests
            .fold(0, |all, digest| u64::from_str_radix(digest, 16).unwrap().wrapping_add(all));
        assert_eq!(format!("{all:016x}"), DIGESTS, "on {device}");
    }
}

/// What every device's digests add up to. Users' stored reports hold them, so only adding a case may
/// change it.
const DIGESTS: &str = "10734495692fe266";
const ALL: &[&str] = &[""];

fn conform_model(target: Target, parts: &[&str]) {
    in_own_process(&[], || {
        conform(&Device::parse("wgpu").unwrap().modelling(target).unwrap(), parts)
    });
}

#[test]
fn the_host_conforms() {
    conform(&Device::host(), ALL);
}

#[test]
fn every_device_conforms_natively() {
    in_own_process(&[], || {
        Device::parse("wgpu").unwrap();
        let devices = Device::all().into_iter().map(Result::unwrap);
        devices
            .filter(|device| device.info().kind != DeviceKind::Host)
            .for_each(|device| conform(&device, ALL));
    });
}

#[test]
fn a_driver_that_flushes_subnormals_gives_the_same_bytes() {
    let driver = format!("lavapipe/share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH);
    in_own_process(
        &[("VK_ICD_FILENAMES", tool(&driver)), ("LD_LIBRARY_PATH", tool("lavapipe/lib"))],
        || {
            let device = Device::parse("wgpu").unwrap();
            // A product is plain float arithmetic, so it shows whether this driver really flushes.
            let tiny = device.tensor(&[f32::MIN_POSITIVE], [1, 1]).unwrap();
            let half = device.tensor(&[0.5f32], [1, 1]).unwrap();
            assert_eq!(
                tiny.matmul(&half).unwrap().to_vec::<f32>().unwrap(),
                [0.0],
                "{}",
                device.info().model
            );
            conform(
                &device,
                &["fault/", "cast/", "quantize/", "matmul/every code", "matmul/one row"],
            );
        },
    );
}

#[test]
fn the_model_of_sm_89_conforms() {
    conform_model(Target::SM_89, ALL);
}

#[test]
fn the_model_of_gfx942_conforms() {
    conform_model(Target::GFX942, ALL);
}

#[test]
fn the_model_of_gfx1201_conforms() {
    conform_model(Target::GFX1201, ALL);
}

/// Its casts and quantization are those that the models above use for FP6 and FP4.
#[test]
fn the_products_of_a_webgpu_gpu_conform_within_the_default_limits() {
    conform_model(Target::WGSL, &["fault/", "matmul/", "limit/"]);
}

#[test]
fn the_warp_specialised_products_of_sm_90a_conform() {
    in_own_process(&[], || {
        let model = Device::parse("wgpu").unwrap().modelling(Target::SM_90A).unwrap();
        conform(
            &model.with_tuning(Tuning { unproven: true, ..Tuning::default() }),
            &["matmul/", "limit/"],
        );
    });
}

#[test]
fn what_sm_80_does_differently_conforms() {
    conform_model(Target::SM_80, &["matmul/every code", "matmul/e4m3 by", "matmul/fp8-group by"]);
}

const SUB_BYTE: &[&str] =
    &["of e2m", "of e3m2", "to e2m", "to e3m2", "quantize/mxfp4 across", "matmul/bf16 by mxfp"];

#[test]
fn the_fp4_and_fp6_conversions_of_sm_120a_conform() {
    conform_model(Target::SM_120A, SUB_BYTE);
}

#[test]
fn the_fp4_and_fp6_conversions_of_gfx950_conform() {
    conform_model(Target::GFX950, SUB_BYTE);
}
