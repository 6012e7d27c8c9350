//! Experts that are stacked in tensors with three axes.

use crate::loaders::Model;
use crate::writing::quantize;
use crate::*;
use lowbit::Scheme;
use lowbit_checkpoint::{Existing, Layout, Loader, QuantizeOptions, Reason};

const GATE_UP: &str = "model.layers.0.mlp.experts.gate_up_proj";
const DOWN: &str = "model.layers.0.mlp.experts.down_proj";

/// Two experts. Their gate and up projections are square together, so no shape shows a slip.
fn model(model_type: &str, transposed: bool, inner: usize) -> Model {
    let down = if transposed { [2, inner, 2 * inner] } else { [2, 2 * inner, inner] };
    let attention = "model.layers.0.self_attn.o_proj.weight";
    let bias = "model.layers.0.mlp.experts.down_proj_bias";
    Model::new(
        model_type,
        &[
            (GATE_UP, &[2, 2 * inner, 2 * inner]),
            (DOWN, &down),
            (attention, &[64, 64]),
            (bias, &[2, 2 * inner]),
        ],
    )
}

/// A stack after quantizing each matrix along the layer's input, in the order that it came in.
fn rounded(stack: &[f32], shape: [usize; 3], transposed: bool, scheme: Scheme) -> Result<Vec<f32>> {
    let turn = |tensor: lowbit::Tensor| if transposed { tensor.transpose() } else { Ok(tensor) };
    let quantized = turn(Device::host().tensor(stack, shape)?)?.quantize(scheme)?;
    Ok(turn(quantized.dequantize(DType::F32)?)?.to_vec()?)
}

fn dequantized(model: &Model, folder: &Path, name: &str) -> Result<(Vec<usize>, Vec<f32>)> {
    let (path, host) = (model.scratch.path("plain"), Device::host());
    let output = Output { existing: Existing::Replace, ..Output::new(&path) };
    lowbit_checkpoint::dequantize(&Checkpoint::open(folder)?, output, &host, DType::F32)?;
    let tensor = Checkpoint::open(&path)?.entry(name)?.load(&host)?;
    Ok((tensor.shape().to_vec(), tensor.to_vec()?))
}

#[test]
fn gpt_oss_goes_to_its_own_layout_and_back() -> Result<()> {
    // Each matrix has several pieces.
    let model = model("gpt_oss", true, 576);
    let report = model.quantize(Scheme::MXFP4)?;
    assert_eq!(
        (report.layout, model.config()["quant_method"].as_str()),
        (Layout::GptOss, Some("mxfp4"))
    );
    assert!(
        report
            .unquantized
            .iter()
            .any(|it| it.name.contains("o_proj") && it.reason == Reason::Layout)
    );
    let header = stored(&model.out().join("model.safetensors"), &format!("{DOWN}_blocks")).0;
    assert_eq!(header[format!("{DOWN}_blocks")]["shape"], json!([2, 1152, 18, 16]));
    assert_eq!(header[format!("{DOWN}_scales")]["shape"], json!([2, 1152, 18]));

    let with_attention = QuantizeOptions { include: vec!["o_proj".into()], ..Scheme::MXFP4.into() };
    let own = model.scratch.path("own");
    assert_eq!(quantize(&model.scratch.path("in"), &own, with_attention)?.layers.len(), 3);
    let for_lowbit = QuantizeOptions { loaders: vec![Loader::Lowbit], ..Scheme::MXFP4.into() };
    assert_eq!(quantize(&model.out(), &own, for_lowbit)?.layers[0].error, 0.0);
    assert_eq!(quantize(&own, &model.out(), Scheme::MXFP4)?.layout, Layout::GptOss);
    for (name, shape) in [(GATE_UP, [2, 1152, 1152]), (DOWN, [2, 576, 1152])] {
        let expected = (shape.to_vec(), rounded(model.original(name), shape, true, Scheme::MXFP4)?);
        for folder in [model.out(), own.clone()] {
            assert!(dequantized(&model, &folder, name)? == expected, "{name}");
        }
    }
    Ok(())
}

#[test]
fn lowbits_layout_holds_a_stack_either_way_round_in_every_scheme() -> Result<()> {
    for (transposed, version) in [(false, 1), (true, 2)] {
        let model = model("novel", transposed, 80);
        for (_, scheme) in Scheme::PRESETS {
            model.quantize(scheme)?;
            assert_eq!(model.config()["version"], version);
            let expected = rounded(model.original(GATE_UP), [2, 160, 160], transposed, scheme)?;
            assert!(dequantized(&model, &model.out(), GATE_UP)?.1 == expected, "{scheme}");
        }
    }
    Ok(())
}

#[test]
fn loaders_get_a_matrix_for_each_expert() -> Result<()> {
    for (model_type, transposed) in [("qwen3_moe", false), ("llama4_text", true)] {
        let model = model(model_type, transposed, 64);
        let own = model.scratch.path("own");
        let for_lowbit = QuantizeOptions { loaders: vec![Loader::Lowbit], ..Scheme::MXFP4.into() };
        quantize(&model.scratch.path("in"), &own, for_lowbit)?;
        let expected = rounded(model.original(GATE_UP), [2, 128, 128], transposed, Scheme::MXFP4)?;
        // The up projection of expert 1 is the second half of its outputs.
        let place =
            |row: usize, col: usize| if transposed { col * 128 + row } else { row * 128 + col };
        let up: Vec<_> =
            (64 * 128..128 * 128).map(|i| expected[128 * 128 + place(i / 128, i % 128)]).collect();
        for input in [model.scratch.path("in"), own] {
            let report = quantize(&input, &model.out(), Scheme::MXFP4)?;
            assert_eq!((report.layout, report.layers.len()), (Layout::CompressedTensors, 7));
            let output = Checkpoint::open(model.out())?;
            let name = "model.layers.0.mlp.experts.1.up_proj.weight";
            let weight = output.contents()?.weight(name)?.load(&Device::host())?;
            assert!(weight.dequantize(DType::F32)?.to_vec::<f32>()? == up);
        }
        if transposed {
            assert!(dequantized(&model, &model.out(), GATE_UP)?.1 == expected);
        }
    }
    Ok(())
}
