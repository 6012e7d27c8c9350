//! Native instructions check themselves on first use. A model shows that a kernel fits the
//! documentation, not the silicon, so one that differs from the host gives way to software.

use super::Gpu;
use crate::{Device, Error, Matmul, Operand, Result, Tensor};
use lowbit_formats::{Block, DType, Format, Scale, ScaleRule, Scheme, random::random_bits};
use lowbit_kernels::isa::Target;
use lowbit_kernels::matmul::{InnerScales, OperandType, Tuning};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Check {
    /// The conversions, and the arithmetic around them.
    Conversions(DType),
    /// The matrix instruction that these operands take, with or without the unproven kernels.
    Product(OperandType, OperandType, bool),
}

/// Each check that has run, and why it failed if it did.
#[derive(Default)]
pub(super) struct Verdicts(Mutex<HashMap<Check, Option<String>>>);

impl Verdicts {
    fn passes(&self, check: Check, device: &Device, reference: &Device) -> bool {
        let mut verdicts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let verdict = verdicts.entry(check).or_insert_with(|| {
            let failure = match (check.answers(device), check.answers(reference)) {
                (Ok(actual), Ok(expected)) => {
                    (actual != expected).then(|| format!("{check} gave wrong answers"))
                }
                (Err(error), _) | (_, Err(error)) => {
                    Some(format!("{check} could not run: {error}"))
                }
            };
            failure.inspect(|failure| log::warn!("{device}: {failure}; using the software path"))
        });
        verdict.is_none()
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conversions(dtype) => write!(f, "the native conversions of {dtype}"),
            Self::Product(x, w, _) => write!(
                f,
                "the native product of {} and {}",
                DType::from(x.format),
                DType::from(w.format)
            ),
        }
    }
}

/// The bits of a tensor's values, with one NaN for all.
fn bits(tensor: &Tensor) -> Result<Vec<u32>> {
    let values = tensor.to_device(&Device::host())?.cast(DType::F32)?.to_vec::<f32>()?;
    Ok(values.iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect())
}

impl Check {
    /// What `device` makes of fixed inputs. Any two devices must agree exactly.
    fn answers(self, device: &Device) -> Result<Vec<Vec<u32>>> {
        let host = Device::host();
        match self {
            Self::Conversions(dtype) => {
                // Every bf16, which holds each tie of a narrow format, and its f32 neighbours.
                let around = (0..1u32 << 16).flat_map(|top| {
                    [0, 1, 0x1000, 0xFFFF].map(|low| f32::from_bits(top << 16 | low))
                });
                let values = device.tensor(&around.collect::<Vec<_>>(), [1 << 11, 128])?;
                let codes = values.cast(dtype)?;
                let mut answers = vec![bits(&codes)?, bits(&codes.cast(DType::F32)?)?];
                if let Ok(scheme) = Scheme::FP8_GROUP.with_element(dtype) {
                    let quantized = values.quantize(scheme)?;
                    answers.extend([
                        bits(quantized.codes())?,
                        bits(&quantized.dequantize(DType::F32)?)?,
                    ]);
                }
                Ok(answers)
            }
            Self::Product(x, w, _) => {
                // Small integers, whose sums are exact in any order.
                let operand = |key: u32, rows: usize, operand: OperandType| {
                    let values =
                        (0..rows as u32 * 512).map(|i| (random_bits(i, key, 0) % 7) as f32 - 3.0);
                    let values = host.tensor(&values.collect::<Vec<_>>(), [rows, 512])?;
                    let scheme = match operand.scales {
                        InnerScales::None => {
                            return Ok((
                                values.cast(operand.format.into())?.to_device(device)?,
                                None,
                            ));
                        }
                        InnerScales::Short(_) => Scheme::MXFP8,
                        InnerScales::Long(cols) => {
                            let block =
                                Block::Tile { rows: operand.scale_rows as u32, cols: cols as u32 };
                            Scheme::new(DType::E4M3, block, Scale::PowerOfTwo(ScaleRule::Floor))?
                        }
                    };
                    let quantized = values
                        .quantize(scheme.with_element(operand.format.into())?)?
                        .to_device(device)?;
                    Ok::<_, Error>((quantized.codes().clone(), Some(quantized)))
                };
                let sides = [operand(1, 136, x)?, operand(2, 144, w)?];
                let [x, w] = sides.each_ref().map(|(plain, quantized)| {
                    quantized.as_ref().map_or(plain.into(), Operand::from)
                });
                Ok(vec![bits(&Matmul::new(x, w).run()?)?])
            }
        }
    }
}

