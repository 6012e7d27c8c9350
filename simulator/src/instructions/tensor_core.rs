//! How matrix instructions add, and how their operands are gathered from registers.
//!
//! A tensor core does not round like a chain of `fma`. It lines all of an instruction's products up
//! with the one of the largest exponent, drops the bits that fall off the end, and adds what is left
//! exactly. Subnormal operands are not normalised first, so they cost it bits.

use crate::fault::{Result, require};
use crate::float::{Float, power_of_two};
use crate::machine::{Block, Mask, Register};

/// The outputs that are computed together, so that the CPU's vectors are used.
const WIDTH: usize = 8;

/// A tensor core's adder.
#[derive(Clone, Copy)]
pub struct Adder {
    /// The bits that it keeps below the largest product's leading one.
    fraction_bits: i32,
    /// The fraction bits that its result is cut to, before that is rounded to the nearest f32.
    result_bits: u32,
}

impl Adder {
    pub const NVIDIA: Self = Self { fraction_bits: 24, result_bits: 23 };
    /// For FP8 on Ada and on Hopper's `wgmma`. It is assumed of later chips too, as the worst case.
    pub const SHORT: Self = Self { fraction_bits: 13, result_bits: 13 };
    pub const AMD: Self = Self { fraction_bits: 24, result_bits: 31 };
}

/// Reads one format's codes. The narrow ones come from a table.
pub struct Reader {
    pub format: Float,
    table: Option<Box<[f64; 256]>>,
}

impl Reader {
    pub fn new(format: Float) -> Self {
        let table = || Box::new(std::array::from_fn(|code| format.value(code as u64)));
        Self { format, table: (format.width() == 8).then(table) }
    }

    /// How many values a 32-bit register holds.
    pub fn per_word(&self) -> usize {
        32 / self.format.width() as usize
    }

    /// Value number `place` of a word.
    #[inline]
    pub fn value(&self, word: u32, place: usize) -> f64 {
        let bits = word >> (place as u32 * self.format.width());
        match &self.table {
            Some(table) => table[usize::from(bits as u8)],
            None => self.format.value(bits.into()),
        }
    }
}

/// The power of two that a value's exponent field stands for. A zero takes no part in the lining up.
#[inline(always)]
fn exponent_of(value: f64, smallest_normal: f64) -> f64 {
    let power = f64::from_bits(value.to_bits() & 0x7FF << 52);
    if value == 0.0 || !value.is_finite() { 0.0 } else { power.max(smallest_normal) }
}

/// One operand. Its *rows* run along K: they are the rows of A, and the columns of B.
pub struct Operand {
    depth: usize,
    smallest_normal: f64,
    /// As `[rows / WIDTH][depth]`, for `WIDTH` adjacent rows.
    values: Vec<[f64; WIDTH]>,
    exponents: Vec<[f64; WIDTH]>,
}

impl Operand {
    pub fn new(rows: usize, depth: usize, format: Float) -> Self {
        let zeros = vec![[0.0; WIDTH]; rows / WIDTH * depth];
        Self {
            depth,
            smallest_normal: format.smallest_normal(),
            values: zeros.clone(),
            exponents: zeros,
        }
    }

    fn rows(&self) -> usize {
        self.values.len() / self.depth * WIDTH
    }

    #[inline]
    pub fn set(&mut self, row: usize, k: usize, value: f64) {
        let place = row / WIDTH * self.depth + k;
        self.values[place][row % WIDTH] = value;
        self.exponents[place][row % WIDTH] = exponent_of(value, self.smallest_normal);
    }
}

/// The registers that hold part of a matrix, in each thread of some warps.
pub struct Fragment {
    pub registers: Vec<Register>,
    pub warps: usize,
    /// From a thread and the number of a register, to its row and to its column. For an operand, the
    /// column counts whole registers along K.
    pub layout: fn(usize, usize) -> (usize, usize),
}

impl Fragment {
    /// Every thread must take part in a matrix instruction.
    pub fn check_present(&self, block: &Block, first: usize) -> Result {
        let whole = |warp: usize| block.warps.get(warp).is_some_and(|it| it.live() == Mask::MAX);
        require!(
            (first..first + self.warps).all(whole),
            Misuse,
            "lanes are absent from a matrix instruction"
        );
        Ok(())
    }

    /// Visits each register of each thread, with its row and its column.
    #[inline]
    pub fn visit(&self, block: &Block, first: usize, mut visit: impl FnMut(usize, usize, u32)) {
        for warp in 0..self.warps {
            for (number, &register) in self.registers.iter().enumerate() {
                for (lane, &word) in
                    block.warps[first + warp].registers.words(register).iter().enumerate()
                {
                    let (row, column) = (self.layout)(32 * warp + lane, number);
                    visit(row, column, word);
                }
            }
        }
    }

