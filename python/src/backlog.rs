//! Limits how many calls a rank has queued on its GPU.
//!
//! The driver queues about a thousand launches. A further one blocks inside it, where Ctrl-C cannot reach, so a loop of
//! calls that wait for a late peer waits for an old one instead.

use std::collections::VecDeque;
use std::sync::Mutex;

use weftline::{Communicator, Completion, Result, Stream};

use crate::courier::lock;

/// The calls from one checkpoint to the next.
const STRIDE: usize = 32;
/// The most checkpoints that the device may not have passed. The 256 calls fit the queue even if each is three launches.
const CHECKPOINTS: usize = 8;

#[derive(Default)]
pub struct Backlog(Mutex<State>);

#[derive(Default)]
struct State {
    calls: usize,
    checkpoints: VecDeque<Completion>,
}

impl Backlog {
    /// Notes a call that has been queued. If the device may be far behind, this returns an old call's end to wait for.
    ///
    /// # Safety
    /// As for [`Communicator::completion`].
    pub unsafe fn add(&self, communicator: &Communicator, stream: Stream) -> Result<Option<Completion>> {
        let mut state = lock(&self.0);
        state.calls += 1;
        if !state.calls.is_multiple_of(STRIDE) {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        state.checkpoints.push_back(unsafe { communicator.completion(stream) }?);
        Ok(if state.checkpoints.len() > CHECKPOINTS { state.checkpoints.pop_front() } else { None })
    }
}
