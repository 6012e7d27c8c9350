//! Checks that several kinds of device must pass.

use lowbit::cubecl::{bytes::Bytes, future::block_on};
use lowbit::{Block, DType, Device, Global, Matmul, Result, Scale, Scheme};
use lowbit_conformance::Verdict;

/// Runs the conformance cases whose name contains one of `parts`.
///
/// # Panics
/// If a part matches no case, or any case fails. Every failure is listed.
pub fn conform(device: &Device, parts: &[&str]) -> Vec<Verdict> {
    let mut cases = lowbit_conformance::cases();
    cases.retain(|case| parts.iter().any(|part| case.name.contains(part)));
    for part in parts {
        assert!(
            cases.iter().any(|case| case.name.contains(part)),
            "no case has {part:?} in its name"
        );
    }
    let verdicts: Vec<_> = cases.iter().map(|case| block_on(case.judge(device))).collect();
    let failure = |it: &Verdict| Some(format!("{}: {}", it.name, it.failure.as_ref()?));
    let failures: Vec<_> = verdicts.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "on {device}:\n{}", failures.join("\n"));
    verdicts
}

/// Captures a quantization and a grouped product of so many rows, and replays them on new inputs.
/// CubeCL refuses reads, uploads and fresh allocations while it records.
pub fn replay_a_graph(device: &Device, rows: usize) -> Result<()> {
    let client = device.client().expect("a device that runs kernels");
    let x = device.tensor(&vec![1.0f32; rows * 32], [rows, 32])?;
    let sizes = device.tensor(&[rows as u32, 0], [2])?;
    let scheme =
        Scheme::new(DType::E2M1, Block::Tile { rows: 1, cols: 16 }, Scale::E4M3(Global::Divides))?;
    let w = device.tensor(&[[1.5f32; 32], [3.0; 32]].concat(), [2, 1, 32])?.quantize(scheme)?;
    let step = || {
        let rounded = x.quantize(Scheme::MXFP8)?.dequantize(DType::BF16)?;
        Matmul::new(&rounded, &w).groups(&sizes).run()
    };

    client.graph_prepare().unwrap();
    drop(step()?);
    client.start_capture().unwrap();
    let y = step()?;
    let graph = client.stop_capture().unwrap();
    client.write(&x.handle().unwrap(), Bytes::from_elems(vec![2.0f32; rows * 32]));
    client.write(&sizes.handle().unwrap(), Bytes::from_elems(vec![1, rows as u32 - 1]));
    // SAFETY: every buffer that the graph touches is still alive.
    unsafe { graph.replay() }.unwrap();
    let rounded: Vec<_> = y.to_vec::<f32>()?.iter().map(|value| value.round()).collect();
    assert_eq!(rounded, [vec![96.0], vec![192.0; rows - 1]].concat());
    Ok(())
}
