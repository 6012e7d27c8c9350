//! Full memory, dry runs, failed launches and busy thread pools.

use crate::{Layer, finding_on, on};
use cubecl_runtime::dry_run::DryRun;
use lowbit::{DType, Device, Error, Result, Tensor};
use lowbit_simulator::Settings;
use rayon::prelude::*;

fn small_memory() -> Settings {
    Settings { memory: Some(256), ..Settings::default() }
}

/// Takes memory until not even a small tensor fits.
fn fill(device: &Device) -> Vec<Tensor> {
    let mut held = Vec::new();
    for size in (12..=24).rev().map(|power| 1 << power) {
        let next = || device.zeros(DType::U8, [size]).ok().filter(|_| device.sync().is_ok());
        held.extend(std::iter::from_fn(next));
    }
    held
}

#[track_caller]
fn assert_full<T>(result: Result<T>) {
    let error = result.err();
    assert!(matches!(error, Some(Error::OutOfMemory { .. })), "{error:?}");
}

fn weights_outlive_a_failed_product(chip: &str, kernel: &str) {
    finding_on(chip, small_memory(), "", |device| {
        let layer = Layer::tall(device)?;
        assert_eq!((layer.is_right()?, layer.kernel()?), (true, kernel));
        let held = fill(device);
        // One has no room for its result, and the other has an input that was never written.
        let no_room = layer.x.matmul(&layer.w)?;
        let unwritten = layer.x.slice(0, 1..70)?.contiguous()?;
        assert_full(device.sync());
        assert_full(no_room.to_bytes());
        assert_full(unwritten.to_bytes());
        drop(held);
        assert_full(unwritten.matmul(&layer.w)?.to_bytes());
        assert!(layer.is_right()?);
        device.sync()
    });
}

#[test]
fn weights_outlive_a_product_that_runs_out_of_memory() {
    weights_outlive_a_failed_product("sm_80", "tensor");
}

#[test]
fn weights_outlive_it_on_the_copy_engines_path_too() {
    weights_outlive_a_failed_product("sm_90a", "specialised");
}

#[test]
fn weights_outlive_it_on_hip_too() {
    weights_outlive_a_failed_product("gfx1201", "tensor");
}

#[test]
fn a_check_that_runs_out_of_memory_is_tried_again() {
    is_tried_again("sm_90a", "specialised");
}

#[test]
fn it_is_tried_again_on_hip_too() {
    is_tried_again("gfx942", "tensor");
}

fn is_tried_again(chip: &str, kernel: &str) {
    finding_on(chip, small_memory(), "", |device| {
        let (layer, held) = (Layer::tall(device)?, fill(device));
        assert_full(layer.is_right());
        drop(held);
        assert_eq!((layer.is_right()?, layer.kernel()?), (true, kernel));
        assert_eq!(device.fallbacks(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_check_really_runs_in_a_dry_run_and_waits_for_a_capture_to_end() {
    on("sm_90a", |device| {
        let (layer, client) = (Layer::tall(device)?, device.client().unwrap());
        client.graph_prepare().unwrap();
        client.start_capture().unwrap();
        assert!(matches!(layer.x.matmul(&layer.w), Err(Error::Unsupported { .. })));
        drop(client.stop_capture());

        let dry_run = DryRun::new();
        layer.x.matmul(&layer.w)?;
        drop(dry_run);
        assert_eq!((layer.is_right()?, layer.kernel()?), (true, "specialised"));
        assert_eq!(device.fallbacks(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_sync_reports_a_kernel_that_the_driver_refused() {
    let settings = Settings {
        plant: vec![("cvt.rn.satfinite".into(), "refused".into())],
        ..Settings::default()
    };
    finding_on("sm_89", settings, "does not know", |device| {
        let unchecked = device.with_tuning(lowbit::Tuning { unproven: true, ..Default::default() });
        let x = unchecked.tensor(&[1.0f32; 4], [4])?;
        let _codes = x.cast(DType::E4M3)?;
        // Another thread's sync does not take the error away from this one's.
        assert!(std::thread::scope(|scope| scope.spawn(|| device.sync()).join().unwrap()).is_err());
        assert!(matches!(device.sync(), Err(Error::Device { .. })));
        // With its self-check, the same cast gives way to software, and nothing is left to report.
        let codes = x.to_device(device)?.cast(DType::E4M3)?;
        assert_eq!((device.sync(), codes.to_bytes()?), (Ok(()), vec![0x38; 4]));
        Ok(())
    });
}

#[test]
fn first_uses_from_a_thread_pool_do_not_deadlock() {
    on("sm_89", |device| {
        let (x, (done, finished)) = (device.tensor(&[1.0f32; 4], [4])?, std::sync::mpsc::channel());
        let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build().unwrap();
        pool.spawn(move || {
            let cast = |task: usize| x.cast([DType::E4M3, DType::E5M2][task % 2])?.to_bytes();
            done.send((0..256).into_par_iter().map(cast).collect::<Result<Vec<_>>>()).unwrap();
        });
        let codes =
            finished.recv_timeout(std::time::Duration::from_secs(600)).expect("a deadlock")?;
        assert!(codes.chunks(2).all(|pair| pair == [[0x38; 4], [0x3C; 4]]));
        Ok(())
    });
}
