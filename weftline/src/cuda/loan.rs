//! Keeps a buffer of cudarc's allocated until a call that is queued on it has run.
//!
//! cudarc frees a slice on its *home*, the stream that allocated it, after waiting for the slice's two
//! events: the last read and the last write. Those often miss a call on another stream:
//!
//! - They exist only with event tracking on.
//! - They are recorded and waited for only while the `CudaContext` value has a stream from `new_stream`, and
//!   two values for one context count their streams apart.
//! - Another reader, or a writer of another view, records over them.
//!
//! Wherever that can happen, the home is made to wait for the call itself.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DriverError, SyncOnDrop};
use weftline_hal_core::{Address, Error, Result};

use super::{OnStream, driver_error, is_capturing};

/// CUDA's handles for the legacy default stream, and for the calling thread's default stream.
const LEGACY: usize = 0;
const PER_THREAD: usize = 2;

/// A buffer that is lent to one call, alone or in a group. The loan is dropped once the call has been queued.
pub(super) struct Loan<'a> {
    /// The first address, and the number of elements.
    pub place: (Address, usize),
    stream: &'a CudaStream,
    /// Holds the slice's event for this use.
    guard: SyncOnDrop<'a>,
    /// Whether cudarc orders the slice's uses by its events.
    is_tracked: bool,
    /// The stream that must wait for the call, because the slice is freed behind it.
    follower: Option<Arc<CudaStream>>,
}

impl<'a> Loan<'a> {
    /// Orders the stream of `calls` after the buffer's earlier uses. `borrow` asks cudarc for its address. The
    /// buffer `is_exclusive` if nothing else can use any part of its allocation meanwhile.
    pub fn new(
        calls: &OnStream<'a>,
        home: Arc<CudaStream>,
        len: usize,
        is_exclusive: bool,
        borrow: impl FnOnce() -> (CUdeviceptr, SyncOnDrop<'a>),
    ) -> Result<Self> {
        let (stream, context) = (calls.stream, home.context());
        if context != stream.context() {
            return Err(Error::invalid(format!(
                "the buffer is of another context than the stream, on GPU {}",
                context.ordinal()
            ))
            .with_hint("allocate it on the stream that the call is queued on"));
        }
        let (handle, is_captured) = (home.cu_stream() as usize, is_capturing(stream)?);
        let is_at_home = home.cu_stream() == stream.cu_stream();
        if !calls.allows_capture && (is_captured || !is_at_home && is_capturing(&home)?) {
            return Err(Error::invalid("a graph is being captured, and it could outlive the call's buffers")
                .with_hint("use the unsafe `OnStream::allowing_capture`"));
        }

        let (address, guard) = borrow();
        let has_events = matches!(guard, SyncOnDrop::Record(Some(_)));
        let is_tracked = has_events && context.is_managing_stream_synchronization();
        // A home from `new_stream` keeps its context's events in use for as long as the slice lives.
        let events_suffice = is_tracked && is_exclusive && !matches!(handle, LEGACY | PER_THREAD);
        let follower = match handle {
            _ if is_captured => None,
            // Any thread may drop the slice, on its own default stream. Every per-thread stream follows the legacy
            // stream.
            PER_THREAD => Some(context.default_stream()),
            _ => (!is_at_home && !events_suffice).then(|| home.clone()),
        };
        if let Some(follower) = follower.as_ref().filter(|_| !is_at_home && !is_tracked) {
            stream.join(follower).map_err(driver_error)?;
        }
        // cudarc keeps the errors of its own waits for later.
        stream.context().check_err().map_err(driver_error)?;
        Ok(Self { place: (Address(address), len), stream, guard, is_tracked, follower })
    }

    /// Orders the buffer's later uses, and its release, after what is now queued on the stream.
    fn give_back(&mut self) -> Result<(), DriverError> {
        // The guard would ask the stream's context value whether to record, where the slice's counts.
        if let SyncOnDrop::Record(target) = &mut self.guard
            && let Some((event, _)) = target.take().filter(|_| self.is_tracked)
        {
            event.record(self.stream)?;
        }
        self.follower.as_ref().map_or(Ok(()), |follower| follower.join(self.stream))
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Err(cause) = self.give_back() {
            // Nothing on the device holds the buffer now, so the borrow must last until the call has run.
            let _ = self.stream.synchronize();
            self.stream.context().record_err(Err::<(), _>(cause));
        }
    }
}
