//! What the planner does on the presets.

use std::collections::BTreeMap;

use weftline::explain::{Explanation, Question, Verdict, explain};
use weftline::topology::{Domain, LinkKind, Topology, load};
use weftline::{Algorithm, Bytes, Collective, ErrorKind, Rank};

const LARGE: Bytes = Bytes::mib(1024);

fn all_reduce(topology: &Topology, size: Bytes) -> Explanation {
    explain(topology, &Question::new(Collective::AllReduce, size)).unwrap()
}

fn assert_even(loads: impl Iterator<Item = usize>, paths: usize) {
    let loads: Vec<_> = loads.collect();
    let (least, most) = (*loads.iter().min().unwrap(), *loads.iter().max().unwrap());
    assert!(loads.len() == paths && most - least <= most / 100, "{loads:?}");
}

#[test]
fn every_algorithm_is_verified_on_every_preset_that_can_run_it() {
    use Algorithm::*;
    use Collective::*;
    for (name, also) in [
        ("a100-pcie-4", &[][..]),
        ("a100-8", &[]),
        ("max1550-8", &[]),
        ("gb200-nvl72", &[Nvls]),
        ("hgx-b200-2x8", &[Nvls, Hierarchical]),
        ("3xmax1550-8", &[Hierarchical]),
    ] {
        let topology = load(name).unwrap();
        for collective in [
            AllReduce,
            AllGather,
            ReduceScatter,
            Broadcast,
            Reduce,
            AllToAll,
            Gather,
            Scatter,
            Barrier,
            SendRecv,
        ] {
            for (&algorithm, size) in
                Algorithm::ALL.iter().flat_map(|algorithm| [(algorithm, Bytes(4100)), (algorithm, LARGE)])
            {
                let question = Question::new(collective, size).root(Rank(3)).algorithm(Some(algorithm));
                let must_run = collective == AllReduce
                    && (also.contains(&algorithm) || ![Nvls, Hierarchical].contains(&algorithm));
                match explain(&topology, &question) {
                    Ok(answer) => assert!(
                        matches!(answer.verdict, Verdict::Verified { .. }),
                        "{name}, {question:?}: {:?}",
                        answer.verdict
                    ),
                    Err(error) => {
                        assert!(!must_run && error.kind() == ErrorKind::Unsupported, "{name}: {error}")
                    }
                }
            }
        }
    }
}

#[test]
fn large_all_reduces_suit_the_machine() {
    for (name, algorithm) in [
        ("gb200-nvl72", Algorithm::Nvls),
        ("hgx-b200-8", Algorithm::Nvls),
        ("hgx-b200-2x8", Algorithm::Hierarchical),
        ("a100-8", Algorithm::TwoShot),
        ("a100-pcie-4", Algorithm::TwoShot),
        ("max1550-8", Algorithm::Ring),
    ] {
        for size in [Bytes::mib(64), LARGE, Bytes::mib(16 << 10)] {
            assert_eq!(all_reduce(&load(name).unwrap(), size).algorithm, algorithm, "{size} on {name}");
        }
    }
}

#[test]
fn two_sockets_with_no_nvlink_use_host_memory_and_a_ring_for_long_calls() {
    let topology = load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/topologies/two-sockets-8.txt")).unwrap();
    assert_eq!(topology.link(Rank(0), Rank(1)).kind, LinkKind::HostMemory);
    assert_eq!(all_reduce(&topology, Bytes(64)).algorithm, Algorithm::OneShot);
    let long = all_reduce(&topology, LARGE);
    assert_eq!((long.algorithm, long.verdict), (Algorithm::Ring, Verdict::Verified { roundings: 7 }));
}

#[test]
fn host_memory_gets_few_pieces_and_packets_only_for_short_calls() {
    let sites = vec![*load("a100-8").unwrap().site(Rank(0)); 2];
    let domain = Domain::new(vec![Rank(0), Rank(1)], false, |_, _| LinkKind::HostMemory.into());
    let topology = Topology::new(sites, vec![domain]).unwrap();
    for (kib, cut) in [(1, ("packets", 1)), (32, ("packets", 2)), (16 << 10, ("pipeline", 16))] {
        let estimate = all_reduce(&topology, Bytes::kib(kib)).estimate;
        assert_eq!((estimate.protocol, estimate.pieces), cut, "{kib} KiB");
    }
}

#[test]
fn machines_without_multicast_never_use_a_switch() {
    for name in ["a100-8", "2xa100-8", "a100-pcie-4", "max1550-8"] {
        for size in (0..34).step_by(3) {
            assert!(!all_reduce(&load(name).unwrap(), Bytes(1 << size)).estimate.uses_multicast);
        }
    }
}

