//! Finds the rank behind a long wait, and warns of it.
//!
//! The awaited rank is often waiting too. So a thread asks that rank whom it waits for, and follows the answers
//! until a rank is in no wait or does not answer. The queries go to each rank directly, since a stopped rank cuts
//! the bootstrap tree.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weftline_hal_core::{Error, ErrorKind, Rank};
use weftline_hal_support::clock::Moment;

use crate::bootstrap::{Directory, warning_time};
use crate::diagnosis;
use crate::messages::Query;
use crate::recorder::RecordedCall;
use crate::sync::lock;

/// A wait is noted repeatedly while it lasts, so one that has not been noted for this long is over.
const FRESH: Duration = Duration::from_millis(500);
/// The longest that a healthy rank is taken to need for an answer.
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// A wait that has grown long, and goes on.
pub(crate) struct Wait {
    pub peer: Rank,
    pub waited: Duration,
    pub patient: bool,
}

/// The rank that an inquiry blames for a wait.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub culprit: Rank,
    /// The culprit's name and what is wrong with it, worded to follow "waited for".
    pub description: String,
    /// Whether the culprit gave no sign of life.
    is_silent: bool,
}

/// A rank's answer to [`Query::Waiting`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    awaited: Vec<Rank>,
    /// The answering rank's own finding, which spares the asker a walk round a long ring.
    finding: Option<Finding>,
    last_call: Option<String>,
    /// The answering rank's failure. A stopped rank in the tree may be holding up the flood that would carry it.
    failure: Option<Error>,
}

/// Knows which ranks this one is waiting for, and starts an inquiry when a wait grows long.
pub(crate) struct StallTracer {
    directory: Directory,
    timeout: Duration,
    /// Whether calls have no deadline unless they set one.
    is_patient: bool,
    /// The shortest limit that any call has had, in milliseconds.
    shortest_limit: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When a wait for each rank was last noted, and how long it had lasted by then.
    awaited: BTreeMap<Rank, (Moment, Duration)>,
    is_inquiring: bool,
    /// A failure that an inquiry has learnt of, until the bootstrap thread takes it.
    heard: Option<Error>,
    /// When the last inquiry ended, and the culprit if it found one.
    outcome: Option<(Moment, Option<Finding>)>,
    /// When the last warning was given, and which rank it blamed.
    warned: Option<(Moment, Rank)>,
    /// A rank that has not answered in any inquiry since this time.
    silence: Option<(Moment, Rank)>,
}

impl StallTracer {
    pub fn new(directory: Directory, timeout: Duration, is_patient: bool) -> Self {
        Self { directory, timeout, is_patient, shortest_limit: u64::MAX.into(), state: Mutex::default() }
    }

