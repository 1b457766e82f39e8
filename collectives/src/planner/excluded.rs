//! The algorithms that a user rules out.

use serde::{Deserialize, Serialize};
use weftline_hal_core::{Algorithm, Collective, Error, Result};

use crate::topology_facts::tuning::{COLLECTIVES, position};

/// For each collective, the algorithms that Weftline is not to choose. Join sets with `|`.
///
/// It parses from a list such as `"nvls,all_reduce:tree"`, in which a name alone is for every collective.
///
/// An exclusion fails no call: if no other algorithm can serve one, an excluded algorithm does. That is never NVLS,
/// whose exclusion also keeps multicast out of the hierarchical algorithm. A [forced](crate::Algorithms) algorithm
/// runs even if it is excluded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exclusions([u8; COLLECTIVES.len()]);

impl Exclusions {
    /// These, and `algorithm` for `collective`. Barriers, sends and puts have no choice of algorithm, and add nothing.
    #[must_use]
    pub fn with(mut self, collective: Collective, algorithm: Algorithm) -> Self {
        if let Ok(index) = position(collective) {
            self.0[index] |= bit(algorithm);
        }
        self
    }

    /// Whether `algorithm` is excluded for `collective`.
    pub fn contains(&self, collective: Collective, algorithm: Algorithm) -> bool {
        position(collective).is_ok_and(|index| self.0[index] & bit(algorithm) != 0)
    }
}

fn bit(algorithm: Algorithm) -> u8 {
    1 << algorithm as u8
}

/// Excludes the algorithm for every collective.
impl From<Algorithm> for Exclusions {
    fn from(algorithm: Algorithm) -> Self {
        Self([bit(algorithm); COLLECTIVES.len()])
    }
}

impl std::ops::BitOr for Exclusions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

impl std::str::FromStr for Exclusions {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut entries = list.split([',', ';']).filter(|entry| !entry.trim().is_empty());
        entries.try_fold(Self::default(), |set, entry| match entry.split_once([':', '=']) {
            Some((collective, name)) => {
                let collective = collective.parse()?;
                position(collective)?;
                Ok(set.with(collective, name.parse()?))
            }
            None if entry.trim().eq_ignore_ascii_case("none") => Ok(set),
            None => Ok(set | entry.parse::<Algorithm>()?.into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_alone_is_for_every_collective() {
        let expected = Exclusions::from(Algorithm::Nvls).with(Collective::AllReduce, Algorithm::Tree);
        assert_eq!(" NVLS; All-Reduce: tree,".parse(), Ok(expected));
        assert!(expected.contains(Collective::Broadcast, Algorithm::Nvls));
        assert!(!expected.contains(Collective::Broadcast, Algorithm::Tree));
        assert_eq!("None".parse(), Ok(Exclusions::default()));
        for (list, cause) in [("pat", "use one of one_shot"), ("barrier:ring", "no choice of algorithm")] {
            assert!(list.parse::<Exclusions>().unwrap_err().to_string().contains(cause), "{list}");
        }
    }
}
