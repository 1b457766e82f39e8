//! Tiles and CPUs, compared and together.

use weftline::hal::links::LinkKind;
use weftline::{DataType, Operator, Rank};

use super::need_level_zero;
use crate::harness::{Outcome, Suite};
use crate::model::{Case, Form};
use crate::suite::{KIB, MIB};
use crate::world::{Setup, World, meet};

/// A job whose ranks have these backends.
fn world_of(setup: &Setup<'_>, backends: &[&str]) -> World {
    let connect = |id, rank: usize| {
        let count = weftline::backend(backends[rank]).unwrap().device_count().unwrap();
        setup.builder().backend(backends[rank]).device(rank % count).connect(id, rank as u32, backends.len())
    };
    let communicators = meet(backends.len(), connect).into_iter().map(Result::unwrap);
    World::new(communicators.collect(), None, setup.reproducible)
}

pub fn reproducible_bits_are_those_of_the_host_backend(suite: &Suite) -> Outcome {
    need_level_zero(suite)?;
    let setup = Setup { reproducible: true, ..suite.setup(5) };
    let worlds = ["host", "levelzero"].map(|backend| world_of(&setup, &[backend; 5]));
    let (mut draw, mut cases) = (worlds[0].draw(suite), Vec::<Case>::new());
    for &data_type in DataType::ALL {
        for &operator in Operator::ALL {
            let count = draw.rng.usize(1000..suite.cases(40_000));
            cases.push(draw.case(Form::AllReduce, data_type, operator, count));
        }
    }
    let [on_host, on_tiles] = worlds.each_ref().map(|world| {
        let stages = world.stages(&cases);
        world.each(|player| {
            let batch = stages[player.index].load(&cases);
            batch.verify(player);
            batch.outputs()
        })
    });
    for (index, case) in cases.iter().enumerate() {
        assert!(case.in_order, "any order would give the bits of {case:?}");
        assert!(
            on_tiles.iter().all(|outputs| outputs[index] == on_host[0][index]),
            "they differ in {case:?}"
        );
    }
    Ok(())
}

pub fn host_ranks_and_tiles_share_a_job(suite: &Suite) -> Outcome {
    need_level_zero(suite)?;
    for reproducible in [false, true] {
        let setup = Setup { reproducible, ..suite.setup(4) };
        let world = world_of(&setup, &["levelzero", "host", "host", "levelzero"]);
        let link = |from, to| world.players[0].topology().link(Rank(from), Rank(to)).kind;
        assert_eq!((link(0, 1), link(1, 2)), (LinkKind::Network, LinkKind::SharedMemory));
        assert!(link(0, 3) != LinkKind::Network && world.players[0].network().is_some());
        let mut draw = world.draw(suite);
        world.verify(&draw.several(&Form::ALL, 2 * Form::ALL.len(), 0..=64 * KIB));
        world.verify(&draw.several(&Form::ALL, suite.cases(2 * Form::ALL.len()), 64 * KIB..=2 * MIB));
    }
    Ok(())
}
