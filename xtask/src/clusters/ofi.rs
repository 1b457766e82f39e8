//! libfabric: the system's, release 2, and Intel's PSM3 provider.

use anyhow::Result;

use super::hosts::Cluster;
use super::job::Job;
use super::{Runner, tools, unit_tests};

/// Leaves out the tests that make no communicator, and so use no provider.
const WITHOUT_A_NETWORK: &str = "--skip sharing:: --skip copies:: --skip events::";

pub(super) fn scenarios(runner: &mut Runner<'_>) {
    runner.scenario("ofi::declarations_match_the_headers", |_| {
        tools::file("include", "rdma/fabric.h", "libfabric-dev")?;
        unit_tests("weftline-hal-ofi")?.arguments("--ignored sys::").run()?.passed_tests()
    });
    for (release, library) in [("system", system as fn(Job) -> Result<Job>), ("2", release_2)] {
        runner.scenario(&format!("ofi::{release}::tcp::endpoints"), |_| {
            let tests = unit_tests("weftline-hal-ofi")?.arguments("--ignored endpoint::");
            Cluster::alone(library(tests)?)?.passed_tests()
        });
        // On release 2, the shorter suite across hosts below always runs.
        let scenario = if release == "system" { Runner::scenario } else { Runner::slow_scenario };
        scenario(runner, &format!("ofi::{release}::tcp::suite"), |runner: &Runner<'_>| {
            let suite = runner.suite("--net ofi:tcp --net-only").arguments(WITHOUT_A_NETWORK);
            Cluster::alone(library(suite)?)?.passed_tests()
        });
        runner.scenario(&format!("ofi::{release}::shm::suite"), |runner| {
            let job = library(runner.suite("--net ofi:shm --net-only"))?;
            Cluster::new(1)?.run_ranks(&[3], |_| job.clone())?[0].passed_tests()
        });
    }
    super::rails::scenarios(runner, "ofi::system::tcp::rails", "ofi:tcp", system);
    // PSM3 connects by blocking, and shares memory only between processes, so its ranks are processes.
    runner.scenario("ofi::psm3::suite_over_shared_memory", |runner| {
        let job = with_psm3(runner.suite("--net ofi:psm3 --net-only"))?.env("PSM3_DEVICES", "self,shm");
        Cluster::new(1)?.run_ranks(&[3], |_| job.clone())?[0].passed_tests()
    });
    // In this round, one rank closes while another still wants a long message from it.
    runner.scenario("ofi::psm3::closing_in_the_middle_of_a_message_is_harmless", |runner| {
        let round = runner.program("chaos", "--net ofi:psm3,tcp --seed 875 --rounds 1");
        let (round, host) = (with_psm3(round)?.env("PSM3_DEVICES", "self,shm"), Cluster::new(1)?);
        (0..10).try_for_each(|_| host.on(0, round.clone()).run()?.succeeded().map(drop))
    });
    runner.scenario("ofi::psm3::the_chosen_algorithms_on_hosts_of_2_and_2", |runner| {
        let env = with_psm3(Job::new("env"))?;
        runner.suite_across_hosts(&[2, 2], |job| env.clone().running(job.argument("chosen")), "ofi:psm3")
    });
    for layout in [[2, 2], [3, 1]] {
        let hosts = format!("suite_on_hosts_of_{}_and_{}", layout[0], layout[1]);
        runner.slow_scenario(&format!("ofi::psm3::{hosts}"), |runner| {
            let env = with_psm3(Job::new("env"))?;
            runner.suite_across_hosts(&layout, |job| env.clone().running(job), "ofi:psm3")
        });
        runner.scenario(&format!("ofi::system::tcp::{hosts}"), |runner| {
            let env = system(Job::new("env"))?;
            runner.suite_across_hosts(&layout, |job| env.clone().running(job), "ofi:tcp")
        });
    }
    runner.scenario("ofi::2::tcp::suite_on_hosts_of_2_and_2", |runner| {
        let env = release_2(Job::new("env"))?;
        runner.suite_across_hosts(&[2, 2], |job| env.clone().running(job), "ofi:tcp")
    });
    choices(runner);
}

fn choices(runner: &mut Runner<'_>) {
    runner.scenario("ofi::psm3::failing_on_one_rank_moves_all_to_the_next_provider", |runner| {
        // Two ranks, and one port for both to listen on.
        let job = (with_psm3(runner.bench("--net ofi --net-only"))?.env("PSM3_DEVICES", "self,nic"))
            .env("PSM3_NIC_LOOPBACK", "1")
            .env("PSM3_TCP_REUSEPORT", "0")
            .env("PSM3_TCP_PORT_RANGE", "40000:40000");
        let ending = Cluster::alone(job)?;
        ending
            .said(1, &["WARN"])?
            .said(1, &["moving on", "ofi:psm3", "libfabric error"])?
            .measured(2, Some("ofi:tcp"))
    });

    runner.scenario("ofi::psm3::a_named_provider_is_not_replaced", |runner| {
        let cluster = Cluster::new(2)?;
        cluster.shell(1, "mount -o remount,ro /dev/shm")?;
        let job = with_psm3(runner.bench("--net ofi:psm3"))?;
        let endings = cluster.try_ranks(&[1, 1], |rank, local, size| {
            super::tcp::under_torchrun(job.clone(), rank, local, size)
        })?;
        endings
            .iter()
            .try_for_each(|ending| ending.refused()?.said(1, &["error: on rank 1", "/dev/shm"]).map(drop))
    });

    runner.scenario("ofi::fi_provider_is_respected", |runner| {
        let bench = |net| system(runner.bench(net).arguments("--net-only").env("FI_PROVIDER", "shm"));
        Cluster::alone(bench("--net auto")?)?.measured(2, Some("ofi:shm"))?;
        Cluster::alone(bench("--net ofi:tcp")?)?.refused()?.said(2, &["FI_PROVIDER=shm"]).map(drop)
    });

    runner.scenario("ofi::a_provider_that_cannot_reach_the_other_host_is_passed_over", |runner| {
        let job = system(runner.bench("--net ofi:shm,tcp").env("WEFTLINE_TIMEOUT", "10"))?;
        let endings = Cluster::new(2)?.run_ranks(&[1, 1], |_| job.clone())?;
        endings[0].said(1, &["moving on", "ofi:shm"])?.measured(2, Some("tcp"))
    });

    runner.scenario("ofi::shm_refuses_ranks_that_share_a_process", |runner| {
        let ending = Cluster::alone(system(runner.bench("--net ofi:shm --net-only --threads"))?)?;
        ending.refused()?.said(1, &["a process of its own"]).map(drop)
    });

    runner.scenario("ofi::linked_ranks_open_no_provider", |runner| {
        Cluster::alone(runner.bench("--net ofi:absent"))?.measured(2, None)
    });

    runner.scenario("ofi::a_killed_peer_is_named", |runner| runner.kill_a_peer(system, "ofi:tcp"));
}

pub(super) fn system(job: Job) -> Result<Job> {
    tools::file("lib", "libfabric.so.1", "libfabric1").map(|_| job)
}

fn release_2(job: Job) -> Result<Job> {
    Ok(job.env("LD_LIBRARY_PATH", tools::libfabric_2()?))
}

pub(super) fn with_psm3(job: Job) -> Result<Job> {
    Ok(system(job)?.env("FI_PROVIDER_PATH", tools::psm3()?))
}
