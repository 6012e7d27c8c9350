//! `lowbit emit`.

use crate::Result;
use crate::output::print;
use lowbit::{
    Attention, DType, Device, Matmul, Operand, Quantized, ScaleRule, Scheme, Spec, Target, Tensor,
    Tuning,
};
use lowbit_conformance::compare::{Activations, fp8_partner, in_native_fp8};
use std::str::FromStr;

/// Attention's heads, as in Llama-3 8B.
const HEADS: usize = 32;
const KV_HEADS: usize = 8;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kernel {
    Cast,
    Quantize,
    Dequantize,
    Matmul,
    Attention,
}

#[derive(clap::Args)]
pub struct Options {
    kernel: Kernel,
    /// wgsl, wgsl-cpu, sm_75, sm_80, sm_89, sm_90a, sm_120a, gfx1100, gfx942, gfx950 or gfx1201
    #[arg(long)]
    target: Target,
    /// The scheme of the quantized tensor, the weights or the cache
    #[arg(long, default_value = "fp8-row")]
    scheme: Scheme,
    /// For matmul, a scheme or a type [default: FP8 like the weights, or bf16 against MX and NVFP4]
    #[arg(long)]
    activations: Option<Activations>,
    /// The format cast to, or the scheme's element [default: the scheme's, in the target's own kind of FP8]
    #[arg(long, value_name = "FORMAT")]
    element: Option<DType>,
    /// floor, ceil, rceil or even
    #[arg(long)]
    scale_rule: Option<ScaleRule>,
    /// The type that is cast or quantized, or that is written by dequantize, matmul and attention [default: f32 for cast, else bf16]
    #[arg(long)]
    dtype: Option<DType>,
    /// The product's shape. Attention takes M queries, N cached tokens and heads of size K, and the other kernels an N×K tensor [default: 4096x4096x4096, or 1x4096x128 for attention]
    #[arg(long, value_name = "MxNxK")]
    shape: Option<Shape>,
    /// Makes no difference here: with no device there are no self-checks to skip
    #[arg(long)]
    unproven: bool,
    /// Where the operation runs several kernels, which one, from 1 [default: the main one]
    #[arg(long)]
    part: Option<std::num::NonZeroUsize>,
}

#[derive(Clone, Copy)]
struct Shape([usize; 3]);

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let sizes: Option<Vec<usize>> = text
            .split(['x', 'X', '×'])
            .map(|size| size.parse().ok().filter(|&size| size > 0))
            .collect();
        sizes
            .and_then(|sizes| sizes.try_into().ok())
            .map(Self)
            .ok_or("expected three positive sizes, as in 64x4096x4096")
    }
}

pub fn run(options: &Options) -> Result {
    let device = Device::offline(options.target)
        .with_tuning(Tuning { unproven: options.unproven, ..Tuning::default() });
    let Shape([m, n, k]) = options.shape.unwrap_or(Shape(match options.kernel {
        Kernel::Attention => [1, 4096, 128],
        _ => [4096; 3],
    }));
    let default = in_native_fp8(options.scheme, Some(options.target));
    let element = options.element.unwrap_or(default.element());
    let scheme = || {
        options
            .scale_rule
            .map_or(Ok(default), |rule| default.with_rule(rule))?
            .with_element(element)
    };
    let dtype = options.dtype.unwrap_or(if matches!(options.kernel, Kernel::Cast) {
        DType::F32
    } else {
        DType::BF16
    });
    let quantized = |rows: usize, scheme: Scheme| -> Result<Quantized> {
        let quantized = device.zeros(DType::BF16, [rows, k])?.quantize(scheme)?;
        device.take_sources();
        Ok(quantized)
    };

    match options.kernel {
        Kernel::Cast if dtype == element => {
            return Err(format!(
                "a cast from {dtype} to {element} runs no kernel; choose another --dtype"
            )
            .into());
        }
        Kernel::Cast => drop(device.zeros(dtype, [n, k])?.cast(element)?),
        Kernel::Quantize => drop(device.zeros(dtype, [n, k])?.quantize(scheme()?)?),
        Kernel::Dequantize => drop(quantized(n, scheme()?)?.dequantize(dtype)?),
        Kernel::Attention => {
            let cache = device.allocate(&Spec::quantized(scheme()?, [1, KV_HEADS, n, k])?)?;
            let queries = device.zeros(dtype, [1, HEADS, m, k])?;
            Attention::new(&queries, &cache, &cache).causal().run()?;
        }
        Kernel::Matmul => {
            let weights = quantized(n, scheme()?)?;
            let default = fp8_partner(weights.scheme())
                .map_or(Activations::Plain(DType::BF16), Activations::In);
            let multiply = |x: Operand| -> lowbit::Result<Tensor> {
                Matmul::new(x, &weights).output(dtype).run()
            };
            match options.activations.unwrap_or(default) {
                Activations::Plain(dtype) => multiply((&device.zeros(dtype, [m, k])?).into())?,
                // Activations follow the weights into FNUZ, as a model for that chip would.
                Activations::In(scheme) if weights.scheme().element_format().is_fnuz() => {
                    multiply((&quantized(m, in_native_fp8(scheme, Some(options.target)))?).into())?
                }
                Activations::In(scheme) => multiply((&quantized(m, scheme)?).into())?,
            };
        }
    }
    let sources = device.take_sources();
    let chosen = match options.part {
        Some(part) => sources.get(part.get() - 1),
        // The others prepare for it, or add up after it.
        None => sources.iter().rfind(|source| {
            !["sum_slices", "merge_splits"].iter().any(|it| source.name.starts_with(it))
        }),
    };
    let chosen = chosen
        .ok_or_else(|| format!("--part is past the {} kernels that this runs", sources.len()))?;
    if sources.len() > 1 {
        let names: Vec<_> = sources.iter().map(|source| source.name.as_str()).collect();
        print(format!(
            "// This is {}. The operation runs {}; --part chooses one.",
            chosen.name,
            names.join(", ")
        ))?;
    }
    print(&chosen.text)
}
