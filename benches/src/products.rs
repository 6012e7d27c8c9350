//! Products of real layers' shapes on a GPU, beside PyTorch's, and sweeps of the planner's choices.

use crate::Result;
use crate::measure::*;
use clap::ValueEnum;
use lowbit::{DType, Device, Matmul, Operand, Quantized, Scheme, Tensor, Tuning};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// N and K: DeepSeek-V3's layers, Llama-3 8B's and 70B's, a square, and two odd ones.
const LAYERS: [[usize; 2]; 15] = [
    [2112, 7168],
    [24576, 1536],
    [32768, 512],
    [7168, 16384],
    [4096, 7168],
    [7168, 2048],
    [6144, 4096],
    [28672, 4096],
    [4096, 14336],
    [10240, 8192],
    [57344, 8192],
    [8192, 28672],
    [8192, 8192],
    [5008, 2880],
    [11024, 9232],
];
/// Weights are rotated through at least this many bytes, so that none is still in L2.
const ROTATED_BYTES: usize = 128 << 20;
const GROUPS: usize = 8;

/// A kind of product. `products.py` knows the same names.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Work {
    Fp8Tensor,
    Fp8Row,
    Fp8RowFast,
    Fp8Block,
    QuantizeThenFp8,
    WeightsFp8,
    WeightsMxfp6,
    WeightsMxfp4,
    WeightsNvfp4,
    Grouped,
}

impl Work {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// The schemes of the activations, unless they are bf16, and of the weights.
    fn schemes(self) -> (Option<Scheme>, Scheme) {
        match self {
            Self::Fp8Tensor => (Some(Scheme::FP8_TENSOR), Scheme::FP8_TENSOR),
            Self::Fp8Row | Self::Fp8RowFast | Self::QuantizeThenFp8 | Self::Grouped => {
                (Some(Scheme::FP8_ROW), Scheme::FP8_ROW)
            }
            Self::Fp8Block => (Some(Scheme::FP8_GROUP), Scheme::FP8_BLOCK),
            Self::WeightsFp8 => (None, Scheme::FP8_ROW),
            Self::WeightsMxfp6 => (None, Scheme::MXFP6),
            Self::WeightsMxfp4 => (None, Scheme::MXFP4),
            Self::WeightsNvfp4 => (None, Scheme::NVFP4),
        }
    }

    /// The peer's name, and the ratio to it that an H100 should reach at this shape, if any.
    fn target(self, [m, n, k]: [usize; 3]) -> Option<(String, f64)> {
        let (large, streams) = (m >= 2048, m <= 16 && n * k >= 8192 * 8192);
        match self {
            Self::Fp8Tensor | Self::Fp8Row | Self::Fp8RowFast if large => Some((self.name(), 1.0)),
            Self::Fp8Block if large => Some((self.name(), 1.1)),
            Self::QuantizeThenFp8 if large => {
                Some(("bf16".into(), if [m, n, k] == [8192; 3] { 1.5 } else { 1.15 }))
            }
            Self::Grouped if large => Some((DENSE.into(), 0.85)),
            Self::WeightsMxfp4 | Self::WeightsNvfp4 if large => Some(("bf16".into(), 0.9)),
            Self::WeightsMxfp4 | Self::WeightsNvfp4 if streams => Some(("bf16".into(), 3.0)),
            Self::WeightsMxfp6 if streams => Some(("bf16".into(), 2.2)),
            Self::WeightsFp8 if streams => Some(("bf16".into(), 1.8)),
            _ => None,
        }
    }
}

/// The peer of a grouped product: lowbit's own dense one.
const DENSE: &str = "lowbit, dense";

