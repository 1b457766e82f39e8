//! Issuing operations as a group.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weftline_hal_core::exec::{Batch, dependents};
use weftline_hal_core::{Error, Result, Stream};

use super::Communicator;
use crate::call::{LaunchBuilder, Operation, TableReader};

/// Operations that are issued as a unit, on one communicator or several.
///
/// A group's operations all make progress together, so their order cannot deadlock: this is how a rank both sends
/// and receives, and how one thread drives several ranks. Each device and stream gets one launch.
///
/// The operations must not depend on each other's buffers. Every rank of a communicator must group
/// the same collectives, in the same order; sends, receives, puts and gets may be grouped freely.
///
/// A dispatch, a combine and an all-to-all with counts on the device each take several launches. A group that has one may
/// hold nothing else, except one such operation for each of some other ranks of the job.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    communicator: &'a Communicator,
    operation: Operation<'a>,
    stream: Option<Stream>,
}

/// One communicator's share of a group.
struct Share<'a> {
    communicator: &'a Communicator,
    builder: MutexGuard<'a, LaunchBuilder>,
    /// The launch goes on the first of these streams, after the work on the others. The others then wait for the
    /// launch.
    streams: Vec<Stream>,
    workers: u32,
    /// The communicator's status before the launch.
    status: Result<()>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operation, for the communicator's own stream.
    pub fn add(&mut self, communicator: &'a Communicator, operation: Operation<'a>) -> &mut Self {
        self.entries.push(Entry { communicator, operation, stream: None });
        self
    }

    /// Adds an operation for `stream`.
    ///
    /// # Safety
    /// `stream` must be a live stream of the communicator's device until the group has been issued.
    pub unsafe fn add_on(
        &mut self,
        communicator: &'a Communicator,
        operation: Operation<'a>,
        stream: Stream,
    ) -> &mut Self {
        self.entries.push(Entry { communicator, operation, stream: Some(stream) });
        self
    }

    /// Runs the operations, waits for all to end, and leaves the group empty.
    pub fn run(&mut self) -> Result<()> {
        // SAFETY: the buffers stay borrowed until all has ended.
        unsafe { self.conclude(|_| true) }
    }

    /// Queues the operations, like [`Communicator::enqueue`], and leaves the group empty.
    ///
    /// # Safety
    /// The operations' buffers must stay as borrowed until they have ended.
    pub unsafe fn enqueue(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.conclude(|communicator| communicator.is_blocking) }
    }

    /// Checks the operations, and returns the time that the model predicts for them, without running any.
    pub fn predict(&self) -> Result<Duration> {
        // SAFETY: whoever added an entry with a stream has vouched for that.
        let mut shares = unsafe { prepare(&self.entries) }?;
        shares.iter_mut().for_each(|share| share.builder.release_work());
        let slowest = shares.iter().map(|share| share.builder.predicted_us).fold(0.0, f64::max);
        shares.into_iter().try_for_each(|share| share.status).map(|()| Duration::from_secs_f64(slowest / 1e6))
    }

    /// Issues the operations, and waits for those of the communicators that `is_awaited` picks.
    ///
    /// # Safety
    /// The buffers of the other operations must stay as borrowed until they have ended.
    unsafe fn conclude(&mut self, is_awaited: impl Fn(&Communicator) -> bool) -> Result<()> {
        let attempt = |entries: &[Entry<'a>]| {
            let mut launched = Vec::new();
            // SAFETY: `add_on` vouches for the streams. What was launched is waited for even after an error.
            unsafe {
                let queued = issue(entries, &mut launched);
                let awaited = launched.into_iter().filter(|(communicator, _)| is_awaited(communicator));
                let ends = awaited.map(|(communicator, stream)| communicator.synchronize(stream));
                (queued, ends.fold(Ok(()), Result::and))
            }
        };
        let mut entries = std::mem::take(&mut self.entries);
        let (queued, ended) = attempt(&entries);
        // A failure may have come just after the work had ended, leaving results in the outputs. Issuing the calls
        // again sets all of the outputs' bits, as failed calls must.
        if ended.is_err() {
            entries
                .retain(|entry| is_awaited(entry.communicator) && entry.communicator.work_status().is_err());
            let _ = attempt(&entries);
        }
        queued.and(ended)
    }
}

