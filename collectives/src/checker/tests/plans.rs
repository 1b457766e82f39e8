use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weftline_hal_core::ErrorKind;
use weftline_hal_core::exec::Cut;
use weftline_hal_core::plan::{Action, Direction};

use super::*;

fn mix(seed: u64, a: u32, b: u32) -> u64 {
    let mixed = (seed ^ u64::from(a) << 32 ^ u64::from(b)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24
}

/// The staged and the direct form of a call, in place on the ranks that `seed` picks. The list is empty if the
/// forced algorithm does not serve the call.
fn cases(world: &mut World, mut shape: CallShape, seed: u64) -> Vec<Case> {
    use Collective::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
    let (collective, most, size) = (shape.collective, shape.count.0, world.planners.len() as u32);
    shape.uneven &= matches!(collective, AllGather | Gather | ReduceScatter | Scatter | AllToAll);
    if collective.reduces() && seed % 5 < 2 {
        (shape.data_type, shape.operator) = (DataType::F16, Operator::Average);
    }
    shape.root = Rank(if collective.is_rooted() { mix(seed, 1, 2) as u32 % size } else { 0 });
    let (uneven, any_in_place) = (shape.uneven, !seed.is_multiple_of(3));
    let length =
        |a, b| [0, most, most / 7, mix(seed, b, a) as usize % (most + 1)][mix(seed, a, b) as usize % 4];
    let counts = |from: Rank, to: Rank| match collective {
        _ if !uneven => most,
        AllGather | Gather => length(from.0, 0),
        ReduceScatter | Scatter => length(to.0, 0),
        _ if any_in_place => length(from.0.min(to.0), from.0.max(to.0)),
        _ => length(from.0, to.0),
    };
    if uneven {
        let greatest = (0..size).map(|rank| counts(Rank(rank), Rank(rank))).max().unwrap();
        shape.count = Count(if collective == AllToAll { 0 } else { greatest });
    }
    let schedules = match world.schedules(&shape) {
        Ok(schedules) => schedules,
        Err(error) => {
            assert!(
                error.kind() == ErrorKind::Unsupported && error.to_string().contains("cannot serve"),
                "{error}"
            );
            return Vec::new();
        }
    };
    let in_place = |rank: Rank| any_in_place && (seed % 3 == 1 || mix(seed, rank.0, 9).is_multiple_of(2));
    let mut cases = vec![Case::collective(&shape, &schedules, counts, in_place, false)];
    if schedules[0].direct.is_some() {
        let in_place = |rank| schedules[0].direct_in_place && in_place(rank);
        cases.push(Case::collective(&shape, &schedules, counts, in_place, true));
    }
    cases
}

#[test]
fn every_algorithm_is_right_in_small_worlds() {
    let mut seed = 0;
    for domains in &small_worlds() {
        for (limits, kind) in [(cpu(), LinkKind::SharedMemory), (gpu(3), LinkKind::NvSwitch)] {
            for forced in forcings() {
                let mut world = World::new(uniform(domains, kind), limits, forced);
                for collective in COLLECTIVES {
                    let mut all = Vec::new();
                    for (count, uneven) in [
                        (0, false),
                        (1, true),
                        (13, false),
                        (4099, true),
                        (4099, false),
                        (500_009, seed % 2 == 0),
                    ] {
                        seed += 1;
                        all.extend(cases(&mut world, CallShape { uneven, ..shape(collective, count) }, seed));
                    }
                    seed += 1;
                    if let Err(flaw) = world.check(&all) {
                        panic!("{collective} as {forced:?} over {kind} in {domains:?}: {flaw}");
                    }
                }
            }
        }
    }
}

#[test]
fn different_algorithms_run_back_to_back() {
    for domains in [&[0; 5][..], &[0, 0, 0, 1, 1]] {
        let mut worlds: Vec<_> = forcings()
            .map(|forced| World::new(uniform(domains, LinkKind::NvSwitch), gpu(2), forced))
            .collect();
        let mut all = Vec::new();
        for seed in 0..200 {
            let pick = |salt, of: usize| mix(seed, salt, 0) as usize % of;
            let shape = shape(COLLECTIVES[pick(1, COLLECTIVES.len())], [3, 5000, 300_000][pick(2, 3)]);
            let world = pick(3, worlds.len());
            all.extend(cases(&mut worlds[world], shape, seed));
        }
        worlds[0].check(&all).unwrap();
    }
}

fn random_world(size: u32, seed: u64, policy: Policy) -> World {
    use LinkKind::*;
    let count = [1, 2, 3, size.div_ceil(8), size.div_ceil(2), size][mix(seed, 0, 0) as usize % 6];
    let scattered = |rank| mix(seed, rank, 1) as u32 % count;
    let domains: Vec<_> = (0..size)
        .map(|rank| if seed.is_multiple_of(2) { rank * count / size } else { scattered(rank) })
        .collect();
    let kinds = [&[SharedMemory][..], &[NvSwitch], &[NvLink, Pcie], &[Mdfi, XeLink, XeLinkMdfi]]
        [mix(seed, 2, 2) as usize % 4];
    let link = |a: Rank, b: Rank| Link {
        kind: kinds[mix(seed, a.0.min(b.0), a.0.max(b.0)) as usize % kinds.len()],
        width: 4,
    };
    let limits = if kinds == [SharedMemory] {
        cpu()
    } else {
        gpu(1 + mix(seed, 3, 3) as u32 % if size > 32 { 2 } else { 12 })
    };
    World::with(topology(&domains, kinds.len() == 1, link), limits, policy)
}

fn check_random(
    size: u32,
    seed: u64,
    volume: usize,
    collectives: &[Collective],
) -> Result<(), TestCaseError> {
    for forced in forcings() {
        let policy = Policy {
            forced: forced.into(),
            reproducible: mix(seed, 4, 4).is_multiple_of(4),
            ..Policy::default()
        };
        let mut world = random_world(size, seed, policy);
        for (&collective, salt) in collectives.iter().zip(0..) {
            let count = (volume / size as usize) >> (mix(seed, salt, 5) % 12);
            let shape =
                CallShape { uneven: mix(seed, salt, 6).is_multiple_of(3), ..shape(collective, count) };
            let all = cases(&mut world, shape, mix(seed, salt, 7));
            let verdict = world.check(&all);
            prop_assert!(verdict.is_ok(), "{collective} as {forced:?}: {}", verdict.unwrap_err());
        }
    }
    Ok(())
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 8,
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(24))]
    #[test]
    fn plans_are_right_on_random_topologies(size in 2..48_u32, seed: u64) {
        check_random(size, seed, 1 << 22, &COLLECTIVES)?;
    }
}