impl Gpu {
    fn passes(&self, check: Check) -> bool {
        self.verdicts.as_ref().is_none_or(|verdicts| {
            let known = verdicts
                .0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get(&check)
                .map(Option::is_none);
            known.unwrap_or_else(|| {
                let tuning = Tuning {
                    unproven: matches!(check, Check::Product(.., true)),
                    ..Tuning::default()
                };
                let unchecked =
                    Device::from_backend(Self { verdicts: None, tuning, ..self.clone() });
                verdicts.passes(check, &unchecked, &Device::host())
            })
        })
    }

    /// The target to convert these formats with.
    pub(crate) fn target_for(&self, formats: &[Format]) -> Target {
        let plain = |format: Format| format == Format::F32 || !format.is_signed();
        let sound = formats
            .iter()
            .all(|&format| plain(format) || self.passes(Check::Conversions(format.into())));
        if sound { self.target } else { self.target.without_conversions() }
    }

    /// Whether the matrix instruction can be relied on with these operands.
    pub(super) fn trusts(&self, x: OperandType, w: OperandType, unproven: bool) -> bool {
        self.passes(Check::Product(x, w, unproven))
    }

    /// The checks that have failed so far.
    pub(crate) fn fallbacks(&self) -> Vec<String> {
        let failures = |verdicts: &Verdicts| {
            verdicts
                .0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .values()
                .flatten()
                .cloned()
                .collect()
        };
        self.verdicts.as_deref().map(failures).unwrap_or_default()
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use super::*;
    use std::sync::Arc;

    fn checked_model(target: Target) -> Gpu {
        let device = Device::parse("wgpu").unwrap();
        Gpu { verdicts: Some(Arc::default()), ..device.gpu().unwrap().modelling(target) }
    }

    fn product_kernel(gpu: &Gpu) -> &'static str {
        let device = Device::from_backend(gpu.clone());
        let operand = device.zeros(DType::E4M3, [32, 128]).unwrap();
        Matmul::new(&operand, &operand).path().unwrap().kernel
    }

    #[test]
    fn sound_instructions_pass_and_are_used() {
        let gpu = checked_model(Target::GFX1201);
        assert_eq!(product_kernel(&gpu), "tensor");
        assert_eq!(gpu.target_for(&[Format::E4M3]), gpu.target);
        assert_eq!(gpu.verdicts.as_ref().unwrap().0.lock().unwrap().len(), 2);
        assert_eq!(gpu.fallbacks(), [""; 0]);
    }

    #[test]
    fn scaled_operands_pass_through_the_instruction_that_they_would_use() {
        let gpu = checked_model(Target::SM_89);
        for (format, scales) in
            [(Format::E2M1, InnerScales::Short(16)), (Format::E5M2, InnerScales::Long(128))]
        {
            let operand = OperandType { format, scales, scale_rows: 1 };
            assert!(gpu.trusts(operand, operand, false), "{:?}", gpu.fallbacks());
        }
    }

    #[test]
    fn instructions_that_fail_give_way_to_software() {
        let gpu = checked_model(Target::GFX1201);
        // An offline device fails every check, as a kernel that does not compile would.
        let (broken, verdicts) = (Device::offline(Target::GFX1201), gpu.verdicts.as_ref().unwrap());
        let plain = OperandType { format: Format::E4M3, scales: InnerScales::None, scale_rows: 1 };
        for check in [Check::Conversions(DType::E4M3), Check::Product(plain, plain, false)] {
            assert!(!verdicts.passes(check, &broken, &Device::host()));
        }
        assert_eq!(product_kernel(&gpu), "tiled");
        assert!(!gpu.target_for(&[Format::E4M3]).converts(Format::E4M3));
        assert_eq!(gpu.fallbacks().len(), 2);
    }
}
