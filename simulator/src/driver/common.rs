//! The calls that CUDA and HIP have in common, which differ only in name.

use super::{In, Out, Status, always, call, export};
use crate::device::{Device, Error, Event, Object, Result, refuse};
use crate::machine::Launch;
use std::ffi::c_char;
use std::sync::Arc;
use std::time::Instant;

/// One end of a copy.
#[derive(Clone, Copy)]
pub struct Rows {
    pub on_device: bool,
    pub address: usize,
    pub pitch: usize,
}

/// Copies `height` rows of `width` bytes.
pub fn copy(to: Rows, from: Rows, width: usize, height: usize, stream: usize) -> Status {
    let command = move |device: &mut Device| {
        let outside = |fault| refuse(Error::InvalidValue, format!("a copy is {fault}"));
        let mut bytes = vec![0; if from.on_device { width } else { 0 }];
        for row in (0..height).filter(|_| width > 0) {
            let [target, source] = [to, from].map(|rows| rows.address + row * rows.pitch);
            let bytes = match from.on_device {
                true => device
                    .memory
                    .read(source as u64, &mut bytes)
                    .map(|()| &bytes[..])
                    .map_err(outside)?,
                false => In(std::ptr::with_exposed_provenance(source)).slice(width)?,
            };
            match to.on_device {
                true => device.memory.write(target as u64, bytes).map_err(outside)?,
                false => Out(std::ptr::with_exposed_provenance_mut(target)).fill(bytes)?,
            }
        }
        Ok(())
    };
    let fits = width <= to.pitch.min(from.pitch);
    call(
        |device| {
            if fits { device.submit(stream, Arc::new(command)) } else { Err(Error::InvalidValue) }
        },
    )
}

fn copy_bytes(to: (usize, bool), from: (usize, bool), len: usize, stream: usize) -> Status {
    let [to, from] = [to, from].map(|(address, on_device)| Rows { on_device, address, pitch: len });
    copy(to, from, len, 1, stream)
}

fn graph(device: &mut Device, handle: usize) -> Result<Vec<crate::device::Command>> {
    let Object::Graph(commands) = device.object(handle)? else { return Err(Error::InvalidHandle) };
    Ok(commands.clone())
}

fn event(device: &mut Device, handle: usize) -> Result<&mut Event> {
    let Object::Event(recorded) = device.object(handle)? else { return Err(Error::InvalidHandle) };
    Ok(recorded)
}

