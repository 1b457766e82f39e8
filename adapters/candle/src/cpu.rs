//! Calls on tensors in the host's memory. They have ended when they return.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Error, Result, Storage, WithDType};
use weftline::{Buffers, Communicator, Element, Operation, RmsNorm, bf16, f16};

use crate::call::{Call, Norm, Operand, for_dtype, issue};

/// Makes the call, and returns its output of `len` elements.
pub fn run(
    communicator: &Communicator,
    call: Call,
    input: Option<Operand<'_, CpuStorage>>,
    dtype: DType,
    len: usize,
) -> Result<Storage> {
    for_dtype!(dtype, run_as(communicator, input, len), call)
}

/// [`run`] for candle's type `T`, which Weftline carries as `E`.
fn run_as<T: WithDType + Pod, E: Element>(
    communicator: &Communicator,
    input: Option<Operand<'_, CpuStorage>>,
    len: usize,
    call: &Call,
) -> Result<Storage> {
    let input = input.map_or(Ok(&[][..]), slice::<T>)?;
    let is_copy = matches!(call, Call::Broadcast(_)) && !input.is_empty();
    let mut result = if is_copy { input.to_vec() } else { bytemuck::zeroed_vec(len) };
    let (input, output) = (cast_slice::<T, E>(input), cast_slice_mut::<T, E>(&mut result));
    issue!(communicator, call, input, output, |to, from| communicator.group([
        Operation::send(Buffers::input(input), to),
        Operation::receive(Buffers::output(output), from),
    ]))
    .map_err(Error::wrap)?;
    Ok(storage(result))
}

/// Returns the output, and the new residual if there is one.
pub fn norm(communicator: &Communicator, norm: Norm<'_, CpuStorage>) -> Result<(Storage, Option<Storage>)> {
    match norm.partial.0.dtype() {
        DType::BF16 => norm_as::<bf16>(communicator, norm),
        DType::F16 => norm_as::<f16>(communicator, norm),
        _ => norm_as::<f32>(communicator, norm),
    }
}

fn norm_as<T: WithDType + Element>(
    communicator: &Communicator,
    Norm { partial, residual, weight, epsilon, bias }: Norm<'_, CpuStorage>,
) -> Result<(Storage, Option<Storage>)> {
    let partial = slice::<T>(partial)?;
    // Weftline adds to the residual in place, and other tensors may share the caller's.
    let mut residual = residual.map(slice::<T>).transpose()?.map(<[T]>::to_vec);
    let mut output = bytemuck::zeroed_vec::<T>(partial.len());
    let norm = RmsNorm::new(slice::<T>(weight)?, epsilon).bias(bias);
    let norm = residual.iter_mut().fold(norm, |norm, residual| norm.residual(residual));
    communicator.all_reduce_rmsnorm(partial, &mut output, norm).map_err(Error::wrap)?;
    Ok((storage(output), residual.map(storage)))
}

fn slice<T: WithDType>((storage, elements): Operand<'_, CpuStorage>) -> Result<&[T]> {
    Ok(&storage.as_slice()?[elements])
}

fn storage<T: WithDType>(elements: Vec<T>) -> Storage {
    Storage::Cpu(T::to_cpu_storage_owned(elements))
}
