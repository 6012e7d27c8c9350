//! Kernels beside Burn's, and beside a copy.

use crate::Result;
use crate::burn_peer::Burn;
use crate::measure::*;
use burn::tensor::quantization::QuantValue;
use lowbit::{
    DType, Device, DeviceKind, Hadamard, Matmul, Quantize, Quantized, ScatterRows, Scheme, Tensor,
};
use std::cell::RefCell;

#[derive(clap::Args)]
pub struct Options {
    /// cuda or wgpu, with an optional index
    #[arg(long, default_value = "wgpu")]
    device: String,
    /// N and K of the weights [default: 8192 on a GPU, 2048 on a software adapter]
    #[arg(long, num_args = 2, value_names = ["N", "K"])]
    weights: Option<Vec<usize>>,
    /// The values of M [default: 1 and 64, and N on a GPU]
    #[arg(long, num_args = 1..)]
    rows: Option<Vec<usize>>,
    /// Time lowbit alone
    #[arg(long)]
    no_peers: bool,
}

struct Bench {
    device: Device,
    /// The weights as f32, on the host and on the device.
    reference: Tensor,
    weights: Tensor,
    burn: Option<Burn>,
}

pub fn run(options: &Options) -> Result {
    let device = Device::parse(&options.device)?;
    let hardware = device.info().kind == DeviceKind::Gpu;
    let shape = options
        .weights
        .as_ref()
        .map_or([if hardware { 8192 } else { 2048 }; 2], |sizes| [sizes[0], sizes[1]]);
    let values = weights(shape[0] * shape[1], 1);
    let burn = (!options.no_peers).then(|| Burn::new(&device, &values, shape)).transpose()?;
    let bench = Bench {
        reference: Device::host().tensor(&values, shape)?,
        weights: device.tensor(&values, shape)?,
        device,
        burn,
    };

    header(&format!("{} ({}), weights {shape:?}", bench.device, bench.device.info().model));
    bench.conversions()?;
    let default = [1, 64].into_iter().chain(hardware.then_some(shape[0])).collect();
    options.rows.as_ref().unwrap_or(&default).iter().try_for_each(|&m| bench.products(m))?;
    header("bf16 in and out, beside a copy of as many bytes");
    bench.bandwidth(hardware)?;
    crate::products::call_cost(&bench.device)
}

impl Bench {
    fn time<T>(&self, call: impl Fn() -> lowbit::Result<T>) -> Result<f64> {
        time(|| Ok(call()?), || Ok(self.device.sync()?))
    }

    fn is_wgsl(&self) -> bool {
        self.device.info().target.is_some_and(|target| !target.is_native())
    }

    /// Quantizes `input`, and checks the result against the host's.
    fn quantized(&self, input: &Tensor, scheme: Scheme) -> Result<Quantized> {
        let (actual, expected) = (input.quantize(scheme)?, self.reference.quantize(scheme)?);
        let bytes = |quantized: &Quantized| quantized.dequantize(input.dtype())?.to_bytes();
        check(bytes(&actual)? == bytes(&expected)?, &format!("{scheme}"))?;
        Ok(actual)
    }

    fn conversions(&self) -> Result {
        let families = [
            (QuantValue::E4M3, [Scheme::FP8_TENSOR, Scheme::FP8_ROW]),
            (QuantValue::E2M1, [Scheme::MXFP4, Scheme::NVFP4]),
        ];
        for (value, schemes) in families {
            let peers = self
                .burn
                .as_ref()
                .map(|burn| burn.conversions(value, value == QuantValue::E2M1))
                .unwrap_or_default();
            let (quantize, dequantize) = (fastest(peers.0), fastest(peers.1));
            for scheme in schemes {
                let quantized = self.quantized(&self.weights, scheme)?;
                let target = |ratio| self.is_wgsl().then_some(ratio);
                row(
                    &format!("quantize f32 to {scheme}"),
                    self.time(|| self.weights.quantize(scheme))?,
                    quantize.as_ref(),
                    target(3.0),
                );
                let target = target(2.0).filter(|_| value == QuantValue::E4M3);
                row(
                    &format!("dequantize {scheme} to f32"),
                    self.time(|| quantized.dequantize(DType::F32))?,
                    dequantize.as_ref(),
                    target,
                );
            }
        }
        Ok(())
    }

    fn products(&self, m: usize) -> Result {
        let (host, k) = (Device::host(), self.weights.shape()[1]);
        let values = weights(m * k, 2);
        let x = self.device.tensor(&values, [m, k])?;
        let expected = floats(&host.tensor(&values, [m, k])?.matmul(&self.reference)?)?;
        let (plain, quantized) =
            self.burn.as_ref().map(|burn| burn.products(&values, &expected)).unwrap_or_default();
        // On WGSL the peer is Burn's fastest product. On CUDA it is Burn's quantized one.
        let (peer, target) = if self.is_wgsl() {
            (fastest(plain.into_iter().chain(quantized)), 2.0)
        } else {
            (fastest(quantized), 1.0)
        };

        let (x_bf16, x_fp8) = (x.cast(DType::BF16)?, x.quantize(Scheme::FP8_ROW)?);
        for scheme in [Scheme::FP8_ROW, Scheme::MXFP4, Scheme::NVFP4] {
            let w = self.weights.quantize(scheme)?;
            let mut products = vec![
                ("f32", Matmul::new(&x, &w), x.clone()),
                ("bf16", Matmul::new(&x_bf16, &w), x.clone()),
            ];
            if scheme == Scheme::FP8_ROW && !self.is_wgsl() {
                products.push(("fp8-row", Matmul::new(&x_fp8, &w), x_fp8.dequantize(DType::F32)?));
            }
            for (name, matmul, held) in products {
                let work = format!("M = {m}, {name} by {scheme}");
                let expected = floats(&held.to_device(&host)?.matmul(&w.to_device(&host)?)?)?;
                check(relative_error(&floats(&matmul.run()?)?, &expected) < 1e-3, &work)?;
                row(&work, self.time(|| matmul.run())?, peer.as_ref(), Some(target));
            }
        }
        Ok(())
    }

