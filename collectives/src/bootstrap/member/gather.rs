//! The all-gather: values go up the tree one by one, and the root floods the result or the reason why
//! there is none. Each rank keeps what passed through it, so that a new parent can be given it again.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;

use super::Member;
use crate::bootstrap::message::{Contribution, Event, Frame, Message, check_size};
use crate::bootstrap::peer::{Fate, describe, describe_all};
use crate::bootstrap::warning_time;

/// How long an overdue gather waits for the root's verdict, for each hop on the way there. The rank just below one
/// that has stopped thus times out first, and blames the right rank.
const VERDICT: Duration = Duration::from_millis(400);
/// How long a new root waits for a result that the old one may have given to other ranks before it went.
const SUCCESSION: Duration = Duration::from_millis(200);

pub(super) type Values = Vec<Vec<u8>>;

#[derive(Default)]
pub(super) struct Gather {
    round: u64,
    /// This round's values from this rank's part of the tree.
    values: BTreeMap<Rank, Contribution>,
    /// The parent that has been given all of `values` but `unsent`.
    parent: Option<Rank>,
    unsent: Vec<Rank>,
    /// Where the local caller's result goes, and that caller's deadline until it has passed.
    waiting: Option<(Sender<Result<Values>>, Option<Moment>)>,
    /// When the parent is blamed for the root's silence.
    verdict_due: Option<Moment>,
    /// When the root first had a value of this round, and whether it has warned of the missing ones.
    started: Option<(Moment, bool)>,
    /// The ranks that are gone or have resigned, and when that became known.
    gone: Vec<(Rank, Fate, Moment)>,
    /// What the local caller is told, once this rank has resigned.
    refusal: Option<Error>,
    /// The local caller's result, until the caller is woken.
    outcome: Option<(Sender<Result<Values>>, Result<Values>)>,
    last_result: Option<Frame>,
    failure: Option<Error>,
}

impl Gather {
    pub fn is_running(&self) -> bool {
        !self.values.is_empty() || self.outcome.is_some()
    }

    /// Whether no gather has ended yet.
    pub fn is_first(&self) -> bool {
        self.round == 0
    }

    pub fn wake_caller(&mut self) {
        if let Some((caller, outcome)) = self.outcome.take() {
            let _ = caller.send(outcome);
        }
    }

    pub fn last_result(&self) -> Option<Frame> {
        self.last_result.clone()
    }

    /// Notes that `rank` gives no more values, and returns whether that is news.
    pub fn note_gone(&mut self, rank: Rank, fate: Fate) -> bool {
        let is_news = self.gone.iter().all(|&(known, ..)| known != rank);
        self.gone.extend(is_news.then(|| (rank, fate, Moment::now())));
        is_news
    }

    /// Ends the local caller's gather and all its later ones. Other ranks' values still pass through this rank.
    pub fn refuse_caller(&mut self, error: Error) {
        self.answer_caller(Err(error.clone()));
        self.refusal = Some(error);
    }

    /// Notes that `rank` has gained or lost an edge, because what went into an earlier one may never have left.
    pub fn resend_to(&mut self, rank: Rank) {
        self.parent.take_if(|parent| *parent == rank);
    }

    /// Ends this gather and all later ones, and returns whether this is the first failure.
    pub fn fail(&mut self, error: &Error) -> bool {
        let is_news = self.failure.is_none();
        let error = self.failure.get_or_insert_with(|| error.clone()).clone();
        self.finish(Err(error));
        is_news
    }

    fn finish(&mut self, outcome: Result<Values>) {
        self.values.clear();
        self.unsent.clear();
        (self.verdict_due, self.started) = (None, None);
        self.answer_caller(outcome);
    }

    fn answer_caller(&mut self, outcome: Result<Values>) {
        if let Some((caller, _)) = self.waiting.take() {
            self.outcome = Some((caller, outcome));
        }
    }

    fn add(&mut self, from: Rank, value: Contribution) {
        if self.failure.is_none() && self.values.insert(from, value).is_none() {
            self.unsent.push(from);
        }
    }

    fn stage(&self) -> &str {
        self.values.values().next().map_or("", |value| &value.stage)
    }
}

impl Member {
    pub(super) fn begin_gather(
        &mut self,
        value: Contribution,
        deadline: Option<Moment>,
        caller: Sender<Result<Values>>,
    ) {
        let busy = || Error::new(ErrorKind::Busy, "two threads are gathering on one communicator");
        let Gather { failure, refusal, waiting, .. } = &self.gather;
        if let Some(error) = refusal.clone().or(failure.clone()).or_else(|| waiting.is_some().then(busy)) {
            let _ = caller.send(Err(error));
            return;
        }
        self.gather.waiting = Some((caller, deadline));
        self.gather.add(self.rank, value);
    }

