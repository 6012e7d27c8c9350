//! Formats as tables of values, and rounding as a search for the nearest.

use lowbit::{DType, Overflow};

/// A format, by its published parameters.
#[derive(Clone, Copy, Debug)]
pub struct Float {
    dtype: DType,
    /// The width of a code.
    pub bits: u32,
    /// The width of the mantissa.
    pub mantissa: u32,
    bias: i32,
    /// The code of the largest finite value.
    pub max_code: u32,
}

impl Float {
    /// The format of a float type.
    ///
    /// # Panics
    /// If `dtype` is not one of [`DType::FLOATS`].
    pub fn of(dtype: DType) -> Self {
        let (bits, mantissa, bias, max_code) = match dtype {
            DType::F32 => (32, 23, 127, 0x7F7F_FFFF),
            DType::F16 => (16, 10, 15, 0x7BFF),
            DType::BF16 => (16, 7, 127, 0x7F7F),
            DType::E4M3 => (8, 3, 7, 0x7E),
            DType::E5M2 => (8, 2, 15, 0x7B),
            DType::E4M3Fnuz => (8, 3, 8, 0x7F),
            DType::E5M2Fnuz => (8, 2, 16, 0x7F),
            DType::E2M3 => (6, 3, 1, 0x1F),
            DType::E3M2 => (6, 2, 3, 0x1F),
            DType::E2M1 => (4, 1, 1, 0x7),
            DType::E8M0 => (8, 0, 127, 0xFE),
            other => panic!("{other} is not a float type"),
        };
        Self { dtype, bits, mantissa, bias, max_code }
    }

    fn sign(self) -> u32 {
        if self.dtype == DType::E8M0 { 0 } else { 1 << (self.bits - 1) }
    }

    fn is_fnuz(self) -> bool {
        matches!(self.dtype, DType::E4M3Fnuz | DType::E5M2Fnuz)
    }

    fn has_infinity(self) -> bool {
        matches!(self.dtype, DType::F32 | DType::F16 | DType::BF16 | DType::E5M2)
    }

    /// The code that NaN is written as.
    pub fn nan(self) -> u32 {
        match self.dtype {
            DType::E8M0 => 0xFF,
            _ if self.is_fnuz() => 0x80,
            _ => self.sign() - 1,
        }
    }

    /// The value of an unsigned code, as if the format went on for ever.
    pub fn magnitude(self, code: u32) -> f64 {
        let steps = 1 << self.mantissa;
        let (exponent, fraction) =
            ((code / steps) as i32, f64::from(code % steps) / f64::from(steps));
        match exponent {
            0 if self.dtype != DType::E8M0 => fraction * 2f64.powi(1 - self.bias),
            _ => (1.0 + fraction) * 2f64.powi(exponent - self.bias),
        }
    }

    /// The largest finite value.
    pub fn max(self) -> f64 {
        self.magnitude(self.max_code)
    }

    /// The value of a code.
    pub fn value(self, code: u32) -> f64 {
        let (negative, unsigned) = (code & self.sign() != 0, code & !self.sign());
        let magnitude = match unsigned {
            0 if negative && self.is_fnuz() => f64::NAN,
            _ if unsigned <= self.max_code => self.magnitude(unsigned),
            _ if unsigned == self.max_code + 1 && self.has_infinity() => f64::INFINITY,
            _ => f64::NAN,
        };
        if negative { -magnitude } else { magnitude }
    }

    /// The largest unsigned code, up to the largest finite one, whose value is at most `magnitude`.
    pub fn floor(self, magnitude: f64) -> u32 {
        let (mut low, mut high) = (0, self.max_code);
        while low < high {
            let middle = low + (high - low).div_ceil(2);
            if self.magnitude(middle) <= magnitude { low = middle } else { high = middle - 1 }
        }
        low
    }

    /// The code nearest to `value`.
    pub fn nearest(self, value: f64, overflow: Overflow) -> u32 {
        if value.is_nan() {
            return self.nan();
        }
        let below = self.floor(value.abs());
        let midpoint = (self.magnitude(below) + self.magnitude(below + 1)) / 2.0;
        let tie_goes_up = below % 2 == 1 || self.dtype == DType::E8M0;
        let mut code =
            below + u32::from(value.abs() > midpoint || value.abs() == midpoint && tie_goes_up);
        if code > self.max_code && (overflow == Overflow::Saturate || self.bits < 8) {
            code = self.max_code;
        } else if code > self.max_code && !self.has_infinity() {
            return self.nan();
        }
        let negative = value.is_sign_negative() && !(code == 0 && self.is_fnuz());
        if negative { code | self.sign() } else { code }
    }

    /// The nearest value, saturating.
    pub fn round(self, value: f64) -> f64 {
        self.value(self.nearest(value, Overflow::Saturate))
    }

    /// Codes as bytes, element 0 in the lowest bits.
    pub fn pack(self, codes: &[u32]) -> Vec<u8> {
        let bits = self.bits as usize;
        let mut bytes = vec![0; (codes.len() * bits).div_ceil(8)];
        for bit in 0..codes.len() * bits {
            bytes[bit / 8] |= ((codes[bit / bits] >> (bit % bits) & 1) as u8) << (bit % 8);
        }
        bytes
    }

    /// The first `len` codes of packed bytes.
    pub fn unpack(self, bytes: &[u8], len: usize) -> Vec<u32> {
        let bits = self.bits as usize;
        let bit = |index: usize| u32::from(bytes[index / 8] >> (index % 8) & 1);
        (0..len).map(|i| (0..bits).map(|place| bit(i * bits + place) << place).sum()).collect()
    }
}
