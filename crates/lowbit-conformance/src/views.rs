//! Tensors that are not dense.

use crate::check::{Outcome, from_values, indices};
use crate::random::Random;
use lowbit::{DType, Device, Tensor};

/// How values lie in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum View {
    Dense,
    /// The last two axes are swapped.
    Transposed,
    /// A window in a larger tensor, starting at an odd place.
    Window,
    /// The start of rows that are a multiple of 64 long.
    Pitched,
    /// Attention's `[B, H, T, D]`, stored as `[B, T, H, D]`.
    TokenMajor,
}

impl View {
    /// Those that suit any shape.
    pub(crate) const ALL: [Self; 4] = [Self::Dense, Self::Transposed, Self::Window, Self::Pitched];

    /// Uploads row-major `values` in this arrangement, and gives the values that the tensor really
    /// holds. Memory outside the view holds NaN, or the largest value of a format with none.
    pub(crate) fn upload(
        self,
        device: &Device,
        values: &[f32],
        dtype: DType,
        shape: &[usize],
    ) -> Outcome<(Tensor, Vec<f32>)> {
        let (last, mut stored) = (shape.len().saturating_sub(1), shape.to_vec());
        match self {
            Self::Transposed if last > 0 => stored.swap(last - 1, last),
            Self::TokenMajor if last == 3 => stored.swap(1, 2),
            Self::Window => stored.iter_mut().for_each(|size| *size += 3),
            Self::Pitched if !shape.is_empty() => {
                stored[last] = (shape[last] + 1).next_multiple_of(64)
            }
            _ => return from_values(device, values, dtype, shape),
        }
        let view = |tensor: Tensor| match self {
            Self::Transposed => tensor.transpose(),
            Self::TokenMajor => tensor.permute(&[0, 2, 1, 3]),
            _ => {
                let start = usize::from(self == Self::Window);
                shape.iter().enumerate().try_fold(tensor, |tensor, (axis, size)| {
                    tensor.slice(axis, start..start + size)
                })
            }
        };
        let probe = view(Device::host().zeros(DType::U8, stored.clone())?)?;
        let places = indices(shape, probe.strides(), probe.layout().offset());
        let mut memory = vec![f32::NAN; stored.iter().product()];
        places.iter().zip(values).for_each(|(&place, &value)| memory[place] = value);
        let (tensor, held) = from_values(device, &memory, dtype, &stored)?;
        Ok((view(tensor)?, places.iter().map(|&place| held[place]).collect()))
    }
}

/// A shape of up to four axes with ragged sizes, and a few thousand values.
pub(crate) fn random_shape(random: &mut Random) -> Vec<usize> {
    let leading: &[usize] = random.pick(&[&[][..], &[150], &[3, 20], &[2, 3, 6]]);
    let cols = random.pick(&[1 + random.clone().below(300), 32, 48, 128, 192]);
    leading.iter().map(|&most| 1 + random.below(most)).chain([cols]).collect()
}
