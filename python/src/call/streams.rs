//! Chooses the stream of a call on an accelerator, and orders it with the streams of the call's arrays.

use pyo3::prelude::*;
use weftline::{Address, Result, Stream};

use super::{Call, Object};
use crate::array::{Producer, current_streams, stream_at};
use crate::error::Outcome;
use crate::member::Member;

/// How a call ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The host waits for it.
    Awaited,
    /// It returns once it is queued.
    Queued,
    /// It becomes part of a graph.
    Captured,
}

pub struct Streams {
    pub stream: Stream,
    pub ending: Ending,
    /// Other streams, whose work so far comes before the call.
    before: Vec<Stream>,
    /// Other streams, whose later work comes after the call.
    after: Vec<Stream>,
}

pub fn choose(py: Python<'_>, call: &Call, given: Option<Object>) -> Outcome<Option<Streams>> {
    let member = call.member();
    let handle = |stream| py.import("weftline._arrays")?.call_method1("stream_handle", (stream,))?.extract();
    let given = given.map(handle).transpose()?.map(stream_at);
    if member.is_on_host() {
        return match given {
            None | Some(Stream::DEFAULT) => Ok(None),
            Some(_) => Err(member.refuse("`stream` is given, but this rank runs on the CPU")),
        };
    }

    let producers = || call.arrays.iter().flatten().map(|array| array.producer);
    let mut current = Vec::from_iter(producers().filter_map(|producer| match producer {
        Producer::Current { stream, .. } => Some(stream),
        _ => None,
    }));
    current.dedup();
    let (named, has_host_array) =
        (given.or(current.first().copied()), producers().any(|each| each == Producer::Host));
    // With no stream to go by, the call follows whatever the frameworks may have queued for its buffers.
    let mut before = match member.device.filter(|_| named.is_none()) {
        Some(gpu) => current_streams(py, gpu)?,
        None => current.clone(),
    };

    let mut capturing =
        Vec::from_iter(given.iter().chain(&before).copied().filter(|&stream| is_capturing(member, stream)));
    if let Some(&first) = capturing.first() {
        if has_host_array {
            return Err(member.refuse("a graph cannot capture a call on an array in host memory"));
        }
        // A capture cannot wait for work outside itself. A named stream that is outside joins it, by waiting for it.
        let stream = named.unwrap_or(first);
        capturing.retain(|&other| other != stream);
        return Ok(Some(Streams { stream, ending: Ending::Captured, before: capturing, after: Vec::new() }));
    }
    let stream = named.map_or_else(|| member.own_stream(), Ok)?;
    if producers().any(|producer| producer == Producer::Foreign) {
        before.push(member.own_stream()?);
    }
    before.retain(|&other| other != stream);
    // A program that names a stream orders its later work itself, so that the two can overlap.
    current.retain(|&other| other != stream && given.is_none());
    let ending = if named.is_none() || has_host_array { Ending::Awaited } else { Ending::Queued };
    Ok(Some(Streams { stream, ending, before, after: current }))
}

fn is_capturing(member: &Member, stream: Stream) -> bool {
    // SAFETY: the program vouches for its streams. Nothing is mapped at address 0, so only a capture can yet claim it.
    unsafe { member.executor().may_be_in_graph(stream, Address(0)) }
}

impl Streams {
    pub fn order_before(&self, member: &Member) -> Result<()> {
        // SAFETY: the streams are a framework's current ones, or the program vouches for them.
        self.before.iter().try_for_each(|&other| unsafe { member.executor().chain(other, self.stream) })
    }

    pub fn order_after(&self, member: &Member) -> Result<()> {
        // SAFETY: as above.
        self.after.iter().try_for_each(|&other| unsafe { member.executor().chain(self.stream, other) })
    }
}
