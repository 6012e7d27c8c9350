//! Conversions with Burn's own quantized tensors.

use crate::bridge::{self, Op};
use crate::{Error, QuantizedTensor, Result};
use burn::tensor::quantization::{QuantMode, QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, Tensor};
use lowbit::{Block, Global, Packing, Scale, ScaleRule, Scheme};

const ELEMENTS: [(QuantValue, lowbit::DType); 3] = [
    (QuantValue::E4M3, lowbit::DType::E4M3),
    (QuantValue::E5M2, lowbit::DType::E5M2),
    (QuantValue::E2M1, lowbit::DType::E2M1),
];

/// lowbit's name for one of Burn's schemes, or why it has none.
fn lowbit_scheme(scheme: QuantScheme, shape: &[usize]) -> Result<Scheme, String> {
    let element = ELEMENTS.iter().find(|pair| pair.0 == scheme.value);
    let Some(&(_, element)) = element.filter(|_| scheme.mode == QuantMode::Symmetric) else {
        return Err(format!("{:?} is not E4M3, E5M2 or E2M1", scheme.value));
    };
    let two_levels = scheme.num_levels() == 2;
    let scale = match scheme.scale_dtype() {
        ScaleDtype::UE4M3 if two_levels => Scale::E4M3(Global::Multiplies),
        ScaleDtype::UE8M0 if !two_levels => Scale::E8M0(ScaleRule::Floor),
        ScaleDtype::F32 | ScaleDtype::F16 | ScaleDtype::BF16 if !two_levels => Scale::F32,
        _ => return Err("only UE4M3 scales take a whole-tensor scale, and they need one".into()),
    };
    let block = match scheme.block_size().as_ref().map(|size| size.as_slice()) {
        None => Block::Tensor,
        Some(&[cols]) if scale == Scale::F32 && shape.last() == Some(&cols.into()) => Block::Row,
        Some(&[cols]) => Block::Tile { rows: 1, cols: cols.into() },
        Some(&[_, 1]) => return Err("its blocks run down columns: transpose it first".into()),
        Some(&[rows, cols]) => Block::Tile { rows: rows.into(), cols: cols.into() },
        Some(block) => return Err(format!("blocks of {block:?} span more than two axes")),
    };
    Scheme::new(element, block, scale).map_err(|error| error.to_string())
}

/// The reverse of [`lowbit_scheme`].
fn burn_scheme(scheme: Scheme, shape: &[usize]) -> Result<QuantScheme, String> {
    let (value, _) = (ELEMENTS.into_iter().find(|pair| pair.1 == scheme.element()))
        .ok_or_else(|| format!("Burn has no {}", scheme.element()))?;
    let base = QuantScheme::default().with_value(value);
    let cols = shape[shape.len() - 1];
    let block = match scheme.block() {
        Block::Tensor => vec![],
        Block::Row => vec![cols],
        Block::Tile { rows: 1, cols } => vec![cols as usize],
        Block::Tile { rows, cols } => vec![rows as usize, cols as usize],
    };
    let whole = |(side, size): (&usize, &usize)| size.is_multiple_of(*side);
    if shape.contains(&0)
        || block.len() > shape.len()
        || !cols.is_multiple_of(base.num_quants())
        || !block.iter().rev().zip(shape.iter().rev()).all(whole)
    {
        return Err(format!(
            "Burn needs whole words and blocks, which {shape:?} is not in {scheme}"
        ));
    }
    let block = block.into_iter().map(u8::try_from).collect::<Result<Vec<_>, _>>();
    let block = block.map_err(|_| "Burn's blocks hold at most 255 values along an axis")?;
    Ok(match scheme.scale() {
        _ if block.is_empty() => base.per_tensor(ScaleDtype::F32),
        Scale::F32 | Scale::PowerOfTwo(_) => base.per_block(block, ScaleDtype::F32),
        Scale::E8M0(_) => base.per_block(block, ScaleDtype::UE8M0),
        Scale::E4M3(Global::Multiplies) => {
            base.per_block(block, ScaleDtype::UE4M3).per_tensor(ScaleDtype::F32)
        }
        Scale::E4M3(Global::Divides) => {
            return Err("Burn has no whole-tensor scale that divides".into());
        }
    })
}

impl<const D: usize> QuantizedTensor<D> {
    /// The codes and scales of one of Burn's own E4M3, E5M2 or E2M1 tensors, on a GPU backend. They
    /// are shared if rows are dense and whole multiples of 16 bytes, and else copied on the device.
    pub fn from_burn(tensor: Tensor<D>) -> Result<Self> {
        let DType::QFloat(scheme) = tensor.dtype() else {
            return Err(Error::Conversion(format!("{} is not quantized", tensor.dtype().name())));
        };
        let scheme = lowbit_scheme(scheme, &tensor.dims()).map_err(Error::Conversion)?;
        let packing = Packing::new(scheme, &tensor.dims())?;
        let input = tensor.without_autodiff().into_dispatch();
        let parts = bridge::apply(Op::Import(packing.clone()), vec![input])?;
        Ok(Self::from_dispatch(packing, parts))
    }

    /// The same codes and scales as one of Burn's own quantized tensors, on a GPU backend. Burn
    /// keeps both in one allocation, so they are copied on the device unless they came from it.
    pub fn to_burn(&self) -> Result<Tensor<D>> {
        let scheme = burn_scheme(self.scheme(), &self.dims()).map_err(Error::Conversion)?;
        let mut outputs = bridge::apply(Op::Export(self.packing.clone(), scheme), self.inputs())?;
        Ok(Tensor::from_dispatch(outputs.remove(0)))
    }
}