proptest! {
    #![proptest_config(config(6))]
    #[test]
    fn plans_are_right_on_large_random_topologies(size in prop_oneof![48..256_u32, Just(256)], seed: u64, other in 1..9_usize) {
        check_random(size, seed, 1 << 19, &[Collective::AllReduce, COLLECTIVES[other]])?;
    }
}

#[test]
fn many_network_peers_are_served_in_waves() {
    let domains: Vec<_> = (0..70).map(|rank| rank / 3).collect();
    let mut world = World::new(uniform(&domains, LinkKind::SharedMemory), cpu(), None);
    for (collective, seed) in
        [Collective::AllToAll, Collective::Gather, Collective::Scatter].into_iter().zip(1..)
    {
        for uneven in [false, true] {
            let all = cases(&mut world, CallShape { uneven, ..shape(collective, 20_000) }, seed);
            world.check(&all).unwrap();
        }
    }
}

#[test]
fn only_basic_steps_are_enough() {
    let mut world = World::new(uniform(&[0; 4], LinkKind::NvSwitch), Limits::SERIAL, None);
    for collective in COLLECTIVES {
        for count in [1, 1 << 20] {
            let schedule = world.schedules(&shape(collective, count)).unwrap().remove(0);
            assert!(schedule.direct.is_none() && schedule.staged.plan.needs() == StepKinds::BASIC);
        }
    }
}

