//! One 16×16 tile of `X·Wᵀ`, straight on the chip's matrix instruction, lane by lane.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::mma::{self, BAND, Fragments};
use lowbit::kernel::{Input, RUN, Target, Words};
use lowbit::{DType, Format, Tensor};

/// The bf16 words that a lane holds of each row: one run.
const WORDS: usize = RUN / 2;

#[cube(launch, create_dummy_kernel)]
fn tile_kernel(
    x: &Input,
    w: &Input,
    output: &mut Words,
    #[comptime] shape: Fragments,
    #[comptime] target: Target,
) {
    let instruction = shape.mma;
    let row = mma::lane_row(instruction);
    #[unroll]
    for strip in 0..BAND / instruction.strip() {
        let top = strip * instruction.strip();
        let mut sums = Array::<f32>::new(shape.outputs());
        for pass in 0..x.cols / (instruction.groups() * RUN) {
            let col = (pass * instruction.groups() + mma::lane_group(instruction)) * RUN;
            let mut weights = Array::<u32>::new(instruction.band_rows() * WORDS);
            #[unroll]
            for i in 0..instruction.band_rows() {
                let words = w.load_packed(row * instruction.band_rows() + i, col, RUN);
                #[unroll]
                for word in 0..WORDS {
                    weights[i * WORDS + word] = words[word];
                }
            }
            mma::multiply(&x.load_packed(top + row, col, RUN), &weights, &mut sums, shape, target);
        }
        #[unroll]
        for i in 0..shape.outputs() {
            let (down, across) = mma::output_place(i, instruction);
            output.set((top + down) * BAND + across, sums[i].to_bits());
        }
    }
}

/// The product of two bf16 tensors `[16, K]`, with K a multiple of 64, if there is an instruction.
pub fn multiply(x: &Tensor, w: &Tensor) -> lowbit::Result<Option<Tensor>> {
    let launcher = x.device().launcher()?;
    let target = launcher.target(&[Format::BF16]);
    let Some(mma) = target.mma(Format::BF16, Format::BF16) else { return Ok(None) };
    let shape = Fragments { mma, bands: 1, words: WORDS, terms: 1, units: mma.wave() };
    let (product, output) = launcher.output(DType::F32, [BAND, BAND], 1)?;
    let (x, w) = (launcher.input(x)?, launcher.input(w)?);
    lowbit::launch!(launcher.grid(1, shape.units)?, tile_kernel, x, w, output, shape, target)?;
    Ok(Some(product))
}