/// Issues an operation that takes several launches.
///
/// # Safety
/// The stream must be live, and the buffers valid until the work has ended.
#[cold]
pub(super) unsafe fn issue_alone(
    communicator: &Communicator,
    operation: &Operation<'_>,
    stream: Stream,
) -> Result<()> {
    let entry = Entry { communicator, operation: operation.again(), stream: Some(stream) };
    // SAFETY: the caller's promise.
    unsafe { issue(&[entry], &mut Vec::new()) }
}

/// Launches nothing unless every operation is valid. Notes in `launched` what must be waited for.
///
/// # Safety
/// The streams must be live, and the buffers valid until the work has ended.
unsafe fn issue<'a>(entries: &[Entry<'a>], launched: &mut Vec<(&'a Communicator, Stream)>) -> Result<()> {
    // SAFETY: the caller's promise.
    let mut shares = unsafe { prepare(entries) }?;
    if dependents::has_waits() {
        for Share { communicator, streams, status, .. } in &mut shares {
            streams.iter().for_each(|&stream| communicator.follow_waits(stream));
            *status = communicator.work_status();
        }
    }
    for Share { communicator, .. } in shares.iter().filter(|share| share.status.is_ok()) {
        let own = entries.iter().filter(|entry| std::ptr::eq(entry.communicator, *communicator));
        let collectives = own.clone().filter(|entry| entry.operation.is_collective()).count();
        communicator.memory.windows.order.note_collectives(collectives);
        communicator.health.recorder.begin(own.map(|entry| entry.operation.summary()));
    }
    shares.iter().for_each(|share| share.communicator.last_workers.store(0, Ordering::Relaxed));
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        if entries.iter().any(|entry| entry.operation.is_routed()) {
            launch_in_turn(&mut shares, launched)
        } else {
            launch_all(&mut shares, launched)
        }
    };
    let ends = shares.into_iter().map(|mut share| {
        share.builder.release_work();
        share.status.inspect(|()| share.communicator.health.recorder.end())
    });
    ends.fold(Ok(()), Result::and).and(outcome)
}

