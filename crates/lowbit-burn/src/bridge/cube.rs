//! Burn's GPU backends. lowbit wraps their CubeCL client, and shares its buffers.

use super::fusion::Deferrable;
use super::{Bridge, Op, burn_type, lowbit_type, primitive, tagged};
use crate::{Error, Result};
use burn::backend::ops::IntTensorOps;
use burn::backend::quantization::{QParamTensor, QuantScheme, QuantStore};
use burn::backend::{BackendTensor, TensorMetadata};
use burn::tensor::{DType, IntDType, Shape};
use burn_cubecl::cubecl::server::Handle;
use burn_cubecl::cubecl::zspace::metadata::Metadata;
use burn_cubecl::tensor::{CubeTensor, QParams};
use burn_cubecl::{CubeBackend, CubeDevice};
use lowbit::{Device, Layout, Packing, Quantized, Tensor};
use std::sync::{PoisonError, RwLock};

/// One of Burn's devices, as lowbit sees it.
#[derive(Clone)]
struct Shared {
    burn: CubeDevice,
    lowbit: Device,
    rehearsal: Device,
}

/// Each device is wrapped once, so that its self-checks run once.
static DEVICES: RwLock<Vec<Shared>> = RwLock::new(Vec::new());

impl Shared {
    fn of(device: &CubeDevice) -> Result<Self> {
        let find = |devices: &[Self]| devices.iter().find(|it| it.burn == *device).cloned();
        if let Some(shared) = find(&DEVICES.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(shared);
        }
        let lowbit = Device::from_client(device.client());
        let new = Self { burn: device.clone(), rehearsal: lowbit.rehearsal()?, lowbit };
        let mut devices = DEVICES.write().unwrap_or_else(PoisonError::into_inner);
        Ok(find(&devices).unwrap_or_else(|| devices.push_mut(new).clone()))
    }

    fn wrap(&self, mut handle: Handle, dtype: lowbit::DType, layout: Layout) -> Result<Tensor> {
        // Kernels read whole words, and CubeCL pads each allocation to more than one.
        let lacking = handle.size_in_used().next_multiple_of(4) - handle.size_in_used();
        handle.offset_end = handle.offset_end.map(|end| end.saturating_sub(lacking));
        Ok(self.lowbit.wrap(handle, dtype, layout)?)
    }

    fn borrow_as(&self, tensor: CubeTensor, dtype: lowbit::DType) -> Result<Tensor> {
        let CubeTensor { handle, meta, .. } = burn_cubecl::kernel::untile(tensor);
        self.wrap(
            handle,
            dtype,
            Layout::strided(meta.shape().to_vec(), meta.strides().to_vec(), 0)?,
        )
    }

    fn borrow(&self, tensor: CubeTensor) -> Result<Tensor> {
        let dtype = lowbit_type(tensor.dtype)?;
        self.borrow_as(tensor, dtype)
    }

    fn borrow_all(&self, tensors: Vec<BackendTensor<CubeBackend>>) -> Result<Vec<Tensor>> {
        tensors.into_iter().map(|tensor| self.borrow(primitive(tensor))).collect()
    }

    fn lend(&self, tensor: &Tensor) -> Result<CubeTensor> {
        let tensor = tensor.contiguous()?;
        let handle = tensor.handle().expect("results are beside their operands");
        let spare = handle.size_in_used() - tensor.size_bytes() as u64;
        Ok(CubeTensor::new_contiguous(
            self.lowbit.client().expect("it wraps a client").clone(),
            self.burn.clone(),
            tensor.shape().to_vec().into(),
            handle.offset_end(spare),
            burn_type(tensor.dtype()),
        ))
    }

    /// A view of one of Burn's quantized tensors, whose scheme has been checked.
    fn import(&self, tensor: CubeTensor, packing: &Packing) -> Result<Quantized> {
        let (scheme, stored) = (packing.scheme(), tensor.scheme());
        if tensor.meta.is_tiled() {
            return Err(Error::Conversion("it is tiled for one of Burn's own kernels".into()));
        }
        // Burn counts strides in stored units, each of which holds several codes of one axis.
        let mut strides: Vec<_> =
            tensor.meta.strides().iter().map(|stride| stride * stored.num_quants()).collect();
        if let QuantStore::PackedU32(axis) | QuantStore::PackedNative(axis) = stored.store {
            strides[packing.shape().len() - 1 - axis] /= stored.num_quants();
        }
        let layout = Layout::strided(packing.shape(), strides, 0)?;
        let codes = self.wrap(tensor.handle.clone(), scheme.element(), layout)?;
        let scales = tensor.scales().expect("a quantized tensor has scales");
        let scales = match scales.dtype {
            DType::U8 => self.borrow_as(scales, scheme.scale_dtype())?,
            _ => self.borrow(scales)?,
        };
        let global = tensor.global().map(|global| self.borrow(global)).transpose()?;
        Ok(Quantized::from_parts(scheme, &codes, &scales, global.as_ref())?)
    }
}

