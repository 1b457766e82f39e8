//! The algorithms that a user forces.

use std::fmt;

use weftline_hal_core::{Algorithm, Collective, Error, Result};

use crate::topology_facts::tuning::{COLLECTIVES, position};

/// For each collective, the algorithm that it must use, if any.
///
/// It parses from a list such as `"ring"` or `"ring,alltoall:auto,all_reduce:tree"`. A name alone is for every
/// collective that the list does not name, and `auto` leaves the choice to Weftline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Algorithms([Option<Algorithm>; COLLECTIVES.len()]);

impl Algorithms {
    /// The algorithm that is forced on `collective`. Barriers, sends and puts have none.
    pub fn of(&self, collective: Collective) -> Option<Algorithm> {
        self.0[position(collective).ok()?]
    }

    /// Whether `algorithm` is forced on any collective.
    pub(crate) fn includes(&self, algorithm: Algorithm) -> bool {
        self.0.contains(&Some(algorithm))
    }
}

impl From<Option<Algorithm>> for Algorithms {
    fn from(algorithm: Option<Algorithm>) -> Self {
        Self([algorithm; COLLECTIVES.len()])
    }
}

impl std::str::FromStr for Algorithms {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        // The outer option says whether the list has made the choice, which may be `auto`.
        let (mut named, mut others) = ([None; COLLECTIVES.len()], None);
        for entry in list.split([',', ';']).filter(|entry| !entry.trim().is_empty()) {
            let (choice, name, subject) = match entry.split_once([':', '=']) {
                Some((collective, name)) => {
                    (&mut named[position(collective.parse()?)?], name, collective.trim())
                }
                None => (&mut others, entry, "all operations"),
            };
            let algorithm = (!name.trim().eq_ignore_ascii_case("auto")).then(|| name.parse()).transpose()?;
            if choice.replace(algorithm).is_some() {
                return Err(Error::invalid(format!("{list:?} has two choices for {subject}"))
                    .with_hint("write a list such as ring,all_reduce:tree"));
            }
        }
        Ok(Self(named.map(|choice| choice.or(others).flatten())))
    }
}

/// Equal values give equal text, however they were spelt.
impl fmt::Display for Algorithms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == self.0[0].into() {
            return f.write_str(self.0[0].map_or("auto", Algorithm::name));
        }
        let entries = COLLECTIVES
            .iter()
            .filter_map(|&collective| Some(format!("{collective}:{}", self.of(collective)?)));
        f.write_str(&Vec::from_iter(entries).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_operation_overrides_the_general_choice_in_any_order() {
        for list in ["ring,alltoall:auto,all_reduce:tree", " All-Reduce = TREE; alltoall: Auto; ring;"] {
            let forced: Algorithms = list.parse().unwrap();
            let collectives =
                [Collective::AllReduce, Collective::Reduce, Collective::AllToAll, Collective::Barrier];
            assert_eq!(
                collectives.map(|collective| forced.of(collective)),
                [Some(Algorithm::Tree), Some(Algorithm::Ring), None, None]
            );
            assert_eq!(forced.to_string().parse(), Ok(forced));
        }
        assert_eq!("AUTO".parse(), Ok(Algorithms::default()));
    }

    #[test]
    fn a_bad_list_is_explained() {
        for (list, cause) in [
            ("ring,tree", "two choices for all operations"),
            ("reduce:ring,reduce:auto", "two choices for reduce"),
            ("all_reduces:ring", "use one of all_reduce"),
            ("all_reduce:", "use one of one_shot"),
            ("barrier:ring", "barrier has no choice of algorithm"),
        ] {
            let error = list.parse::<Algorithms>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
