//! The calls that make buffers, registrations and windows.

use weftline_hal_core::{Address, Bytes, Capability, Element, Result};

use super::Communicator;
use crate::memory::{Buffer, LazyWindow, Registration, Window};

impl Communicator {
    /// Allocates `len` zeroed elements on this rank's device, and registers them. No other rank has to make a call.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.showing(self.memory.allocate(len))
    }

    /// Registers a buffer that the caller allocated. Memory that cannot be shared is no error: calls
    /// on it are staged, and [`Registration::zero_copy`] says why.
    ///
    /// # Safety
    /// The memory must stay allocated, at this address, until the registration is dropped.
    pub unsafe fn register(&self, address: Address, size: Bytes) -> Result<Registration> {
        // SAFETY: the caller's promise.
        self.showing(unsafe { self.memory.register(address, size) })
    }

    /// Binds a registered buffer of every rank to a multicast object, as a window is bound, so that NVLS stages nothing in
    /// calls that use the same offsets of those buffers. Every rank calls this, with `None` if it has no buffer. If the
    /// buffers cannot be bound, all ranks get the reason, and their calls work as before.
    pub fn bind_multicast(&self, registration: Option<&Registration>) -> Result<Capability> {
        self.showing(self.take_turn().and_then(|_turn| self.memory.bind(registration)))
    }

    /// Allocates a window of `len` zeroed elements. Every rank calls this, with the same type and length.
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<T>> {
        self.open_window(self.memory.allocate_shared(len))
    }

    /// Makes a window of memory that the caller allocated. Every rank calls this, with the same type
    /// and length. If any rank's memory cannot be shared, all ranks get the error.
    ///
    /// # Safety
    /// The memory must stay allocated until the window is dropped and its calls have ended. Until then
    /// peers write to it at any time, so no Rust reference may cover it.
    pub unsafe fn window_at<T: Element>(&self, address: Address, len: usize) -> Result<Window<T>> {
        // SAFETY: the caller's promise.
        self.open_window(unsafe { self.memory.window_data_at(address, len) })
    }

    /// Opens this rank's side of its next [`LazyWindow`], with `signals` signals that are counted apart. No other rank has to
    /// make a call. A window that is only for signals can be empty.
    ///
    /// # Safety
    /// As for [`Self::window_at`].
    pub unsafe fn lazy_window(&self, address: Address, size: Bytes, signals: usize) -> Result<LazyWindow> {
        // SAFETY: the caller's promise.
        self.showing(unsafe { self.memory.open_lazy_window(address, size, signals) })
    }

    fn open_window<T: Element>(&self, data: Result<Buffer<T>>) -> Result<Window<T>> {
        self.showing(self.take_turn().and_then(|_turn| self.memory.open_window(data)))
    }
}
