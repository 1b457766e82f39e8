//! Taking newcomers into a running job.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weftline_hal_core::{Error, Rank, Result};
use weftline_hal_support::clock::Moment;

use super::descent::{Purpose, Succession};
use super::probe;
use crate::bootstrap::{Fate, Lobby, MAX_RANKS, UniqueId};
use crate::communicator::Communicator;
use crate::messages::Notice;

/// How long the ranks have to meet once the newcomers have been sent for, and how much longer for each rank. Only this
/// bounds the wait for a newcomer that dies on its way.
const MEETING_TIME: [Duration; 2] = [Duration::from_secs(5), Duration::from_millis(50)];

impl Communicator {
    /// On rank 0, how many newcomers were waiting at the job's root address a moment ago. It waits for nothing, so a
    /// server can ask between requests, and have all ranks [grow](Self::grow) if there are any. Other ranks get 0.
    ///
    /// The job attends its root address only from the first call of this or of `grow` on.
    pub fn newcomers(&self) -> usize {
        let Some(lobby) = self.lobby.as_ref().filter(|_| self.rank() == Rank(0)) else { return 0 };
        if !self.has_opened_lobby.swap(true, Ordering::Relaxed) {
            lobby.open();
            Notice::OpenLobby.announce(&self.health.bootstrap);
        }
        self.vacant(lobby.waiting()).len()
    }

    /// Makes a communicator of these ranks and the newcomers that wait at the job's root address, or none if there are
    /// no newcomers. Every rank calls this. This communicator stays usable, also if the call fails for a newcomer's sake.
    ///
    /// A newcomer connects as the first ranks did, with a rank that the job lacks: that of a lost rank, or a higher one
    /// and a larger size. The new communicator is in the order of these [original ranks](Self::original_ranks), so a
    /// job that is whole again has its old numbers. Rank 0 waits for up to `wait`, until newcomers would fill every place.
    pub fn grow(&self, wait: Duration) -> Result<Option<Self>> {
        self.showing(self.recruit(wait))
    }

    fn recruit(&self, wait: Duration) -> Result<Option<Self>> {
        let lobby = self.lobby.as_ref().ok_or_else(|| {
            Error::unsupported("growing: this communicator has no root address")
                .with_hint("use `grow_by_id`")
                .on_rank(self.rank())
        })?;
        let turn = self.take_turn()?;
        self.work_status()?;
        lobby.open();
        self.meet("growing", ())?;
        let own = if self.rank() == Rank(0) {
            self.summon(lobby, wait).map_err(|error| error.during("growing").on_rank(Rank(0)))
        } else {
            Ok(None)
        };
        let abandon = |error: &Error| own.iter().flatten().for_each(|(id, _)| id.abandon(error.clone()));
        let shared = self.health.bootstrap.all_gather_probing(
            "naming the newcomers",
            own.clone(),
            true,
            &mut probe(&self.health, "growing", true),
        );
        let Some((id, newcomers)) = shared.inspect_err(abandon)?.swap_remove(0)? else { return Ok(None) };
        drop(turn);

        let parent_ranks = Vec::from_iter(self.places(&newcomers).into_iter().map(|(_, old)| old));
        let patience = MEETING_TIME[0] + MEETING_TIME[1] * parent_ranks.len() as u32;
        self.enlarge(Succession {
            patience: Some(patience),
            ..Succession::new(Purpose::Growing, id, parent_ranks)
        })
        .map(Some)
    }

    /// Waits for newcomers, and sends them to a fresh id. Returns that id and the ranks that they came with.
    fn summon(&self, lobby: &Lobby, wait: Duration) -> Result<Option<(UniqueId, Vec<Rank>)>> {
        let deadline = Moment::after(wait);
        let newcomers = loop {
            let waiting = self.vacant(lobby.ask());
            let is_whole = waiting
                .iter()
                .map(|&(_, size)| size)
                .max()
                .is_some_and(|size| self.size() + waiting.len() >= size);
            if is_whole || deadline.has_come() {
                break Vec::from_iter(waiting.into_iter().map(|(rank, _)| rank));
            }
            weftline_hal_core::interrupt::check().and_then(|()| self.health.check())?;
            std::thread::sleep(deadline.remaining().min(Duration::from_millis(20)));
        };
        if newcomers.is_empty() {
            return Ok(None);
        }
        let (id, places) = (self.health.bootstrap.new_id()?, self.places(&newcomers));
        let numbered = places.iter().zip((0..).map(Rank));
        let ranks = Vec::from_iter(
            numbered.filter(|((_, old), _)| old.is_none()).map(|(&(original, _), new)| (original, new)),
        );
        lobby.summon(id, places.len(), &ranks).inspect_err(|error| id.abandon(error.clone()))?;
        Ok(Some((id, newcomers)))
    }

