//! Moving codes between packed bytes and one to a lane. Every loop here vectorises.

/// The most values that are staged on the stack at once.
pub(crate) const CHUNK: usize = 1024;

/// The byte in which code `index` starts. Counting bits would overflow a 32-bit `usize`.
#[inline(always)]
fn byte_of(index: usize, bits: u32) -> usize {
    (index as u64 * u64::from(bits) / 8) as usize
}

/// The code at `index`.
#[inline(always)]
pub(crate) fn code(bytes: &[u8], bits: u32, index: usize) -> u32 {
    let start = byte_of(index, bits);
    let field = |i: usize| u32::from(bytes[start + i]) << (8 * i);
    match bits {
        32 => field(0) | field(1) | field(2) | field(3),
        16 => field(0) | field(1),
        8 => field(0),
        _ => {
            let shift = index as u32 % 8 * bits % 8;
            ((field(0) | if shift + bits > 8 { field(1) } else { 0 }) >> shift) & ((1 << bits) - 1)
        }
    }
}

/// Sets the code at `index`, and leaves the bits around it as they are.
pub(crate) fn set_code(bytes: &mut [u8], bits: u32, index: usize, code: u32) {
    let shift = index as u32 % 8 * bits % 8;
    let (mask, code) = (((1u64 << bits) - 1) << shift, u64::from(code) << shift);
    let touched = &mut bytes[byte_of(index, bits)..][..(shift + bits).div_ceil(8) as usize];
    for (i, byte) in touched.iter_mut().enumerate() {
        *byte = *byte & !(mask >> (8 * i)) as u8 | (code >> (8 * i)) as u8;
    }
}

/// Starts loading the next chunk, so that memory is busy while this one is worked on.
#[inline(always)]
fn prefetch(bytes: &[u8], start: usize, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.iter().skip(start).take(len).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(line).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (bytes, start, len);
}

/// Sets `out` to `map` of the codes from `first` on: at most [`CHUNK`] of them.
#[inline(always)]
pub(crate) fn load(
    bytes: &[u8],
    bits: u32,
    first: usize,
    out: &mut [u32],
    map: impl Fn(u32) -> u32,
) {
    #[inline(always)]
    fn each<const N: usize>(bytes: &[u8], out: &mut [u32], map: impl Fn([u8; N]) -> u32) {
        for (out, &field) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
            *out = map(field);
        }
    }
    prefetch(bytes, byte_of(first + CHUNK, bits), out.len() * bits as usize / 8);
    match bits {
        32 => each(&bytes[first * 4..], out, |field| map(u32::from_le_bytes(field))),
        16 => each(&bytes[first * 2..], out, |field| map(u16::from_le_bytes(field).into())),
        8 => each(&bytes[first..], out, |[field]| map(field.into())),
        _ => {
            // Unpacking starts from a whole byte, up to three codes early.
            let (early, mut codes) = (first % 4, [0; CHUNK + 4]);
            unpack(&bytes[byte_of(first - early, bits)..], bits, &mut codes[..early + out.len()]);
            each(&codes[early..], out, |[field]| map(field.into()));
        }
    }
}

/// Fills `out` with `map` of each value and its position: at most [`CHUNK`] of them.
#[inline(always)]
pub(crate) fn store(values: &[u32], bits: u32, out: &mut [u8], map: impl Fn(u32, u32) -> u32) {
    #[inline(always)]
    fn each<const N: usize>(values: &[u32], out: &mut [u8], map: impl Fn(u32, u32) -> [u8; N]) {
        for (position, (out, &value)) in
            out.as_chunks_mut::<N>().0.iter_mut().zip(values).enumerate()
        {
            *out = map(value, position as u32);
        }
    }
    match bits {
        32 => each(values, out, |value, position| map(value, position).to_le_bytes()),
        16 => each(values, out, |value, position| (map(value, position) as u16).to_le_bytes()),
        8 => each(values, out, |value, position| [map(value, position) as u8]),
        _ => {
            let mut codes = [0; CHUNK];
            each(values, &mut codes, |value, position| [map(value, position) as u8]);
            pack(&codes[..values.len()], bits, out);
        }
    }
}

/// Spreads 4-bit or 6-bit codes to one in each byte of `codes`.
#[inline(always)]
fn unpack(bytes: &[u8], bits: u32, codes: &mut [u8]) {
    let done = if bits == 4 {
        let pairs = codes.as_chunks_mut::<2>().0;
        for (pair, &byte) in pairs.iter_mut().zip(bytes) {
            let byte = u16::from(byte);
            *pair = ((byte | byte << 4) & 0x0F0F).to_le_bytes();
        }
        2 * pairs.len()
    } else {
        let quads = codes.as_chunks_mut::<4>().0;
        for (quad, &[a, b, c]) in quads.iter_mut().zip(bytes.as_chunks::<3>().0) {
            *quad = [a & 0x3F, (a >> 6 | b << 2) & 0x3F, (b >> 4 | c << 4) & 0x3F, c >> 2];
        }
        4 * quads.len()
    };
    for (index, rest) in codes.iter_mut().enumerate().skip(done) {
        *rest = code(bytes, bits, index) as u8;
    }
}

/// Packs 4-bit or 6-bit codes, one in each byte of `codes`. Spare bits of the last byte are zero.
#[inline(always)]
fn pack(codes: &[u8], bits: u32, bytes: &mut [u8]) {
    let (quads, rest) = codes.as_chunks::<4>();
    let (whole, tail) = bytes.split_at_mut(quads.len() * bits as usize / 2);
    if bits == 4 {
        for (byte, &pair) in whole.iter_mut().zip(codes.as_chunks::<2>().0) {
            let pair = u16::from_le_bytes(pair);
            *byte = (pair | pair >> 4) as u8;
        }
    } else {
        for (triple, &[a, b, c, d]) in whole.as_chunks_mut::<3>().0.iter_mut().zip(quads) {
            *triple = [a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2];
        }
    }
    let last = rest.iter().rev().fold(0u32, |word, &code| word << bits | u32::from(code));
    let len = (rest.len() * bits as usize).div_ceil(8);
    tail[..len].copy_from_slice(&last.to_le_bytes()[..len]);
}

/// Packs codes that are one to a byte. Bits above their width are dropped.
pub(crate) fn pack_all(codes: &[u8], bits: u32) -> Vec<u8> {
    let masked: Vec<_> = codes.iter().map(|code| code & ((1 << bits) - 1)).collect();
    let mut bytes = vec![0; (codes.len() * bits as usize).div_ceil(8)];
    pack(&masked, bits, &mut bytes);
    bytes
}

/// The first `len` packed codes, one to a byte.
pub(crate) fn unpack_all(bytes: &[u8], bits: u32, len: usize) -> Vec<u8> {
    let mut codes = vec![0; len];
    unpack(bytes, bits, &mut codes);
    codes
}
