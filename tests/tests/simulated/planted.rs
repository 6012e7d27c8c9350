//! Faults planted in the PTX of real kernels. The simulator or the self-check must catch each.

use crate::{Layer, finding_on};
use lowbit::{DType, Device, Error, Result, Scheme, Tuning};
use lowbit_simulator::Settings;

fn planted(old: &str, new: &str) -> Settings {
    Settings { plant: vec![(old.into(), new.into())], ..Settings::default() }
}

fn no_release() -> Settings {
    planted("mbarrier.arrive.shared::cta.b64", "// ")
}

fn unchecked(device: &Device) -> Device {
    device.with_tuning(Tuning { unproven: true, ..Tuning::default() })
}

/// The layer must end the context, with an error.
fn fails(layer: &Layer) -> Result<()> {
    assert!(matches!(layer.is_right(), Err(Error::Device { .. })));
    assert!(matches!(layer.x.device().sync(), Err(Error::Device { .. })));
    Ok(())
}

/// The layer must be right, on this kernel, because one other has failed its check for this reason.
fn gives_way(layer: &Layer, kernel: &str, why: &str) -> Result<()> {
    assert_eq!((layer.is_right()?, layer.kernel()?), (true, kernel));
    let fallbacks = layer.x.device().fallbacks();
    assert!(matches!(&fallbacks[..], [only] if only.contains(why)), "{fallbacks:?}");
    layer.x.device().sync()
}

#[test]
fn a_missing_release_times_out_in_the_self_check_and_the_context_survives() {
    finding_on("sm_90a", no_release(), "deadlock", |device| {
        gives_way(&Layer::tall(device)?, "tensor", "waited too long")
    });
}

#[test]
fn a_missing_release_traps_in_a_later_launch() {
    finding_on("sm_90a", no_release(), "trap", |device| fails(&Layer::tall(&unchecked(device))?));
}

#[test]
fn a_missing_fence_is_a_race() {
    let settings = planted("fence.proxy.async.shared::cta;", "");
    finding_on("sm_90a", settings, "no proxy fence", |device| fails(&Layer::tall(device)?));
}

#[test]
fn a_wrong_count_in_the_wait_for_a_wgmma_is_a_race() {
    let settings = planted("wait_group.sync.aligned 0", "wait_group.sync.aligned 1");
    finding_on("sm_90a", settings, "before the wait for the wgmma", |device| {
        fails(&Layer::tall(device)?)
    });
}

#[test]
fn a_wrong_count_in_the_wait_for_copies_is_a_race() {
    let settings = planted("cp.async.wait_group 1", "cp.async.wait_group 2");
    finding_on("sm_80", settings, "still in flight", |device| fails(&Layer::tall(device)?));
}

/// The top word of a descriptor, for a swizzle of 128 bytes and for one of 64.
#[test]
fn a_wrong_swizzle_fails_the_self_check() {
    let [right, wrong] =
        [0x4000_0040u64, 0x8000_0040].map(|word| ((word << 32) as i64).to_string());
    finding_on("sm_90a", planted(&right, &wrong), "", |device| {
        assert!(!Layer::tall(&unchecked(device))?.is_right()?);
        gives_way(&Layer::tall(device)?, "tensor", "wrong answers")
    });
}

#[test]
fn a_wrong_instruction_fails_the_check_of_one_row_by_nvfp4() {
    finding_on("sm_89", planted("f32.bf16.bf16.f32", "f32.f16.f16.f32"), "", |device| {
        gives_way(&Layer::new(device, 1, DType::BF16, Scheme::NVFP4)?, "streamed", "tensor 8x")
    });
}

#[test]
fn a_wrong_conversion_gives_way_to_software() {
    finding_on("gfx1201", planted("amd.narrow.fp8", "amd.narrow.bf8"), "", |device| {
        let x = device.tensor(&[448.0f32, 1.0], [2])?;
        assert_eq!(x.cast(DType::E4M3)?.to_bytes()?, [0x7E, 0x38]);
        assert_eq!(x.quantize(Scheme::FP8_TENSOR)?.codes().to_bytes()?, [0x7E, 0x38]);
        assert_eq!(device.fallbacks().len(), 2);
        assert!(!device.launcher()?.target(&[lowbit::Format::E4M3]).converts(lowbit::Format::E4M3));
        Ok(())
    });
}

#[test]
fn the_host_multiplies_when_no_kernel_can() {
    finding_on("sm_75", planted("fma.rn.f32", "fma.rn.sat.f32"), "", |device| {
        let layer = Layer::new(device, 1, DType::BF16, Scheme::MXFP4)?;
        assert_eq!((layer.is_right()?, layer.kernel()?), (true, "host"));
        let failed = device.fallbacks();
        let count = |text: &str| failed.iter().filter(|it| it.contains(text)).count();
        assert_eq!(
            [failed.len(), count("streamed"), count("without planes")],
            [2, 2, 1],
            "{failed:?}"
        );
        device.sync()
    });
}

#[test]
fn a_wrong_shuffle_gives_way_to_shared_memory() {
    finding_on("sm_75", planted("shfl.sync.bfly", "shfl.sync.idx"), "", |device| {
        gives_way(&Layer::new(device, 1, DType::BF16, Scheme::MXFP4)?, "streamed", "wrong answers")
    });
}

/// The f16 instruction reads bf16 operands as other numbers.
#[test]
fn attention_and_tiles_give_way_when_the_matrix_instruction_is_wrong() {
    let settings = planted("f32.bf16.bf16.f32", "f32.f16.f16.f32");
    finding_on("sm_89", settings, "", |device| {
        let values: Vec<f32> = (0..40 * 32).map(|i| (i / 32 % 4) as f32).collect();
        let (q, v) =
            (device.zeros(DType::F32, [1, 1, 1, 32])?, device.tensor(&values, [1, 1, 40, 32])?);
        let attention = lowbit::Attention::new(&q, &v, &v);
        assert_eq!(attention.run()?.to_vec::<f32>()?, [1.5; 32]);
        assert_eq!(attention.path()?.kernel, "streamed");
        assert_eq!(device.launcher()?.tiling(16, &[])?.instruction(), None);
        assert_eq!(device.fallbacks().len(), 2);
        Ok(())
    });
}
