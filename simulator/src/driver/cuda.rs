//! The calls of `libcuda` that have no twin in HIP. Their numbers are those of `cuda.h`.

use super::common::{Rows, copy};
use super::{In, Out, always, call, export};
use crate::Chip;
use crate::device::{Device, Error, Object, Result, refuse};
use crate::tensor_map::TensorMap;
use std::ffi::{CStr, c_char};

/// The one context's handle.
const CONTEXT: usize = 0xC0DA;

/// The compute capability of the device with this number.
fn capability(device: &Device, number: i32) -> Result<u32> {
    match device.chip() {
        Chip::Nvidia(capability) if number == 0 => Ok(capability),
        Chip::Nvidia(_) => Err(Error::InvalidDevice),
        Chip::Amd(_) => Err(Error::NoDevice),
    }
}

fn attribute(chip: Chip, capability: u32, attribute: usize) -> Result<u32> {
    Ok(match attribute {
        1 => 1024,
        2..=4 => chip.max_block()[attribute - 2],
        5..=7 => chip.max_grid()[attribute - 5],
        8 => 48 << 10,
        10 => 32,
        16 => chip.multiprocessors() as u32,
        75 => capability / 10,
        76 => capability % 10,
        97 => chip.shared_bytes() as u32,
        _ => {
            return Err(refuse(
                Error::InvalidValue,
                format!("device attribute {attribute} is not simulated"),
            ));
        }
    })
}

/// An error's name, and what it means.
fn describe(status: i32) -> [&'static CStr; 2] {
    match status {
        0 => [c"CUDA_SUCCESS", c"no error"],
        1 => [c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"],
        2 => [c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"],
        209 => [c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"the PTX is for another chip"],
        218 => [c"CUDA_ERROR_INVALID_PTX", c"the PTX could not be read"],
        222 => [c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is of a later version"],
        400 => [c"CUDA_ERROR_INVALID_HANDLE", c"invalid handle"],
        500 => [c"CUDA_ERROR_NOT_FOUND", c"the module has no such kernel"],
        700 => [c"CUDA_ERROR_ILLEGAL_ADDRESS", c"a kernel went out of bounds"],
        702 => [c"CUDA_ERROR_LAUNCH_TIMEOUT", c"a kernel did not finish"],
        716 => [c"CUDA_ERROR_MISALIGNED_ADDRESS", c"a kernel made a misaligned access"],
        719 => [c"CUDA_ERROR_LAUNCH_FAILED", c"a kernel had a fault"],
        _ => [c"CUDA_ERROR_UNKNOWN", c"the simulator refused the call"],
    }
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct End {
    x_bytes: usize,
    y: usize,
    /// 1 for the host, and 2 for the device.
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Copy2d {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

impl End {
    fn rows(self) -> Rows {
        let on_device = self.memory_type != 1;
        let start = if on_device { self.device } else { self.host };
        Rows { on_device, address: start + self.y * self.pitch + self.x_bytes, pitch: self.pitch }
    }
}

export! {
    [cuInit]() {
        always(|device| capability(device, 0).map(drop))
    }
    [cuDriverGetVersion](version: Out<i32>) {
        // PTX 8.x came with CUDA 12.x, and 9.0 with 13.0.
        always(|device| {
            let tenths = (10.0 * device.setup.settings.max_ptx.unwrap_or(9.0)).round() as i32;
            version.set((tenths / 10 + 4) * 1000 + tenths % 10 * 10)
        })
    }
    [cuGetErrorName](status: i32, name: Out<*const c_char>) {
        name.set(describe(status)[0].as_ptr()).map_or(1, |()| 0)
    }
    [cuGetErrorString](status: i32, text: Out<*const c_char>) {
        text.set(describe(status)[1].as_ptr()).map_or(1, |()| 0)
    }
    [cuGetExportTable]() {
        Error::NotSupported as i32
    }

    [cuDeviceGetCount](count: Out<i32>) {
        always(|device| capability(device, 0).and(count.set(1)))
    }
    [cuDeviceGet](handle: Out<i32>, number: i32) {
        always(|device| capability(device, number).and(handle.set(number)))
    }
    [cuDeviceGetName](name: Out<u8>, room: i32) {
        always(|device| name.set_text(&device.chip().model(), room))
    }
    [cuDeviceTotalMem_v2](bytes: Out<usize>) {
        always(|device| bytes.set(device.capacity()))
    }
    [cuDeviceGetAttribute](value: Out<u32>, which: u32, number: i32) {
        always(|device| {
            value.set(attribute(device.chip(), capability(device, number)?, which as usize)?)
        })
    }
    [cuDevicePrimaryCtxRetain, cuCtxGetCurrent](context: Out<usize>) {
        always(|_| context.set(CONTEXT))
    }
    [cuCtxSetCurrent](context: usize) {
        always(|_| [0, CONTEXT].contains(&context).then_some(()).ok_or(Error::InvalidHandle))
    }
    [cuCtxGetStreamPriorityRange](least: Out<i32>, greatest: Out<i32>) {
        call(|_| least.set(0).and(greatest.set(0)))
    }
    [cuCtxSynchronize]() {
        call(|_| Ok(()))
    }

    [cuMemcpy2DAsync_v2](description: In<Copy2d>, stream: usize) {
        match description.slice(1) {
            Ok(&[Copy2d { from, to, width, height }]) => {
                copy(to.rows(), from.rows(), width, height, stream)
            }
            _ => Error::InvalidValue as i32,
        }
    }
    [cuFuncSetAttribute](function: usize, which: u32, value: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
        call(|device| {
            let most = device.chip().shared_bytes();
            let Object::Function(kernel, allowed) = device.object(function)? else {
                return Err(Error::InvalidHandle);
            };
            if which != MAX_DYNAMIC_SHARED_SIZE_BYTES {
                return Err(refuse(
                    Error::InvalidValue,
                    format!("function attribute {which} is not simulated"),
                ));
            } else if value < 0 || kernel.static_shared + value as usize > most {
                return Err(refuse(
                    Error::InvalidValue,
                    format!("{value} bytes of shared memory are past the chip's {most}"),
                ));
            }
            *allowed = value as usize;
            Ok(())
        })
    }
    [cuTensorMapEncodeTiled](
        map: Out<TensorMap>,
        element_type: u32,
        rank: u32,
        address: u64,
        sizes: In<u64>,
        strides: In<u64>,
        tile: In<u32>,
        element_strides: In<u32>,
        interleave: u32,
        swizzle: u32,
        _l2_promotion: u32,
        fill: u32,
    ) {
        call(|device| {
            let refused =
                |rule| refuse(Error::InvalidValue, format!("cannot make a tensor map: {rule}"));
            let rank = rank as usize;
            if capability(device, 0)? < 90 {
                return Err(Error::NotSupported);
            } else if !map.0.addr().is_multiple_of(64) || !(1..=5).contains(&rank) {
                return Err(refused("it must start on 64 bytes, and have from 1 to 5 axes"));
            }
            let plain = interleave == 0
                && fill == 0
                && element_strides.slice(rank)?.iter().all(|&it| it == 1);
            let element = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4].get(element_type as usize);
            let swizzle = [16, 32, 64, 128].get(swizzle as usize);
            let (Some(&element), Some(&swizzle), true) = (element, swizzle, plain) else {
                return Err(refused("only dense, zero-filled tiles of whole bytes are simulated"));
            };
            let strides = [&[element], strides.slice(rank - 1)?].concat();
            map.set(
                TensorMap::new(address, sizes.slice(rank)?, &strides, tile.slice(rank)?, swizzle)
                    .map_err(refused)?,
            )
        })
    }
}
