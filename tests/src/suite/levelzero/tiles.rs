//! The stand-in's machine: which tiles are devices, and what joins them.

use std::process::Command;

use weftline::explain::{Question, explain};
use weftline::topology::{Link, LinkKind, Topology};
use weftline::{Algorithm, Bytes, Collective, Operation, Rank};

use super::{need_file, need_stand_in, own_rank};
use crate::harness::{Outcome, Suite};
use crate::model::Form;
use crate::suite::collectives::{forms, verify_random};
use crate::suite::{KIB, MIB};
use crate::world::World;

/// The link between two tiles, as `xpu-smi` printed it.
fn in_matrix(from: usize, to: usize) -> Link {
    let matrix = include_str!("../../../../weftline/tests/topologies/max1550-8.txt");
    weftline::topology::parse(matrix).unwrap().link(Rank(from as u32), Rank(to as u32))
}

fn pairs(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).flat_map(move |from| (0..size).filter(move |&to| to != from).map(move |to| (from, to)))
}

#[track_caller]
fn assert_links(topology: &Topology, expected: impl Fn(usize, usize) -> Link) {
    for (from, to) in pairs(topology.size()) {
        assert_eq!(
            topology.link(Rank(from as u32), Rank(to as u32)),
            expected(from, to),
            "from rank {from} to {to}"
        );
    }
}

pub fn all_56_pairs_send_between_barriers_over_the_links_of_the_matrix(suite: &Suite) -> Outcome {
    need_stand_in(suite)?;
    suite.in_processes(8, || {
        let world = suite.setup(8).connect();
        let (player, mut draw) = (&world.players[0], world.draw(suite));
        assert_links(player.topology(), in_matrix);
        let cases =
            Vec::from_iter(pairs(8).map(|(from, to)| draw.message(from, to, 3 << ((from + 2 * to) % 16))));
        assert_eq!(cases.len(), 56);
        let stages = world.stages(&cases);
        for case in cases.chunks(1) {
            player.call(Operation::barrier()).unwrap();
            stages[0].load(case).verify(player);
        }
        player.call(Operation::barrier()).unwrap();

        for collective in [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter] {
            let question = Question::new(collective, Bytes::mib(256)).algorithm(Some(Algorithm::Ring));
            let flows = explain(player.topology(), &question).unwrap().flows;
            let kinds = Vec::from_iter(
                flows.iter().map(|flow| player.topology().link(flow.from.unwrap(), flow.to.unwrap()).kind),
            );
            assert!(
                kinds.len() >= 8
                    && kinds.iter().all(|kind| matches!(kind, LinkKind::Mdfi | LinkKind::XeLink)),
                "{kinds:?}"
            );
        }
        let rings = suite.setup(8).forcing(Algorithm::Ring);
        let world = rings.connect();
        world.verify(&world.draw(suite).several(&forms(&rings), 6, 64 * KIB..=MIB));
    })
}

/// A hierarchy and a mask, the tiles that they leave, and the tile that a rank uses.
const VIEWS: [(&str, &str, &[usize], usize); 6] = [
    ("FLAT", "", &[0, 1, 2, 3, 4, 5, 6, 7], 0),
    ("FLAT", "3,6", &[3, 6], 6),
    ("COMPOSITE", "", &[0, 1, 2, 3, 4, 5, 6, 7], 1),
    ("COMPOSITE", "0.1,2", &[1, 4, 5], 4),
    ("COMPOSITE", "3.1", &[7], 7),
    ("COMBINED", "2,3,5", &[2, 3, 5], 5),
];

pub fn tiles_are_devices_under_every_hierarchy_and_mask(suite: &Suite) -> Outcome {
    need_stand_in(suite)?;
    let prepare = |rank: usize, command: &mut Command| {
        command.env("ZE_FLAT_DEVICE_HIERARCHY", VIEWS[rank].0).env("ZE_AFFINITY_MASK", VIEWS[rank].1);
    };
    suite.in_prepared_processes(VIEWS.len(), prepare, || {
        let (_, _, visible, own) = VIEWS[own_rank(suite)];
        // The stand-in's identifiers hold the card, and the tile counted from 1.
        let number = |uuid: [u8; 16]| 2 * usize::from(uuid[8]) + usize::from(uuid[15]) - 1;
        let devices =
            (0..suite.backend.device_count().unwrap()).map(|index| number(suite.device(index).info().uuid));
        assert_eq!(Vec::from_iter(devices), visible);

        let builder = suite.setup(VIEWS.len()).builder().device(visible.binary_search(&own).unwrap());
        let world = World::new(vec![builder.connect_from_env().unwrap()], None, false);
        assert_links(world.players[0].topology(), |from, to| {
            let ((_, _, from_sees, from), (_, _, to_sees, to)) = (VIEWS[from], VIEWS[to]);
            let is_known = from_sees.contains(&to) || to_sees.contains(&from) || from / 2 == to / 2;
            if is_known { in_matrix(from, to) } else { LinkKind::Pcie.into() }
        });
        world.verify(&world.draw(suite).several(&Form::ALL, Form::ALL.len(), 0..=256 * KIB));
    })
}

pub fn cards_without_xe_link_use_pcie(suite: &Suite) -> Outcome {
    need_stand_in(suite)?;
    let prepare = |_, command: &mut Command| _ = command.env("STAND_IN_NO_XE_LINK", "1");
    suite.in_prepared_processes(3, prepare, || {
        let world = verify_random(&suite.setup(3), 42);
        let kind = |from: usize, to: usize| if from / 2 == to / 2 { LinkKind::Mdfi } else { LinkKind::Pcie };
        assert_links(world.players[0].topology(), |from, to| kind(from, to).into());
    })
}

/// Even ranks have Debian 12's loader. All have a driver with no virtual memory, no lists that are in order,
/// and no edges of several hops.
pub fn an_old_loader_and_an_old_driver_work(suite: &Suite) -> Outcome {
    const OLD_LOADER: &str = "/usr/lib/x86_64-linux-gnu/libze_loader.so.1.8.0";
    need_stand_in(suite)?;
    need_file(OLD_LOADER, "libze1, on Debian 12")?;
    let prepare = |rank: usize, command: &mut Command| {
        command.env("STAND_IN_API", "4");
        if rank.is_multiple_of(2) {
            // The stand-in's runtime still needs the newer C++ library that lies beside the new loader.
            let libraries = std::env::var("LD_LIBRARY_PATH").unwrap();
            command.env_remove("LD_LIBRARY_PATH").env("LD_PRELOAD", libraries + "/libstdc++.so.6");
        }
    };
    suite.in_prepared_processes(4, prepare, || {
        let is_old = std::fs::read_to_string("/proc/self/maps").unwrap().contains(OLD_LOADER);
        assert_eq!(is_old, own_rank(suite).is_multiple_of(2));
        let absence = suite.device(0).memory().vmm().err().unwrap().to_string();
        assert!(absence.contains("no virtual memory"), "{absence}");
        assert_links(verify_random(&suite.setup(4), 140).players[0].topology(), in_matrix);
    })
}

/// The other tests have small work-groups, which a CPU runs faster.
pub fn work_groups_of_1024_items_are_right(suite: &Suite) -> Outcome {
    need_stand_in(suite)?;
    let prepare = |_, command: &mut Command| _ = command.env("STAND_IN_GROUP", "1024");
    suite.in_prepared_processes(3, prepare, || {
        suite.linked_and_networked(3).iter().for_each(|setup| drop(verify_random(setup, 140)));
    })
}
