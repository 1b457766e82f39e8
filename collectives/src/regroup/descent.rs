//! Connecting a communicator whose ranks come from an old one.
//!
//! The program knows only the old communicator's numbers until the new one exists, so errors are given in those.

use std::collections::HashMap;
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::wait::outlasts;

use crate::bootstrap::{Descent, Rendezvous, UniqueId};
use crate::communicator::Communicator;
use crate::config::{Config, Membership};
use crate::diagnosis;
use crate::health::Departure;
use crate::planner::Exclusions;

/// How long the news of a death may take by way of the old communicator, once the new one has shown its effects.
const NEWS_TIME: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Purpose {
    Splitting,
    Shrinking,
    Growing,
}

/// What the ranks have agreed on.
pub(super) struct Succession {
    pub purpose: Purpose,
    pub id: UniqueId,
    /// Each new rank's number in the old communicator, unless it is a newcomer.
    pub parent_ranks: Vec<Option<Rank>>,
    /// How long the ranks have to meet, if not for the timeout.
    pub patience: Option<Duration>,
    /// What this rank counts as having been started with, if that changes.
    pub original_rank: Option<Rank>,
    /// Why the ranks cannot meet, if this one knows already.
    pub failure: Option<Error>,
    /// The algorithms that the new communicator excludes, if not the same as the old one.
    pub excluded: Option<Exclusions>,
}

impl Succession {
    pub fn new(purpose: Purpose, id: UniqueId, parent_ranks: Vec<Option<Rank>>) -> Self {
        Self { purpose, id, parent_ranks, patience: None, original_rank: None, failure: None, excluded: None }
    }
}

impl Communicator {
    /// Connects the new communicator, with this one's settings.
    pub(super) fn descend(&self, succession: Succession) -> Result<Self> {
        let Succession { purpose, id, parent_ranks, patience, original_rank, failure, excluded } = succession;
        let numbered = parent_ranks.iter().zip((0..).map(Rank));
        let new_ranks: HashMap<Rank, Rank> = numbered.filter_map(|(&old, new)| Some((old?, new))).collect();
        let &rank = new_ranks
            .get(&self.rank())
            .ok_or_else(|| Error::invalid("this rank has no place in the new communicator"))?;
        // A rank that dies takes others out of the set-up with it, and they say goodbye.
        let lost = || -> Option<(Rank, Departure)> {
            let gone = self.health.departures().into_iter().filter(|(old, _)| new_ranks.contains_key(old));
            gone.min_by_key(|(_, departure)| (departure.fate.is_clean(), departure.noticed))
        };
        let own_failure = || self.health.check().err().filter(|_| purpose != Purpose::Shrinking);
        let watch = || match (lost(), own_failure()) {
            (Some((old, _)), _) => {
                Err(Error::new(ErrorKind::PeerLost, format!("{} is gone", new_ranks[&old]))
                    .with_peer(new_ranks[&old]))
            }
            (_, Some(_)) => Err(Error::new(ErrorKind::PeerLost, "the old communicator has failed")),
            _ => Ok(()),
        };

        let original_rank = original_rank.unwrap_or(self.original_ranks()[self.rank().index()]);
        let patience =
            patience.map_or(self.membership.timeout, |patience| patience.min(self.membership.timeout));
        let (rendezvous, size) = (Rendezvous::Id(id), parent_ranks.len());
        let membership = Membership { rendezvous, rank, size, patient: false, ..self.membership.clone() };
        let lobby = self.lobby.clone().filter(|_| purpose != Purpose::Splitting);
        let descent = Descent { original_rank, patience, watch: &watch, failure };
        let config = Config { excluded: excluded.unwrap_or(self.config.excluded), ..self.config.clone() };
        let error = match Self::establish(membership, config, Some(descent), lobby) {
            Ok(mut descendant) => {
                descendant.parent_ranks = parent_ranks.into_iter().collect();
                return Ok(descendant);
            }
            Err(error) => error,
        };

        if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Network) {
            outlasts(NEWS_TIME, || {
                lost().is_none_or(|(_, departure)| departure.fate.is_clean()) && own_failure().is_none()
            });
            if let Some((old, departure)) = lost() {
                return Err(diagnosis::lost(
                    &self.health.bootstrap,
                    old,
                    departure.fate,
                    &purpose.to_string(),
                )
                .on_rank(self.rank()));
            }
            own_failure().map_or(Ok(()), Err)?;
        }
        let old_of = |new: Rank| parent_ranks.get(new.index()).copied().flatten();
        let (culprit, peer) = (error.peer().or(error.rank()), error.peer().and_then(old_of));
        let key = culprit.map_or_else(String::new, |new| match old_of(new) {
            Some(old) => format!(", whose {new} is {old} here"),
            None => format!(", whose {new} is a newcomer"),
        });
        let renumbered =
            Error::new(error.kind(), format!("{purpose}: in the new communicator{key}: {error}"))
                .on_rank(self.rank());
        Err(peer
            .into_iter()
            .fold(error.code().into_iter().fold(renumbered, Error::with_code), Error::with_peer))
    }
}