#[test]
fn sends_meet_their_receives() {
    for limits in [cpu(), gpu(16)] {
        let mut world =
            World::new(uniform(&[0, 0, 0, 1], LinkKind::SameDevice), limits, Some(Algorithm::Tree));
        for (from, to) in [(Rank(2), Rank(0)), (Rank(1), Rank(3))] {
            let selector = Arc::clone(&world.selector);
            let case = |count| {
                let mut end = |me: Rank, peer, direction| {
                    world.planners[me.index()]
                        .pair(peer, direction, DataType::U8, Count(count))
                        .unwrap()
                        .clone()
                };
                let (send, receive) = (end(from, to, Direction::Send), end(to, from, Direction::Receive));
                assert_eq!(send.digest, receive.digest);
                Case::pair(&selector.facts.topology, DataType::U8, [(from, &send), (to, &receive)])
            };
            let all = [0, 1, 1, 1, 60, 5000, 100_000, 9_000_001, 7].map(case);
            check(Environment { layout: selector.geometry.pair_room(), ..world.environment() }, &all)
                .unwrap();
        }
    }
}

#[test]
fn a_put_is_one_piece_of_short_messages() {
    let mut world = World::new(uniform(&[0, 1], LinkKind::SharedMemory), gpu(32), None);
    for count in [0, 1 << 30] {
        let schedule = world.planners[0].put(Rank(1), DataType::U8, Count(count)).unwrap();
        assert!(schedule.pieces == 1 && schedule.staged.chunk <= Count(256 << 10));
    }
}

#[test]
fn a_batch_of_blocks_is_moved_whatever_room_its_plan_has_left() {
    use crate::algorithms::blocks::{MOST_BLOCKS, Passage, room_for};

    let mut world = World::new(uniform(&[0], LinkKind::SharedMemory), gpu(32), None);
    for count in [0, 1, 3, 17, MOST_BLOCKS] {
        // The first block has several chunks.
        let block = |number: usize| ((count - number) << 20, if number == 0 { 600_000 } else { 7 * number });
        let (blocks, room) = (Vec::from_iter((0..count).map(block)), room_for(count));
        let schedule = world.planners[0].blocks(Passage::Mapped, DataType::U8, room).clone();
        world.check(&[Case::blocks(&world.selector.facts.topology, &schedule, room, &blocks)]).unwrap();
    }
}

#[test]
fn turns_stay_in_range_for_huge_counts() {
    let mut limits = cpu();
    limits.round_size = Bytes(16);
    let mut world = World::new(uniform(&[0; 9], LinkKind::SharedMemory), limits, Some(Algorithm::Ring));
    let huge = CallShape { data_type: DataType::F64, ..shape(Collective::AllGather, 1 << 33) };
    let Schedule { staged, parts, pieces, .. } = world.schedules(&huge).unwrap().remove(0);
    let chunks = Cut::new(parts.longest(), staged.chunk, 0, pieces).chunks();
    for step in staged.plan.lanes()[0].steps() {
        assert!(!matches!(step.action, Action::Signal(turn, _) if turn.at(chunks) >= 1 << 31));
    }
}

#[test]
fn algorithms_round_as_documented() {
    for (algorithm, roundings) in [
        (Algorithm::OneShot, 1),
        (Algorithm::TwoShot, 1),
        (Algorithm::Nvls, 1),
        (Algorithm::Tree, 3),
        (Algorithm::Ring, 7),
    ] {
        let mut world = World::new(uniform(&[0; 8], LinkKind::NvSwitch), gpu(2), Some(algorithm));
        let case = world.case(&shape(Collective::AllReduce, 1000), false);
        assert_eq!(world.check(&[case]).unwrap(), roundings, "{algorithm}");
    }
}

