//! The roll call: what one rank learns of the others during a shrink, and whom it would invite.
//!
//! | A rank that | Is |
//! |---|---|
//! | is gone, or is excluded by all others that take part | left out at once |
//! | takes part | invited |
//! | does not answer, or is excluded by some | left out if it has not joined in within the limit |
//! | answers, and is excluded by none | awaited until the timeout, which is an error |
//!
//! All ranks are asked side by side, so the limit passes once however many are missing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;

use super::{Survivors, digest_of, left_out};
use crate::bootstrap::{Bootstrap, Fate, GRACE, Outcome};
use crate::messages::{Query, Standing, decode, encode};

/// How long a rank has to answer one question.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum Decision {
    /// This lower rank is shrinking too.
    Follow(Rank),
    Wait,
    Invite {
        ranks: Vec<Rank>,
        is_binding: bool,
    },
}

pub(super) struct Roll<'a> {
    survivors: &'a Survivors,
    bootstrap: &'a Bootstrap,
    start: Moment,
    /// How long a doubtful rank is waited for.
    limit: Duration,
    excluded: Arc<BTreeSet<Rank>>,
    /// The ranks that an earlier attempt has left out, here or on a rank that takes part.
    barred: BTreeSet<Rank>,
    electorate: Option<BTreeSet<Rank>>,
    /// The other ranks that take part, with those that they exclude if that differs.
    ready: BTreeMap<Rank, Option<BTreeSet<Rank>>>,
    /// Whether a rank that takes part knows of a failure.
    has_failed: bool,
    /// What questions have shown of ranks that are gone.
    gone: HashMap<Rank, Fate>,
    /// Since when each rank has left all questions unanswered.
    silent: HashMap<Rank, Moment>,
    /// The ranks that another leader's invitation leaves out, if this rank has heard that it is one of them.
    outcasts: BTreeSet<Rank>,
}

impl<'a> Roll<'a> {
    pub fn new(
        survivors: &'a Survivors,
        excluded: Arc<BTreeSet<Rank>>,
        barred: BTreeSet<Rank>,
        electorate: Option<BTreeSet<Rank>>,
    ) -> Self {
        let (bootstrap, (ready, has_failed, gone, silent, outcasts)) =
            (&*survivors.health.bootstrap, Default::default());
        let limit = bootstrap.silence().min(bootstrap.timeout());
        Self {
            survivors,
            bootstrap,
            start: Moment::now(),
            limit,
            excluded,
            barred,
            electorate,
            ready,
            has_failed,
            gone,
            silent,
            outcasts,
        }
    }

    fn others(&self) -> impl DoubleEndedIterator<Item = Rank> + use<> {
        let me = self.bootstrap.rank();
        (0..self.bootstrap.peers().len() as u32).map(Rank).filter(move |&rank| rank != me)
    }

    fn fate(&self, rank: Rank) -> Option<Fate> {
        self.survivors
            .health
            .departure(rank)
            .map(|departure| departure.fate)
            .or(self.gone.get(&rank).copied())
    }

    fn has_failed(&self) -> bool {
        self.has_failed || self.survivors.health.check().is_err()
    }

    fn query(&self) -> Query {
        Query::Roll(digest_of(&self.excluded), self.survivors.health.check().err())
    }

    /// Asks `ranks`, notes what that shows, and returns those that are shrinking.
    fn ask(&mut self, ranks: &[Rank], query: &Query, patience: Duration) -> Result<Vec<Rank>> {
        let (asked, mut shrinking) = (Moment::now(), Vec::new());
        let outcomes = self
            .bootstrap
            .directory()
            .inquire_all(ranks, &encode(query)?, patience, &|| self.survivors.is_told());
        for (&rank, outcome) in ranks.iter().zip(outcomes) {
            let standing = match outcome {
                Outcome::Answered(answer) => decode(rank, &answer?)?,
                Outcome::Gone(fate) => {
                    self.gone.insert(rank, fate);
                    continue;
                }
                Outcome::Unanswered(_) => {
                    self.silent.entry(rank).or_insert(asked);
                    continue;
                }
            };
            self.silent.remove(&rank);
            match standing {
                Standing::Apart => {}
                Standing::Out => _ = self.gone.insert(rank, Fate::Left),
                Standing::LeavesOut(ranks) => {
                    self.outcasts.extend(ranks);
                    self.gone.insert(rank, Fate::MovedOn);
                }
                Standing::MovedOn => _ = self.gone.insert(rank, Fate::MovedOn),
                Standing::Withdrawn => _ = self.gone.insert(rank, Fate::Withdrew),
                Standing::Joining => shrinking.push(rank),
                Standing::Ready { has_failed, excluded, barred } => {
                    self.barred.extend(barred);
                    self.has_failed |= has_failed;
                    self.ready.insert(rank, excluded);
                    shrinking.push(rank);
                }
            }
        }
        Ok(shrinking)
    }

