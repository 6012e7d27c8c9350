//! Attention over quantized caches, beside Burn's, PyTorch's and a copy.

use crate::measure::*;
use crate::{Result, burn_peer};
use burn::tensor::activation::softmax;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType as BurnType, Tensor as BurnTensor, TensorData, module};
use lowbit::{Attention, DType, Device, DeviceKind, Operand, Scheme, Tensor};
use lowbit_conformance::Random;
use lowbit_conformance::reference::{Term, Token, attend};
use std::path::PathBuf;

/// On a GPU, a batch has at least this many cached values, so that even in FP4 they do not fit in L2.
const CACHED_VALUES: usize = 256 << 20;
/// The relative error of a result that is right, in bf16.
const TOLERANCE: f64 = 0.02;

#[derive(clap::Args)]
pub struct Options {
    /// cuda, hip, wgpu or host, with an optional index
    #[arg(long, default_value = "wgpu")]
    device: String,
    /// The cached tokens when decoding
    #[arg(long, default_value_t = 4096)]
    tokens: usize,
    /// The tokens of the prompt
    #[arg(long, default_value_t = 512)]
    prompt: usize,
    /// The sequences when decoding [default: enough to overflow L2 on a GPU, else 1]
    #[arg(long)]
    batch: Option<usize>,
    /// Leave Burn out
    #[arg(long)]
    no_peers: bool,
    /// A Python whose torch has CUDA [default: leave PyTorch out]
    #[arg(long)]
    python: Option<PathBuf>,
}

#[derive(Clone, Copy)]
struct Shape {
    batch: usize,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    tokens: usize,
    head_size: usize,
}

/// One sequence's values. Every sequence of a batch has its own copy of them.
struct Work {
    shape: Shape,
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
}

pub fn run(options: &Options) -> Result {
    if [options.tokens, options.prompt, options.batch.unwrap_or(1)].contains(&0) {
        return Err("--tokens, --prompt and --batch must be at least 1".into());
    }
    let device = Device::parse(&options.device)?;
    let hardware = device.info().kind == DeviceKind::Gpu;
    let burn_device = (!options.no_peers).then(|| burn_peer::open(&device)).transpose()?;
    let decode = |heads: usize, kv_heads: usize, head_size: usize| {
        let tokens = options.tokens;
        let enough = CACHED_VALUES.div_ceil(2 * kv_heads * tokens * head_size);
        let batch = options.batch.unwrap_or(if hardware { enough } else { 1 });
        Shape { batch, heads, kv_heads, queries: 1, tokens, head_size }
    };
    let (llama, smollm) = (decode(32, 8, 128), decode(9, 3, 64));
    let prompt =
        |shape| Shape { batch: 1, queries: options.prompt, tokens: options.prompt, ..shape };
    let copy_rate = copy_rate(&device, if hardware { 256 << 20 } else { 16 << 20 })?;

    let model = &device.info().model;
    header(&format!(
        "Attention on {device} ({model}), where a copy moves {:.1} GB/s",
        1e-9 * copy_rate
    ));
    for (name, shape) in [
        ("decode, Llama-3 8B", llama),
        ("decode, SmolLM2", smollm),
        ("decode, no grouping", decode(8, 8, 128)),
        ("prompt, Llama-3 8B", prompt(llama)),
        ("prompt, SmolLM2", prompt(smollm)),
    ] {
        let work = Work::new(shape);
        let burn = burn_device.as_ref().and_then(|burn| fastest(work.burn(burn)));
        let Shape { batch, heads, kv_heads, queries, tokens, head_size } = shape;
        let sizes = [batch, heads, kv_heads, queries, tokens, head_size];
        let script = |python| run_python(python, include_str!("../attention.py"), &sizes);
        let pytorch = options.python.as_deref().map(script).transpose()?.and_then(fastest);
        for scheme in [Some(Scheme::FP8_ROW), Some(Scheme::MXFP4), None] {
            let Measured { seconds, cache_bytes, path } = work.lowbit(&device, scheme)?;
            let cache = scheme.map_or("bf16".into(), |scheme| scheme.to_string());
            let (rate, decoding) = (cache_bytes as f64 / seconds, queries == 1);
            let speed = if decoding {
                format!("{:.1} GB/s, {:.0}% of a copy's", 1e-9 * rate, 100.0 * rate / copy_rate)
            } else {
                // The mask hides half of the two products.
                let operations = 2 * heads * queries * tokens * head_size;
                format!("{:.0} GFLOPS", 1e-9 * operations as f64 / seconds)
            };
            let title = format!("{name}, {batch} × {tokens}, {cache}: {speed} ({path})");
            let on_wgsl = device.info().target.is_some_and(|target| !target.is_native());
            row(&title, seconds, burn.as_ref(), (decoding && on_wgsl).then_some(2.0));
            if let Some(through) = &burn_device {
                let seconds = work.lowbit_on_burn(through, query_type(&device), scheme)?;
                let title = format!("{name}, {batch} × {tokens}, {cache}, through Burn");
                row(&title, seconds, burn.as_ref(), (decoding && on_wgsl).then_some(2.0));
            }
            if pytorch.is_some() {
                let target = (decoding && scheme == Some(Scheme::FP8_ROW)).then_some(1.7);
                row(&title, seconds, pytorch.as_ref(), target);
            }
        }
    }
    Ok(())
}