#[test]
fn reproducible_mode_folds_once_on_any_machine() {
    for name in ["gb200-nvl72", "hgx-b200-2x8", "max1550-8"] {
        let question = Question::new(Collective::AllReduce, LARGE).reproducible(true);
        assert_eq!(
            explain(&load(name).unwrap(), &question).unwrap().verdict,
            Verdict::Verified { roundings: 1 }
        );
    }
}

#[test]
fn rings_load_all_direct_xe_links_evenly_in_any_numbering() {
    let tiles = load("max1550-8").unwrap();
    let mut order: Vec<_> = tiles.ranks().collect();
    for shuffle in 0..24 {
        let link = |from: Rank, to: Rank| tiles.link(order[from.index()], order[to.index()]);
        let sites = order.iter().map(|&rank| *tiles.site(rank)).collect();
        let topology = Topology::new(sites, vec![Domain::new(order.clone(), false, link)]).unwrap();
        let flows = all_reduce(&topology, LARGE).flows;
        let kind = |flow: &weftline::explain::Flow| link(flow.from.unwrap(), flow.to.unwrap()).kind;
        assert!(flows.iter().all(|flow| matches!(kind(flow), LinkKind::XeLink | LinkKind::Mdfi)));
        assert_even(flows.iter().filter(|flow| kind(flow) == LinkKind::XeLink).map(|flow| flow.bytes.0), 24);
        order.swap(shuffle % 8, (shuffle * shuffle / 3 + 5) % 8);
    }
}

#[test]
fn all_nics_carry_the_same() {
    let topology = load("hgx-b200-2x8").unwrap();
    for algorithm in [None, Some(Algorithm::Ring)] {
        let answer =
            explain(&topology, &Question::new(Collective::AllReduce, LARGE).algorithm(algorithm)).unwrap();
        let mut nics = BTreeMap::<_, usize>::new();
        for flow in answer.flows {
            let Some((from, to)) =
                flow.from.zip(flow.to).filter(|&(from, to)| !topology.are_linked(from, to))
            else {
                continue;
            };
            for (rank, sends) in [(from, true), (to, false)] {
                *nics.entry((topology.site(rank).host, topology.site(rank).nic, sends)).or_default() +=
                    flow.bytes.0;
            }
        }
        assert_even(nics.values().copied(), 32);
        // Each domain sends its sum once, which is the least possible.
        assert!(algorithm.is_some() || nics.values().all(|&bytes| bytes == LARGE.0 / 8));
    }
}

#[test]
fn thousands_of_ranks_are_planned_and_verified() {
    let answer = all_reduce(&load("512xhgx-b200-8").unwrap(), LARGE);
    assert_eq!(answer.algorithm, Algorithm::Hierarchical);
    assert!(matches!(answer.verdict, Verdict::Verified { .. }), "{:?}", answer.verdict);
}

/// These are the model's figures, and so guard the plans and their sizes. They time nothing.
#[test]
fn large_calls_are_planned_to_fill_the_links_and_the_nics() {
    use Collective::{AllGather, AllReduce, AllToAll, ReduceScatter, SendRecv};
    for (name, collective, least_gbs) in [
        ("hgx-b200-2x8", AllReduce, 270.0),
        ("hgx-b200-2x8", AllGather, 190.0),
        ("hgx-b200-2x8", ReduceScatter, 190.0),
        ("hgx-b200-2x8", AllToAll, 65.0),
        ("a100-8", SendRecv, 150.0),
        ("hgx-b200-8", SendRecv, 200.0),
        ("hgx-b200-2x8", SendRecv, 200.0),
        ("gb200-nvl72", SendRecv, 200.0),
    ] {
        // The bounds hold even with Hopper's links, which are half as fast as Blackwell's.
        let topology = load(name).unwrap().under(Default::default());
        let estimate = explain(&topology, &Question::new(collective, LARGE)).unwrap().estimate;
        let others = 1.0 - 1.0 / topology.size() as f64;
        let on_the_bus = match collective {
            AllReduce => 2.0 * others,
            SendRecv => 1.0,
            _ => others,
        };
        let gbs = LARGE.0 as f64 * on_the_bus / estimate.predicted_us / 1e3;
        assert!(gbs >= least_gbs, "{collective} on {name} reaches {gbs} GB/s");
        assert!(estimate.chunk >= Bytes::kib(64), "{collective} on {name} has chunks of {}", estimate.chunk);
    }
}
