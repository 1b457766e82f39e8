//! What the executor keeps for one communicator.

use std::mem::{ManuallyDrop, offset_of};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline_hal_core::exec::image::{Image, Prefix};
use weftline_hal_core::exec::status::Status;
use weftline_hal_core::exec::{Binding, Session};
use weftline_hal_core::{Address, Bytes, Capability, Result};
use weftline_hal_support::wait::outlasts;

use super::clock::Clock;
use super::copy_proxy::CopyProxy;
use super::history::History;
use super::images::Images;
use super::kernel::Kernel;
use crate::gpu::Gpu;
use crate::streams::List;
use crate::sys::lock;

/// Queued work refers to every field, so the fields are dropped only once that work has ended.
pub struct ZeSession {
    pub state: Mutex<ManuallyDrop<State>>,
    pub binding: Arc<Binding>,
    pub gpu: Arc<Gpu>,
}

pub struct State {
    pub kernel: Kernel,
    /// The kernel for work that has operands, once there has been some.
    pub rows_kernel: Option<Kernel>,
    /// The list for large moves.
    pub copier: Option<List>,
    pub proxy: Option<CopyProxy>,
    pub image: Image,
    pub images: Images,
    pub history: History,
    _clock: Arc<Clock>,
}

impl ZeSession {
    /// # Safety
    /// As for [`Executor::attach`](weftline_hal_core::exec::Executor::attach).
    pub unsafe fn new(gpu: &Arc<Gpu>, binding: Binding) -> Result<Self> {
        let (clock, proxy) = (Clock::of(&gpu.context)?, CopyProxy::new(gpu, &binding)?);
        let mirror = binding.network.as_ref().and_then(|network| network.mirror).unwrap_or_default();
        for (offset, address) in
            [(offset_of!(Prefix, clock), clock.address().0), (offset_of!(Prefix, mirror), mirror.0)]
        {
            let place = binding.arenas[binding.me.index()] + Bytes(offset);
            // SAFETY: the arena's prefix is the backend's, and no launch is using it.
            unsafe {
                gpu.streams.copy_now(place, Address::of(&raw const address), Bytes(size_of_val(&address)))
            }?;
        }
        let state = State {
            kernel: Kernel::new(gpu, proxy.as_ref().map(CopyProxy::queue), false)?,
            rows_kernel: None,
            copier: gpu.streams.copy_list()?,
            proxy,
            image: Image::default(),
            images: Images::new(&gpu.context)?,
            history: History::default(),
            _clock: clock,
        };
        Ok(Self { state: Mutex::new(ManuallyDrop::new(state)), binding: Arc::new(binding), gpu: gpu.clone() })
    }
}

impl Session for ZeSession {
    /// This backend records no work.
    fn may_replay(&self) -> bool {
        false
    }

    fn is_idle(&self) -> Capability<bool> {
        Ok(!lock(&self.state).history.is_busy())
    }

    /// Every launch reads the status as it starts, and every long wait does, so there is nobody to wake.
    fn alert(&self) {}

    fn reap(&self) {
        // A launch may be blocked in the driver with the lock held, and reaping must not wait.
        drop(self.state.try_lock().ok().map(|mut state| state.history.take_spent()));
    }
}

impl Drop for ZeSession {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        let is_busy = || state.history.is_busy();
        let is_stuck = self.gpu.context.is_inherited()
            || outlasts(self.binding.timeout, is_busy) && {
                // SAFETY: the binding's status holds a `Status`.
                unsafe { Status::within(&*self.binding.status) }.halt();
                outlasts(Duration::from_secs(1), is_busy)
            };
        if is_stuck {
            // The stream is held up by work that is not ours, and our launches may yet run.
            tracing::warn!("a dropped communicator's work has not ended, so its memory is never freed");
            return std::mem::forget((self.binding.clone(), self.gpu.clone()));
        }
        state.history.forget_ended(&self.gpu.streams);
        // SAFETY: the state is not used again.
        unsafe { ManuallyDrop::drop(&mut state) };
    }
}
