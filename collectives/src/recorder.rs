//! The flight recorder: a communicator's last calls, and the report that shows them.

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde_json::json;
use weftline_hal_core::{Count, DataType, Error, Operator, Rank};
use weftline_hal_support::auth;

use crate::sync::lock;

/// How many entries are kept.
const DEPTH: usize = 256;
/// How many entries a report's text shows.
const SHOWN: usize = 8;

/// A ring of a communicator's last calls. Only the thread that is issuing a call writes to it, and any thread may read.
pub(crate) struct FlightRecorder {
    entries: Mutex<VecDeque<RecordedCall>>,
    /// How often the last call has been repeated. This field and `returned` lie outside the lock, because taking it
    /// would slow a short call.
    repeats: AtomicU64,
    /// When the last call returned, in nanoseconds, or 0 while it runs. A repeat reads the cheaper coarse clock.
    returned: AtomicU64,
}

fn nanoseconds(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl FlightRecorder {
    pub fn new() -> Self {
        let entries = Mutex::new(VecDeque::with_capacity(DEPTH));
        Self { entries, repeats: AtomicU64::new(0), returned: AtomicU64::new(0) }
    }

    /// Records the start of calls that are issued together.
    pub fn begin(&self, calls: impl Iterator<Item = Summary>) {
        let (mut entries, started) = (lock(&self.entries), SystemTime::now());
        self.complete(&mut entries);
        self.repeats.store(0, Ordering::Relaxed);
        self.returned.store(0, Ordering::Relaxed);
        for summary in calls {
            let (number, bytes_before) =
                entries.back().map_or((1, 0), |last| (last.number + last.times, last.bytes_so_far()));
            if entries.len() == DEPTH {
                entries.pop_front();
            }
            entries.push_back(RecordedCall {
                number,
                times: 1,
                started,
                duration: None,
                summary,
                bytes_before,
            });
        }
    }

    /// Records the start of a call that differs from the last only in its buffers.
    #[inline]
    pub fn repeat(&self) {
        self.repeats.store(self.repeats.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        self.returned.store(0, Ordering::Relaxed);
    }

    #[inline]
    pub fn end(&self) {
        let is_repeat = self.repeats.load(Ordering::Relaxed) != 0;
        let now = nanoseconds(if is_repeat { ClockId::RealtimeCoarse } else { ClockId::Realtime });
        self.returned.store(now, Ordering::Relaxed);
    }

    pub fn calls(&self) -> Vec<RecordedCall> {
        let entries = lock(&self.entries);
        let mut copy = entries.clone();
        self.complete(&mut copy);
        copy.into()
    }

    /// The last entry, with its repeats but without its duration.
    pub fn last(&self) -> Option<RecordedCall> {
        let entries = lock(&self.entries);
        entries.back().map(|last| RecordedCall {
            times: last.times + self.repeats.load(Ordering::Relaxed),
            ..last.clone()
        })
    }

    /// Whether the latest send or receive of this `data`, with `peer` if that is known, was a send. There is no answer
    /// if a group had both.
    pub fn was_send(&self, data: (Count, DataType), peer: Option<Rank>) -> Option<bool> {
        let entries = lock(&self.entries);
        let mut fitting = entries.iter().rev().filter(|RecordedCall { summary, .. }| {
            let is_with_peer = peer.is_none() || summary.other.map(|(_, other)| other) == peer;
            matches!(summary.name, "send" | "receive") && summary.data == Some(data) && is_with_peer
        });
        let last = fitting.next()?;
        let is_alike = fitting
            .take_while(|entry| entry.started == last.started)
            .all(|entry| entry.summary.name == last.summary.name);
        is_alike.then_some(last.summary.name == "send")
    }

    fn complete(&self, entries: &mut VecDeque<RecordedCall>) {
        let Some(last) = entries.back_mut() else { return };
        last.times += self.repeats.load(Ordering::Relaxed);
        let (started, returned) = (last.started, self.returned.load(Ordering::Relaxed));
        let end = SystemTime::UNIX_EPOCH + Duration::from_nanos(returned);
        let duration = (returned != 0).then(|| end.duration_since(started).unwrap_or_default());
        let together = entries.iter_mut().rev().take_while(|entry| entry.started == started);
        together.for_each(|entry| entry.duration = duration);
    }
}

/// An operation in a few words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub name: &'static str,
    /// The length of the longer buffer, unless the operation has none.
    pub data: Option<(Count, DataType)>,
    pub operator: Option<Operator>,
    /// The root or the peer, after the word for its role.
    pub other: Option<(&'static str, Rank)>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = [
            self.data.map(|(count, data_type)| format!("count {}, {data_type}", count.0)),
            self.operator.map(|operator| operator.to_string()),
            self.other.map(|(part, rank)| format!("{part} {}", rank.0)),
        ];
        write!(f, "{}({})", self.name, Vec::from_iter(details.into_iter().flatten()).join(", "))
    }
}

