//! Users' products on the pipeline and the epilogue of the built-in one.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::tile::{self, Epilogue, Pipeline, PipelinePlan, Tile, Tiling, Work};
use lowbit::kernel::{AnyView, EpilogueOptions, PipelineArguments, ViewMut, Writing};
use lowbit::{Activation, DType, Device, Error, Format, Quantized, Result, Scheme, Tensor};
use lowbit_conformance::{Random, expect_quantized};

const M: usize = 70;
const N: usize = 136;
const K: usize = 416;

/// Adds each output to what is there, so that a place which is visited twice shows.
#[cube(launch, create_dummy_kernel)]
fn lower_triangle(x: &AnyView, w: &AnyView, y: &mut ViewMut<f32>, #[comptime] plan: PipelinePlan) {
    let work = Work::of_cube(x, w, plan.tile());
    let mut pipeline = Pipeline::new(x, w, &work, plan);
    while pipeline.has_steps() {
        let step = pipeline.advance();
        pipeline.multiply(step);
    }
    pipeline.finish().for_each(|row, col, sum| {
        let before = y.view.at(row, col);
        y.set(row, col, before + select(col <= 2 * row, sum, -1.0f32));
    });
}

#[cube(launch, create_dummy_kernel)]
fn pipelined(x: &AnyView, w: &AnyView, epilogue: &mut Epilogue, #[comptime] plan: PipelinePlan) {
    let work = Work::of_cube(x, w, plan.tile());
    let mut pipeline = Pipeline::new(x, w, &work, plan);
    while pipeline.has_steps() {
        let step = pipeline.advance();
        pipeline.multiply(step);
    }
    epilogue.store(pipeline.finish());
}

#[cube(launch, create_dummy_kernel)]
fn tiled(x: &AnyView, w: &AnyView, epilogue: &mut Epilogue, #[comptime] tiling: Tiling) {
    let (i, j) = epilogue.tile_of_cube(32usize);
    let (left, right) = (tiling.shape(tiling.rows(), 32usize), tiling.shape(32usize, 32usize));
    let mut sums = Tile::zeros(32usize, tiling);
    for k in 0..x.cols.div_ceil(32usize) {
        tile::mma_into(&mut sums, &x.tile(i, k, left), &w.tile(j, k, right));
    }
    epilogue.store_tile(i, j, &sums);
}

/// Operands whose product is exact. X has a scale for each row, and W has both levels of `nvfp4`.
struct Inputs {
    x: Quantized,
    w: Quantized,
    bias: Tensor,
    sums: Vec<f32>,
}

impl Inputs {
    fn new(device: &Device) -> Result<Self> {
        let (x, w) = (Random::new(5).integers(M * K, 4), Random::new(6).integers(N * K, 4));
        let scales =
            |count: usize| (0..count).map(|i| [0.5, 1.0, 2.0][i % 3]).collect::<Vec<f32>>();
        let (rows, blocks, global) = (scales(M), scales(N * K / 16), 0.25);
        let term =
            |row, col, k| x[row * K + k] * rows[row] * w[col * K + k] * blocks[(col * K + k) / 16];
        let sum = |i: usize| global * (0..K).map(|k| term(i / N, i % N, k)).sum::<f32>();
        let upload = |values: &[f32], shape: &[usize], dtype| {
            Device::host().tensor(values, shape)?.cast(dtype)?.to_device(device)
        };
        let x_scales = upload(&rows, &Scheme::FP8_ROW.scale_shape(&[M, K]), DType::F32)?;
        let (w_scales, global) =
            (upload(&blocks, &[N, K / 16], DType::E4M3)?, upload(&[global], &[], DType::F32)?);
        Ok(Self {
            x: Quantized::from_parts(
                Scheme::FP8_ROW,
                &upload(&x, &[M, K], DType::E4M3)?,
                &x_scales,
                None,
            )?,
            w: Quantized::from_parts(
                Scheme::NVFP4,
                &upload(&w, &[N, K], DType::E2M1)?,
                &w_scales,
                Some(&global),
            )?,
            bias: upload(&(0..N).map(|col| col as f32).collect::<Vec<_>>(), &[N], DType::BF16)?,
            sums: (0..M * N).map(sum).collect(),
        })
    }

    fn options(&self) -> EpilogueOptions<'_> {
        let (bias, activation) = (Some(&self.bias), Some(Activation::Relu));
        EpilogueOptions { alpha: -2.0, bias, activation, ..Default::default() }
    }

    fn check(&self, result: &Quantized) {
        let finish = |(i, sum): (usize, &f32)| ((i % N) as f32 - 2.0 * sum).max(0.0);
        let expected: Vec<_> = self.sums.iter().enumerate().map(finish).collect();
        expect_quantized(result, &expected).unwrap();
    }
}

/// Gives whether the device has a pipeline.
pub fn check_pipeline(device: &Device) -> Result<bool> {
    let (gpu, inputs) = (device.launcher()?, Inputs::new(device)?);
    let plan_it = || gpu.pipeline(&inputs.x, &inputs.w);
    let Some(PipelineArguments { grid, x, w, plan }) = plan_it()? else { return Ok(false) };
    let mut y = device.zeros(DType::F32, [M, N])?;
    lowbit::launch!(
        grid,
        lower_triangle,
        x,
        w,
        gpu.view_mut_with(&mut y, Writing::BY_VALUE)?,
        plan
    )?;
    let masked = |(i, &sum): (usize, &f32)| if i % N <= 2 * (i / N) { sum } else { -1.0 };
    assert!(y.to_vec::<f32>()? == inputs.sums.iter().enumerate().map(masked).collect::<Vec<_>>());

    let PipelineArguments { grid, x, w, plan } = plan_it()?.unwrap();
    let mut quantized = Quantized::zeros(device, Scheme::MXFP4, [M, N])?;
    lowbit::launch!(grid, pipelined, x, w, gpu.epilogue(&mut quantized, inputs.options())?, plan)?;
    inputs.check(&quantized);

    let PipelineArguments { grid, x, w, plan } = plan_it()?.unwrap();
    let epilogue = gpu.epilogue(&mut y, EpilogueOptions::default())?;
    let swapped = lowbit::launch!(grid, pipelined, w, x, epilogue, plan);
    let error = swapped.and_then(|()| y.to_vec::<f32>()).unwrap_err();
    assert!(error.to_string().contains("`Launcher::pipeline`"), "{error}");
    Ok(true)
}

pub fn check_epilogue(device: &Device) -> Result<()> {
    let (gpu, inputs) = (device.launcher()?, Inputs::new(device)?);
    let mut y = Quantized::zeros(device, Scheme::MXFP8, [M, N])?;
    let tiling = gpu.tiling(32, &[Format::E4M3, Format::E2M1])?;
    let (grid, target) = (gpu.grid_of_tiles(&y, tiling, 32)?, tiling.target());
    let (x, w) =
        (gpu.any_view((&inputs.x).into(), target)?, gpu.any_view((&inputs.w).into(), target)?);
    lowbit::launch!(grid, tiled, x, w, gpu.epilogue(&mut y, inputs.options())?, tiling)?;
    inputs.check(&y);
    let misfit = gpu.epilogue(&mut device.zeros(DType::F32, [M, N + 1])?, inputs.options());
    assert!(matches!(misfit, Err(Error::Shape(_))));
    Ok(())
}
