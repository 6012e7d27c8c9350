//! Hopper's copy engine. In the model, a copy is made at once by the whole cube.

use super::barrier::{Signal, signal};
use super::{Target, native, ptx};
use crate::Words;
use cubecl::frontend::{
    TensorMap, TensorMapArg, TensorMapPrefetch, TensorMapSwizzle, Tiled, TiledArgs,
};
use cubecl::ir::{ElemType, UIntKind};
use cubecl::{intrinsic, prelude::*, server::Handle};

/// What one copy moves: `rows` rows of `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    /// Its height: at most 256.
    pub rows: usize,
    /// Its width: a multiple of 16, and at most 128.
    pub bytes: usize,
}

impl TileShape {
    /// The bytes in all.
    pub const fn size(self) -> usize {
        self.rows * self.bytes
    }

    /// Whether 16-byte chunks are permuted on the way, over a span that is the row's width.
    pub const fn is_swizzled(self) -> bool {
        matches!(self.bytes, 32 | 64 | 128)
    }
}

/// A matrix of bytes in global memory. All but `rows` are multiples of 16.
#[derive(Clone, Copy, Debug)]
pub struct ByteMatrix {
    /// Where it starts in its buffer.
    pub offset: usize,
    /// Its height.
    pub rows: usize,
    /// Its width.
    pub bytes: usize,
    /// The distance between its rows.
    pub pitch: usize,
}

/// The engine's description of a matrix.
pub struct Descriptor;

impl CubeType for Descriptor {
    type ExpandType = NativeExpand<TensorMap<u8, Tiled>>;
}

impl LaunchArg for Descriptor {
    /// `None` serves when a kernel is only lowered to source.
    type RuntimeArg = Option<TensorMapArg<Tiled>>;
    type CompilationArg = ();

    fn register(arg: Self::RuntimeArg, launcher: &mut KernelLauncher) {
        arg.into_iter().for_each(|map| launcher.register_tensor_map(map, 1));
    }

    fn expand((): &(), builder: &mut KernelBuilder) -> Self::ExpandType {
        builder.tensor_map().into()
    }
}

/// A matrix that tiles are copied from. The model reads the same figures as the engine is given.
#[derive(CubeType, CubeLaunch)]
pub struct TileMap {
    descriptor: ComptimeOption<Descriptor>,
    offset: usize,
    rows: usize,
    bytes: usize,
    pitch: usize,
    #[cube(comptime)]
    tile: TileShape,
}

impl TileMapLaunch {
    /// Describes a matrix in `memory`.
    ///
    /// # Safety
    /// The matrix must lie inside the memory.
    pub unsafe fn of(
        memory: Option<Handle>,
        matrix: ByteMatrix,
        tile: TileShape,
        target: Target,
    ) -> Self {
        let ByteMatrix { offset, rows, bytes, pitch } = matrix;
        let describe = |memory: Handle| {
            // SAFETY: the caller vouches for the extent.
            let tensor = unsafe {
                TensorArg::from_raw_parts(
                    memory.offset_start(offset as u64),
                    [pitch, 1].into(),
                    [rows, bytes].into(),
                )
            };
            let swizzle = match tile.bytes {
                32 => TensorMapSwizzle::B32,
                64 => TensorMapSwizzle::B64,
                128 => TensorMapSwizzle::B128,
                _ => TensorMapSwizzle::None,
            };
            let tiled = TiledArgs { tile_size: [tile.rows, tile.bytes].into() };
            TensorMapArg::new(tiled, tensor, ElemType::UInt(UIntKind::U8))
                .with_swizzle(swizzle)
                .with_prefetch(TensorMapPrefetch::B256)
        };
        Self::new(
            target.is_native().then(|| memory.map(describe)).into(),
            offset,
            rows,
            bytes,
            pitch,
            tile,
        )
    }
}

/// The swizzle of the engine and of `wgmma`, as the PTX manual gives it: on the bits of an address.
#[cube]
pub(super) fn swizzled(address: usize, #[comptime] span: usize) -> usize {
    address ^ ((address >> 3) & (span - 16))
}

#[cube]
impl TileMap {
    /// Starts copying the tile at a row and a byte column to `to` bytes into `shared`. What lies
    /// outside the matrix is zero. The barrier at that offset is told of the bytes as they land.
    pub fn load(
        &self,
        memory: &Words,
        corner: (usize, usize),
        shared: &mut Words,
        to: usize,
        barrier: usize,
        #[comptime] target: Target,
    ) {
        let (row, col) = corner;
        let tile = comptime![self.tile];
        #[comptime]
        match &self.descriptor {
            ComptimeOption::Some(descriptor) => copy_tile(
                descriptor,
                address(&*shared, to, target),
                address(&*shared, barrier, target),
                col as u32,
                row as u32,
            ),
            ComptimeOption::None => {
                for at in range_stepped(UNIT_POS as usize * 4, tile.size(), CUBE_DIM as usize * 4) {
                    let (down, across) = (row + at / tile.bytes, col + at % tile.bytes);
                    let inside = down < self.rows && across < self.bytes;
                    let word = memory.read_if(
                        inside,
                        (self.offset + down * self.pitch + across) / 4,
                        1usize,
                    );
                    shared.set(
                        if tile.is_swizzled() { swizzled(to + at, tile.bytes) } else { to + at }
                            / 4,
                        word[0],
                    );
                }
                signal(Signal::Landed, shared, barrier, tile.size() as u32, UNIT_POS == 0, target);
            }
        }
    }
}

#[cube]
fn copy_tile(descriptor: &Descriptor, to: u32, barrier: u32, col: u32, row: u32) {
    intrinsic!(|scope| {
        let numbers = [to, barrier, col, row].map(|number| number.read_value(scope));
        native::statement(
            scope,
            ptx::COPY_TILE.to_owned(),
            [&[descriptor.value(scope)], &numbers[..]].concat(),
        );
    })
}

#[cube]
fn address_of(word: &u32) -> u32 {
    intrinsic!(|scope| native::expression(
        scope,
        ptx::SHARED_ADDRESS.to_owned(),
        vec![word.value(scope)]
    ))
}

/// The address of a byte of shared memory. In the model, the memory starts at zero.
#[cube]
pub fn address(shared: &Words, offset: usize, #[comptime] target: Target) -> u32 {
    if target.is_native() {
        address_of(shared.address(0usize)) + offset as u32
    } else {
        offset as u32
    }
}
