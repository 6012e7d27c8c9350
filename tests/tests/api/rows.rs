//! Views of quantized tensors, gathering, appending and rotating, and what each of them refuses.

use crate::devices;
use crate::examples::vocabulary::{dequantized, floats};
use lowbit::{Attention, Cache, DType, Device, Error, Hadamard, Operand, Packing, Quantize};
use lowbit::{Quantized, Result, ScatterRows, Scheme, Tensor};
use lowbit_checkpoint::{Checkpoint, Output, Writer};
use lowbit_conformance::Random;

fn normals(device: &Device, seed: u64, shape: &[usize]) -> Result<Tensor> {
    device.tensor(&Random::new(seed).normals(shape.iter().product()), shape)
}

fn bits(operand: Operand) -> Result<Vec<Vec<u8>>> {
    let parts = [Some(operand.codes()), operand.scales(), operand.global_scale()];
    parts.into_iter().flatten().map(Tensor::to_bytes).collect()
}

#[track_caller]
fn refused<T>(result: Result<T>, words: &str) -> Error {
    let Err(error) = result else { panic!("no error that says {words:?}") };
    assert!(error.to_string().contains(words), "{error}");
    error
}

/// Checks each operation on a view against the same view of the dequantized values.
fn check_view(view: &Quantized, values: &Tensor) -> Result<()> {
    let (device, scheme, expected) = (view.codes().device(), view.scheme(), floats(values)?);
    assert_eq!(view.dequantize(DType::F32)?.to_vec::<f32>()?, expected, "{scheme} on {device}");
    assert_eq!(dequantized(view)?, expected, "{scheme} from {device}");
    let packing = Packing::new(scheme, view.shape())?;
    let unpacked = packing.unpack(&packing.pack(view)?)?;
    assert_eq!(dequantized(&unpacked)?, expected, "packed {scheme} on {device}");
    // Ones make a product add whatever it wrongly takes for padding.
    let cols = view.codes().layout().cols();
    let ones = device.tensor(&vec![1.0f32; cols], [1, cols])?;
    for sums in [ones.matmul(view)?, ones.matmul(&unpacked)?] {
        for (sum, row) in floats(&sums)?.into_iter().zip(expected.chunks(cols)) {
            assert!((sum - row.iter().sum::<f32>()).abs() < 1e-3, "{scheme} on {device}");
        }
    }
    if scheme.element() == DType::E4M3 {
        assert_eq!(dequantized(&view.transcode(DType::E4M3Fnuz)?)?, expected, "{scheme}");
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("view.safetensors");
    let mut writer = Writer::create(Output::new(&path)).unwrap();
    writer.add_quantized("weight", view).unwrap();
    writer.finish().unwrap();
    let saved = Checkpoint::open(&path).unwrap();
    let loaded = saved.contents().unwrap().weight("weight").unwrap().load(&Device::host()).unwrap();
    assert_eq!(dequantized(&loaded)?, expected, "saved {scheme}");
    Ok(())
}

#[test]
fn every_operation_is_right_on_a_view() -> Result<()> {
    let [host, wgpu] = devices();
    let on_host = Scheme::PRESETS.map(|(_, scheme)| (&host, scheme));
    for (device, scheme) in
        on_host.into_iter().chain([(&wgpu, Scheme::FP8_ROW), (&wgpu, Scheme::NVFP4)])
    {
        let whole = normals(&host, 1, &[6, 136, 300])?.quantize(scheme)?;
        let (values, whole) = (whole.dequantize(DType::F32)?, whole.to_device(device)?);
        let cols = match scheme {
            Scheme::FP8_ROW | Scheme::FP8_TENSOR => [0..40, 3..43],
            Scheme::NVFP4 => [0..48, 16..64],
            _ => [0..128, 128..300],
        };
        // On a GPU each layout compiles kernels, so it takes a ragged range or else an unpadded one.
        let skipped = usize::from(scheme == Scheme::FP8_ROW);
        let (skip, take) = if device.client().is_some() { (skipped, 1) } else { (0, 2) };
        for cols in cols.into_iter().skip(skip).take(take) {
            let view = whole.reshape([2, 3, 136, 300])?.permute(&[1, 0, 2, 3])?;
            let values = values.reshape([2, 3, 136, 300])?.permute(&[1, 0, 2, 3])?;
            check_view(
                &view.slice(0, 1..3)?.slice(2, 128..136)?.slice(3, cols.clone())?,
                &values.slice(0, 1..3)?.slice(2, 128..136)?.slice(3, cols)?,
            )?;
        }
    }
    Ok(())
}

#[test]
fn a_view_that_would_break_a_block_is_refused() -> Result<()> {
    let x = normals(&Device::host(), 1, &[2, 3, 130, 64])?;
    let (mx, tiles) = (x.quantize(Scheme::MXFP4)?, x.quantize(Scheme::FP8_BLOCK)?);
    assert!(matches!(refused(mx.slice(3, 16..64), "cuts through blocks"), Error::Shape(_)));
    refused(mx.slice(3, 0..40), "32 long");
    refused(tiles.slice(2, 1..130), "128 long");
    refused(mx.slice(4, 0..1), "not a range");
    refused(mx.permute(&[0, 1, 3, 2]), "keeps its last axis");
    refused(mx.permute(&[0, 1]), "not an order");
    refused(tiles.permute(&[0, 2, 1, 3]), "keeps its last two axes");
    refused(mx.reshape([2, 3, 260, 32]), "keeps its last axis");
    refused(tiles.reshape([780, 64]), "keeps its last two axes");
    refused(mx.reshape([7, 64]), "cannot reshape");
    refused(mx.permute(&[0, 2, 1, 3])?.reshape([780, 64]), "without a copy");
    assert_eq!(mx.slice(2, 5..5)?.reshape([0, 64])?.scales().shape(), [0, 2]);
    Ok(())
}

#[test]
fn a_gather_takes_any_shape_of_indices_and_refuses_other_types() -> Result<()> {
    for device in devices() {
        let table = device.tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
        let one = device.tensor(&[1u32], [])?;
        assert_eq!(table.gather_rows(&one, DType::F32)?.to_vec::<f32>()?, [3.0, 4.0]);
        let none = device.zeros(DType::U32, [3, 0])?;
        assert_eq!(table.gather_rows(&none, DType::F32)?.shape(), [3, 0, 2]);
        let missing = device.zeros(DType::F32, [0, 2])?.gather_rows(&one, DType::F32)?;
        assert_eq!(floats(&missing)?.iter().filter(|value| value.is_nan()).count(), 2);
        refused(table.gather_rows(&table, DType::F32), "the indices must be u32");
        refused(table.gather_rows(&one, DType::E4M3), "f32, f16 or bf16");
        refused(table.reshape([4])?.gather_rows(&one, DType::F32), "[V, D]");
    }
    Ok(())
}

#[test]
fn appending_row_by_row_gives_the_bits_of_quantizing_at_once() -> Result<()> {
    let host = Device::host();
    let (shape, amax) = ([2, 5, 1100], host.tensor(&[6.0f32], [])?);
    let x = normals(&host, 1, &shape)?;
    for (_, scheme) in Scheme::PRESETS {
        let (plain, scales) =
            (Quantize::new(&x, scheme), host.tensor(&[6.0f32 / 448.0; 18], [2, 1, 9])?);
        let expected = match scheme {
            Scheme::FP8_BLOCK => plain.scales(&scales, None),
            Scheme::FP8_TENSOR | Scheme::NVFP4 => plain.amax(&amax),
            _ => plain,
        };
        let mut cache = Cache::new(match scheme.shares_scales_between_rows() {
            true => Quantized::zeros_with_amax(&host, scheme, [2, 7, 1100], 6.0)?,
            false => Quantized::zeros(&host, scheme, [2, 7, 1100])?,
        })?;
        (0..5).try_for_each(|row| cache.append(&x.slice(1, row..row + 1)?))?;
        assert_eq!([cache.len(), cache.capacity()], [5, 7]);
        assert!(bits((&cache.filled()).into())? == bits((&expected.run()?).into())?, "{scheme}");
    }
    Ok(())
}

#[test]
fn a_failed_append_changes_nothing() -> Result<()> {
    for device in devices() {
        let x = normals(&device, 1, &[3, 48])?;
        let mut cache = Cache::with_len(x.quantize(Scheme::NVFP4)?, 1)?;
        let before = bits(cache.storage())?;
        assert_eq!(cache.append(&x), Err(Error::Full { len: 1, added: 3, capacity: 3 }));
        for bad in [100.0, f32::NAN] {
            let rows = device.tensor(&[vec![1.0; 95], vec![bad]].concat(), [2, 48])?;
            assert!(matches!(refused(cache.append(&rows), "new row 1"), Error::OutOfReach(_)));
        }
        refused(cache.append(&x.slice(1, 0..32)?), "last axes differ");
        refused(cache.append(&x.reshape([3, 1, 48])?), "leading axes differ");
        let (view, row) = (cache.filled(), x.slice(0, 1..2)?);
        assert!(matches!(cache.append(&row), Err(Error::NotWritable(_))));
        drop(view);
        assert_eq!(cache.len(), 1);
        // A row that is written again gets the bits that it had.
        cache.append(&row)?;
        assert!(cache.len() == 2 && bits(cache.storage())? == before, "{device}");
    }
    Ok(())
}

#[test]
fn a_scale_that_spans_rows_must_be_given_and_is_checked_for_each_block() -> Result<()> {
    let host = Device::host();
    for scheme in [Scheme::NVFP4, Scheme::FP8_TENSOR, Scheme::FP8_BLOCK] {
        let error = refused(Quantized::zeros(&host, scheme, [4, 32]), "zeros_with_amax");
        assert!(matches!(error, Error::Scales(_)));
        refused(
            Quantized::zeros_with_amax(&host, scheme, [4, 32], f32::NAN),
            "finite and positive",
        );
        refused(Quantized::zeros_with_scales(scheme, [4, 32], &normals(&host, 1, &[2])?), "scale");
    }
    refused(Quantized::zeros_with_amax(&host, Scheme::MXFP4, [4, 32], 1.0), "no scale that spans");

    let scales = host.tensor(&[1.0f32, 0.125], [2, 1])?;
    let storage = Quantized::zeros_with_scales(Scheme::FP8_BLOCK, [130, 1], &scales)?;
    let (mut cache, row) = (Cache::with_len(storage, 127)?, host.tensor(&[-64.0f32], [1, 1])?);
    cache.append(&row)?;
    refused(cache.append(&row), "cannot reach");
    let mut cache = cache.saturating();
    cache.append(&row)?;
    assert_eq!(dequantized(&cache.filled().into_quantized()?)?[127..], [-64.0, -56.0]);
    Ok(())
}

#[test]
fn a_scatter_refuses_what_does_not_fit() -> Result<()> {
    let host = Device::host();
    let (rows, lengths) = (normals(&host, 1, &[2, 3, 1, 32])?, host.tensor(&[1u32, 1], [2])?);
    let scatter = ScatterRows::new(&rows, &lengths);
    let cache = |shape: &[usize]| lowbit::Spec::quantized(Scheme::MXFP4, shape);
    refused(scatter.prepare(cache(&[2, 4, 8, 32])?), "heads differ");
    refused(scatter.prepare(cache(&[3, 3, 8, 32])?), "batches differ");
    refused(scatter.prepare(cache(&[6, 8, 32])?), "[B, H, t, D]");
    refused(
        scatter.clone().counts(&rows).prepare(cache(&[2, 3, 8, 32])?),
        "the counts must be u32",
    );
    refused(scatter.clone().pages(&lengths).prepare(cache(&[2, 3, 8, 32])?), "[2, P]");
    let mut fp4 = host.zeros(DType::E2M1, [2, 3, 8, 32])?;
    refused(scatter.run(fp4.output()?), "ask to saturate");
    scatter.clone().saturate().run(fp4.output()?)?;
    let unscaled = lowbit::Spec::quantized(Scheme::NVFP4, [2, 3, 8, 32])?;
    refused(host.run(scatter.op(unscaled), &scatter.inputs()), "zeros_with_amax");
    Ok(())
}

#[test]
fn a_host_body_writes_only_whole_rows_that_exist() -> Result<()> {
    let mut rows = Quantized::zeros(&Device::host(), Scheme::MXFP4, [2, 32])?;
    let mut output = rows.output()?;
    let mut quantizer = output.quantizer(lowbit::Overflow::NonFinite)?;
    refused(quantizer.row(0, &[1.0; 16]), "not a row");
    refused(quantizer.row(2, &[1.0; 32]), "outside");
    quantizer.row(1, &[1.5; 32])?;
    assert_eq!(dequantized(&rows)?, [[0.0; 32], [1.5; 32]].concat());
    Ok(())
}

#[test]
fn attention_shows_each_row_that_a_scatter_had_no_place_for() -> Result<()> {
    let host = Device::host();
    let (q, mut cache) = (
        normals(&host, 1, &[5, 1, 2, 32])?,
        Quantized::zeros(&host, Scheme::MXFP8, [5, 1, 4, 32])?,
    );
    // One sound sequence. Then a length past the capacity, a missing page, and two counts that are too large.
    let (lengths, counts) =
        (host.tensor(&[2u32, 5, 2, 1, 4], [5])?, host.tensor(&[2u32, 2, 2, 2, 3], [5])?);
    let table = host.tensor(&[0u32, 1, 5, 3, 4], [5, 1])?;
    ScatterRows::new(&q, &lengths).counts(&counts).pages(&table).run(cache.output()?)?;
    let result = Attention::new(&q, &cache, &cache).lengths(&lengths).pages(&table).run()?;
    let shown: Vec<_> = floats(&result)?.chunks(64).map(|it| it[63].is_nan()).collect();
    assert_eq!(shown, [false, true, true, true, true]);
    Ok(())
}

#[test]
fn a_fused_rotation_gives_the_bits_of_rotating_first() -> Result<()> {
    let host = Device::host();
    // This is large enough to be shared out between threads.
    let (x, amax) = (normals(&host, 1, &[256, 1152])?, host.tensor(&[3.0f32], [])?);
    for ((_, scheme), size) in Scheme::PRESETS.into_iter().zip([16, 32, 64, 128].repeat(2)) {
        let rotation = Hadamard::new(size).signs(size as u64);
        let fused = Quantize::new(&x, scheme).hadamard(rotation).stochastic(3);
        let (rows, columns) = fused.clone().run_both_ways()?;
        for (actual, x) in [(rows, x.clone()), (columns, x.transpose()?)] {
            let rotated = x.hadamard(rotation, DType::F32)?;
            let expected = Quantize::new(&rotated, scheme).stochastic(3).run()?;
            assert!(bits((&actual).into())? == bits((&expected).into())?, "{scheme}");
        }
        if scheme == Scheme::NVFP4 {
            let rotated = x.hadamard(rotation, DType::F32)?;
            let expected = Quantize::new(&rotated, scheme).stochastic(3).amax(&amax).run()?;
            assert!(bits((&fused.amax(&amax).run()?).into())? == bits((&expected).into())?);
        }
    }
    Ok(())
}

#[test]
fn a_rotation_has_an_inverse_and_takes_only_whole_blocks() -> Result<()> {
    let (x, rotation) = (normals(&Device::host(), 1, &[3, 128])?, Hadamard::new(128).signs(1));
    let back = x.hadamard(rotation, DType::F32)?.hadamard(rotation.inverse(), DType::F32)?;
    assert!(floats(&back)?.iter().zip(floats(&x)?).all(|(back, x)| (back - x).abs() < 1e-5));
    let signs =
        |seed| (0..128).map(|col| Hadamard::new(128).signs(seed).negates(col)).collect::<Vec<_>>();
    assert!((44..84).contains(&signs(1).iter().filter(|&&negates| negates).count()));
    assert_ne!(signs(1), signs(2));

    let ragged = x.slice(1, 0..48)?;
    assert!(matches!(
        refused(ragged.hadamard(32, DType::F32), "whole Hadamard blocks"),
        Error::Shape(_)
    ));
    refused(Quantize::new(&ragged, Scheme::MXFP4).hadamard(32).run(), "whole Hadamard blocks");
    for size in [0, 8, 48, 256] {
        assert!(matches!(
            refused(x.hadamard(size, DType::F32), "16, 32, 64 or 128"),
            Error::Option(_)
        ));
    }
    refused(x.hadamard(32, DType::E4M3), "f32, f16 or bf16");
    Ok(())
}
