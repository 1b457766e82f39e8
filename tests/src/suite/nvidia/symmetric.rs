//! NVLS on windows, whose memory the stand-in's switch reads and writes with no staging.

use weftline::{Algorithm, Bytes, DataType, Operator};

use super::lab::{Job, Lab, Work};
use super::stand_in::StandIn;
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Case, Form, Storage};
use crate::suite::{KIB, MIB};
use crate::world::World;

tests! {
    Processes: [the_switch_uses_windows_only_where_all_ranks_have_the_same_offsets],
}

fn the_switch_uses_windows_only_where_all_ranks_have_the_same_offsets(suite: &Suite) -> Outcome {
    for job in [Job::new("h100_nvswitch", 1, 3, 1), Job::new("gb200", 2, 1, 1)] {
        let job = Job { algorithm: Some(Algorithm::Nvls), ..job.doing(Work::Symmetric) };
        Lab::open(suite)?.run(&job)?.assert_choice(Algorithm::Nvls, None);
    }
    Ok(())
}

/// The part of a process with one rank.
pub(super) fn play(suite: &Suite, driver: &StandIn, world: &World) {
    const COUNT: usize = 64 * KIB;
    let me = world.players[0].number();
    let is_unstaged = |case: &Case| {
        driver.called();
        world.verify(std::slice::from_ref(case));
        driver.called().iter().any(|(name, _)| name == "later_multicast_object")
    };
    let mut draw = world.draw(suite);
    let mut symmetric = |form, data_type, operator, count, in_place| {
        let mut case = draw.case(form, data_type, operator, count).stored(Storage::Window);
        case.manners.iter_mut().for_each(|manner| (manner.skew, manner.in_place) = ([0, 0], in_place));
        case
    };
    for in_place in [false, true] {
        for (form, data_type, operator) in [
            (Form::AllReduce, DataType::Bf16, Operator::Sum),
            (Form::AllReduce, DataType::I64, Operator::Min),
            (Form::ReduceScatter, DataType::F32, Operator::Average),
            (Form::AllGather, DataType::U8, Operator::Sum),
        ] {
            let case = symmetric(form, data_type, operator, 4 * COUNT + 16, in_place);
            assert!(is_unstaged(&case), "{form:?} of {data_type}");
        }
    }
    let broadcast = symmetric(Form::Broadcast, DataType::F32, Operator::Sum, COUNT, true);
    assert_eq!(is_unstaged(&broadcast), me == broadcast.root);
    let mut shifted = broadcast.clone();
    shifted.manners[(broadcast.root + 1) % broadcast.manners.len()].skew = [4, 4];
    assert!(!is_unstaged(&shifted), "a rank that receives has another offset");

    let sum = symmetric(Form::AllReduce, DataType::F32, Operator::Sum, COUNT, false);
    type Change = fn(&mut Case);
    let changes: [(&str, Change); 4] = [
        ("one rank has other offsets", |case| case.manners[1].skew = [4, 4]),
        ("one rank works in place", |case| case.manners[0].in_place = true),
        ("one rank has no window", |case| case.manners[1].storage = Storage::Registered),
        ("no buffer starts on a word", |case| {
            case.manners.iter_mut().for_each(|manner| manner.skew = [1, 1])
        }),
    ];
    for (what, change) in changes {
        let mut case = sum.clone();
        change(&mut case);
        assert!(!is_unstaged(&case), "{what}");
    }
    assert!(!is_unstaged(&symmetric(Form::AllReduce, DataType::F32, Operator::Sum, COUNT + 1, false)));
    refusals_reach_every_rank(driver, world);
}

fn refusals_reach_every_rank(driver: &StandIn, world: &World) {
    let (player, me) = (&world.players[0], world.players[0].number());
    let reason = |length| player.window::<u8>(length).unwrap().multicast().unwrap_err().to_string();
    assert!(reason(KIB).contains("too short"));
    if me == 1 {
        driver.fail("cuMulticastBindMem", 0, 2);
    }
    assert!(reason(MIB).contains("cuMulticastBindMem"));
    driver.disarm();

    let vmm = player.device().memory().vmm().unwrap();
    let fabric = player.device().memory().fabric();
    // The coarsest multicast granularity of these machines is 8 MiB.
    let size = Bytes(16 * MIB);
    let memory =
        vmm.map(&*fabric.map_or_else(|_| vmm.create(size), |fabric| fabric.create(size)).unwrap()).unwrap();
    let bind = |offset: usize, size: usize| {
        // SAFETY: the range is inside the memory, which outlives the registration.
        let registration = unsafe { player.register(memory.address() + Bytes(offset), Bytes(size)) }.unwrap();
        player.bind_multicast(Some(&registration)).unwrap().map_err(|reason| reason.to_string())
    };
    assert_eq!(bind(0, 3 * MIB), Ok(()));
    assert!(bind(256 * me, MIB).unwrap_err().contains("not the start of one allocation"));
    assert!(bind(0, if me == 0 { MIB } else { 9 * MIB }).unwrap_err().contains("differ in size"));
}
