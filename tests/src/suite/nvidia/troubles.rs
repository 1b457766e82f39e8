//! What can be wrong with a fabric or a switch. The ranks fall back together, and keep the reason.

use std::process::Command;

use weftline::Algorithm::{Nvls, TwoShot};
use weftline::{DataType, ErrorKind, Operator};

use super::lab::{Job, Lab, Work};
use super::machines::{HOST_MEMORY, NETWORK, SWITCH};
use super::stand_in::StandIn;
use crate::harness::{Outcome, Suite, tests};
use crate::model::Form;
use crate::suite::assert_error;
use crate::world::World;

tests! {
    Processes: [
        a_host_outside_the_fabric_is_reached_over_the_network_with_the_reason,
        set_up_waits_for_imex_to_start,
        a_link_that_maps_but_reads_wrongly_is_dropped,
        a_link_that_copies_but_fails_kernels_is_dropped,
        a_host_whose_stores_are_lost_is_alone_in_leaving_the_fabric,
        a_rank_that_is_late_for_the_trial_keeps_its_links,
        a_switch_that_gives_wrong_results_is_not_used,
        a_member_that_leaves_the_switch_fails_the_call,
        a_switch_that_flushes_subnormals_does_not_add_that_type,
        a_switch_that_loses_nan_serves_only_other_reductions,
    ],
}

fn a_host_outside_the_fabric_is_reached_over_the_network_with_the_reason(suite: &Suite) -> Outcome {
    let lab = Lab::open(suite)?;
    for (trouble, has_channel_file, words) in [
        ("no_channel", false, "no IMEX channel"),
        ("no_channel", true, "no permission on an IMEX channel"),
        ("other_clique", true, "another clique"),
        ("other_cluster", true, "another NVLink cluster"),
        ("fabric_not_ready", true, "fabric is not ready"),
        ("no_nvml", true, "nvmlInit_v2 failed"),
    ] {
        let job = Job::new("gb200", 3, 1, 1).doing(Work::Least).troubled(1, trouble);
        let findings = lab.run(&job.with(|process| process.has_channel_file = has_channel_file))?;
        findings.assert_links(|from, to| if from == 1 || to == 1 { NETWORK } else { SWITCH });
        findings
            .assert_reason([0, 1], words)
            .assert_reason([1, 2], words)
            .agreed()
            .multicast
            .clone()
            .unwrap();
    }
    Ok(())
}

fn set_up_waits_for_imex_to_start(suite: &Suite) -> Outcome {
    let job = Job::new("gb200", 2, 2, 1).doing(Work::Least).troubled(1, "imex_starting");
    Lab::open(suite)?.run(&job)?.assert_links(|_, _| SWITCH).agreed().multicast.clone().unwrap();
    Ok(())
}

fn a_link_that_maps_but_reads_wrongly_is_dropped(suite: &Suite) -> Outcome {
    let lab = Lab::open(suite)?;
    for (hosts, gpus, link) in [(1, 2, HOST_MEMORY), (2, 1, NETWORK)] {
        let job = Job::new("gb200", hosts, gpus, 1).doing(Work::Least).troubled(0, "peer_reads_give_ones");
        lab.run(&job)?
            .assert_links(|_, _| link)
            .assert_reason([0, 1], "a read does not give what was written");
    }
    Ok(())
}

fn a_link_that_copies_but_fails_kernels_is_dropped(suite: &Suite) -> Outcome {
    let lab = Lab::open(suite)?;
    for (trouble, words) in [
        ("peer_stores_are_lost", "stores do not arrive"),
        ("peer_stores_are_held", "a polling kernel does not see"),
        ("peer_data_trails_flags", "flag overtakes its data"),
    ] {
        let job = Job::new("a100_pcie", 1, 2, 1).doing(Work::Least).troubled(0, trouble);
        lab.run(&job)?.assert_links(|_, _| HOST_MEMORY).assert_reason([0, 1], words);
    }
    Ok(())
}

fn a_host_whose_stores_are_lost_is_alone_in_leaving_the_fabric(suite: &Suite) -> Outcome {
    let job = Job::new("gb200", 3, 1, 1).doing(Work::Least).troubled(1, "peer_stores_are_lost");
    Lab::open(suite)?
        .run(&job)?
        .assert_links(|from, to| if from == 1 || to == 1 { NETWORK } else { SWITCH })
        .assert_reason([1, 2], "stores do not arrive");
    Ok(())
}

fn a_rank_that_is_late_for_the_trial_keeps_its_links(suite: &Suite) -> Outcome {
    let mut job = Job::new("a100_pcie", 1, 2, 1).doing(Work::Least);
    job.processes[1].trouble = "first_kernel_starts_late".into();
    let findings = Lab::open(suite)?.run(&job)?;
    findings.assert_links(|_, _| ("pcie", 1));
    assert!(
        findings.set_up_calls[0].contains(&("cuLaunchKernelEx".into(), 2)),
        "the trial should be repeated"
    );
    Ok(())
}

fn a_switch_that_gives_wrong_results_is_not_used(suite: &Suite) -> Outcome {
    let mut job = Job::new("h100_nvswitch", 1, 4, 1);
    job.processes[2].trouble = "switch_drops_a_member".into();
    Lab::open(suite)?.run(&job)?.assert_links(|_, _| SWITCH).assert_choice(TwoShot, Some("is wrong"));
    Ok(())
}

fn a_member_that_leaves_the_switch_fails_the_call(suite: &Suite) -> Outcome {
    StandIn::open(suite)?;
    let prepare = |_, command: &mut Command| {
        command
            .env("STAND_IN_MACHINE", "h100_nvswitch")
            .env("STAND_IN_TROUBLE", "switch_loses_a_member_later");
    };
    suite.in_prepared_processes(1, prepare, || {
        let world = World::new(suite.setup(2).forcing(Nvls).builder().connect_all(2).unwrap(), None, false);
        let case = [world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, 1001)];
        let stages = world.stages(&case);
        world.each(|player| {
            let batch = stages[player.index].load(&case);
            assert_error(
                batch.enqueue(player).and(player.finish()),
                ErrorKind::PeerLost,
                &["multicast object"],
            );
            batch.check_poisoned();
        });
    })
}

fn a_switch_that_flushes_subnormals_does_not_add_that_type(suite: &Suite) -> Outcome {
    let job = Job::new("h100_nvswitch", 1, 8, 8).doing(Work::Least).troubled(0, "switch_flushes_subnormals");
    assert_eq!(Lab::open(suite)?.run(&job)?.agreed().algorithms[0], Some(TwoShot));
    Ok(())
}

fn a_switch_that_loses_nan_serves_only_other_reductions(suite: &Suite) -> Outcome {
    let job = Job::new("h100_nvswitch", 1, 8, 8).doing(Work::Least).troubled(0, "switch_drops_nan");
    assert_eq!(Lab::open(suite)?.run(&job)?.agreed().algorithms, [Nvls, TwoShot, TwoShot].map(Some));
    Ok(())
}
