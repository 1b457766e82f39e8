//! Measured times, which take the place of the model's predictions in a job like the one that was measured.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use weftline_hal_core::links::LinkKind;
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Algorithm, Bytes, Collective, Error, Result};

/// The collectives that can run in more than one way.
pub const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, AllToAll, Gather, Scatter]
};

/// From this size on a call is bound by bandwidth, so its ranking also holds for longer calls.
const SATURATING: Bytes = Bytes::mib(16);

/// The index of `collective` in [`COLLECTIVES`].
pub(crate) fn position(collective: Collective) -> Result<usize> {
    let index = COLLECTIVES.iter().position(|&other| other == collective);
    index.ok_or_else(|| Error::invalid(format!("{collective} has no choice of algorithm")))
}

/// One way to run a collective. Its name is the algorithm's, with `+ll` after it if it uses LL packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Candidate {
    pub(crate) algorithm: Algorithm,
    pub(crate) ll: bool,
}

impl Candidate {
    /// Every candidate, whether or not it can serve a given call.
    pub fn all() -> impl Iterator<Item = Self> {
        Algorithm::ALL.iter().flat_map(|&algorithm| [true, false].map(|ll| Self { algorithm, ll }))
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{}", self.algorithm, if self.ll { "+ll" } else { "" }))
    }
}

impl From<Candidate> for String {
    fn from(candidate: Candidate) -> Self {
        candidate.to_string()
    }
}

impl TryFrom<String> for Candidate {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let stem = name.strip_suffix("+ll");
        Ok(Self { algorithm: stem.unwrap_or(&name).parse()?, ll: stem.is_some() })
    }
}

/// Each candidate's microseconds per call, by collective and by the size of the larger buffer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timings(BTreeMap<Collective, BTreeMap<Bytes, BTreeMap<Candidate, f64>>>);

impl Timings {
    /// Records one time.
    pub fn insert(&mut self, collective: Collective, size: Bytes, candidate: Candidate, time_us: f64) {
        self.0.entry(collective).or_default().entry(size).or_default().insert(candidate, time_us);
    }

    /// The candidates at the measured size that is nearest to `size` by ratio, fastest first. The list is empty if
    /// the measurements say nothing of that size.
    pub(crate) fn ranking(&self, collective: Collective, size: Bytes) -> Vec<Candidate> {
        let Some(sizes) = self.0.get(&collective) else { return Vec::new() };
        let product = |a: Bytes, b: Bytes| a.0 as u128 * b.0 as u128;
        let times = match (sizes.range(..size).next_back(), sizes.range(size..).next()) {
            (Some((&below, times)), Some((&above, _))) if product(size, size) < product(below, above) => {
                times
            }
            (_, Some((_, times))) => times,
            (Some((&last, times)), None) if last >= SATURATING || size.0 / 2 < last.0 => times,
            _ => return Vec::new(),
        };
        let mut ranking = Vec::from_iter(times.keys().copied());
        ranking.sort_by(|a, b| times[a].total_cmp(&times[b]));
        ranking
    }

    /// Takes over the collectives that `newer` has, and keeps the others.
    pub(super) fn update(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (&collective, sizes) in &self.0 {
            position(collective)?;
            for (size, times) in sizes {
                if let Some((candidate, time)) = times.iter().find(|&(_, &time)| time <= 0.0) {
                    return Err(Error::invalid(format!(
                        "the time of {candidate} for {collective} of {size} must be above 0, not {time}"
                    )));
                }
            }
        }
        Ok(())
    }
}

/// What two jobs must have in common for the times of one to hold for the other. Which hosts they run on, and the
/// order of their ranks, play no part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobShape {
    pub backends: BTreeSet<String>,
    /// The most pieces that a call runs side by side.
    pub workers: u32,
    pub network: Option<String>,
    pub machine: Machine,
}

/// The part of a job's shape that its topology shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Machine {
    ranks: usize,
    hosts: usize,
    domains: usize,
    links: BTreeSet<LinkKind>,
    multicast: bool,
}

impl Machine {
    pub fn of(topology: &Topology) -> Self {
        let mut links = BTreeSet::new();
        for ranks in topology.domains().iter().map(|domain| domain.ranks()) {
            for &from in ranks {
                links.extend(ranks.iter().filter(|&&to| to != from).map(|&to| topology.link(from, to).kind));
            }
        }
        Self {
            ranks: topology.size(),
            hosts: BTreeSet::from_iter(topology.ranks().map(|rank| topology.site(rank).host)).len(),
            domains: topology.domains().len(),
            links,
            multicast: topology.domains().iter().any(|domain| domain.has_multicast()),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, hosts, domains, links, multicast } = self;
        write!(f, "{ranks} ranks, {}, {}", counted(*hosts, "host"), counted(*domains, "link domain"))?;
        links.iter().try_for_each(|kind| write!(f, ", {kind}"))?;
        f.write_str(if *multicast { ", multicast" } else { "" })
    }
}

impl fmt::Display for JobShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.machine)?;
        self.network.iter().try_for_each(|network| write!(f, ", network {network}"))?;
        self.backends.iter().try_for_each(|backend| write!(f, ", backend {backend}"))?;
        write!(f, ", {}", counted(self.workers as usize, "worker"))
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The times that were measured in a job of one shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tuning {
    pub job: JobShape,
    pub times_us: Timings,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winners(timings: &str, sizes: &[usize]) -> Vec<String> {
        let timings: Timings = serde_json::from_str(&format!(r#"{{"all_reduce": {timings}}}"#)).unwrap();
        let ranking = |&size: &usize| timings.ranking(Collective::AllReduce, Bytes(size));
        sizes.iter().map(|size| ranking(size).first().map_or("none".into(), Candidate::to_string)).collect()
    }

    #[test]
    fn the_nearest_size_by_ratio_decides() {
        let timings = r#"{"100": {"one_shot+ll": 1, "ring": 2}, "400": {"one_shot+ll": 4, "ring": 3}}"#;
        assert_eq!(
            winners(timings, &[0, 100, 199, 200, 400, 799, 800]),
            ["one_shot+ll", "one_shot+ll", "one_shot+ll", "ring", "ring", "ring", "none"]
        );
    }

    #[test]
    fn a_ranking_of_long_calls_holds_for_all_longer_ones() {
        assert_eq!(winners(r#"{"16777216": {"tree": 1}}"#, &[usize::MAX]), ["tree"]);
    }
}