    pub(super) fn hear_of_gather(&mut self, sender: Rank, message: Message) {
        let current = self.gather.round;
        match message {
            Message::Contribution { round, from, value }
                if round == current && from.index() < self.tree.size() =>
            {
                self.gather.add(from, value);
            }
            Message::Overdue { round } if round == current => self.report_overdue(),
            Message::Gathered { round, values } if round == current && values.len() == self.tree.size() => {
                self.conclude(values, Some(sender));
            }
            _ => {}
        }
    }

    pub(super) fn advance_gather(&mut self) {
        if self.gather.values.is_empty() || self.leaving.is_some() {
            return;
        }
        let parent = self.tree.parent(self.rank);
        match parent {
            Some(parent) => self.pass_up(parent),
            None => self.judge(),
        }
        let now = Moment::now();
        if self
            .gather
            .waiting
            .as_mut()
            .is_some_and(|(_, deadline)| deadline.take_if(|at| *at <= now).is_some())
        {
            self.report_overdue();
        }
        if self.gather.verdict_due.is_some_and(|due| due <= now) {
            self.time_out(&parent.map_or_else(|| self.missing(), |parent| vec![parent]));
        }
    }

    fn pass_up(&mut self, parent: Rank) {
        let Some(edge) = self.edge_to(parent) else { return };
        let gather = &mut self.gather;
        if gather.parent.replace(parent) != Some(parent) {
            gather.unsent = gather.values.keys().copied().collect();
        }
        for from in gather.unsent.drain(..) {
            let message =
                Message::Contribution { round: gather.round, from, value: gather.values[&from].clone() };
            self.outbox.push((edge.link, edge.token, message.encode()));
        }
    }

    /// As the root, ends the round if it is complete or never can be.
    fn judge(&mut self) {
        if let Err(error) = self.check_values() {
            return self.publish(Event::GatherFailed(error), None);
        }
        if self.gather.values.len() == self.tree.size() {
            let values: Values =
                std::mem::take(&mut self.gather.values).into_values().map(|each| each.bytes).collect();
            match check_size("a gather", values.iter().map(Vec::len).sum()) {
                Ok(()) => self.conclude(values, None),
                Err(error) => self.publish(Event::GatherFailed(error), None),
            }
            return;
        }
        let (started, has_warned) = self.gather.started.get_or_insert((Moment::now(), false));
        let waited = started.elapsed();
        if waited > warning_time(self.timeout) && !std::mem::replace(has_warned, true) {
            let missing = describe_all(self.peers(), &self.missing());
            tracing::warn!("ranks have waited {waited:.1?} at {:?} for {missing}", self.gather.stage());
        }
    }

    fn check_values(&self) -> Result<()> {
        let Gather { values, gone, .. } = &self.gather;
        let stage = self.gather.stage();
        let is_missing = |&&(rank, _, since): &&(Rank, Fate, Moment)| {
            !values.contains_key(&rank) && (rank > self.rank || since.elapsed() > SUCCESSION)
        };
        if let Some(&(rank, fate, _)) = gone.iter().find(is_missing) {
            let how = if fate == Fate::Silent { "was cut off" } else { "exited or left" };
            let message = format!("{} {how} before {stage:?}", describe(self.peers(), rank));
            return Err(Error::new(ErrorKind::PeerLost, message).with_peer(rank));
        }
        if let Some((&first, _)) = values.first_key_value()
            && let Some((&rank, other)) = values.iter().find(|(_, value)| value.stage != stage)
        {
            let (first, who) = (describe(self.peers(), first), describe(self.peers(), rank));
            let message = format!("{first} is at {stage:?}, but {who} is at {:?}", other.stage);
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank));
        }
        Ok(())
    }

    fn conclude(&mut self, values: Values, source: Option<Rank>) {
        let frame = Message::Gathered { round: self.gather.round, values: values.clone() }.encode();
        self.flood(&frame, source);
        self.gather.last_result = Some(frame);
        self.gather.round += 1;
        self.gather.finish(Ok(values));
    }

    fn report_overdue(&mut self) {
        if self.gather.values.is_empty() || self.gather.verdict_due.is_some() || self.leaving.is_some() {
            return;
        }
        self.gather.verdict_due = Some(Moment::after(VERDICT * self.tree.depth(self.rank) as u32));
        if let Some(edge) = self.tree.parent(self.rank).and_then(|parent| self.edge_to(parent)) {
            self.send(edge, Message::Overdue { round: self.gather.round }.encode());
        }
    }

    fn missing(&self) -> Vec<Rank> {
        (0..self.tree.size() as u32).map(Rank).filter(|rank| !self.gather.values.contains_key(rank)).collect()
    }

    fn time_out(&mut self, missing: &[Rank]) {
        let message = format!(
            "timed out at {:?}, waiting for {}",
            self.gather.stage(),
            describe_all(self.peers(), missing)
        );
        let error = Error::new(ErrorKind::Timeout, message)
            .with_hint("look for a rank that is stopped, stuck or cut off, or raise WEFTLINE_TIMEOUT");
        let error = missing.first().into_iter().fold(error, |error, &rank| error.with_peer(rank));
        self.publish(Event::GatherFailed(error), None);
    }
}