    /// Has inquiries start early enough for a call with a `limit` of its own.
    pub fn expect_limit(&self, limit: Duration) {
        self.shortest_limit
            .fetch_min(limit.max(FRESH).as_millis().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    /// `call` names the call that waits.
    pub fn note(self: &Arc<Self>, wait: Wait, call: impl FnOnce() -> String) {
        let shortest = Duration::from_millis(self.shortest_limit.load(Ordering::Relaxed)).min(self.timeout);
        let (mut state, pause) =
            (lock(&self.state), (wait.waited / 2).clamp(warning_time(shortest), warning_time(self.timeout)));
        state.awaited.insert(wait.peer, (Moment::now(), wait.waited));
        let is_rested = state.outcome.as_ref().is_none_or(|(ended, _)| ended.elapsed() > pause);
        if !wait.patient && wait.waited > pause && is_rested && !state.is_inquiring {
            let (tracer, thread) = (self.clone(), std::thread::Builder::new().name("weftline-watch".into()));
            let call = call();
            state.is_inquiring = thread.spawn(move || tracer.inquire(&wait, &call)).is_ok();
        }
    }

    /// The culprit that an inquiry has found within the last `age`, if one has.
    pub fn finding(&self, age: Duration) -> Option<Finding> {
        lock(&self.state).outcome.clone().filter(|(ended, _)| ended.elapsed() < age)?.1
    }

    pub fn answer(&self, last_call: Option<RecordedCall>, failure: Option<Error>) -> Answer {
        // Only a recent finding is passed on, or two ranks could keep a stale one alive between them.
        let finding = self.finding(warning_time(self.timeout) / 2);
        Answer {
            awaited: self.awaited(),
            finding,
            failure,
            last_call: last_call.map(|call| call.to_string()),
        }
    }

    pub fn take_heard(&self) -> Option<Error> {
        lock(&self.state).heard.take()
    }

    /// The ranks for which this one is in a long wait.
    pub fn awaited(&self) -> Vec<Rank> {
        self.awaited_for(Duration::ZERO)
    }

    /// Those of them for which it has waited at least this long.
    pub fn awaited_for(&self, least: Duration) -> Vec<Rank> {
        let awaited = &mut lock(&self.state).awaited;
        awaited.retain(|_, (noted, _)| noted.elapsed() < FRESH);
        awaited.iter().filter(|(_, (_, waited))| *waited >= least).map(|(&rank, _)| rank).collect()
    }

    /// The rank whose wait was noted last.
    pub fn last_awaited(&self) -> Option<Rank> {
        let awaited = &lock(&self.state).awaited;
        awaited
            .iter()
            .filter(|(_, (noted, _))| noted.elapsed() < FRESH)
            .max_by_key(|(_, wait)| **wait)
            .map(|(&rank, _)| rank)
    }

    fn inquire(&self, wait: &Wait, call: &str) {
        let (start, finding) = (Moment::now(), self.follow(wait.peer, wait.waited));
        let Finding { culprit, description, is_silent } = finding.clone().unwrap_or_else(|| Finding {
            culprit: wait.peer,
            description: format!("{}, which is waiting too", self.directory.describe(wait.peer)),
            is_silent: false,
        });
        let (is_waiting, waited) = (!self.awaited().is_empty(), wait.waited + start.elapsed());
        let mut state = lock(&self.state);
        (state.is_inquiring, state.outcome) = (false, Some((Moment::now(), finding)));
        // A call with no deadline waits only for ranks that live, so a timeout of silence ends it. Silence counts
        // only from within the current wait.
        let earlier = state.silence.filter(|&(since, rank)| rank == culprit && since.elapsed() <= waited);
        state.silence = is_silent.then(|| earlier.unwrap_or((start, culprit)));
        if is_waiting
            && self.is_patient
            && state.silence.is_some_and(|(since, _)| since.elapsed() > self.timeout)
        {
            state.heard = Some(diagnosis::overdue(call, (None, self.timeout), Some(culprit), &description));
        }
        if is_waiting
            && waited > warning_time(self.timeout)
            && state.warned.is_none_or(|(at, rank)| rank != culprit || at.elapsed() > waited)
        {
            state.warned = Some((Moment::now(), culprit));
            drop(state);
            let rank = self.directory.rank();
            tracing::warn!("on {rank}: {call} has waited {waited:.1?} for {description}");
        }
    }

    /// The first rank found to hold `peer` up. There is none if every rank on the way is itself waiting.
    fn follow(&self, peer: Rank, waited: Duration) -> Option<Finding> {
        let patience = warning_time(self.timeout).min(ANSWER_TIME).min(waited);
        let mut seen = HashSet::from([self.directory.rank()]);
        let mut queue: VecDeque<Rank> = [peer].into_iter().chain(self.awaited()).collect();
        while let Some(rank) = queue.pop_front() {
            if !seen.insert(rank) {
                continue;
            }
            let mut is_silent = false;
            let trouble = match Query::Waiting.ask::<Answer>(&self.directory, rank, patience) {
                Ok(Answer { failure: Some(error), .. }) => {
                    let culprit = error.peer()?;
                    lock(&self.state).heard = Some(error);
                    return Some(Finding {
                        culprit,
                        description: self.directory.describe(culprit),
                        is_silent: false,
                    });
                }
                Ok(Answer { awaited, last_call, .. }) if awaited.is_empty() => match last_call {
                    Some(call) => format!("is late; its last call was {call}"),
                    None => "is late, and has made no call yet".into(),
                },
                Ok(Answer { finding: Some(finding), .. }) if !seen.contains(&finding.culprit) => {
                    return Some(finding);
                }
                Ok(Answer { awaited, .. }) => {
                    queue.extend(awaited);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    is_silent = true;
                    "does not answer: it is stopped or cut off".into()
                }
                Err(error) if error.kind() == ErrorKind::PeerLost => "is gone".into(),
                Err(_) => continue,
            };
            let description = format!("{}, which {trouble}", self.directory.describe(rank));
            return Some(Finding { culprit: rank, description, is_silent });
        }
        None
    }
}
