//! New communicators from an old one: of the ranks that choose each other, of those that survive, or with newcomers.

mod descent;
mod grow;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;
use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;

use self::descent::{Purpose, Succession};
use crate::bootstrap::GRACE;
use crate::communicator::Communicator;
use crate::health::Health;
use crate::messages::Query;
use crate::planner::Exclusions;
use crate::stalls::Answer;

impl Communicator {
    /// Makes a communicator of the ranks that give the same `colour`, ordered by `key` and then by their rank here.
    /// Every rank calls this; a rank with no colour gets no communicator. Settings are inherited.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.split_excluding(colour, key, self.config.excluded)
    }

    /// Like [`Self::split`], for a communicator that excludes these algorithms, in place of those that this one does.
    pub fn split_excluding(
        &self,
        colour: Option<u32>,
        key: i64,
        excluded: Exclusions,
    ) -> Result<Option<Self>> {
        self.showing(self.divide(colour, key, excluded))
    }

    /// Replaces [`Self::split`] for a rank that cannot take part. The split fails with `reason` on every rank, where
    /// the others would otherwise wait for this one. This communicator stays usable.
    pub fn decline_split(&self, reason: Error) -> Error {
        let reason = reason.during("splitting").on_rank(self.rank());
        let _ = self.showing(self.take_turn().and_then(|_turn| self.choices(Err(reason.clone()))));
        reason
    }

    /// Every rank's colour and key in a split, or the reason of the lowest that declines it.
    fn choices(&self, own: Result<(Option<u32>, i64)>) -> Result<Vec<(Option<u32>, i64)>> {
        self.work_status()?;
        self.meet("splitting", own)?.into_iter().collect()
    }

    fn divide(&self, colour: Option<u32>, key: i64, excluded: Exclusions) -> Result<Option<Self>> {
        let turn = self.take_turn()?;
        let (bootstrap, choices) = (&self.health.bootstrap, self.choices(Ok((colour, key)))?);
        let mut ranks: Vec<Rank> =
            self.topology().ranks().filter(|rank| choices[rank.index()].0 == colour).collect();
        ranks.sort_by_key(|rank| choices[rank.index()].1);
        let own = (colour.is_some() && ranks[0] == self.rank()).then(|| bootstrap.new_id()).transpose();
        let abandon = |error: &Error| own.iter().flatten().for_each(|id| id.abandon(error.clone()));
        let id = bootstrap.agree("sharing the ids of a split", own.clone()).inspect_err(abandon)?
            [ranks[0].index()];
        drop(turn);
        id.map(|id| {
            let succession = Succession::new(Purpose::Splitting, id, ranks.into_iter().map(Some).collect());
            self.descend(Succession { excluded: Some(excluded), ..succession })
        })
        .transpose()
    }

    /// Gives every rank every rank's `value`, in rank order. Every rank calls this. The values pass through the
    /// bootstrap and no device, so it suits a few bytes during a program's set-up.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let _turn = self.take_turn()?;
        self.showing(self.work_status().and_then(|()| self.meet("exchanging values", value)))
    }

    /// The gather with which a split, a growth or a suspension begins. It waits for a late rank for as long as a call would.
    pub(crate) fn meet<T: Serialize + DeserializeOwned>(
        &self,
        stage: &'static str,
        value: T,
    ) -> Result<Vec<T>> {
        let (health, bootstrap) = (&self.health, &self.health.bootstrap);
        let is_patient = health.call_timeout > bootstrap.timeout();
        bootstrap.all_gather_probing(stage, value, is_patient, &mut probe(health, stage, is_patient))
    }

    /// Makes a communicator of the ranks that are left, in their order here. It works after any failure, whichever
    /// ranks or hosts were lost. Settings are inherited.
    ///
    /// Every rank that lives calls this, unless it is excluded. The survivors agree on who is left out:
    ///
    /// - ranks that have exited, have dropped this communicator, or are on a lost host;
    /// - ranks in `excluded`, which is for those that are stopped or not wanted. Pass [`Error::peer`], say. After a
    ///   failure the lists may differ, and a rank that only some exclude stays in if it calls this too;
    /// - ranks that give no answer for as long as a host may be [silent](crate::Membership::silence), or for the timeout
    ///   if that is shorter. All are waited for at once.
    ///
    /// Only a [majority](crate::Membership::needs_majority) goes on, and other ranks get [`ErrorKind::Aborted`]. If one
    /// more rank is lost meanwhile, the shrink may fail with that rank as its peer, and can be tried again.
    pub fn shrink(&self, excluded: impl IntoIterator<Item = Rank>) -> Result<Self> {
        let (mut excluded, me) = (BTreeSet::from_iter(excluded), self.rank());
        // Only a failed communicator releases its streams. A healthy one can be shrunk too, and stays usable.
        let release = || self.work_status().inspect_err(|_| self.release_streams());
        if release().is_err() {
            // The failure may blame this very rank, and whether it stays is for the others to say.
            excluded.remove(&me);
        }
        let agreement = match excluded.iter().find(|&&rank| rank == me || rank.index() >= self.size()) {
            Some(&rank) if rank == me => Err(Error::invalid("a rank that is excluded does not take part")),
            Some(rank) => Err(Error::invalid(format!("{rank} is out of range for {} ranks", self.size()))),
            None => self.survivors.agree(excluded),
        };
        let _ = release();
        let (_turn, invitation) = agreement.map_err(|error| error.during("shrinking").on_rank(me))?;
        let ranks = &invitation.parent_ranks;
        let mut succession =
            Succession::new(Purpose::Shrinking, invitation.id, ranks.iter().copied().map(Some).collect());
        succession.failure =
            ranks.binary_search(&me).ok().and_then(|own| self.survivors.pass_on(&invitation, own).err());
        self.descend(succession).inspect(|_| self.survivors.move_on(&invitation))
    }
}

/// Says whether a gather is still worth waiting for. In one that `is_patient`, each time that the timeout has passed,
/// rank 0 asks all others whether they live, and they ask rank 0.
fn probe(health: &Health, stage: &'static str, is_patient: bool) -> impl FnMut() -> Result<()> {
    let bootstrap = &health.bootstrap;
    let (directory, size, mut asked) = (bootstrap.directory(), bootstrap.peers().len() as u32, Moment::now());
    move || {
        health.check()?;
        let fail = |kind, rank, peer_state| {
            let message = format!("{stage}: {} {peer_state}", bootstrap.describe(rank));
            Err(health.fail(Error::new(kind, message).with_peer(rank)))
        };
        // A rank that left within the grace period may have had the gather's result first, and is no failure.
        if let Some((rank, _)) =
            health.departures().into_iter().find(|(_, departure)| departure.noticed.elapsed() > GRACE)
        {
            return fail(ErrorKind::PeerLost, rank, "has left");
        }
        if !is_patient || asked.elapsed() < bootstrap.timeout() {
            return Ok(());
        }
        asked = Moment::now();
        let is_silent = |&rank: &Rank| {
            let answer = Query::Waiting.ask::<Answer>(directory, rank, bootstrap.timeout());
            answer.is_err_and(|error| error.kind() == ErrorKind::Timeout)
        };
        let silent = if bootstrap.rank().0 == 0 { 1..size } else { 0..1 }.map(Rank).find(is_silent);
        silent.map_or(Ok(()), |rank| {
            fail(ErrorKind::Timeout, rank, "does not answer: it is stopped or cut off")
        })
    }
}
