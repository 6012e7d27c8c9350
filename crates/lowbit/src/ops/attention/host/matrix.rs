//! Small f32 matrices, and the two products of attention on them.

use pulp::{Arch, Simd, WithSimd};

/// Widths are multiples of this, so that a row is whole vectors on every CPU.
pub(super) const LANES: usize = 16;

/// Dense rows of f32, aligned so that no vector straddles two cache lines.
pub(super) struct Matrix {
    memory: Vec<f32>,
    start: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        let memory = vec![0.0; rows * cols + LANES];
        let start = memory.as_ptr().align_offset(size_of::<[f32; LANES]>()).min(LANES);
        Self { memory, start, rows, cols }
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        &self.memory[self.start..][..self.rows * self.cols]
    }

    #[inline(always)]
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.start..][..self.rows * self.cols]
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.memory[self.start + row * self.cols..][..self.cols]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.memory[self.start + row * self.cols..][..self.cols]
    }

    /// Sets this to the transpose of `other`, which has whole multiples of [`LANES`] rows.
    pub fn transpose_from(&mut self, other: &Self) {
        for first in (0..other.rows).step_by(LANES) {
            let rows: [_; LANES] = std::array::from_fn(|i| other.row(first + i));
            for col in 0..other.cols {
                for (value, row) in self.row_mut(col)[first..][..LANES].iter_mut().zip(rows) {
                    *value = row[col];
                }
            }
        }
    }

    /// Adds `A·B`, over the first `depth` columns of A and rows of B.
    pub fn add_product(&mut self, a: &Self, b: &Self, depth: usize) {
        Arch::new().dispatch(AddProduct { a, b, depth, sums: self });
    }

    /// Sets this to `A·Bᵀ`. It needs no transpose, but adds up the lanes of a vector for each output.
    pub fn set_dot_products(&mut self, a: &Self, b: &Self) {
        Arch::new().dispatch(DotProducts { a, b, sums: self });
    }
}

struct AddProduct<'a> {
    a: &'a Matrix,
    b: &'a Matrix,
    depth: usize,
    sums: &'a mut Matrix,
}

impl WithSimd for AddProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (mut left, vectors) = (0, self.sums.cols / S::F32_LANES);
        while left < vectors {
            left += match vectors - left {
                4.. if S::REGISTER_COUNT >= 32 => self.panel::<S, 4>(simd, left),
                2.. => self.panel::<S, 2>(simd, left),
                _ => self.panel::<S, 1>(simd, left),
            };
        }
    }
}

impl AddProduct<'_> {
    /// Computes `WIDTH` vectors of every row, from vector `left` on, and gives `WIDTH`.
    #[inline(always)]
    fn panel<S: Simd, const WIDTH: usize>(&mut self, simd: S, left: usize) -> usize {
        let mut top = 0;
        while top < self.sums.rows {
            top += match self.sums.rows - top {
                4.. => self.tile::<S, 4, WIDTH>(simd, top, left),
                3 => self.tile::<S, 3, WIDTH>(simd, top, left),
                _ => self.tile::<S, 1, WIDTH>(simd, top, left),
            };
        }
        WIDTH
    }

    /// Computes a tile in registers, and gives its height.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &mut self,
        simd: S,
        top: usize,
        left: usize,
    ) -> usize {
        let mut a = [&[][..]; ROWS];
        for (i, a) in a.iter_mut().enumerate() {
            *a = &self.a.row(top + i)[..self.depth];
        }
        let b = S::as_simd_f32s(self.b.values()).0.chunks_exact(self.b.cols / S::F32_LANES);
        let mut sums = [[simd.splat_f32s(0.0); WIDTH]; ROWS];
        for (k, b) in (0..self.depth).zip(b) {
            let b = &b[left..][..WIDTH];
            for i in 0..ROWS {
                let a = simd.splat_f32s(a[i][k]);
                for j in 0..WIDTH {
                    sums[i][j] = simd.mul_add_e_f32s(a, b[j], sums[i][j]);
                }
            }
        }
        for (i, sums) in sums.into_iter().enumerate() {
            let totals = &mut S::as_mut_simd_f32s(self.sums.row_mut(top + i)).0[left..][..WIDTH];
            for j in 0..WIDTH {
                totals[j] = simd.add_f32s(totals[j], sums[j]);
            }
        }
        ROWS
    }
}

struct DotProducts<'a> {
    a: &'a Matrix,
    b: &'a Matrix,
    sums: &'a mut Matrix,
}

impl WithSimd for DotProducts<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // This many independent sums hide the latency of a multiply-add.
        const WIDTH: usize = 8;
        let vectors = self.a.cols / S::F32_LANES;
        for left in (0..self.b.rows).step_by(WIDTH) {
            let mut b = [&[][..]; WIDTH];
            for (j, b) in b.iter_mut().enumerate() {
                *b = &S::as_simd_f32s(self.b.row(left + j)).0[..vectors];
            }
            for row in 0..self.a.rows {
                let a = &S::as_simd_f32s(self.a.row(row)).0[..vectors];
                let mut sums = [simd.splat_f32s(0.0); WIDTH];
                for k in 0..vectors {
                    for j in 0..WIDTH {
                        sums[j] = simd.mul_add_e_f32s(a[k], b[j][k], sums[j]);
                    }
                }
                let totals = &mut self.sums.row_mut(row)[left..][..WIDTH];
                for j in 0..WIDTH {
                    totals[j] = simd.reduce_sum_f32s(sums[j]);
                }
            }
        }
    }
}