    /// The operand of so many rows that these registers hold.
    pub fn operand(&self, block: &Block, first: usize, rows: usize, reader: &Reader) -> Operand {
        let each = reader.per_word();
        let mut operand =
            Operand::new(rows, 32 * self.warps * self.registers.len() * each / rows, reader.format);
        self.visit(block, first, |row, column, word| {
            (0..each).for_each(|place| {
                operand.set(row, column * each + place, reader.value(word, place))
            });
        });
        operand
    }

    /// The f32 matrix that these registers hold, row by row.
    pub fn sums(&self, block: &Block, first: usize, columns: usize) -> Vec<f32> {
        let mut sums = vec![0.0; 32 * self.warps * self.registers.len()];
        self.visit(block, first, |row, column, word| {
            sums[row * columns + column] = f32::from_bits(word)
        });
        sums
    }

    pub fn store(&self, block: &mut Block, first: usize, columns: usize, sums: &[f32]) {
        for warp in 0..self.warps {
            for (number, &register) in self.registers.iter().enumerate() {
                let sum = |lane: usize| {
                    let (row, column) = (self.layout)(32 * warp + lane, number);
                    sums[row * columns + column]
                };
                block.warps[first + warp].registers.set(
                    register,
                    Mask::MAX,
                    std::array::from_fn(sum),
                );
            }
        }
    }
}

impl Adder {
    /// Adds `A·B` to `sums`, which has a row for each of A's.
    pub fn multiply(self, block: &mut Block, a: &Operand, b: &Operand, sums: &mut [f32]) {
        if let Some(counts) = &mut block.counts {
            counts.multiply_adds += (sums.len() * a.depth) as u64;
        }
        pulp::Arch::new().dispatch(Product { adder: self, a, b, sums });
    }
}

/// A product, in the form that `pulp` compiles for each of the CPU's instruction sets.
struct Product<'a> {
    adder: Adder,
    a: &'a Operand,
    b: &'a Operand,
    sums: &'a mut [f32],
}

impl pulp::WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let across = self.b.rows() / WIDTH;
        for (piece, sums) in self.sums.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate() {
            self.adder.add((self.a, piece / across), (self.b, piece % across * WIDTH), sums);
        }
    }
}

impl Adder {
    /// Adds one row of A, times `WIDTH` columns of B from the given one on, to as many sums.
    #[inline(always)]
    fn add(
        self,
        (a, row): (&Operand, usize),
        (b, column): (&Operand, usize),
        sums: &mut [f32; WIDTH],
    ) {
        let [in_a, in_b] = [row, column].map(|it| it / WIDTH * a.depth..(it / WIDTH + 1) * a.depth);
        let row = row % WIDTH;
        // Products are far above this floor, which only keeps a sum of zeros from dividing by zero.
        let mut top = [power_of_two(-300); WIDTH];
        for i in 0..WIDTH {
            top[i] = top[i].max(exponent_of(sums[i].into(), f32::MIN_POSITIVE.into()));
        }
        for (a, b) in a.exponents[in_a.clone()].iter().zip(&b.exponents[in_b.clone()]) {
            for i in 0..WIDTH {
                let exponent = a[row] * b[i];
                top[i] = if exponent > top[i] { exponent } else { top[i] };
            }
        }
        // Scaled by this, the bits that are kept are an integer.
        let (mut scale, mut total) = ([0.0; WIDTH], [0.0; WIDTH]);
        for i in 0..WIDTH {
            scale[i] = power_of_two(self.fraction_bits) / top[i];
            total[i] = (f64::from(sums[i]) * scale[i]).trunc();
        }
        for (a, b) in a.values[in_a].iter().zip(&b.values[in_b]) {
            for i in 0..WIDTH {
                total[i] += (a[row] * b[i] * scale[i]).trunc();
            }
        }
        for i in 0..WIDTH {
            let cut = (total[i] / scale[i]).to_bits() & u64::MAX << (52 - self.result_bits);
            sums[i] = f64::from_bits(cut) as f32;
        }
    }
}

/// A matrix instruction whose operands are all in registers: `D = A·B + C`, with 16 rows.
pub struct InRegisters {
    pub a: (Fragment, Reader),
    pub b: (Fragment, Reader),
    pub c: Fragment,
    pub d: Fragment,
    pub adder: Adder,
}

impl InRegisters {
    pub fn run(&self, block: &mut Block, first: usize) -> Result {
        self.d.check_present(block, first)?;
        let columns = 32 * self.d.warps * self.d.registers.len() / 16;
        let a = self.a.0.operand(block, first, 16, &self.a.1);
        let b = self.b.0.operand(block, first, columns, &self.b.1);
        let mut sums = self.c.sums(block, first, columns);
        self.adder.multiply(block, &a, &b, &mut sums);
        self.d.store(block, first, columns, &sums);
        Ok(())
    }
}
