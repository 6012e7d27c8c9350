//! Burn's quantization and products, with fusion and autotune on.

use crate::Result;
use crate::measure::{Timing, relative_error, time};
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, Device, DeviceKind, Tensor, TensorData};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Further from the unquantized values than this, a result is wrong even for FP4.
const TOLERANCE: f64 = 0.25;

pub struct Burn {
    pub device: Device,
    shape: [usize; 2],
    values: Vec<f32>,
}

/// Burn's schemes of an element: per tensor, and with f32 or E8M0 scales for each 32.
fn schemes(value: QuantValue) -> [(String, QuantScheme); 3] {
    let scheme = QuantScheme::default().with_value(value);
    [
        (format!("Burn {value:?} per tensor"), scheme),
        (format!("Burn {value:?}, f32 per 32"), scheme.per_block([32], ScaleDtype::F32)),
        (format!("Burn {value:?}, E8M0 per 32"), scheme.per_block([32], ScaleDtype::UE8M0)),
    ]
}

/// Opens the device that lowbit has.
pub fn open(beside: &lowbit::Device) -> Result<Device> {
    let device = match beside.info().name.split_once(':') {
        None => return Ok(Device::flex()),
        #[cfg(feature = "cuda")]
        Some(("cuda", index)) => Device::cuda(index.parse::<usize>()?),
        _ if beside.info().kind == lowbit::DeviceKind::Software => Device::wgpu(DeviceKind::Cpu),
        _ => Device::wgpu(DeviceKind::DefaultDevice),
    };
    let name = device.identity().map(|identity| identity.name);
    if name.as_ref() != Some(&beside.info().model) {
        return Err(format!("Burn opened {name:?}, and not {}", beside.info().model).into());
    }
    Ok(device)
}

pub fn upload(values: &[f32], shape: [usize; 2], device: &Device) -> Tensor<2> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), device)
}

pub fn floats_of(tensor: Tensor<2>) -> Result<Vec<f32>> {
    Ok(tensor.try_into_data()?.try_to_vec_as().map_err(|error| format!("{error:?}"))?)
}

/// Times `call` if its result is right, and else says why not. A kernel that does not compile is only
/// reported when its output is read.
pub fn checked_timing<T>(
    device: &Device,
    name: &str,
    call: impl Fn() -> T,
    is_right: impl Fn(T) -> Result<bool>,
) -> Option<Timing> {
    let attempt = || -> Result<f64> {
        crate::measure::check(is_right(call())?, name)?;
        time(|| Ok(call()), || Ok(device.sync()?))
    };
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(attempt));
    std::panic::set_hook(hook);
    let why = match outcome {
        Ok(Ok(seconds)) => return Some((name.to_owned(), seconds)),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.downcast_ref::<String>().cloned().unwrap_or_default(),
    };
    eprintln!(
        "{name} does not run here: {:.100}",
        why.split_whitespace().collect::<Vec<_>>().join(" ")
    );
    None
}

impl Burn {
    pub fn new(beside: &lowbit::Device, values: &[f32], shape: [usize; 2]) -> Result<Self> {
        Ok(Self { device: open(beside)?, shape, values: values.to_vec() })
    }

    /// A kernel that fails spoils its inputs too, so each peer gets its own.
    fn upload(&self, values: &[f32]) -> Tensor<2> {
        upload(values, [values.len() / self.shape[1], self.shape[1]], &self.device)
    }

    /// Times `call` if `read` of its result is close to `expected`.
    fn timing(
        &self,
        name: &str,
        call: impl Fn() -> Tensor<2>,
        read: impl Fn(Tensor<2>) -> Tensor<2>,
        expected: &[f32],
    ) -> Option<Timing> {
        let is_right = |result| Ok(relative_error(&floats_of(read(result))?, expected) < TOLERANCE);
        checked_timing(&self.device, name, call, is_right)
    }

    /// The times to quantize in each scheme of an element that works, and to dequantize.
    pub fn conversions(&self, value: QuantValue, blocks_only: bool) -> (Vec<Timing>, Vec<Timing>) {
        let schemes = schemes(value).into_iter().skip(blocks_only.into());
        let each = schemes.filter_map(|(name, scheme)| {
            let weights = self.upload(&self.values);
            let quantize = self.timing(
                &name,
                || weights.clone().quantize_dynamic(&scheme),
                Tensor::dequantize,
                &self.values,
            )?;
            let quantized = weights.quantize_dynamic(&scheme);
            Some((
                quantize,
                self.timing(
                    &name,
                    || quantized.clone().dequantize(),
                    |values| values,
                    &self.values,
                )?,
            ))
        });
        each.unzip()
    }

    /// The times of the plain products that work, and of the quantized ones.
    pub fn products(&self, x: &[f32], expected: &[f32]) -> (Vec<Timing>, Vec<Timing>) {
        let (x, weights) = (|| self.upload(x), || self.upload(&self.values));
        let product = |name: &str, x: Tensor<2>, w: Tensor<2>| {
            self.timing(name, || x.clone().matmul(w.clone().transpose()), |y| y, expected)
        };
        let floats = [DType::F32, DType::F16, DType::BF16]
            .into_iter()
            .filter(|&dtype| self.device.supports_dtype(dtype));
        let plain = floats.filter_map(|dtype| {
            product(&format!("Burn {dtype:?}"), x().cast(dtype), weights().cast(dtype))
        });
        let schemes = [QuantValue::E4M3, QuantValue::E2M1, QuantValue::Q8S]
            .into_iter()
            .flat_map(|value| schemes(value).into_iter().take(2));
        (
            plain.collect(),
            schemes
                .filter_map(|(name, scheme)| {
                    product(&name, x(), weights().quantize_dynamic(&scheme))
                })
                .collect(),
        )
    }
}
