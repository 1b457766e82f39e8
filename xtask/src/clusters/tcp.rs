//! Plain TCP across hosts, and the ways in which ranks find each other without MPI.

use super::Runner;
use super::hosts::Cluster;
use super::job::Job;

/// `automatic` is the provider that a job across hosts gets when it names none.
pub(super) fn scenarios(runner: &mut Runner<'_>, automatic: &str) {
    runner.scenario("tcp::suite", |runner| {
        Cluster::alone(runner.suite("--net tcp --net-only"))?.passed_tests()
    });
    runner.scenario("tcp::suite_on_hosts_of_2_and_2", |runner| {
        runner.suite_across_hosts(&[2, 2], |job| job, "auto")
    });
    runner.scenario("tcp::suite_on_hosts_of_3_and_1_over_ipv6", |runner| {
        runner.suite_across_hosts(&[3, 1], |job| job.env("WEFTLINE_ROOT", "[fd77::1]:29400"), "tcp")
    });

    runner.scenario("tcp::a_hundred_and_twenty_eight_ranks_fit_1024_descriptors", |runner| {
        let bench = runner.bench("--net tcp --net-only --ranks 128").env("WEFTLINE_SCRATCH", "8M");
        Cluster::alone(Job::new("prlimit").argument("--nofile=1024").running(bench))?
            .measured(128, Some("tcp"))
    });

    runner.scenario("tcp::an_unreachable_root_is_named_in_a_warning_and_in_the_error", |runner| {
        let root = "10.77.0.99:29400";
        let job = runner.bench("").env("WEFTLINE_ROOT", root).env("WEFTLINE_TIMEOUT", "5");
        let ending = Cluster::alone(job.env("WEFTLINE_RANK", "1").env("WEFTLINE_SIZE", "2"))?;
        ending.refused()?.said(1, &["WARN", root])?.said(1, &["error", "timed out", root]).map(drop)
    });

    runner.scenario("tcp::a_rank_that_is_cut_off_is_named_in_a_warning_and_at_the_deadline", |runner| {
        let cluster = Cluster::new(2)?;
        let endless = runner.program("weftline", "bench all_reduce --backend host --algo ring -b 1M -e 1M -n 100000000");
        let endless = endless.env("WEFTLINE_TIMEOUT", "6");
        // The cable is pulled once far more has crossed it than connecting takes.
        let pull = "until [ $(cat /sys/class/net/eth0/statistics/rx_bytes) -gt 20000000 ]; do sleep 0.05; done; ip link set eth0 down";
        let _puller = cluster.on(1, Job::new("sh").argument("-c").argument(pull)).start()?;
        let endings = cluster.try_ranks(&[3, 1], |rank, local, size| under_torchrun(endless.clone(), rank, local, size))?;
        let words = ["rank 3 (host node1", "stopped or cut off"];
        for ending in &endings[..3] {
            ending.refused()?.said(1, &["error", words[0], words[1]])?;
        }
        let is_warning = |line: &str| line.contains("WARN") && words.iter().all(|word| line.contains(word));
        endings[0].expect(endings[0].stderr.lines().any(is_warning), "a warning").map(drop)
    });

    runner.scenario("tcp::torchruns_variables_win_over_those_of_the_srun_around_it", |runner| {
        let endings = Cluster::new(2)?.try_ranks(&[2, 2], |rank, local_rank, size| {
            in_step(under_torchrun(runner.bench(""), rank, local_rank, size), rank / 2, 0, 2)
        })?;
        endings[0].measured(4, Some(automatic))
    });

    runner.scenario("tcp::sruns_variables_suffice_across_hosts", |runner| {
        let job = |rank, local_rank, size| in_step(runner.bench(""), rank, local_rank, size);
        Cluster::new(2)?.try_ranks(&[1, 2], job)?[0].measured(3, Some(automatic))
    });
}

pub(super) fn under_torchrun(job: Job, rank: usize, local_rank: usize, size: usize) -> Job {
    (job.env("TORCHELASTIC_RUN_ID", "none").env("MASTER_ADDR", "node0").env("MASTER_PORT", "29500"))
        .env("RANK", rank.to_string())
        .env("LOCAL_RANK", local_rank.to_string())
        .env("WORLD_SIZE", size.to_string())
}

fn in_step(job: Job, rank: usize, local_rank: usize, size: usize) -> Job {
    (job.env("SLURM_JOB_ID", "7").env("SLURM_STEP_ID", "0").env("SLURM_STEP_NODELIST", "node[0-1]"))
        .env("SLURM_PROCID", rank.to_string())
        .env("SLURM_LOCALID", local_rank.to_string())
        .env("SLURM_STEP_NUM_TASKS", size.to_string())
}