/// Makes the first launch of every share's operation, then the second, and so on.
///
/// # Safety
/// As for [`issue`].
unsafe fn launch_in_turn<'a>(
    mut shares: &mut [Share<'a>],
    launched: &mut Vec<(&'a Communicator, Stream)>,
) -> Result<()> {
    loop {
        shares.sort_by_key(|share| share.builder.launches.is_empty());
        let left = shares.partition_point(|share| !share.builder.launches.is_empty());
        if left == 0 {
            return Ok(());
        }
        shares = &mut shares[..left];
        for Share { communicator, builder, streams, .. } in &mut *shares {
            // A send half must not make the caller's stream wait for the network. The communicator's next launch comes
            // after it all the same, on any stream.
            if builder.launches.must_step_aside()
                && !communicator.is_blocking
                && streams[0] != communicator.own_stream()?
            {
                let own = communicator.own_stream()?;
                // SAFETY: the caller's promise.
                unsafe { communicator.device().executor().chain(streams[0], own) }?;
                streams[0] = own;
            }
            let reader = match communicator.is_blocking && communicator.is_on_host {
                true if communicator.work_status().is_ok() => TableReader::Host,
                true => TableReader::Nobody,
                false => TableReader::Device,
            };
            // SAFETY: a blocking launch has ended when it returns.
            unsafe { builder.next_launch(reader) };
        }
        // SAFETY: the caller's promise.
        unsafe { launch_all(shares, launched) }?;
    }
}

/// Launches every share's work list.
///
/// # Safety
/// As for [`issue`].
unsafe fn launch_all<'a>(
    shares: &mut [Share<'a>],
    launched: &mut Vec<(&'a Communicator, Stream)>,
) -> Result<()> {
    // Blocking launches go last, since they may wait for ranks whose launches are only queued.
    let launch_of = |share: &Share<'a>| {
        let info = share.communicator.device().info();
        (share.communicator.is_blocking, &info.backend, info.uuid, share.streams[0].0)
    };
    shares.sort_by_key(launch_of);
    shares.chunk_by_mut(|a, b| launch_of(a) == launch_of(b)).try_for_each(|shares| {
        launched.extend(shares.iter().map(|share| (share.communicator, share.streams[0])));
        // SAFETY: the caller's promise.
        unsafe { launch(shares) }
    })
}

/// # Safety
/// The streams must be live.
unsafe fn prepare<'a>(entries: &[Entry<'a>]) -> Result<Vec<Share<'a>>> {
    if entries.iter().any(|entry| entry.operation.is_ordering()) {
        let hint = "issue it before or after the group: one-sided operations keep their order";
        return Err(Error::invalid("a signal or a wait cannot be part of a group").with_hint(hint));
    }
    let mut communicators: Vec<&Communicator> = entries.iter().map(|entry| entry.communicator).collect();
    // All threads lock communicators in the order of their addresses, so two groups cannot deadlock on each other's.
    communicators.sort_unstable_by_key(|&communicator| std::ptr::from_ref(communicator));
    communicators.dedup_by(|a, b| std::ptr::eq(*a, *b));
    if let Some(routed) = entries.iter().find(|entry| entry.operation.is_routed()) {
        let job = |entry: &Entry<'_>| entry.communicator.health.bootstrap.secret();
        let is_alike = |entry: &Entry<'_>| entry.operation.is_routed() && job(entry) == job(routed);
        if communicators.len() != entries.len() || !entries.iter().all(is_alike) {
            let name = routed.operation.summary().name;
            let error = Error::invalid(format!(
                "{name} takes several launches, so it cannot be grouped with other calls"
            ));
            return Err(error.with_hint("issue it alone, or with the same call for other ranks of its job"));
        }
    }
    let share = |communicator: &'a Communicator| {
        let own = entries.iter().filter(move |entry| std::ptr::eq(entry.communicator, communicator));
        let mut streams = Vec::new();
        for entry in own.clone() {
            let stream = entry.stream.map_or_else(|| communicator.own_stream(), Ok)?;
            if !streams.contains(&stream) {
                streams.push(stream);
            }
        }
        let mut builder = communicator.take_turn_to_launch()?;
        let operations = own.map(|entry| &entry.operation);
        let executor = communicator.device().executor();
        // SAFETY: the caller's promise.
        let may_be_in_graph =
            |address| streams.iter().any(|&stream| unsafe { executor.may_be_in_graph(stream, address) });
        builder
            .lower(&communicator.caller(&may_be_in_graph), operations)
            .map_err(|error| communicator.refusal(error))?;
        // The group may never be launched or recorded, and the flight recorder would count a later repeat against
        // its last entry.
        builder.forbid_repeat();
        Ok(Share { communicator, builder, streams, workers: 0, status: communicator.work_status() })
    };
    communicators.into_iter().map(share).collect()
}

/// Launches shares that have one device and one stream.
///
/// # Safety
/// The streams must be live, and the buffers valid until the work has ended.
unsafe fn launch(shares: &mut [Share<'_>]) -> Result<()> {
    // The limits of a job already give each of its ranks a part of a shared device. Different jobs in one launch
    // must divide the workers here.
    let mut jobs: Vec<[u8; 32]> =
        shares.iter().map(|share| share.communicator.health.bootstrap.secret()).collect();
    jobs.sort_unstable();
    jobs.dedup();
    let (executor, stream) = (shares[0].communicator.device().executor(), shares[0].streams[0]);
    // SAFETY: the caller vouches for the stream.
    let room = unsafe { executor.room(stream) }.map_or(u32::MAX, |room| room / shares.len() as u32);
    for share in &mut *shares {
        let budget = share.communicator.geometry.workers / jobs.len() as u32;
        share.workers = share.builder.work_list.place(budget.min(room));
        share.communicator.last_workers.fetch_max(share.workers, Ordering::Relaxed);
    }
    let batches: Vec<Batch<'_>> = (shares.iter())
        .map(|share| share.communicator.batch(share.builder.work_list.as_slice(), share.workers))
        .collect();
    let others = || shares.iter().flat_map(|share| &share.streams[1..]);
    // SAFETY: the planner's plans stay inside their channels, the turns are ours, and the caller
    // vouches for the rest.
    unsafe {
        others().try_for_each(|&other| executor.chain(other, stream))?;
        executor.launch(stream, &batches)?;
        others().try_for_each(|&other| executor.chain(stream, other))
    }
}