#[derive(clap::Args)]
pub struct Options {
    /// cuda, hip or wgpu, with an optional index
    #[arg(long, default_value = "cuda")]
    device: String,
    /// The kinds of product [default: all]
    #[arg(long, num_args = 1..)]
    work: Vec<Work>,
    /// M, N and K [default: layers of real models, at each M that has a target]
    #[arg(long, num_args = 3, value_names = ["M", "N", "K"])]
    shape: Option<Vec<usize>>,
    /// Take the fastest kernels without their self-checks
    #[arg(long)]
    unproven: bool,
    /// A cube's tile, in place of the planner's
    #[arg(long, num_args = 2, value_names = ["ROWS", "COLS"])]
    tile: Option<Vec<usize>>,
    /// The stages in shared memory, in place of the planner's
    #[arg(long)]
    stages: Option<usize>,
    /// The slices of K, in place of the planner's
    #[arg(long)]
    slices: Option<usize>,
    /// A Python whose torch has CUDA [default: time lowbit alone]
    #[arg(long)]
    python: Option<PathBuf>,
}

/// One product's operands on the device, with copies of the weights to rotate through.
struct Operands {
    work: Work,
    x: Tensor,
    quantized: Option<Quantized>,
    weights: Vec<Quantized>,
    sizes: Tensor,
}

impl Operands {
    fn new(device: &Device, work: Work, [m, n, k]: [usize; 3]) -> Result<Self> {
        // Rows repeat with a long, odd period, which is quick to make and no easier to multiply.
        let pool = Device::host()
            .tensor(&weights(1021 * k, 1), [1021, k])?
            .cast(DType::BF16)?
            .to_device(device)?;
        let matrix = |rows: usize| {
            pool.broadcast(&[rows.div_ceil(1021), 1021, k])?
                .reshape([rows.next_multiple_of(1021), k])?
                .slice(0, 0..rows)
        };
        let (x, (x_scheme, scheme)) = (matrix(m)?, work.schemes());
        let w = if work == Work::Grouped {
            matrix(GROUPS * n)?.reshape([GROUPS, n, k])?
        } else {
            matrix(n)?
        };
        let first = w.quantize(scheme)?;
        let copies = (ROTATED_BYTES / first.size_bytes()).min(64);
        let weights = (0..copies)
            .map(|_| w.quantize(scheme))
            .chain([Ok(first)])
            .collect::<lowbit::Result<_>>()?;
        // Uneven groups, the first of them empty.
        let end =
            |group: usize| (m * group * group.saturating_sub(1) / (GROUPS * (GROUPS - 1))) as u32;
        let sizes = device.tensor(
            &(0..GROUPS).map(|group| end(group + 1) - end(group)).collect::<Vec<_>>(),
            [GROUPS],
        )?;
        Ok(Self {
            work,
            quantized: x_scheme.map(|scheme| x.quantize(scheme)).transpose()?,
            x,
            weights,
            sizes,
        })
    }

    fn with_matmul<T>(
        &self,
        turn: usize,
        action: impl FnOnce(Matmul) -> lowbit::Result<T>,
    ) -> Result<T> {
        let fresh = (self.work == Work::QuantizeThenFp8)
            .then(|| self.x.quantize(Scheme::FP8_ROW))
            .transpose()?;
        let x = fresh.as_ref().or(self.quantized.as_ref()).map_or((&self.x).into(), Operand::from);
        let matmul = Matmul::new(x, &self.weights[turn % self.weights.len()]).output(DType::BF16);
        Ok(action(match self.work {
            Work::Fp8RowFast => matmul.fast_accumulation(),
            Work::Grouped => matmul.groups(&self.sizes),
            _ => matmul,
        })?)
    }