#[test]
fn defaults_follow_the_size() {
    use Algorithm::{OneShot, TwoShot};
    let (host, device) = (LinkKind::SharedMemory, LinkKind::SameDevice);
    for (kind, size, kib, algorithm, ll) in [
        (host, 2, 0, OneShot, true),
        (host, 2, 32, OneShot, false),
        (host, 8, 1 << 16, TwoShot, false),
        (device, 2, 512, OneShot, true),
        (device, 8, 32, OneShot, true),
        (device, 8, 512, TwoShot, true),
        (device, 2, 1 << 18, TwoShot, false),
        (device, 8, 1 << 14, TwoShot, false),
    ] {
        let limits = if kind == host { cpu() } else { gpu(128 / size) };
        let topology = topology(&vec![0; size as usize], kind == host, |_, _| kind.into());
        let shape = shape(Collective::AllReduce, (kib * 256).max(2));
        let schedule = World::new(topology, limits, None).schedules(&shape).unwrap().remove(0);
        let chosen = (schedule.algorithm, schedule.staged.plan.needs().contains(StepKinds::PACKETS));
        assert_eq!(chosen, (algorithm, ll), "{kib} KiB on {size} ranks over {kind}");
    }
}

#[test]
fn a_forced_algorithm_says_why_it_cannot_serve() {
    let sum = shape(Collective::AllReduce, 100);
    for (algorithm, multicast, reproducible, shape, cause) in [
        (Algorithm::Nvls, false, false, sum, "no multicast"),
        (Algorithm::Nvls, true, false, CallShape { operator: Operator::Product, ..sum }, "cannot reduce"),
        (Algorithm::Ring, false, true, sum, "reproducible"),
        (Algorithm::Hierarchical, false, false, sum, "one link domain"),
        (Algorithm::Tree, false, false, shape(Collective::AllToAll, 1), "serves only"),
    ] {
        let topology = topology(&[0; 4], multicast, |_, _| LinkKind::NvSwitch.into());
        let policy = Policy { forced: Some(algorithm).into(), reproducible, ..Policy::default() };
        let error = World::with(topology, gpu(4), policy).schedules(&shape).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_excluded_algorithm_runs_only_where_no_other_can_and_nvls_never() {
    use Algorithm::{Nvls, Ring, Tree, TwoShot};
    use Collective::{AllReduce, ReduceScatter};

    use crate::algorithms::Arrange;
    let choose = |domains: &[u32], excluded: &str, forced: Option<Algorithm>, collective| {
        let topology = topology(domains, true, |_, _| LinkKind::NvSwitch.into());
        let policy =
            Policy { excluded: excluded.parse().unwrap(), forced: forced.into(), ..Policy::default() };
        let choice =
            World::with(topology, gpu(16), policy).selector.choose(&shape(collective, 1 << 24)).unwrap();
        (choice.algorithm, choice.arrangement.uses_multicast())
    };
    let (one_host, two_hosts) = ([0; 8], [[0; 8], [1; 8]].concat());
    let all_but_tree = "one_shot,two_shot,ring,hierarchical,nvls";
    assert_eq!(choose(&one_host, "broadcast:nvls", None, AllReduce), (Nvls, true));
    assert_eq!(choose(&one_host, "nvls", None, AllReduce), (TwoShot, false));
    assert_eq!(choose(&one_host, "nvls,two_shot", None, AllReduce), (Ring, false));
    assert_eq!(choose(&one_host, "nvls", Some(Nvls), AllReduce), (Nvls, true));
    assert_eq!(choose(&one_host, all_but_tree, None, AllReduce), (Tree, false));
    assert_eq!(
        choose(&one_host, all_but_tree, None, ReduceScatter),
        choose(&one_host, "nvls", None, ReduceScatter)
    );
    assert!(
        choose(&two_hosts, "ring", None, AllReduce).1 && !choose(&two_hosts, "ring,nvls", None, AllReduce).1
    );
}