    /// A lower rank that is shrinking too. The `last` one is tried first, and then the nearest, so that no rank is
    /// asked by many.
    pub fn find_lower(&mut self, last: Option<Rank>) -> Result<Option<Rank>> {
        let query = self.query();
        if !self.ask(last.as_slice(), &query, PATIENCE)?.is_empty() {
            return Ok(last);
        }
        // A rank that has begun to lead asks the lower ranks in each roll call anyway.
        if last.is_none() && !(self.ready.is_empty() && self.silent.is_empty()) {
            return Ok(None);
        }
        let is_candidate = |rank: &Rank| {
            *rank < self.bootstrap.rank() && !self.excluded.contains(rank) && self.fate(*rank).is_none()
        };
        let candidates = Vec::from_iter(self.others().rev().filter(is_candidate));
        let (mut rest, mut count) = (&candidates[..], 1);
        while !rest.is_empty() && !self.survivors.is_told() {
            let batch;
            (batch, rest) = rest.split_at(count.min(rest.len()));
            if let Some(&lower) = self.ask(batch, &query, PATIENCE)?.first() {
                return Ok(Some(lower));
            }
            count *= 4;
        }
        // Whatever was heard as a follower may be out of date by now.
        self.ready.clear();
        Ok(None)
    }

    /// For each rank that any excludes, whether all others that take part do.
    fn exclusions(&self) -> BTreeMap<Rank, bool> {
        let me = self.bootstrap.rank();
        let mut votes = BTreeMap::<Rank, usize>::new();
        let like_minded = 1 + self.ready.values().filter(|theirs| theirs.is_none()).count();
        votes.extend(self.excluded.iter().map(|&rank| (rank, like_minded)));
        self.ready.values().flatten().flatten().for_each(|&rank| *votes.entry(rank).or_default() += 1);
        let voters =
            |rank: Rank| self.ready.len() + usize::from(rank != me && !self.ready.contains_key(&rank));
        let voted = votes.into_iter().map(|(rank, votes)| (rank, votes >= voters(rank)));
        voted.chain(self.barred.iter().map(|&rank| (rank, true))).collect()
    }

    /// One round as the leader. The ranks that take part are told of an error that concerns them all.
    pub fn call(&mut self) -> Result<Decision> {
        let (me, before) = (self.bootstrap.rank(), self.exclusions());
        let is_open = |rank: &Rank| {
            self.fate(*rank).is_none() && !self.ready.contains_key(rank) && before.get(rank) != Some(&true)
        };
        let asked = Vec::from_iter(self.others().filter(is_open));
        let shrinking = self.ask(&asked, &self.query(), PATIENCE)?;
        if let Some(&lower) = shrinking.first().filter(|&&lowest| {
            lowest < me
                && !self.barred.contains(&lowest)
                && (self.has_failed() || !self.excluded.contains(&lowest))
        }) {
            return Ok(Decision::Follow(lower));
        }
        let gone = Vec::from_iter(
            self.ready
                .keys()
                .copied()
                .filter(|rank| self.fate(*rank).is_some() || self.barred.contains(rank)),
        );
        gone.iter().for_each(|rank| _ = self.ready.remove(rank));
        if self.survivors.is_told() {
            return Ok(Decision::Wait);
        }
        let exclusions = self.exclusions();
        let is_complete = self.is_complete(&asked, &exclusions).inspect_err(|error| self.dismiss(error))?;
        if !is_complete {
            return Ok(Decision::Wait);
        }
        if exclusions.get(&me) == Some(&true) {
            return Err(left_out());
        }
        let ranks = BTreeSet::from_iter(self.ready.keys().copied().chain([me]));
        let is_binding = self.survivors.needs_majority
            && self.check_majority(&ranks).inspect_err(|error| self.dismiss(error))?;
        Ok(Decision::Invite { ranks: ranks.into_iter().collect(), is_binding })
    }

    /// Whether every rank is accounted for, after those that were `asked` have had their say.
    fn is_complete(&self, asked: &[Rank], exclusions: &BTreeMap<Rank, bool>) -> Result<bool> {
        let mut is_complete = true;
        for rank in self.others() {
            let (fate, exclusion, silent) =
                (self.fate(rank), exclusions.get(&rank).copied(), self.silent.get(&rank));
            let has_answered =
                self.ready.contains_key(&rank) || silent.is_none() && asked.binary_search(&rank).is_ok();
            match (fate, exclusion) {
                (Some(Fate::MovedOn), _) if self.survivors.needs_majority && self.has_failed() => {
                    return Err(left_out());
                }
                (Some(_), _) | (None, Some(true)) => {}
                // With no failure to explain it, a difference is the program's mistake.
                (None, Some(false)) if has_answered && !self.has_failed() => return Err(self.dispute(rank)),
                _ if self.ready.contains_key(&rank) => {}
                _ if silent.is_some_and(|since| since.elapsed() > self.limit) => {}
                (None, Some(false)) => is_complete &= self.start.elapsed() > self.limit,
                _ if has_answered && self.start.elapsed() > self.bootstrap.timeout() => {
                    return Err(self.late(rank));
                }
                _ => is_complete = false,
            }
        }
        match exclusions.get(&self.bootstrap.rank()) {
            Some(false) if !self.has_failed() => Err(self.dispute(self.bootstrap.rank())),
            _ => Ok(is_complete),
        }
    }

