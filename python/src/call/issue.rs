//! Issues one call, or a group of them.

use std::sync::atomic::Ordering;

use pyo3::prelude::*;
use weftline::hal::exec::Mark;
use weftline::{Group, Operation, Result, Stream};

use super::staging::Staging;
use super::streams::Ending;
use super::{Request, Span, held};
use crate::array::{Array, Producer};
use crate::buffer::Buffer;
use crate::error::Outcome;
use crate::interpreter;

/// The end of a queued call whose arrays must be held, and the call's place in its group.
type End = (usize, Result<Box<dyn Mark>>);

pub fn issue(py: Python<'_>, requests: &mut [Request]) -> Outcome {
    requests.iter().try_for_each(|request| request.call.member.check_not_waiting())?;
    let mut ends = Vec::new();
    let communicators = Vec::from_iter(requests.iter().map(|request| &request.call.member.communicator));
    let outcome = interpreter::wait(py, &communicators, || run(requests, &mut ends));

    if !ends.is_empty() {
        held::release_oldest(py);
    }
    for (index, end) in ends {
        let call = &mut requests[index].call;
        let owners = Vec::from_iter(call.arrays.drain(..).flatten().map(|array| array.owner));
        for buffer in owners.iter().filter_map(|owner| owner.bind(py).cast::<Buffer>().ok()) {
            buffer.get().note_queued(&call.member);
        }
        match end {
            Ok(end) => held::hold(py, end, owners),
            // Nobody can tell when the device is done with the arrays.
            Err(_) => std::mem::forget(owners),
        }
    }

    let members = requests.iter().map(|request| &request.call.member);
    match outcome {
        Ok(Ok(())) => Ok(()),
        Ok(Err(error)) => {
            let mut failures = Vec::from_iter(members.map(|member| member.raising(error.clone())));
            Err(failures.swap_remove(0))
        }
        Err(interruption) => {
            members.for_each(|member| member.is_failure_known.store(true, Ordering::Relaxed));
            Err(interruption.into())
        }
    }
}

/// Runs without the GIL. Whatever the outcome, each call that was queued has then ended, or is noted in `ends` if its
/// arrays need that.
fn run(requests: &[Request], ends: &mut Vec<End>) -> Result<()> {
    // Copying host arrays could wait for a held stream, and a call on a failed communicator raises.
    requests.iter().for_each(|request| request.call.member.end_hold());
    let (staging, mut spans) = (Staging::new(requests)?, Vec::new());
    for Request { call, streams, .. } in requests {
        // SAFETY: the array is held until its call has ended, and was found writable if the call writes it.
        let span = |array: &Array| unsafe {
            Span::new(
                staging.address(&call.member, array),
                array.units(),
                array.view.dtype.unit,
                streams.is_none(),
            )
        };
        spans.extend(call.arrays.iter().map(|array| array.as_ref().map_or(Span::NONE, span)));
        streams.iter().try_for_each(|streams| streams.order_before(&call.member))?;
    }

    let mut outcome = enqueue(requests, &mut spans);
    for (index, Request { call, streams, .. }) in requests.iter().enumerate() {
        let (Some(streams), member) = (streams, &call.member) else { continue };
        let is_guarded = |array: &Array| {
            array.producer == Producer::Current { stream: streams.stream, guards_memory: true }
        };
        // SAFETY: the stream is live, and is not capturing.
        let ended = unsafe {
            match streams.ending {
                Ending::Captured => Ok(()),
                // Only the first wait can be interrupted, and only the second tells peers of a device's error.
                Ending::Awaited => {
                    (member.communicator.completion(streams.stream).and_then(|end| member.wait_for(end)))
                        .or_else(|error| member.communicator.synchronize(streams.stream).and(Err(error)))
                }
                Ending::Queued => {
                    if !call.arrays.iter().flatten().all(is_guarded) {
                        ends.push((index, member.executor().mark(streams.stream)));
                    }
                    streams
                        .order_after(member)
                        .and_then(|()| member.backlog.add(&member.communicator, streams.stream))
                        .and_then(|old| old.map_or(Ok(()), |end| member.wait_for(end)))
                }
            }
        };
        outcome = outcome.and(ended);
    }
    outcome.and(staging.finish())
}

fn enqueue(requests: &[Request], mut spans: &mut [Span]) -> Result<()> {
    if let [only] = requests {
        // SAFETY: `run` sees to it that the arrays outlive the work. A graph's arrays are the program's to keep.
        return unsafe { only.call.member.communicator.enqueue(only.operation(spans), only.stream()) };
    }
    let mut group = Group::new();
    for request in requests {
        let own = spans.split_off_mut(..request.call.arrays.len()).expect("each array has a span");
        // SAFETY: the stream is live.
        unsafe { group.add_on(&request.call.member.communicator, request.operation(own), request.stream()) };
    }
    // SAFETY: as for one call.
    unsafe { group.enqueue() }
}

impl Request {
    fn operation<'a>(&'a self, spans: &'a mut [Span]) -> Operation<'a> {
        self.timeout.into_iter().fold(self.action.operation(spans), Operation::timeout)
    }

    fn stream(&self) -> Stream {
        self.streams.as_ref().map_or(Stream::DEFAULT, |streams| streams.stream)
    }
}