export! {
    [cuDeviceGetPCIBusId, hipDeviceGetPCIBusId](id: Out<u8>, room: i32, _device: i32) {
        always(|_| id.set_text("0000:00:00.0", room))
    }
    [cuMemGetInfo_v2, hipMemGetInfo](free: Out<usize>, total: Out<usize>) {
        call(|device| {
            free.set(device.capacity() - device.memory.used).and(total.set(device.capacity()))
        })
    }

    [cuMemAlloc_v2, cuMemAllocAsync, hipMalloc](address: Out<u64>, size: usize) {
        call(|device| address.set(device.allocate(size)?))
    }
    [cuMemFree_v2, cuMemFreeAsync, hipFree](address: u64) {
        call(|device| {
            (address == 0 || device.memory.free(address)).then_some(()).ok_or(Error::InvalidValue)
        })
    }
    [cuMemAllocHost_v2, hipHostMalloc](address: Out<usize>, size: usize) {
        call(|device| address.set(device.allocate_host(size)?))
    }
    [cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync](to: usize, from: usize, len: usize, stream: usize) {
        copy_bytes((to, true), (from, false), len, stream)
    }
    [cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync](to: usize, from: usize, len: usize, stream: usize) {
        copy_bytes((to, false), (from, true), len, stream)
    }
    [cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync](to: usize, from: usize, len: usize, stream: usize) {
        copy_bytes((to, true), (from, true), len, stream)
    }

    [cuModuleLoadData, hipModuleLoadData](module: Out<usize>, text: In<c_char>) {
        call(|device| module.set(device.load(text.text()?)?))
    }
    [cuModuleGetFunction, hipModuleGetFunction](
        function: Out<usize>,
        module: usize,
        name: In<c_char>,
    ) {
        call(|device| function.set(device.function(module, name.text()?)?))
    }
    [cuLaunchKernel, hipModuleLaunchKernel](
        function: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        dynamic_shared: u32,
        stream: usize,
        arguments: In<In<u8>>,
    ) {
        call(|device| {
            let &mut Object::Function(ref kernel, allowed) = device.object(function)? else {
                return Err(Error::InvalidHandle);
            };
            let mut parameters = Vec::new();
            for (place, argument) in
                kernel.parameters.iter().zip(arguments.slice(kernel.parameters.len())?)
            {
                parameters.resize(place.start, 0);
                parameters.extend(argument.slice(place.len())?);
            }
            let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
            let (kernel, dynamic_shared) = (kernel.clone(), dynamic_shared as usize);
            device.launch(
                stream,
                Launch { kernel, grid, block, dynamic_shared, parameters },
                allowed,
            )
        })
    }

    [cuStreamCreate, cuStreamCreateWithPriority, hipStreamCreateWithFlags](stream: Out<usize>) {
        call(|device| stream.set(device.insert(Object::Stream(None))))
    }
    [cuStreamSynchronize, hipStreamSynchronize](stream: usize) {
        call(|device| match device.capture(stream)? {
            Some(_) => {
                Err(refuse(Error::NotWhileCapturing, "a stream is waited for while it is captured"))
            }
            None => Ok(()),
        })
    }
    [cuEventCreate, hipEventCreateWithFlags](handle: Out<usize>) {
        call(|device| handle.set(device.insert(Object::Event(Event::New))))
    }
    [cuEventRecord, hipEventRecord](handle: usize, stream: usize) {
        call(|device| {
            let now = if device.capture(stream)?.is_some() {
                Event::Captured
            } else {
                Event::Happened(Instant::now())
            };
            event(device, handle).map(|event| *event = now)
        })
    }
    [cuEventSynchronize, hipEventSynchronize](handle: usize) {
        call(|device| match event(device, handle)? {
            Event::Captured => Err(Error::NotWhileCapturing),
            Event::New | Event::Happened(_) => Ok(()),
        })
    }
    [cuStreamWaitEvent, hipStreamWaitEvent](stream: usize, handle: usize) {
        call(|device| device.capture(stream).map(drop).and(event(device, handle).map(drop)))
    }
    [cuEventElapsedTime, cuEventElapsedTime_v2, hipEventElapsedTime](
        milliseconds: Out<f32>,
        start: usize,
        end: usize,
    ) {
        call(|device| {
            let events = (*event(device, start)?, *event(device, end)?);
            let (Event::Happened(start), Event::Happened(end)) = events else {
                return Err(Error::InvalidHandle);
            };
            milliseconds.set(1e3 * end.saturating_duration_since(start).as_secs_f32())
        })
    }

    [cuStreamBeginCapture_v2, hipStreamBeginCapture](stream: usize) {
        call(|device| {
            device
                .capture(stream)?
                .replace(Vec::new())
                .map_or(Ok(()), |_| Err(Error::NotWhileCapturing))
        })
    }
    [cuStreamEndCapture, hipStreamEndCapture](stream: usize, graph: Out<usize>) {
        call(|device| {
            let commands = device.capture(stream)?.take().ok_or(Error::InvalidValue)?;
            graph.set(device.insert(Object::Graph(commands)))
        })
    }
    [cuGraphGetNodes, hipGraphGetNodes](handle: usize, _nodes: Out<usize>, count: Out<usize>) {
        // CubeCL lists the nodes to look for allocations, which are never captured here.
        call(|device| graph(device, handle).and(count.set(0)))
    }
    [cuGraphInstantiateWithFlags, hipGraphInstantiate](executable: Out<usize>, handle: usize) {
        call(|device| {
            graph(device, handle).and_then(|it| executable.set(device.insert(Object::Graph(it))))
        })
    }
    [cuGraphUpload, hipGraphUpload](handle: usize) {
        call(|device| graph(device, handle).map(drop))
    }
    [cuGraphLaunch, hipGraphLaunch](handle: usize, stream: usize) {
        call(|device| {
            graph(device, handle)?.into_iter().try_for_each(|it| device.submit(stream, it))
        })
    }

    [cuMemFreeHost, hipFreeHost, cuModuleUnload, hipModuleUnload,
     cuStreamDestroy_v2, hipStreamDestroy, cuEventDestroy_v2, hipEventDestroy,
     cuGraphDestroy, hipGraphDestroy, cuGraphExecDestroy, hipGraphExecDestroy](handle: usize) {
        always(|device| device.remove(handle))
    }
}