/// A call that a communicator has made, or a run of calls that differ only in their buffers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecordedCall {
    /// The first call's number on this rank, from 1 on.
    pub number: u64,
    /// How many calls there were.
    pub times: u64,
    /// When the first of the calls was issued.
    pub started: SystemTime,
    /// The time from `started` until the last of the calls returned, or `None` while it has not. A call that is
    /// queued on an accelerator returns before it runs.
    pub duration: Option<Duration>,
    summary: Summary,
    /// The sizes of all earlier calls together.
    bytes_before: u64,
}

impl RecordedCall {
    /// The sizes of these calls and all earlier ones together.
    pub(crate) fn bytes_so_far(&self) -> u64 {
        let size = self
            .summary
            .data
            .map_or(0, |(count, data_type)| (count.0 as u64).wrapping_mul(data_type.size().0 as u64));
        self.bytes_before.wrapping_add(size.wrapping_mul(self.times))
    }
}

/// Such as `#7 to #9 all_reduce(count 1024, f32, sum)`.
impl fmt::Display for RecordedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.number)?;
        if self.times > 1 {
            write!(f, " to #{}", self.number + self.times - 1)?;
        }
        write!(f, " {}", self.summary)
    }
}

/// A rank's failure, if it has had one, and its last calls. It displays as a few lines of text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
    /// The communicator's first failure.
    pub failure: Option<Error>,
    /// Up to 256 entries, oldest first. The replays of a graph are not among them.
    pub calls: Vec<RecordedCall>,
}

impl Report {
    /// The calls as JSON for Perfetto or `chrome://tracing`. Times are the wall clock's, and the process
    /// id is the rank, so the traces of several ranks line up.
    pub fn chrome_trace(&self) -> String {
        let (now, pid) = (SystemTime::now(), self.rank.0);
        let microseconds = |duration: Duration| duration.as_secs_f64() * 1e6;
        let stamp =
            |time: SystemTime| microseconds(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let name =
            json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": self.rank.to_string()}});
        let calls = self.calls.iter().map(|call| {
            let duration =
                call.duration.unwrap_or_else(|| now.duration_since(call.started).unwrap_or_default());
            json!({
                "ph": "X", "name": call.summary.to_string(), "pid": pid, "tid": 0,
                "ts": stamp(call.started), "dur": microseconds(duration),
                "args": {"number": call.number, "times": call.times, "returned": call.duration.is_some()},
            })
        });
        let failure = self.failure.iter().map(|error| {
            json!({"ph": "i", "s": "p", "name": error.to_string(), "pid": pid, "tid": 0, "ts": stamp(now)})
        });
        json!({"traceEvents": Vec::from_iter([name].into_iter().chain(calls).chain(failure))}).to_string()
    }

    /// Saves the trace. The files of one communicator's ranks share a prefix, which is derived from its secret.
    pub(crate) fn save_in(&self, folder: &Path, secret: &[u8]) {
        let [a, b, c, d, ..] = auth::derive(secret, b"trace");
        let name = format!("weftline-{:08x}-rank{}.json", u32::from_le_bytes([a, b, c, d]), self.rank.0);
        let path = folder.join(name);
        if let Err(cause) =
            std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, self.chrome_trace()))
        {
            tracing::warn!("{} could not save its last calls in {}: {cause}", self.rank, path.display());
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failure.iter().try_for_each(|error| writeln!(f, "{error}"))?;
        if self.calls.is_empty() {
            return write!(f, "{} of {} has made no call", self.rank, self.size);
        }
        write!(f, "the last calls of {} of {}:", self.rank, self.size)?;
        self.calls[self.calls.len().saturating_sub(SHOWN)..].iter().try_for_each(|call| {
            write!(f, "\n  {call}, {:.1?} ago", call.started.elapsed().unwrap_or_default())
        })
    }
}
