//! Known inputs, made on the host.

use crate::backend::Scaling;
use crate::{Block, DType, Device, Global, Result, Scale, Scheme, Tensor};
use lowbit_formats::random::random_bits;

/// Fixed random bits, for a place in one of several streams.
pub(super) fn random(stream: u32, place: usize) -> u32 {
    random_bits(place as u32, stream, 0)
}

/// A tensor whose value at each row-major place is `value` of it, rounded to `dtype`.
pub(super) fn tensor(
    dtype: DType,
    shape: &[usize],
    value: impl Fn(usize) -> f32,
) -> Result<Tensor> {
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    crate::Cast::new(&Device::host().tensor(&values, shape)?, dtype)
        .overflow(crate::Overflow::NonFinite)
        .run()
}

/// All that a kernel is compiled to know of some scales.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ScaleType {
    dtype: DType,
    block: Block,
    global: Option<(DType, Global)>,
    inverted: bool,
}

impl ScaleType {
    pub(super) fn of(scaling: &Scaling) -> Self {
        let Scaling { ref scales, block, ref global, inverted } = *scaling;
        let global = global.as_ref().map(|(global, convention)| (global.dtype(), *convention));
        Self { dtype: scales.dtype(), block, global, inverted }
    }

    /// Such scales for codes of this shape, picked from `choices`.
    pub(super) fn sample(self, shape: &[usize], choices: &[f32]) -> Result<Scaling> {
        let pick = |place| choices[random(9, place) as usize % choices.len()];
        let shape = Scheme::new(DType::E4M3, self.block, Scale::F32)?.scale_shape(shape);
        let global =
            |(dtype, convention)| tensor(dtype, &[], |_| choices[0]).map(|it| (it, convention));
        Ok(Scaling {
            scales: tensor(self.dtype, &shape, pick)?,
            block: self.block,
            global: self.global.map(global).transpose()?,
            inverted: self.inverted,
        })
    }
}