    /// Those of the `waiting` whose places are free.
    fn vacant(&self, mut waiting: Vec<(Rank, usize)>) -> Vec<(Rank, usize)> {
        if !waiting.is_empty() {
            let taken = BTreeSet::from_iter(self.original_ranks());
            waiting.retain(|(rank, _)| !taken.contains(rank));
        }
        waiting
    }

    /// The original rank and the present one of each rank of the larger communicator, in order.
    fn places(&self, newcomers: &[Rank]) -> Vec<(Rank, Option<Rank>)> {
        let veterans = self.original_ranks().into_iter().zip((0..).map(|rank| Some(Rank(rank))));
        BTreeSet::from_iter(veterans.chain(newcomers.iter().map(|&rank| (rank, None)))).into_iter().collect()
    }

    /// Makes a communicator of `size` ranks, in which this one is `rank`. Every rank calls this with the same `size`, and
    /// with the same `id` or, for all but one, with `None`. Newcomers take the other places by connecting with that id.
    /// Settings are inherited, and this communicator stays usable.
    pub fn grow_by_id(
        &self,
        id: impl Into<Option<UniqueId>>,
        rank: impl Into<Rank>,
        size: usize,
    ) -> Result<Self> {
        self.showing(self.admit(id.into(), rank.into(), size))
    }

    fn admit(&self, id: Option<UniqueId>, rank: Rank, size: usize) -> Result<Self> {
        let turn = self.take_turn()?;
        self.work_status()?;
        let claims = self.meet("growing by an id", (rank, size, id))?;
        drop(turn);
        let mut ids = claims.iter().filter_map(|claim| claim.2);
        let id = ids.next().filter(|first| ids.all(|other| other == *first)).ok_or_else(|| {
            Error::invalid("growing: the ranks have no id, or several")
                .with_hint("have one rank make the id")
                .on_rank(self.rank())
        })?;
        let mut parent_ranks = vec![None; claims[0].1.min(MAX_RANKS)];
        for (&(new, their_size, _), old) in claims.iter().zip((0..).map(Rank)) {
            let is_sound = their_size == parent_ranks.len()
                && parent_ranks.get_mut(new.index()).is_some_and(|place| place.replace(old).is_none());
            if !is_sound {
                let error = Error::invalid(format!("growing: {old} cannot be {new} of {their_size}"))
                    .with_peer(old)
                    .on_rank(self.rank());
                return Err(
                    error.with_hint("give every rank the same size, and a rank of its own below that")
                );
            }
        }
        self.enlarge(Succession {
            original_rank: Some(rank),
            ..Succession::new(Purpose::Growing, id, parent_ranks)
        })
    }

    fn enlarge(&self, succession: Succession) -> Result<Self> {
        let larger = self.descend(succession)?;
        // Some ranks may not have got the larger communicator, and must not count this rank as dead if it drops the old.
        if larger.work_status().is_err() {
            self.health.bootstrap.set_fate(Fate::Withdrew);
        }
        Ok(larger)
    }

    /// For each rank, the number with which its process joined the job. Splits, shrinks and [`Self::grow`] keep these.
    pub fn original_ranks(&self) -> Vec<Rank> {
        self.health.bootstrap.peers().iter().map(|peer| peer.original_rank).collect()
    }

    /// If this communicator comes of a growth, the ranks that were taken in. They lack whatever state the others have.
    pub fn admitted(&self) -> Vec<Rank> {
        self.health.bootstrap.newcomers()
    }
}
