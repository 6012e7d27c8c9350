//! Decoding and scaling weights in one pass, with AVX-512. With few rows of activations this is most
//! of a product's work, and the compiler finds neither the table lookups nor the f16 conversion.

use super::dot::LANES;
use lowbit_formats::{Format, codec};
use pulp::{cast, x86::V4};
use std::arch::x86_64::{__m128i, __m512, __m512i};

/// A decoder of one format.
pub(super) struct Widener {
    simd: V4,
    format: Format,
    /// The values of the first 32 codes.
    table: [__m512; 2],
}

/// A piece of a row of codes, and where its values go.
pub(super) struct Piece<'a> {
    pub bytes: &'a [u8],
    /// One for each block, or none.
    pub scales: &'a [u32],
    /// Whole vectors.
    pub out: &'a mut [u32],
}

impl Widener {
    pub(super) fn new(format: Format) -> Option<Self> {
        let known = format.bits() < 8 || [Format::E4M3, Format::E5M2].contains(&format);
        let value = |code: usize| codec::decode(code as u32 % (1 << format.bits()), format);
        let simd = V4::try_new().filter(|_| known)?;
        Some(Self { simd, format, table: cast(std::array::from_fn::<_, 32, _>(value)) })
    }

    /// Sets each piece's values to its codes times the scales of their blocks of `width`.
    pub(super) fn run<'a>(&self, width: usize, pieces: impl Iterator<Item = Piece<'a>>) {
        let Self { simd, format, table: [low, high] } = *self;
        let (f, bw, avx2) = (simd.avx512f, simd.avx512bw, simd.avx2);
        let lanes = |of: fn(u32) -> u32| -> __m512i {
            cast(std::array::from_fn::<_, LANES, _>(|i| of(i as u32)))
        };
        simd.vectorize(
            #[inline(always)]
            || match format.bits() {
                4 => {
                    let (words, shifts) = (lanes(|i| i / 8), lanes(|i| i % 8 * 4));
                    self.each(
                        width,
                        pieces,
                        #[inline(always)]
                        |bytes: [u8; 8]| {
                            let spread =
                                f._mm512_permutexvar_epi32(words, f._mm512_set1_epi64(cast(bytes)));
                            f._mm512_permutexvar_ps(f._mm512_srlv_epi32(spread, shifts), low)
                        },
                    )
                }
                6 => {
                    let (pairs, shifts) =
                        (lanes(|i| i * 6 / 8 * 0x0101 + 0x0100), lanes(|i| i * 6 % 8));
                    let sign = f._mm512_set1_epi32(i32::MIN);
                    self.each(
                        width,
                        pieces,
                        #[inline(always)]
                        |bytes: [u8; 12]| {
                            let [a, b, c]: [u32; 3] = cast(bytes);
                            let all = f._mm512_broadcast_i32x4(cast([a, b, c, 0]));
                            let codes =
                                f._mm512_srlv_epi32(bw._mm512_shuffle_epi8(all, pairs), shifts);
                            let sign = f._mm512_and_si512(f._mm512_slli_epi32::<26>(codes), sign);
                            cast(f._mm512_or_si512(
                                cast(f._mm512_permutex2var_ps(low, codes, high)),
                                sign,
                            ))
                        },
                    )
                }
                // E5M2 is the top byte of an f16.
                _ if format == Format::E5M2 => self.each(
                    width,
                    pieces,
                    #[inline(always)]
                    |bytes: [u8; 16]| {
                        f._mm512_cvtph_ps(
                            avx2._mm256_slli_epi16::<8>(avx2._mm256_cvtepu8_epi16(cast(bytes))),
                        )
                    },
                ),
                // E4M3's fields are an f16's of 2^-8 its value. Only NaN carries into the top exponent bit.
                _ => self.each(
                    width,
                    pieces,
                    #[inline(always)]
                    |bytes: [u8; 16]| {
                        let splat = |bits: u16| cast([bits; LANES]);
                        let placed =
                            avx2._mm256_slli_epi16::<7>(avx2._mm256_cvtepi8_epi16(cast::<
                                _,
                                __m128i,
                            >(
                                bytes
                            )));
                        let fields = avx2._mm256_and_si256(placed, splat(0xBF80));
                        let nan = avx2._mm256_and_si256(
                            avx2._mm256_add_epi16(fields, splat(0x80)),
                            splat(0x4000),
                        );
                        f._mm512_mul_ps(
                            f._mm512_cvtph_ps(avx2._mm256_or_si256(fields, nan)),
                            f._mm512_set1_ps(256.0),
                        )
                    },
                ),
            },
        );
    }

    /// `decode` takes the `BYTES` that hold a vector of codes.
    #[inline(always)]
    fn each<'a, const BYTES: usize>(
        &self,
        width: usize,
        pieces: impl Iterator<Item = Piece<'a>>,
        decode: impl Fn([u8; BYTES]) -> __m512,
    ) {
        let (f, shift) = (self.simd.avx512f, (width / LANES).trailing_zeros());
        for Piece { bytes, scales, out } in pieces {
            let vectors = out.as_chunks_mut::<LANES>().0.iter_mut().zip(bytes.as_chunks().0);
            if scales.is_empty() {
                for (out, &bytes) in vectors {
                    *out = cast(decode(bytes));
                }
            } else {
                for (i, (out, &bytes)) in vectors.enumerate() {
                    let scale = f._mm512_set1_ps(f32::from_bits(scales[i >> shift]));
                    *out = cast(f._mm512_mul_ps(decode(bytes), scale));
                }
            }
        }
    }
}
