//! A Weftline communicator, joined with the candle device that holds its tensors.

use std::sync::Arc;
use std::time::Duration;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Error, Result, Shape, Storage, Tensor, bail};
use weftline::{Builder, Communicator};

use crate::call::{Call, elements};
use crate::{cpu, gradient};

/// How long a failed call holds its CUDA stream. A program that recovers has this long to start.
const HOLD: Duration = Duration::from_secs(30);

/// A [`Builder`] with the defaults that suit candle. The `WEFTLINE_*` variables still override them.
///
/// - Without the `cuda` feature, the backend is the CPU's.
/// - A failed call [holds](Builder::hold) its CUDA stream for 30 seconds, and the stream then ends in a device error.
///   So candle's own reads, which know nothing of the communicator, never return the output of a failed call.
pub fn builder() -> Builder {
    let builder = Builder::new().default_hold(HOLD);
    let names_backend = std::env::var("WEFTLINE_BACKEND").is_ok_and(|name| !name.trim().is_empty());
    if cfg!(feature = "cuda") || names_backend { builder } else { builder.backend("host") }
}

/// One rank's collectives on tensors. Clones share one [`Communicator`].
///
/// Every call leaves its input as it is, and returns a new contiguous tensor. An input may have any strides and offset.
/// All ranks make the same collectives in the same order, on tensors of the same type and, unless a call says
/// otherwise, the same shape.
///
/// On the CPU a call has ended when it returns. On CUDA it is queued on the stream of its tensor's device, and a
/// failure shows in [`Self::synchronize`], in [`Self::to_cpu`] and in every later call.
///
/// The collectives have no gradient: a `backward` that reaches one is an error. The
/// [linear layers](crate::ColumnParallelLinear) have one.
#[derive(Clone, Debug)]
pub struct TensorCommunicator {
    // Dropped first, since that releases a held stream, for which dropping the device would wait.
    communicator: Arc<Communicator>,
    device: Device,
}

impl TensorCommunicator {
    /// Joins the job of the launcher that started this process. With no launcher, the job has one rank.
    ///
    /// With the `cuda` feature, the ranks of a host take its GPUs in turn, if it has any.
    pub fn connect_from_env() -> Result<Self> {
        Self::new(builder().connect_from_env().map_err(Error::wrap)?)
    }

    /// Takes a communicator, best one from [`builder`], and opens its device for candle.
    pub fn new(communicator: impl Into<Arc<Communicator>>) -> Result<Self> {
        let communicator = communicator.into();
        let device = match communicator.device().info().backend.as_str() {
            #[cfg(feature = "cuda")]
            "cuda" => crate::cuda::device_of(&communicator)?,
            _ => Device::Cpu,
        };
        Self::on_device(communicator, &device)
    }

    /// [`Self::new`] with a candle device that you have already. It must be the communicator's CPU or GPU.
    pub fn on_device(communicator: impl Into<Arc<Communicator>>, device: &Device) -> Result<Self> {
        let communicator = communicator.into();
        match (device, communicator.device().info().backend.as_str()) {
            (Device::Cpu, "host") => {}
            #[cfg(feature = "cuda")]
            (Device::Cuda(device), _) => crate::cuda::check(&communicator, device)?,
            (_, backend) => bail!(
                "a communicator of the {backend} backend cannot carry tensors on {:?}; use the host backend for \
                 the CPU, and the cuda backend, with weftline-candle's `cuda` feature, for a GPU",
                device.location()
            ),
        }
        Ok(Self { communicator, device: device.clone() })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.communicator.rank().index()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.communicator.size()
    }

    /// The device on which to make this rank's tensors.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The communicator itself: to split or shrink it, and for its [typed error](Communicator::status).
    pub fn communicator(&self) -> &Arc<Communicator> {
        &self.communicator
    }

    /// Waits for all that is queued on the device. If a call has failed, this returns its cause at once.
    pub fn synchronize(&self) -> Result<()> {
        match &self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => crate::cuda::synchronize(&self.communicator, device),
            _ => self.communicator.work_status(),
        }
        .map_err(Error::wrap)
    }

    /// [Waits](Self::synchronize) for a tensor and copies it to the CPU, unless a call has failed.
    pub fn to_cpu(&self, tensor: &Tensor) -> Result<Tensor> {
        self.synchronize()?;
        tensor.to_device(&Device::Cpu)
    }

    /// Fails unless the tensor is on this rank's device. Two candle devices for one GPU have a stream each, so they
    /// count as different, as they do in candle's own operations.
    pub(crate) fn check_device(&self, op: &'static str, tensor: &Tensor) -> Result<()> {
        if !tensor.device().same_device(&self.device) {
            bail!(
                "{op} got a tensor on {:?}, but the communicator is on {:?}; make it on `device()`",
                tensor.device(),
                self.device
            );
        }
        Ok(())
    }

    /// Makes a call on the elements of `input`, if this rank has one, and gives its output that type and shape.
    pub(crate) fn run(
        &self,
        call: Call,
        input: Option<&Tensor>,
        dtype: DType,
        shape: Shape,
    ) -> Result<Tensor> {
        let (name, len) = (call.name(), shape.elem_count());
        input.map(|input| self.check_device(name, input)).transpose()?;
        let packed = input.map(Tensor::contiguous).transpose()?;
        let output = {
            let held = packed.as_ref().map(Tensor::storage_and_layout);
            let range = held.as_ref().map_or(Ok(0..0), |(_, layout)| elements(layout))?;
            let communicator = &self.communicator;
            match (held.as_ref().map(|(storage, _)| &**storage), &self.device) {
                (Some(Storage::Cpu(input)), _) => {
                    cpu::run(communicator, call, Some((input, range)), dtype, len)
                }
                #[cfg(feature = "cuda")]
                (Some(Storage::Cuda(input)), Device::Cuda(device)) => {
                    crate::cuda::run(communicator, device, call, Some((input, range)), dtype, len)
                }
                #[cfg(feature = "cuda")]
                (None, Device::Cuda(device)) => {
                    crate::cuda::run(communicator, device, call, None, dtype, len)
                }
                _ => cpu::run(communicator, call, None, dtype, len),
            }?
        };
        gradient::refused(name, tensor(output, shape), input)
    }
}

/// A contiguous tensor with no history.
pub(crate) fn tensor(storage: Storage, shape: Shape) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}
