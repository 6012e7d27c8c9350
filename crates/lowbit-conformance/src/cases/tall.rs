//! Exact products with more than 64 rows, which is where a chip's fastest kernels take over.

use crate::Suite;
use crate::check::*;
use crate::products::Held::{self, In, Plain};
use crate::products::{Side, expect_exact};
use crate::random::Random;
use lowbit::{DType, Device, Scheme, Tuning};

/// More than any chip has. An MI300X has 304.
const TILES: usize = 310;

pub(crate) fn add(suite: &mut Suite) {
    let schemes = Scheme::PRESETS.map(|(_, scheme)| In(scheme));
    let activations = schemes.into_iter().chain([DType::BF16, DType::F16].map(Plain));
    for (x, w) in activations.flat_map(|x| schemes.map(|w| (x, w))) {
        suite.add(format!("tall/{x} by {w}"), async move |device| {
            exact(device, (&[70, 400], x), (&[134, 400], w)).await
        });
    }
    // One pair for each way that operands reach a matrix instruction.
    for (x, w) in [
        (In(Scheme::FP8_ROW), In(Scheme::FP8_ROW)),
        (In(Scheme::FP8_GROUP), In(Scheme::FP8_BLOCK)),
        (Plain(DType::BF16), In(Scheme::NVFP4)),
    ] {
        // K is not cut into slices, so one tile goes more than twice round a ring of eight stages.
        suite.add(format!("tall/a long K of {x} by {w}"), async move |device| {
            let whole = device.with_tuning(Tuning { slices: Some(1), ..device.tuning() });
            exact(&whole, (&[70, 2320], x), (&[10, 2320], w)).await
        });
        // Each matrix of weights is a tile, so a persistent kernel's cubes each take several.
        suite.add(
            format!("tall/more tiles than multiprocessors of {x} by {w}"),
            async move |device| exact(device, (&[66, 144], x), (&[TILES, 4, 144], w)).await,
        );
    }
    // Tiles are taken in groups of eight rows of them, and the last group here is short.
    suite.add("tall/ten rows of tiles", async |device| {
        exact(device, (&[1200, 32], In(Scheme::FP8_ROW)), (&[270, 32], In(Scheme::FP8_ROW))).await
    });
}

async fn exact(device: &Device, x: (&[usize], Held), w: (&[usize], Held)) -> Outcome {
    let mut random = Random::new(18);
    let [x, w] = [x, w].map(|(shape, held)| Side::exact(device, &mut random, shape, held));
    expect_exact(&x?, &w?).await
}