    /// Checks the last rows against the host's product, and then times warm calls.
    fn time(&self) -> Result<f64> {
        let (host, m, w) = (Device::host(), self.x.shape()[0], &self.weights[0]);
        let last = |tensor: &Tensor| tensor.slice(0, m.saturating_sub(2)..m)?.to_device(&host);
        let x =
            self.quantized.as_ref().map_or(Ok(self.x.clone()), |x| x.dequantize(DType::BF16))?;
        let expected = last(&x)?.matmul(&w.to_device(&host)?)?;
        let expected = if self.work == Work::Grouped {
            expected.slice(0, GROUPS - 1..GROUPS)?
        } else {
            expected
        };
        let actual = last(&self.with_matmul(0, |matmul| matmul.run())?)?;
        check(relative_error(&floats(&actual)?, &floats(&expected)?) < 0.02, &self.work.name())?;
        let mut turns = 0..;
        time(
            || self.with_matmul(turns.next().unwrap_or(0), |matmul| matmul.run()),
            || Ok(self.x.device().sync()?),
        )
    }
}

pub fn run(options: &Options) -> Result {
    let Options { unproven, stages, slices, .. } = *options;
    let tile = options.tile.as_ref().map(|tile| (tile[0], tile[1]));
    let device =
        Device::parse(&options.device)?.with_tuning(Tuning { unproven, tile, stages, slices });
    let works = if options.work.is_empty() { Work::value_variants() } else { &options.work };
    let layers =
        LAYERS.into_iter().flat_map(|[n, k]| [1, 16, 4096].map(|m| [m, n, k])).chain([[8192; 3]]);
    let shapes: Vec<_> = options
        .shape
        .as_ref()
        .map_or_else(|| layers.collect(), |shape| vec![[shape[0], shape[1], shape[2]]]);

    header(&format!("{device} ({}), into bf16", device.info().model));
    let mut ratios = BTreeMap::<String, Vec<f64>>::new();
    for shape in shapes {
        // A grouped product's weights are several layers', and must be indexable.
        let fits = |work: Work| work != Work::Grouped || GROUPS * shape[1] * shape[2] <= 1 << 30;
        let works: Vec<_> = works
            .iter()
            .filter(|work| options.shape.is_some() || work.target(shape).is_some() && fits(**work))
            .collect();
        let mut peers = options
            .python
            .as_ref()
            .filter(|_| !works.is_empty())
            .map(|python| run_python(python, include_str!("../products.py"), &shape))
            .transpose()?
            .unwrap_or_default();
        for &work in works {
            if work == Work::Grouped {
                peers.insert(DENSE.into(), Operands::new(&device, Work::Fp8Row, shape)?.time()?);
            }
            let operands = Operands::new(&device, work, shape)?;
            let (seconds, path) =
                (operands.time()?, operands.with_matmul(0, |matmul| matmul.path())?);
            let (peer, target) = work
                .target(shape)
                .and_then(|(name, target)| Some(((name.clone(), *peers.get(&name)?), target)))
                .unzip();
            let teraflops = 2e-12 * shape.iter().product::<usize>() as f64 / seconds;
            row(
                &format!("{} {shape:?}, {teraflops:.3} TFLOPS ({path})", work.name()),
                seconds,
                peer.as_ref(),
                target,
            );
            if let Some(((name, theirs), target)) = peer.zip(target) {
                ratios
                    .entry(format!("{} against {name}, target {target}×", work.name()))
                    .or_default()
                    .push(theirs / seconds);
            }
        }
    }
    for (name, ratios) in ratios {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        println!(
            "\n{name}: geometric mean {mean:.2}×, worst {:.2}×",
            ratios.iter().copied().fold(f64::INFINITY, f64::min)
        );
    }
    Ok(())
}

/// The time that the calling thread spends on a warm product, without waiting for the device.
pub fn call_cost(device: &Device) -> Result {
    let x = device.tensor(&weights(16 * 256, 1), [16, 256])?.quantize(Scheme::FP8_ROW)?;
    let batch = || -> Result<f64> {
        let start = std::time::Instant::now();
        (0..16).try_for_each(|_| x.matmul(&x).map(drop))?;
        let seconds = start.elapsed().as_secs_f64() / 16.0;
        device.sync()?;
        Ok(seconds)
    };
    let mut times = (0..201).map(|_| batch()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("\nA warm product takes its caller {:.1} µs (target: under 10).", 1e6 * times[100]);
    Ok(())
}
