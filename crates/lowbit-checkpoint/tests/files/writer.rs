//! A program's own tensors, saved one after another.

use crate::*;
use lowbit::{Quantized, Scheme};
use lowbit_checkpoint::Writer;
use lowbit_conformance::Random;

#[test]
fn every_scheme_comes_back_bit_for_bit_and_in_order() -> Result<()> {
    let (scratch, host) = (Scratch::new(), Device::host());
    let (path, mut tensors) = (scratch.path("out"), Vec::new());
    for shape in [vec![131, 167], vec![2, 4, 48], vec![5]] {
        let values = host.tensor(&Random::new(1).normals(shape.iter().product()), &shape[..])?;
        for (_, scheme) in Scheme::PRESETS {
            tensors.push(values.quantize(scheme)?);
        }
    }
    // These scales are no powers of two, and not in the scheme's own type.
    let scales = host.tensor(&[0.3f32], [1])?.cast(DType::BF16)?;
    tensors.push(Quantized::from_parts(Scheme::MXFP4, tensors[22].codes(), &scales, None)?);
    let names: Vec<_> = (0..tensors.len()).rev().map(|i| format!("{i}.weight")).collect();

    let mut writer = Writer::create(Output::new(&path))?;
    writer.add("z", &host.tensor(&[1.5f32, 2.5], [2])?)?;
    names.iter().zip(&tensors).try_for_each(|(name, it)| writer.add_quantized(name, it))?;
    assert!(!path.exists());
    assert_eq!(writer.finish()?, path.metadata().unwrap().len());

    let saved = Checkpoint::open(&path)?;
    let order = saved.entries().map(|entry| entry.name).filter(|name| name.ends_with("weight"));
    assert!(order.eq(&names) && stored(&path, "z").1 == singles(&[1.5, 2.5]));
    for (name, tensor) in names.iter().zip(&tensors) {
        let read = saved.contents()?.weight(name)?.load(&host)?;
        assert_eq!((read.scheme(), read.shape()), (tensor.scheme(), tensor.shape()));
        assert_eq!(read.codes().to_bytes()?, tensor.codes().to_bytes()?);
        assert_eq!(
            read.dequantize(DType::F32)?.to_bytes()?,
            tensor.dequantize(DType::F32)?.to_bytes()?
        );
    }
    Ok(())
}

#[test]
fn a_refused_tensor_spoils_nothing_and_a_dropped_writer_leaves_nothing() -> Result<()> {
    let (scratch, host) = (Scratch::new(), Device::host());
    let (path, ones) = (scratch.path("out"), host.tensor(&[1.0f32; 6], [2, 1, 3])?);
    let mut writer = Writer::create(Output::new(&path))?;
    writer.add("a_scale", &ones)?;
    assert_refused(
        writer.add_quantized("a", &ones.quantize(Scheme::FP8_ROW)?),
        &["a_scale", "already"],
    );
    assert_refused(writer.add_quantized("a", &ones.quantize(Scheme::MXFP4)?), &["[2, 1, 3]"]);
    assert_refused(writer.add("__metadata__", &ones), &["reserves"]);
    writer.add_quantized("b", &ones.quantize(Scheme::MXFP8)?)?;
    writer.finish()?;
    assert_eq!(values(&path, "b")?, [1.0; 6]);
    assert_refused(Writer::create(Output::new(&path)), &["exists"]);

    Writer::create(Output::new(&scratch.path("dropped")))?.add("a", &ones)?;
    assert_eq!(std::fs::read_dir(scratch.path("")).unwrap().count(), 1);
    Ok(())
}