    /// Fails unless `ranks` are a majority, and says whether any rank that is left out must stay out for good.
    fn check_majority(&mut self, ranks: &BTreeSet<Rank>) -> Result<bool> {
        let (is_binding, all) = (self.has_failed(), self.others());
        // The ranks that are left out of a healthy communicator go on using it, so it is enough that they are in reach.
        if !is_binding || 2 * ranks.len() <= self.bootstrap.peers().len() || self.outvoting(ranks).is_some() {
            let doubtful =
                Vec::from_iter(all.filter(|rank| !ranks.contains(rank) && self.fate(*rank).is_none()));
            self.ask(&doubtful, &Query::StandDown { is_binding }, GRACE)?;
        }
        if is_binding && self.others().any(|rank| self.fate(rank) == Some(Fate::MovedOn)) {
            return Err(left_out());
        }
        let Some(against) = self.outvoting(ranks) else {
            return Ok(
                is_binding || self.others().any(|rank| !ranks.contains(&rank) && !self.is_out_for_good(rank))
            );
        };
        let (count, missing) = (ranks.len(), self.bootstrap.directory().describe_all(&against));
        let message =
            format!("the ranks here, {count} in all, are no majority: {missing} may be going on as the job");
        Err(Error::new(ErrorKind::Aborted, message)
            .with_hint("restart these ranks, or set WEFTLINE_MAJORITY=0 if two jobs would do no harm"))
    }

    fn is_out_for_good(&self, rank: Rank) -> bool {
        self.fate(rank).is_some_and(|fate| fate.is_final() || fate == Fate::Withdrew && !self.has_failed())
    }

    /// The ranks that may live and are not among `ranks`, if they are more, or as many and have the lowest rank.
    fn outvoting(&self, ranks: &BTreeSet<Rank>) -> Option<Vec<Rank>> {
        let among = |electorate: Option<&BTreeSet<Rank>>| {
            let votes = |rank: &Rank| electorate.is_none_or(|electorate| electorate.contains(rank));
            let ours = Vec::from_iter(ranks.iter().copied().filter(votes));
            let theirs = Vec::from_iter(
                self.others()
                    .filter(votes)
                    .filter(|&rank| !ranks.contains(&rank) && !self.is_out_for_good(rank)),
            );
            let wins =
                ours.len() > theirs.len() || ours.len() == theirs.len() && ours.first() <= theirs.first();
            (!wins).then_some(theirs)
        };
        among(None).or_else(|| among(self.electorate.as_ref()))
    }

    /// Ends the shrink for the ranks that wait for this one.
    ///
    /// A leader that is itself left out speaks only for those that share its fate. The others have another leader,
    /// whose invitation may be on its way.
    pub fn dismiss(&self, error: &Error) {
        let mut ranks = Vec::from_iter(self.ready.keys().copied());
        if !self.outcasts.is_empty() || self.exclusions().get(&self.bootstrap.rank()) == Some(&true) {
            ranks.retain(|rank| self.outcasts.contains(rank));
        }
        if let Ok(body) = encode(&Query::Invite(Err(error.clone().on_rank(self.bootstrap.rank())))) {
            self.bootstrap.directory().inquire_all(&ranks, &body, PATIENCE, &|| false);
        }
    }

    fn dispute(&self, rank: Rank) -> Error {
        let differs = |theirs: &BTreeSet<Rank>| theirs.contains(&rank) != self.excluded.contains(&rank);
        let other = self
            .ready
            .iter()
            .find(|(_, theirs)| theirs.as_ref().is_some_and(differs))
            .map_or(rank, |(&other, _)| other);
        let (me, who) = (self.bootstrap.rank(), self.bootstrap.describe(other));
        Error::new(ErrorKind::Mismatch, format!("{me} and {who} differ on whether {rank} is excluded"))
            .with_peer(other)
    }

    pub fn late(&self, rank: Rank) -> Error {
        Error::new(ErrorKind::Timeout, format!("timed out waiting for {}", self.bootstrap.describe(rank)))
            .with_peer(rank)
            .with_hint("every rank that lives must shrink too, or be excluded")
    }
}