    fn bandwidth(&self, hardware: bool) -> Result {
        // A view that starts past the first row is dense, and must be copied to stand alone.
        let tail = self.weights.slice(0, 1..self.weights.shape()[0])?;
        check(
            tail.to_bytes()? == self.reference.slice(0, 1..self.weights.shape()[0])?.to_bytes()?,
            "the copy",
        )?;
        let per_byte = self.time(|| tail.contiguous())? / (2 * tail.size_bytes()) as f64;
        let input = self.weights.cast(DType::BF16)?;
        let report = |work: String, seconds: f64, narrow: usize, target: Option<f64>| {
            let copy = (
                format!("copy at {:.0} GB/s", 1e-9 / per_byte),
                per_byte * (input.size_bytes() + narrow) as f64,
            );
            row(&work, seconds, Some(&copy), target.filter(|_| hardware && !self.is_wgsl()));
        };

        let codes = input.cast(DType::E4M3)?;
        check(
            codes.cast(DType::BF16)?.to_bytes()?
                == self.reference.cast(DType::E4M3)?.cast(DType::BF16)?.to_bytes()?,
            "the casts",
        )?;
        report(
            "cast to e4m3".into(),
            self.time(|| input.cast(DType::E4M3))?,
            codes.size_bytes(),
            Some(0.85),
        );
        report(
            "cast from e4m3".into(),
            self.time(|| codes.cast(DType::BF16))?,
            codes.size_bytes(),
            Some(0.85),
        );
        for (name, scheme) in Scheme::PRESETS {
            let quantized = self.quantized(&input, scheme)?;
            let one_pass = scheme != Scheme::FP8_TENSOR && scheme.global().is_none();
            report(
                format!("quantize {name}"),
                self.time(|| input.quantize(scheme))?,
                quantized.size_bytes(),
                one_pass.then_some(0.9),
            );
            report(
                format!("dequantize {name}"),
                self.time(|| quantized.dequantize(DType::BF16))?,
                quantized.size_bytes(),
                Some(0.9),
            );
        }
        for (scheme, size) in [(Scheme::FP8_ROW, 128), (Scheme::MXFP4, 32), (Scheme::NVFP4, 16)] {
            let rotation = Hadamard::new(size).signs(1);
            let fused = |input| Quantize::new(input, scheme).hadamard(rotation).run();
            let (work, rotated) = (format!("quantize {scheme}, Hadamard {size}"), fused(&input)?);
            check(same(&rotated, &fused(&self.reference)?)?, &work)?;
            report(work, self.time(|| fused(&input))?, rotated.size_bytes(), None);

            let (table, bytes) = (input.quantize(scheme)?, rotated.size_bytes());
            report(format!("gather every row of {scheme}"), self.gather(&table)?, bytes, None);
            if !scheme.shares_scales_between_rows() {
                report(
                    format!("append every row to {scheme}"),
                    self.append(&input, &table)?,
                    bytes,
                    None,
                );
            }
        }
        Ok(())
    }

    /// The seconds to gather a table's rows, last first.
    fn gather(&self, table: &Quantized) -> Result<f64> {
        let rows = table.shape()[0];
        let indices = self.device.tensor(&(0..rows as u32).rev().collect::<Vec<_>>(), [rows])?;
        let gather = || table.gather_rows(&indices, DType::BF16);
        let last = table.slice(0, rows - 1..rows)?.dequantize(DType::BF16)?;
        check(gather()?.slice(0, 0..1)?.to_bytes()? == last.to_bytes()?, "the gather")?;
        self.time(gather)
    }

    /// The seconds for a prepared scatter to write all the rows of `input`, which quantize to `expected`.
    fn append(&self, input: &Tensor, expected: &Quantized) -> Result<f64> {
        let shape = [&[1, 1], input.shape()].concat();
        let (rows, lengths) =
            (input.reshape(&shape[..])?, self.device.tensor(&[shape[2] as u32], [1])?);
        let (cache, scatter) = (
            Quantized::zeros(&self.device, expected.scheme(), shape)?,
            ScatterRows::new(&rows, &lengths),
        );
        let state = RefCell::new((scatter.prepare(cache.spec())?, cache));
        let seconds = self.time(|| {
            let (prepared, cache) = &mut *state.borrow_mut();
            prepared.run(&scatter.inputs(), &mut [cache.output()?])
        })?;
        check(same(&state.borrow().1, expected)?, "the append")?;
        Ok(seconds)
    }
}

fn same(first: &Quantized, second: &Quantized) -> Result<bool> {
    Ok(first.dequantize(DType::F32)?.to_bytes()? == second.dequantize(DType::F32)?.to_bytes()?)
}