/// The bytes that a copy of `size` bytes reads and writes in a second.
fn copy_rate(device: &Device, size: usize) -> Result<f64> {
    // A view that starts past the first row is dense, and must be copied to stand alone.
    let tail = device.zeros(DType::F32, [size / 4096 + 1, 1024])?.slice(0, 1..size / 4096 + 1)?;
    Ok(2.0 * size as f64 / time(|| Ok(tail.contiguous()?), || Ok(device.sync()?))?)
}

fn query_type(device: &Device) -> DType {
    let native = device.info().target.is_some_and(|target| target.is_native());
    if native { DType::BF16 } else { DType::F32 }
}

struct Measured {
    seconds: f64,
    cache_bytes: usize,
    path: String,
}

impl Work {
    fn new(shape: Shape) -> Self {
        let values = |rows: usize, seed| {
            let normals = Random::new(seed).normals(rows * shape.head_size).into_iter();
            normals.map(|value| lowbit::bf16::from_f32(value).to_f32()).collect()
        };
        let cached = shape.kv_heads * shape.tokens;
        let q = values(shape.heads * shape.queries, 1);
        Self { shape, q, k: values(cached, 2), v: values(cached, 3) }
    }

    /// Whether a sample of the last sequence's results is close to f64's, with these keys and values.
    fn is_right(&self, result: &[f32], k: &[f32], v: &[f32]) -> bool {
        let Shape { heads, kv_heads, queries, tokens, head_size, .. } = self.shape;
        let terms = |values: &[f32]| -> Vec<_> {
            values.iter().map(|&value| Term { value: value.into(), magnitude: 0.0 }).collect()
        };
        let (q, k, v) = (terms(&self.q), terms(k), terms(v));
        let (result, scale) = (&result[result.len() - q.len()..], (head_size as f64).powf(-0.5));
        (0..heads * queries).step_by(if queries == 1 { 1 } else { 61 }).all(|row| {
            let span = |row: usize| row * head_size..(row + 1) * head_size;
            let first = row / queries / (heads / kv_heads) * tokens;
            let seen = first..=first + tokens - queries + row % queries;
            let seen: Vec<_> =
                seen.map(|i| Token { key: &k[span(i)], value: &v[span(i)] }).collect();
            let expected = attend(&q[span(row)], &seen, scale, 0.0);
            let expected: Vec<_> = expected.iter().map(|output| output.value as f32).collect();
            relative_error(&result[span(row)], &expected) < TOLERANCE
        })
    }

    /// Checks a result that was computed from a cache in `scheme`, or else in bf16.
    fn check_cached(&self, result: &[f32], scheme: Option<Scheme>) -> Result {
        let Shape { kv_heads, tokens, head_size, .. } = self.shape;
        let held = |values: &[f32]| {
            let plain = Device::host().tensor(values, [kv_heads, tokens, head_size])?;
            let Some(scheme) = scheme else { return floats(&plain) };
            floats(&plain.quantize(scheme)?.dequantize(DType::F32)?)
        };
        check(self.is_right(result, &held(&self.k)?, &held(&self.v)?), "attention")
    }

    /// Checks and times lowbit, with a cache in `scheme` or else in bf16.
    fn lowbit(&self, device: &Device, scheme: Option<Scheme>) -> Result<Measured> {
        let Shape { batch, heads, kv_heads, queries, tokens, head_size } = self.shape;
        let upload = |values: &[f32], heads, rows, dtype| -> lowbit::Result<Tensor> {
            let one = device.tensor(values, [heads, rows, head_size])?.cast(dtype)?;
            one.broadcast(&[batch, heads, rows, head_size])?.contiguous()
        };
        let q = upload(&self.q, heads, queries, query_type(device))?;
        let k = upload(&self.k, kv_heads, tokens, DType::BF16)?;
        let v = upload(&self.v, kv_heads, tokens, DType::BF16)?;
        let measure = |k: Operand, v: Operand, cache_bytes| -> Result<Measured> {
            let attention = Attention::new(&q, k, v).causal();
            self.check_cached(&floats(&attention.run()?)?, scheme)?;
            let seconds = time(|| Ok(attention.run()?), || Ok(device.sync()?))?;
            Ok(Measured { seconds, cache_bytes, path: attention.path()?.to_string() })
        };
        let Some(scheme) = scheme else {
            return measure((&k).into(), (&v).into(), k.size_bytes() + v.size_bytes());
        };
        let (k, v) = (k.quantize(scheme)?, v.quantize(scheme)?);
        measure((&k).into(), (&v).into(), k.size_bytes() + v.size_bytes())
    }

