//! `NCCL_ALGO`, as algorithms to exclude.
//!
//! The variable lists NCCL's algorithms, of which Weftline has three. Weftline's others are its fastest for many calls,
//! so a list that merely cannot name them does not rule them out.

use weftline::{Algorithm, Collective, Error, Exclusions, Result};

use super::variables::{describe, variable};

/// NCCL's algorithms, each with Weftline's counterpart.
const ALGORITHMS: [(&str, Option<Algorithm>); 7] = [
    ("Ring", Some(Algorithm::Ring)),
    ("Tree", Some(Algorithm::Tree)),
    ("NVLS", Some(Algorithm::Nvls)),
    ("NVLSTree", Some(Algorithm::Nvls)),
    ("CollnetDirect", None),
    ("CollnetChain", None),
    ("PAT", None),
];

/// The functions for which NCCL chooses an algorithm, each with those of the counterparts that it has for them.
const FUNCTIONS: [(&str, Collective, &[Algorithm]); 5] = [
    ("AllReduce", Collective::AllReduce, &[Algorithm::Ring, Algorithm::Tree, Algorithm::Nvls]),
    ("AllGather", Collective::AllGather, &[Algorithm::Ring, Algorithm::Nvls]),
    ("ReduceScatter", Collective::ReduceScatter, &[Algorithm::Ring, Algorithm::Nvls]),
    ("Broadcast", Collective::Broadcast, &[Algorithm::Ring]),
    ("Reduce", Collective::Reduce, &[Algorithm::Ring]),
];

/// What `WEFTLINE_EXCLUDE` rules out now, or else `NCCL_ALGO`.
pub fn exclusions() -> Result<Exclusions> {
    match variable("WEFTLINE_EXCLUDE") {
        Some(list) => list.parse().map_err(|error: Error| error.during("WEFTLINE_EXCLUDE")),
        None => parse(&variable("NCCL_ALGO").unwrap_or_default())
            .map_err(|error| error.during(describe("NCCL_ALGO"))),
    }
}

/// Reads lists with `;` between them. Each is for the function before its `:`, but the first may be for all.
fn parse(text: &str) -> Result<Exclusions> {
    let mut lists = [const { None }; FUNCTIONS.len()];
    for (index, entry) in text.split(';').filter(|entry| !entry.trim().is_empty()).enumerate() {
        match entry.split_once(':') {
            Some((function, list)) => {
                lists[find(function, FUNCTIONS.map(|(name, ..)| name), "function")?] =
                    Some(List::parse(list)?)
            }
            None if index == 0 => lists.fill(Some(List::parse(entry)?)),
            None => {
                let error = Error::unsupported(format!(
                    "{:?} names no function, and is not the first list",
                    entry.trim()
                ));
                return Err(error.with_hint("write lists such as Ring;AllReduce:Tree"));
            }
        }
    }
    let mut exclusions = Exclusions::default();
    for (list, (_, collective, known)) in lists.into_iter().zip(FUNCTIONS) {
        for algorithm in list.map(|list| list.ruled_out(known)).unwrap_or_default() {
            exclusions = exclusions.with(collective, algorithm);
        }
    }
    Ok(exclusions)
}

/// The position of `word` among `names`. A stray word is invalid usage, as in NCCL.
fn find<const N: usize>(word: &str, names: [&str; N], what: &str) -> Result<usize> {
    let plain = word.trim().replace('_', "");
    names.iter().position(|name| name.eq_ignore_ascii_case(&plain)).ok_or_else(|| {
        Error::unsupported(format!("unknown {what} {:?}", word.trim()))
            .with_hint(format!("use one of {}", names.join(", ")))
    })
}

/// The algorithms that one function may use, or after `^` those that it must not.
#[derive(Clone)]
struct List {
    avoids: bool,
    named: Vec<(&'static str, Option<Algorithm>)>,
}

impl List {
    fn parse(text: &str) -> Result<Self> {
        let (avoids, text) = text.trim().strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let entry = |word| Ok(ALGORITHMS[find(word, ALGORITHMS.map(|(name, _)| name), "algorithm")?]);
        Ok(Self {
            avoids,
            named: text
                .split(',')
                .filter(|word| !word.trim().is_empty())
                .map(entry)
                .collect::<Result<_>>()?,
        })
    }

    /// What to exclude for a function for which NCCL has the algorithms that are `known`.
    fn ruled_out(&self, known: &[Algorithm]) -> Vec<Algorithm> {
        if self.avoids {
            // NVLSTree is one form of NVLS, and avoiding it leaves the others.
            return self
                .named
                .iter()
                .filter(|(name, _)| *name != "NVLSTree")
                .filter_map(|&(_, ours)| ours)
                .collect();
        }
        let is_named = |algorithm: Algorithm| self.named.iter().any(|&(_, ours)| ours == Some(algorithm));
        let is_alone = |algorithm: Algorithm| self.named.iter().all(|&(_, ours)| ours == Some(algorithm));
        let usable = Vec::from_iter(known.iter().copied().filter(|&algorithm| is_named(algorithm)));
        let candidates = match usable[..] {
            // The user wants this very algorithm, and not just some of NCCL's left out.
            [only] if is_alone(only) && known.len() > 1 => Algorithm::ALL.to_vec(),
            // The list offers nothing in place of a ring or a tree, so they stay.
            [] => vec![Algorithm::Nvls],
            _ => [known, &[Algorithm::Nvls]].concat(),
        };
        candidates.into_iter().filter(|&algorithm| !is_named(algorithm)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_rules_out_only_what_its_user_has_turned_down() {
        const ONLY_RING: &str = "one_shot two_shot tree hierarchical nvls";
        const ONLY_TREE: &str = "one_shot two_shot ring hierarchical nvls";
        const ONLY_NVLS: &str = "one_shot two_shot ring tree hierarchical";
        // What is excluded for all-reduce, all-gather and broadcast.
        for (text, expected) in [
            ("^NVLS", ["nvls"; 3]),
            ("^nvlstree,collnet_direct", [""; 3]),
            ("^Tree, NVLS", ["tree nvls"; 3]),
            ("Ring,Tree", ["nvls"; 3]),
            ("CollnetDirect", ["nvls"; 3]),
            ("PAT", ["nvls"; 3]),
            ("Ring,PAT", ["tree nvls", "nvls", "nvls"]),
            ("Ring,Tree,NVLSTree", [""; 3]),
            ("RING", [ONLY_RING, ONLY_RING, "nvls"]),
            ("Tree", [ONLY_TREE, "nvls", "nvls"]),
            ("NVLS,NVLSTree", [ONLY_NVLS, ONLY_NVLS, ""]),
            ("allreduce:tree", [ONLY_TREE, "", ""]),
            ("ring,collnetdirect; allreduce:^ring;", ["ring", "nvls", "nvls"]),
        ] {
            let exclusions = parse(text).unwrap();
            let excluded = |collective| {
                let all =
                    Algorithm::ALL.iter().filter(|&&algorithm| exclusions.contains(collective, algorithm));
                Vec::from_iter(all.map(|algorithm| algorithm.name())).join(" ")
            };
            assert_eq!(
                [Collective::AllReduce, Collective::AllGather, Collective::Broadcast].map(excluded),
                expected,
                "{text}"
            );
            assert_eq!(excluded(Collective::AllToAll), "");
        }
    }

    #[test]
    fn a_bad_list_is_explained() {
        for (text, cause) in [
            ("Rnig", "use one of Ring, Tree"),
            ("gather:ring", "use one of AllReduce"),
            ("allreduce:tree;ring", "is not the first list"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
