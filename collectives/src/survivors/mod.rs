//! Agreeing on the ranks that are left, for a shrink.
//!
//! Survivors cannot use the bootstrap tree, which a stopped rank cuts, so they ask each other directly. Each looks for
//! a lower rank that is shrinking too. The one that finds none *leads*: it [calls the roll](roll), and invites the
//! survivors to the new communicator.
//!
//! At most one job comes of a failed communicator. A rank accepts one invitation at a time, a new communicator needs
//! all that are invited, and any two majorities have a rank in common.

mod roll;

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::{LONGEST_SLEEP, Moment};

use self::roll::{Decision, Roll};
use crate::bootstrap::{Fate, GRACE, Outcome};
use crate::digest::digest;
use crate::health::Health;
use crate::messages::{Invitation, Query, Standing, decode, encode};
use crate::sync::lock;

/// How many ranks each one passes an invitation on to.
const FAN_OUT: usize = 8;
/// How long a rank has to accept an invitation.
const INVITATION_TIME: Duration = Duration::from_secs(5);

/// One rank's side of the agreement.
pub(crate) struct Survivors {
    health: Arc<Health>,
    needs_majority: bool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// Whether this rank has promised to be part of no shrink.
    has_stood_down: bool,
    /// The ranks that a binding invitation has left out. A later attempt leaves them out too, since others may have got
    /// through the first and take the invited ranks for the whole job.
    left_out: BTreeSet<Rank>,
    /// The ranks that a shrink of the healthy communicator has left out. They must not take this rank for dead.
    left_behind: BTreeSet<Rank>,
    /// Whether a binding shrink has succeeded here.
    has_moved_on: bool,
    /// Ranks among which a shrink needs a majority of its own, besides that of all.
    electorate: Option<BTreeSet<Rank>>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Apart,
    /// Waiting for an invitation, with the ranks that this one excludes.
    Ready(Arc<BTreeSet<Rank>>),
    /// With an invitation, or the reason why there will be none.
    Told(Result<Arc<Invitation>>),
}

/// A rank's turn at shrinking, during which it takes no other invitation.
pub(crate) struct Turn<'a>(&'a Survivors);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).phase = Phase::Apart;
    }
}

