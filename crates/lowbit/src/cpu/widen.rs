//! Decoding and scaling weights in one pass, with AVX-512. With few rows of activations this is most
//! of a product's work, and the compiler finds neither the table lookups nor the f16 conversion.

use super::dot::{LANES, Staged, WEIGHT_ROWS};
use lowbit_formats::{Format, codec};
use pulp::{Simd, cast, x86::V4};
use std::arch::x86_64::{__m128i, __m512, __m512i, _MM_HINT_T0};

/// A decoder of one format.
pub(crate) struct Widener {
    simd: V4,
    format: Format,
    /// The values of the first 32 codes.
    table: [__m512; 2],
}

/// Some columns of a few rows of codes. With fewer rows than a group, the last is repeated.
pub(crate) struct Group<'a> {
    pub bytes: [&'a [u8]; WEIGHT_ROWS],
    /// One for each block, or none.
    pub scales: [&'a [u32]; WEIGHT_ROWS],
    /// The width of a block.
    pub width: usize,
    /// The columns: whole vectors.
    pub len: usize,
    /// The bytes from a row to its place in the next group.
    pub ahead: usize,
}

/// Where a group's values go.
pub(crate) enum Sink<'a> {
    Staged(&'a mut Staged),
    /// Into their products with one row of activations, which are added to these sums.
    Sums(&'a [f32], &'a mut [f32; WEIGHT_ROWS]),
}

impl Widener {
    pub(crate) fn new(format: Format) -> Option<Self> {
        let known = format.bits() < 8 || [Format::E4M3, Format::E5M2].contains(&format);
        let value = |code: usize| codec::decode(code as u32 % (1 << format.bits()), format);
        let simd = V4::try_new().filter(|_| known)?;
        Some(Self { simd, format, table: cast(std::array::from_fn::<_, 32, _>(value)) })
    }

    /// Multiplies a group's codes by their scales.
    pub(crate) fn run(&self, group: &Group, sink: Sink) {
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
                    self.decode_into(
                        group,
                        sink,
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
                    self.decode_into(
                        group,
                        sink,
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
                _ if format == Format::E5M2 => self.decode_into(
                    group,
                    sink,
                    #[inline(always)]
                    |bytes: [u8; 16]| {
                        f._mm512_cvtph_ps(
                            avx2._mm256_slli_epi16::<8>(avx2._mm256_cvtepu8_epi16(cast(bytes))),
                        )
                    },
                ),
                // Shift the E4M3 bits into an f16's exponent and mantissa. The biases differ by 8, so
                // multiply by 256. Only NaN carries into the top exponent bit.
                _ => self.decode_into(
                    group,
                    sink,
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
    fn decode_into<const BYTES: usize>(
        &self,
        group: &Group,
        sink: Sink,
        decode: impl Fn([u8; BYTES]) -> __m512,
    ) {
        let (f, count) = (self.simd.avx512f, group.len / LANES);
        match sink {
            Sink::Staged(Staged(rows)) => self.each(
                group,
                decode,
                #[inline(always)]
                |row, i, values| rows[row].as_chunks_mut::<LANES>().0[i] = cast(values),
            ),
            Sink::Sums(x, sums) => {
                let (x, mut partial) =
                    (&x.as_chunks::<LANES>().0[..count], [f._mm512_setzero_ps(); WEIGHT_ROWS]);
                self.each(
                    group,
                    decode,
                    #[inline(always)]
                    |row, i, values| {
                        partial[row] = f._mm512_fmadd_ps(values, cast(x[i]), partial[row])
                    },
                );
                for (sum, partial) in sums.iter_mut().zip(partial) {
                    *sum += self.simd.reduce_sum_f32s(cast(partial));
                }
            }
        }
    }

    /// Shows `take` each row's number, with each of its vectors' number and values.
    #[inline(always)]
    fn each<const BYTES: usize>(
        &self,
        group: &Group,
        decode: impl Fn([u8; BYTES]) -> __m512,
        mut take: impl FnMut(usize, usize, __m512),
    ) {
        let (f, count) = (self.simd.avx512f, group.len / LANES);
        let (mut codes, mut scales) =
            ([&[][..]; WEIGHT_ROWS], [f._mm512_setzero_ps(); WEIGHT_ROWS]);
        for (codes, bytes) in codes.iter_mut().zip(group.bytes) {
            *codes = &bytes.as_chunks().0[..count];
        }
        let (scaled, per_block) = (!group.scales[0].is_empty(), group.width / LANES);
        for i in 0..count {
            if scaled && i & (per_block - 1) == 0 {
                for (scale, row) in scales.iter_mut().zip(group.scales) {
                    *scale = f._mm512_set1_ps(f32::from_bits(row[i >> per_block.trailing_zeros()]));
                }
            }
            for row in 0..WEIGHT_ROWS {
                // The processor does not foresee so many short streams, so each fetches its successor.
                if (i * BYTES) % 64 < BYTES {
                    self.simd.sse._mm_prefetch::<_MM_HINT_T0>(
                        codes[row].as_ptr().cast::<i8>().wrapping_add(i * BYTES + group.ahead),
                    );
                }
                let values = decode(codes[row][i]);
                take(row, i, if scaled { f._mm512_mul_ps(values, scales[row]) } else { values });
            }
        }
    }
}