/// One of Burn's quantized tensors. It keeps codes and scales in one allocation, so parts are
/// joined on the device unless they came from one.
fn export(parts: Vec<CubeTensor>, packing: &Packing, scheme: QuantScheme) -> CubeTensor {
    let CubeTensor { client, device, handle: first, .. } = parts[0].clone();
    let id = |handle: &Handle| handle.memory.clone().binding().id();
    let together = parts.iter().all(|part| id(&part.handle) == id(&first));
    let handles: Vec<_> = if together {
        parts.into_iter().map(|part| part.handle).collect()
    } else {
        let alignment = client.properties().memory.alignment as usize / 4;
        let (mut pieces, mut ranges, mut end) = (Vec::new(), Vec::new(), 0usize);
        for part in parts {
            let start = end.next_multiple_of(alignment);
            if start > end {
                pieces.push(CubeBackend::int_zeros([start - end].into(), &device, IntDType::U32));
            }
            end = start + part.shape()[0];
            ranges.push(4 * start as u64..4 * end as u64);
            pieces.push(part);
        }
        let whole = CubeBackend::int_cat(pieces, 0).handle;
        let cut = |range: std::ops::Range<u64>| {
            whole.clone().offset_start(range.start).offset_end(whole.size_in_used() - range.end)
        };
        ranges.into_iter().map(cut).collect()
    };
    let param = |handle: &Handle, shape: Vec<usize>, dtype| {
        let strides = dense_strides(&shape, shape[shape.len() - 1]);
        QParamTensor {
            offset_start: handle.offset_start.unwrap_or(0) as usize,
            offset_end: handle.offset_end.unwrap_or(0) as usize,
            metadata: Metadata::new(shape, strides),
            dtype,
        }
    };
    let shape = Shape::from(packing.shape().to_vec());
    let scales = burn::backend::quantization::params_shape(&shape, &scheme).to_vec();
    let wide = packing.scheme().scale_dtype() == lowbit::DType::F32;
    let params = QParams {
        scales: param(&handles[1], scales, if wide { DType::F32 } else { DType::U8 }),
        global: handles.get(2).map(|handle| param(handle, vec![1], DType::F32)),
    };
    let strides = dense_strides(packing.shape(), packing.row_words()).into();
    let (codes, dtype) = (handles[0].clone(), DType::QFloat(scheme));
    CubeTensor::new_quantized(client, codes, shape, device, strides, dtype, params)
}

/// Row-major strides, with rows `pitch` apart.
fn dense_strides(shape: &[usize], pitch: usize) -> Vec<usize> {
    let last = shape.len() - 1;
    let stride = |axis: usize| pitch * shape[axis + 1..last].iter().product::<usize>();
    (0..last).map(stride).chain([1]).collect()
}

impl Bridge for CubeBackend {
    fn apply(op: &Op, mut inputs: Vec<BackendTensor<Self>>) -> Result<Vec<BackendTensor<Self>>> {
        let shared = Shared::of(&inputs[0].device())?;
        let outputs = match op {
            Op::Run(_, kernel) => kernel(&shared.borrow_all(inputs)?)?,
            Op::Apply(call) => (call.kernel)(&shared.borrow_all(inputs)?)?,
            Op::Import(packing) => {
                packing.pack(&shared.import(inputs.remove(0).quantized(), packing)?)?
            }
            Op::Export(packing, scheme) => {
                let parts = inputs.into_iter().map(primitive).collect();
                return Ok(vec![BackendTensor::Quantized(export(parts, packing, *scheme))]);
            }
        };
        outputs.iter().map(|output| shared.lend(output).map(tagged)).collect()
    }
}

impl Deferrable for CubeBackend {
    fn rehearsal(device: &CubeDevice) -> Result<Device> {
        Ok(Shared::of(device)?.rehearsal)
    }
}
