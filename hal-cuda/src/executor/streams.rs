//! Owning types for streams and events.

use weftline_hal_core::exec::{Mark, OwnedStream};
use weftline_hal_core::{Result, Stream};

use crate::context::Context;
use crate::sys::{self, Object};

pub struct CudaStream(&'static Context, Object);

impl CudaStream {
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut handle = Object::default();
        let _entered = context.enter()?;
        // SAFETY: the call only writes `handle`.
        unsafe { context.driver.cuStreamCreate(&mut handle, sys::STREAM_NON_BLOCKING) }?;
        Ok(Self(context, handle))
    }
}

impl OwnedStream for CudaStream {
    fn stream(&self) -> Stream {
        Stream(self.1.0)
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work finish.
        self.0.release(|driver| unsafe { driver.cuStreamDestroy_v2(self.1) });
    }
}

pub struct Event(&'static Context, Object);

impl Event {
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut handle = Object::default();
        let _entered = context.enter()?;
        // SAFETY: the call only writes `handle`.
        unsafe { context.driver.cuEventCreate(&mut handle, sys::EVENT_NO_TIMING) }?;
        Ok(Self(context, handle))
    }

    /// Makes the event stand for what `stream` holds now.
    ///
    /// # Safety
    /// `stream` must be live, and the context current.
    pub unsafe fn record(&self, stream: Object) -> Result<()> {
        // SAFETY: the event is ours, and the caller vouches for the rest.
        Ok(unsafe { self.0.driver.cuEventRecord(self.1, stream) }?)
    }

    /// Makes later work on `stream` wait for what was last recorded.
    ///
    /// # Safety
    /// `stream` must be live, and the context current.
    pub unsafe fn hold_back(&self, stream: Object) -> Result<()> {
        // SAFETY: the event is ours, and the caller vouches for the rest.
        Ok(unsafe { self.0.driver.cuStreamWaitEvent(stream, self.1, 0) }?)
    }

    /// Like [`Self::hold_back`] on a capturing stream, for what was last recorded before each replay.
    ///
    /// # Safety
    /// `stream` must be live, and the context current. The event must outlive the graph.
    pub unsafe fn hold_back_replays(&self, stream: Object) -> Result<()> {
        // SAFETY: the event is ours, and the caller vouches for the rest.
        Ok(unsafe { self.0.driver.cuStreamWaitEvent(stream, self.1, sys::EVENT_WAIT_EXTERNAL) }?)
    }

    /// Adds a node by which each replay of `graph` records the event, after the node `earlier`.
    ///
    /// # Safety
    /// `earlier` must be a node of `graph`, and the context current. The event must outlive the graph.
    pub unsafe fn record_in(&self, graph: Object, earlier: Object) -> Result<Object> {
        let mut node = Object::default();
        // SAFETY: the event is ours, and the caller vouches for the rest.
        unsafe { self.0.driver.cuGraphAddEventRecordNode(&mut node, graph, &earlier, 1, self.1) }?;
        Ok(node)
    }

    /// Whether the recorded work may still be running.
    pub fn is_pending(&self) -> bool {
        // SAFETY: the event is ours.
        self.0.is_pending(|driver| unsafe { driver.cuEventQuery(self.1) })
    }
}

impl Mark for Event {
    fn is_passed(&self) -> Result<bool> {
        let mut answer = Ok(());
        let is_pending = self.0.is_pending(|driver| {
            // SAFETY: the event is ours.

            unsafe { driver.cuEventQuery(self.1) }.inspect_err(|&failure| answer = Err(failure))
        });
        if is_pending { Ok(false) } else { Ok(answer.map(|()| true)?) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it until waits on it are over.
        self.0.release(|driver| unsafe { driver.cuEventDestroy_v2(self.1) });
    }
}
