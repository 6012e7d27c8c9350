//! Tensor maps: the descriptions of global tensors that Hopper's copy engine (TMA) reads.

use crate::fault::{Fault, Result};
use crate::memory::Memory;
use bytemuck::{Pod, Zeroable};

const MAGIC: u64 = u64::from_le_bytes(*b"tensrmap");

/// A tiled tensor map, in the 128 bytes that CUDA leaves opaque. Axes are innermost first.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TensorMap {
    magic: u64,
    address: u64,
    sizes: [u64; 5],
    /// In bytes. The first is the size of an element.
    strides: [u64; 5],
    /// The sizes of the tile that one copy moves.
    tile: [u32; 5],
    pub rank: u32,
    /// The span of the swizzle in bytes, or 16 for none.
    pub swizzle: u32,
    padding: u32,
}

/// Where a byte of shared memory lies under a swizzle of this span. As many bits as number the
/// 16-byte chunks of a span are XORed with those that number the 128-byte lines.
pub fn swizzled(address: usize, span: usize) -> usize {
    address ^ ((address / 128 % (span / 16)) * 16)
}

impl TensorMap {
    /// Makes the checks that NVIDIA documents for `cuTensorMapEncodeTiled`, and names the first
    /// rule that is broken.
    pub fn new(
        address: u64,
        sizes: &[u64],
        strides: &[u64],
        tile: &[u32],
        swizzle: u32,
    ) -> Result<Self, &'static str> {
        let row_bytes = u64::from(tile[0]) * strides[0];
        let rules = [
            (address.is_multiple_of(16), "the address must be a multiple of 16"),
            (sizes.iter().all(|size| (1..=1 << 32).contains(size)), "sizes must be from 1 to 2^32"),
            (
                strides[1..].iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40),
                "strides must be multiples of 16 bytes, under 2^40",
            ),
            (
                (1..sizes.len())
                    .all(|axis| strides[axis] >= strides[axis - 1].saturating_mul(sizes[axis - 1])),
                "each stride must span the axis inside it",
            ),
            (
                tile.iter().all(|size| (1..=256).contains(size)),
                "a tile's sizes must be from 1 to 256",
            ),
            (row_bytes.is_multiple_of(16), "a tile's rows must be multiples of 16 bytes"),
            (swizzle == 16 || row_bytes <= swizzle.into(), "a tile's rows must fit the swizzle"),
            (
                swizzle == 16 || row_bytes >= swizzle.into(),
                "rows under the swizzle's span are not simulated",
            ),
        ];
        if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(rule);
        }
        let rank = sizes.len();
        let mut map = Self { magic: MAGIC, address, rank: rank as u32, swizzle, ..Self::zeroed() };
        map.sizes[..rank].copy_from_slice(sizes);
        map.strides[..rank].copy_from_slice(strides);
        map.tile[..rank].copy_from_slice(tile);
        Ok(map)
    }

    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        let map: Self = bytemuck::pod_read_unaligned(bytes);
        let unmade = || Fault::Misuse("the driver did not make this tensor map".into());
        Some(map).filter(|map| map.magic == MAGIC).ok_or_else(unmade)
    }

    /// The tile whose first element is at `corner`, row by row. What lies outside the tensor is zero.
    pub fn tile_at(&self, corner: &[i64], memory: &Memory) -> Result<Vec<u8>> {
        let (element, width) = (self.strides[0] as i64, i64::from(self.tile[0]));
        if (corner[0] * element) % 16 != 0 {
            return Err(Fault::Misaligned("a tile must start on 16 bytes of its row".into()));
        }
        let rows: u32 = self.tile[1..corner.len()].iter().product();
        let mut tile = vec![0; rows as usize * (width * element) as usize];
        let (first, end) = (corner[0].max(0), (corner[0] + width).min(self.sizes[0] as i64));
        for (row, bytes) in tile.chunks_mut((width * element) as usize).enumerate() {
            let (mut rest, mut inside, mut offset) = (row as i64, first < end, first * element);
            for (axis, start) in corner.iter().enumerate().skip(1) {
                let place = start + rest % i64::from(self.tile[axis]);
                inside &= (0..self.sizes[axis] as i64).contains(&place);
                offset = offset.wrapping_add(place.wrapping_mul(self.strides[axis] as i64));
                rest /= i64::from(self.tile[axis]);
            }
            if inside {
                let [from, to] = [first, end].map(|col| ((col - corner[0]) * element) as usize);
                memory.read(self.address + offset as u64, &mut bytes[from..to])?;
            }
        }
        Ok(tile)
    }
}