    /// The same work as [`Work::lowbit`], on Burn's tensors.
    fn lowbit_on_burn(
        &self,
        device: &burn::tensor::Device,
        query_type: DType,
        scheme: Option<Scheme>,
    ) -> Result<f64> {
        let Shape { batch, heads, kv_heads, queries, tokens, head_size } = self.shape;
        // Burn has no bf16 kernels on WGSL, so values are converted and repeated on the host.
        let upload = |values: &[f32], heads, rows, dtype: BurnType| {
            let one = TensorData::new(values.to_vec(), [values.len()]).convert_dtype(dtype);
            let (bytes, shape) = (one.as_bytes().repeat(batch), [batch, heads, rows, head_size]);
            BurnTensor::<4>::from_data(
                TensorData::from_bytes_vec(bytes, shape, dtype),
                (device, dtype),
            )
        };
        let query_type = if query_type == DType::BF16 { BurnType::BF16 } else { BurnType::F32 };
        let q = upload(&self.q, heads, queries, query_type);
        let [k, v] = [&self.k, &self.v].map(|it| upload(it, kv_heads, tokens, BurnType::BF16));
        let measure = |attention: lowbit_burn::Attention| {
            let result = attention.run()?.reshape([batch * heads * queries, head_size]);
            self.check_cached(&burn_peer::floats_of(result)?, scheme)?;
            time(|| Ok(attention.run()?), || Ok(device.sync()?))
        };
        let Some(scheme) = scheme else {
            return measure(lowbit_burn::attention(&q, &k, &v).causal());
        };
        let (k, v) = (lowbit_burn::quantize(k, scheme)?, lowbit_burn::quantize(v, scheme)?);
        measure(lowbit_burn::attention(&q, &k, &v).causal())
    }

    /// The times of each form of Burn's attention that works, in each type.
    fn burn(&self, device: &burn::tensor::Device) -> Vec<Timing> {
        let Shape { batch, heads, kv_heads, queries, tokens, head_size } = self.shape;
        let (group, causal) = (heads / kv_heads, queries > 1);
        let mut timings = Vec::new();
        let dtypes = [BurnType::F32, BurnType::F16, BurnType::BF16];
        for dtype in dtypes.into_iter().filter(|&dtype| device.supports_dtype(dtype)) {
            let upload = |values: &[f32], heads: usize, cols: usize| {
                let shape = [1, heads, values.len() / heads / cols, cols];
                BurnTensor::<4>::from_data(TensorData::new(values.to_vec(), shape), device)
                    .cast(dtype)
            };
            // A kernel that fails spoils its inputs too, so each form gets its own. With `copies` of
            // 1, a group's queries are the rows of one head, and K and V are read once for them all.
            let inputs = |copies: usize| {
                let repeated = |values: &[f32]| -> Vec<_> {
                    values.chunks(tokens * head_size).flat_map(|head| head.repeat(copies)).collect()
                };
                [self.q.clone(), repeated(&self.k), repeated(&self.v)].map(|values| {
                    upload(&values, kv_heads * copies, head_size).repeat_dim(0, batch)
                })
            };
            let mut add = |form: &str, call: &dyn Fn() -> BurnTensor<4>| {
                let is_right = |result: BurnTensor<4>| {
                    let rows = result.reshape([batch * heads * queries, head_size]);
                    Ok(self.is_right(&burn_peer::floats_of(rows)?, &self.k, &self.v))
                };
                let name = format!("Burn {dtype:?}, {form}");
                timings.extend(burn_peer::checked_timing(device, &name, call, is_right));
            };

            // Burn's causal mask knows no groups, so a prompt's K and V are repeated, outside the timing.
            let [q, k, v] = inputs(if causal { group } else { 1 });
            let options = AttentionModuleOptions { is_causal: causal, ..Default::default() };
            add("attention", &|| {
                module::attention(q.clone(), k.clone(), v.clone(), None, None, options)
            });

            let [q, k, v] = inputs(1);
            let hidden = |i: usize| i % tokens > i / tokens % queries;
            let mask = causal.then(|| {
                let bias = |i| if hidden(i) { -1e4 } else { 0.0 };
                upload(&(0..group * queries * tokens).map(bias).collect::<Vec<_>>(), 1, tokens)
            });
            add("matmul and softmax", &|| {
                let scores = q.clone().matmul(k.clone().transpose()) / (head_size as f32).sqrt();
                let scores = mask.iter().fold(scores, |scores, mask| scores + mask.clone());
                softmax(scores, 3).matmul(v.clone())
            });
        }
        timings
    }
}
