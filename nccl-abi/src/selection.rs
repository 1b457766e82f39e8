//! The `algSelection` of a call's config, as Weftline's algorithms.
//!
//! A selection is a list of alternatives with `,` between them. Each is a list of conditions with `+` between them. A
//! condition is the start of the names that it admits, or after `^` of those that it rules out.

use weftline::Algorithm::{Hierarchical, Nvls, OneShot, Ring, Tree, TwoShot};
use weftline::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use weftline::{Algorithm, Collective, Error, Result};

const ALL: &[Collective] = &[AllReduce, AllGather, ReduceScatter, Broadcast, Reduce];
const ROOTLESS: &[Collective] = &[AllReduce, AllGather, ReduceScatter];
const DIRECT: &[Algorithm] = &[OneShot, TwoShot];

/// NCCL's kernels by name, the collectives that they serve, and our nearest algorithms.
const KERNELS: [(&str, &[Collective], &[Algorithm]); 10] = [
    ("RING_LL128 RING_SIMPLE GENK_RING_LL128 GENK_RING_SIMPLE", ALL, &[Ring]),
    ("TREE_LL128 TREE_SIMPLE GENK_TREE_LL128 GENK_TREE_SIMPLE", &[AllReduce], &[Tree]),
    ("NVLS_SIMPLE", ROOTLESS, &[Nvls]),
    ("NVLSTREE_SIMPLE", &[AllReduce], &[Nvls, Hierarchical]),
    ("COLLNET_DIRECT_SIMPLE", ROOTLESS, &[]),
    ("COLLNET_CHAIN_SIMPLE", &[AllReduce], &[]),
    ("PAT_SIMPLE", &[AllGather, ReduceScatter], DIRECT),
    (
        "SYMK_AGXLL_R SYMK_AGXLLMC_R SYMK_RSXTMALD_AGXTMAST SYMK_RSXLD_AGXST SYMK_RSXLDMC_AGXSTMC",
        &[AllReduce],
        DIRECT,
    ),
    ("SYMK_LLMC SYMK_TMASTMC SYMK_STMC SYMK_RAILRING_LSASTMC", &[AllGather], DIRECT),
    ("SYMK_LL SYMK_TMALD SYMK_LDMC SYMK_RAILA2A_LSALDMC", &[ReduceScatter], DIRECT),
];

/// Whether NCCL has several algorithms for `collective`. It makes the others of sends and receives.
pub fn has_choice(collective: Collective) -> bool {
    ALL.contains(&collective)
}

pub fn algorithms(selection: &str, collective: Collective) -> Result<Vec<Algorithm>> {
    let refuse = |why: String| {
        Error::invalid(format!("algSelection {selection:?} {why}"))
            .with_hint("with forceAlgSelection = 0, the call falls back to the usual choice")
    };
    let text = selection.split_whitespace().collect::<String>().to_ascii_uppercase();
    let kernels = || KERNELS.iter().flat_map(|row| row.0.split(' ').map(move |name| (name, row.1, row.2)));
    let start_of = |condition: &'_ str| condition.strip_prefix('^').unwrap_or(condition).to_owned();
    let is_known = |start: &String| !start.is_empty() && kernels().any(|(name, ..)| name.starts_with(start));
    if let Some(unknown) =
        parts(&text, ',').flat_map(|term| parts(term, '+')).map(start_of).find(|start| !is_known(start))
    {
        return Err(refuse(format!("has {unknown:?}, which starts the name of no algorithm")));
    }
    let admits = |term: &str, name: &str| {
        parts(term, '+').all(|condition| name.starts_with(&start_of(condition)) != condition.starts_with('^'))
    };
    let chosen = kernels().filter(|(name, serves, _)| {
        serves.contains(&collective) && parts(&text, ',').any(|term| admits(term, name))
    });
    let algorithms = Vec::from_iter(chosen.flat_map(|(_, _, ours)| ours).copied());
    if algorithms.is_empty() {
        return Err(refuse(format!("leaves no algorithm for {collective}")));
    }
    Ok(algorithms)
}

fn parts(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).filter(|part| !part.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_has_alternatives_conditions_and_exclusions() {
        let cases: [(&str, &[Algorithm]); 5] = [
            ("ring_ll", &[Ring]),
            (" Tree , NVLS_", &[Tree, Nvls]),
            ("GENK+^genk_ring", &[Tree]),
            ("^NVLS", &[OneShot, TwoShot, Ring, Tree]),
            ("collnet,symk", DIRECT),
        ];
        for (selection, expected) in cases {
            let found = algorithms(selection, AllReduce).unwrap();
            let found =
                Vec::from_iter(Algorithm::ALL.iter().copied().filter(|algorithm| found.contains(algorithm)));
            assert_eq!(found, expected, "{selection}");
        }
        for (selection, cause) in
            [("rung", "\"RUNG\""), ("^", "\"\""), ("tree", "leaves no"), ("ring+nvls", "leaves no")]
        {
            let error = algorithms(selection, AllGather).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