impl Survivors {
    pub fn new(health: Arc<Health>, needs_majority: bool) -> Self {
        Self { health, needs_majority, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Makes every shrink need a majority of `ranks` too, which may still be a job of their own.
    pub fn set_electorate(&self, ranks: BTreeSet<Rank>) {
        lock(&self.state).electorate = Some(ranks);
    }

    /// Answers the roll call of `from`, which excludes the ranks with this digest.
    pub fn standing(&self, from: Rank, their_digest: u64, failure: Option<Error>) -> Standing {
        failure.filter(|_| self.health.departure(from).is_none()).map(|error| self.health.fail(error));
        let state = lock(&self.state);
        match &state.phase {
            _ if state.left_out.contains(&from) => Standing::LeavesOut(state.left_out.clone()),
            _ if self.health.has_left() && state.left_behind.contains(&from) => Standing::Withdrawn,
            _ if state.has_stood_down || self.health.has_left() && !state.has_moved_on => Standing::Out,
            Phase::Apart | Phase::Told(Err(_)) => Standing::Apart,
            Phase::Told(Ok(_)) => Standing::Joining,
            Phase::Ready(excluded) => Standing::Ready {
                has_failed: self.health.check().is_err(),
                excluded: (digest_of(excluded) != their_digest).then(|| BTreeSet::clone(excluded)),
                barred: state.left_out.clone(),
            },
        }
    }

    /// Answers a leader that leaves this rank out, and wants to know that no other job will come of it. Of two ranks
    /// that ask this of each other, the higher gives way.
    pub fn stand_down(&self, from: Rank, is_binding: bool) -> Standing {
        let mut state = lock(&self.state);
        match state.phase {
            _ if state.left_out.contains(&from) => return Standing::LeavesOut(state.left_out.clone()),
            _ if state.has_moved_on => return Standing::MovedOn,
            _ if !is_binding => return Standing::Out,
            _ if state.left_behind.contains(&from) => return Standing::Withdrawn,
            Phase::Ready(_) if from < self.health.bootstrap.rank() => {
                state.phase = Phase::Told(Err(left_out()))
            }
            Phase::Ready(_) | Phase::Told(Ok(_)) => return Standing::Joining,
            Phase::Apart | Phase::Told(Err(_)) => {}
        }
        state.has_stood_down = true;
        self.changed.notify_all();
        Standing::Out
    }

    /// Takes a leader's decision if this rank is waiting for one, and says whether it has.
    pub fn accept(&self, decision: Result<Invitation>) -> bool {
        let mut state = lock(&self.state);
        match (&state.phase, &decision) {
            (_, Ok(invitation))
                if invitation.parent_ranks.iter().any(|rank| state.left_out.contains(rank)) =>
            {
                return false;
            }
            (Phase::Ready(_), _) => {}
            (Phase::Told(Ok(accepted)), Ok(again)) => return accepted.id == again.id,
            _ => return false,
        }
        if let Some(invitation) = decision.as_ref().ok().filter(|invitation| invitation.is_binding) {
            state.left_out.extend(self.uninvited(invitation));
        }
        state.phase = Phase::Told(decision.map(Arc::new));
        self.changed.notify_all();
        true
    }

    /// Notes that this rank has the communicator of `invitation`.
    pub fn move_on(&self, invitation: &Invitation) {
        let (mut state, bootstrap) = (lock(&self.state), &self.health.bootstrap);
        if invitation.is_binding {
            state.has_moved_on = true;
            bootstrap.set_fate(Fate::MovedOn);
        } else if invitation.parent_ranks.len() < bootstrap.peers().len() {
            state.left_behind.extend(self.uninvited(invitation));
            bootstrap.set_fate(Fate::Withdrew);
        }
    }

    fn uninvited(&self, invitation: &Invitation) -> impl Iterator<Item = Rank> {
        let all = (0..self.health.bootstrap.peers().len() as u32).map(Rank);
        all.filter(|rank| invitation.parent_ranks.binary_search(rank).is_err())
    }

    /// Waits for an invitation, and leads if no lower rank does.
    pub fn agree(&self, mut excluded: BTreeSet<Rank>) -> Result<(Turn<'_>, Arc<Invitation>)> {
        let bootstrap = &self.health.bootstrap;
        bootstrap.check_caller()?;
        let mut state = lock(&self.state);
        match state.phase {
            _ if state.has_stood_down => return Err(left_out()),
            _ if self.health.has_left() => {
                return Err(Error::invalid("a rank that has left does not take part"));
            }
            Phase::Apart => excluded.extend(&state.left_out),
            _ => return Err(Error::new(ErrorKind::Busy, "another thread is shrinking this communicator")),
        }
        let excluded = Arc::new(excluded);
        state.phase = Phase::Ready(excluded.clone());
        let (mut roll, start) =
            (Roll::new(self, excluded, state.left_out.clone(), state.electorate.clone()), Moment::now());
        drop(state);

        let (turn, mut lower) = (Turn(self), None);
        // The leader knows which rank is missing, so the others wait longer to hear that from it.
        let deadline = start + bootstrap.timeout().saturating_mul(2).saturating_add(2 * GRACE);
        loop {
            weftline_hal_core::interrupt::check()?;
            lower = roll.find_lower(lower)?;
            let mut pause = LONGEST_SLEEP;
            if lower.is_none() && !self.is_told() {
                match roll.call()? {
                    Decision::Follow(rank) => lower = Some(rank),
                    Decision::Wait => {
                        pause = (start.elapsed() / 4).clamp(Duration::from_millis(1), LONGEST_SLEEP)
                    }
                    Decision::Invite { ranks, is_binding } => {
                        let id = bootstrap.new_id().inspect_err(|error| roll.dismiss(error))?;
                        if !self.accept(Ok(Invitation { id, parent_ranks: ranks, is_binding })) {
                            id.abandon(left_out());
                        }
                    }
                }
            }
            let is_ready = |state: &mut State| matches!(state.phase, Phase::Ready(_));
            let waited = self.changed.wait_timeout_while(lock(&self.state), pause, is_ready);
            if let Phase::Told(decision) = &waited.unwrap_or_else(PoisonError::into_inner).0.phase {
                // The lock must be gone before the turn ends.
                let decision = decision.clone();
                break decision;
            }
            if deadline.has_come() {
                break Err(roll.late(lower.unwrap_or(bootstrap.rank())));
            }
        }
        .map(|invitation| (turn, invitation))
    }

    fn is_told(&self) -> bool {
        !matches!(lock(&self.state).phase, Phase::Ready(_))
    }

    /// Passes an invitation on from the rank at `position` in it, along a tree. Where a rank does not take it, this one
    /// invites that rank's share too, so that all hear of the failure. The error has the rank's new number.
    pub fn pass_on(&self, invitation: &Invitation, position: usize) -> Result<()> {
        let (directory, ranks) = (self.health.bootstrap.directory(), &invitation.parent_ranks);
        let (body, patience) = (
            encode(&Query::Invite(Ok(invitation.clone())))?,
            INVITATION_TIME.min(self.health.bootstrap.timeout()),
        );
        let (mut parents, mut outcome) = (vec![position], Ok(()));
        while !parents.is_empty() {
            let children = parents.drain(..).flat_map(|parent| FAN_OUT * parent + 1..=FAN_OUT * (parent + 1));
            let children = Vec::from_iter(children.filter(|&child| child < ranks.len()));
            let answers = directory.inquire_all(
                &Vec::from_iter(children.iter().map(|&child| ranks[child])),
                &body,
                patience,
                &|| false,
            );
            for (child, answer) in children.into_iter().zip(answers) {
                let (kind, trouble) = match answer {
                    Outcome::Answered(Ok(bytes)) if decode(ranks[child], &bytes) == Ok(true) => continue,
                    Outcome::Answered(_) => (ErrorKind::PeerLost, "is no longer shrinking"),
                    Outcome::Gone(_) => (ErrorKind::PeerLost, "is gone"),
                    Outcome::Unanswered(_) => (ErrorKind::Timeout, "does not answer"),
                };
                outcome = outcome.and(Err(
                    Error::new(kind, format!("rank {child} {trouble}")).with_peer(Rank(child as u32))
                ));
                parents.push(child);
            }
        }
        outcome
    }
}

fn digest_of(ranks: &BTreeSet<Rank>) -> u64 {
    digest(ranks.iter().map(|rank| u64::from(rank.0) + 1))
}

fn left_out() -> Error {
    Error::new(ErrorKind::Aborted, "the other ranks have gone on without this one")
}
