//! Seeded test data.

/// SplitMix64.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// A generator that always gives the same values for a seed.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// 32 uniform bits.
    pub fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB) >> 32) as u32
    }

    /// A number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.bits() as usize % limit
    }

    /// One of `items`.
    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    /// Close to a standard normal value: a sum of uniform ones, so that every machine agrees.
    pub fn normal(&mut self) -> f32 {
        let sum: f64 = (0..6).map(|_| f64::from(self.bits()) / f64::from(u32::MAX)).sum();
        ((sum - 3.0) * 2f64.sqrt()) as f32
    }

    /// `len` values of [`Random::normal`].
    pub fn normals(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.normal()).collect()
    }

    /// `len` whole numbers from `-limit` to `limit`.
    pub fn integers(&mut self, len: usize, limit: usize) -> Vec<f32> {
        (0..len).map(|_| self.below(2 * limit + 1) as f32 - limit as f32).collect()
    }
}
