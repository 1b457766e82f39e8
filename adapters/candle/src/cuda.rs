//! Calls on tensors in a GPU's memory. They are queued on the stream of the tensor's device, as candle's kernels are.

use std::time::Duration;

use bytemuck::Pod;
use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaDType;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView, DeviceRepr, result, sys};
use candle_core::{CudaDevice, CudaStorage, DType, Device, Error, Result, Storage};
use weftline::cuda::{OnStream, RmsNorm};
use weftline::{Communicator, Element, bf16, f16};

use crate::call::{Call, Norm, Operand, for_dtype, issue};

/// How long a wait for the stream goes without looking for a failure, which would hold the stream.
const FAILURE_POLL: Duration = Duration::from_millis(10);

/// Opens the communicator's GPU for candle.
pub fn device_of(communicator: &Communicator) -> Result<Device> {
    let count = result::device::get_count().map_err(Error::wrap)?;
    for ordinal in 0..count {
        // This makes no context on the other GPUs. Only the second version of the query tells MIG instances apart.
        let (device, mut uuid) =
            (result::device::get(ordinal).map_err(Error::wrap)?, sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the call only writes `uuid`.
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.result().map_err(Error::wrap)?;
        if bytemuck::cast::<_, [u8; 16]>(uuid.bytes) == communicator.device().info().uuid {
            return Device::new_cuda_with_stream(ordinal as usize);
        }
    }
    candle_core::bail!("the communicator's GPU is not among the {count} that CUDA lists")
}

/// Fails unless the device is the communicator's GPU.
pub fn check(communicator: &Communicator, device: &CudaDevice) -> Result<()> {
    OnStream::new(communicator, &device.cuda_stream()).map(drop).map_err(Error::wrap)
}

/// Waits until the device's stream is idle, or the communicator has failed.
pub fn synchronize(communicator: &Communicator, device: &CudaDevice) -> weftline::Result<()> {
    let completion = OnStream::new(communicator, &device.cuda_stream())?.completion()?;
    while !completion.wait_timeout(FAILURE_POLL) {
        communicator.work_status()?;
    }
    communicator.work_status().and(completion.wait())
}

/// Queues the call, and returns its output of `len` elements.
pub fn run(
    communicator: &Communicator,
    device: &CudaDevice,
    call: Call,
    input: Option<Operand<'_, CudaStorage>>,
    dtype: DType,
    len: usize,
) -> Result<Storage> {
    for_dtype!(dtype, run_as(communicator, device, input, len), call)
}

/// [`run`] for candle's type `T`, which Weftline carries as `E`.
fn run_as<T: CudaDType + DeviceRepr + Pod, E: Element>(
    communicator: &Communicator,
    device: &CudaDevice,
    input: Option<Operand<'_, CudaStorage>>,
    len: usize,
    call: &Call,
) -> Result<Storage> {
    let stream = device.cuda_stream();
    let calls = OnStream::new(communicator, &stream).map_err(Error::wrap)?;
    let nothing;
    let input = match input {
        Some(input) => view::<T>(input)?,
        None => {
            nothing = output::<T>(device, 0)?;
            nothing.as_view()
        }
    };
    let is_copy = matches!(call, Call::Broadcast(_)) && !input.is_empty();
    let mut result = if is_copy { copy(device, &input)? } else { output(device, len)? };

    let carried = |len: usize| len * size_of::<T>() / size_of::<E>();
    // SAFETY: any bits are a `T` and an `E`, and `E` is no larger and no more aligned than `T`.
    let sides =
        unsafe { input.transmute::<E>(carried(input.len())).zip(result.transmute_mut::<E>(carried(len))) };
    let (input, mut output) = sides.expect("the views have the size of their buffers");
    issue!(calls, call, &input, &mut output, |to, from| calls.exchange(&input, to, &mut output, from))
        .map_err(Error::wrap)?;
    Ok(storage(result, device))
}

/// Returns the output, and the new residual if there is one.
pub fn norm(communicator: &Communicator, norm: Norm<'_, CudaStorage>) -> Result<(Storage, Option<Storage>)> {
    match norm.partial.0.dtype() {
        DType::BF16 => norm_as::<bf16>(communicator, norm),
        DType::F16 => norm_as::<f16>(communicator, norm),
        _ => norm_as::<f32>(communicator, norm),
    }
}

fn norm_as<T: CudaDType + DeviceRepr + Element>(
    communicator: &Communicator,
    Norm { partial, residual, weight, epsilon, bias }: Norm<'_, CudaStorage>,
) -> Result<(Storage, Option<Storage>)> {
    let device = &partial.0.device;
    let (partial, weight) = (view::<T>(partial)?, view::<T>(weight)?);
    // Weftline adds to the residual in place, and other tensors may share the caller's.
    let mut residual = residual.map(|residual| copy(device, &view::<T>(residual)?)).transpose()?;
    let mut result = output::<T>(device, partial.len())?;
    let norm = RmsNorm::new(&weight, epsilon).bias(bias);
    let norm = residual.iter_mut().fold(norm, |norm, residual| norm.residual(residual));
    OnStream::new(communicator, &device.cuda_stream())
        .and_then(|calls| calls.all_reduce_rmsnorm(&partial, &mut result, norm))
        .map_err(Error::wrap)?;
    Ok((storage(result, device), residual.map(|residual| storage(residual, device))))
}

fn view<T: CudaDType>((storage, elements): Operand<'_, CudaStorage>) -> Result<CudaView<'_, T>> {
    Ok(storage.as_cuda_slice()?.slice(elements))
}

/// Memory for a call to fill.
fn output<T: DeviceRepr + Pod>(device: &CudaDevice, len: usize) -> Result<CudaSlice<T>> {
    // SAFETY: any bits are a `T`. A call that is queued writes all of its output, even if it fails, and the output of
    // one that is refused is dropped.
    unsafe { device.alloc(len) }
}

fn copy<T: DeviceRepr + Pod>(device: &CudaDevice, source: &CudaView<'_, T>) -> Result<CudaSlice<T>> {
    let mut copy = output(device, source.len())?;
    device.memcpy_dtod(source, &mut copy)?;
    Ok(copy)
}

fn storage<T: CudaDType>(elements: CudaSlice<T>, device: &CudaDevice) -> Storage {
    Storage::Cuda(CudaStorage::wrap_cuda_slice(elements, device.clone()))
}
