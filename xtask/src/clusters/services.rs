//! Jobs that outlive hosts, and that are large or many.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Runner;
use super::hosts::{Cluster, address};
use super::job::{Job, Running, eventually};

pub(super) fn scenarios(runner: &mut Runner<'_>) {
    runner.scenario("services::the_example_server_loses_a_host_in_a_request_and_takes_it_back", serve);

    runner.scenario("services::an_idle_job_loses_silent_hosts_and_only_its_majority_goes_on", |runner| {
        let cluster = Cluster::new(4)?;
        // A firewall that answers for a host must not make its ranks seem dead, or both sides would go on.
        let rules = "table inet cut { chain out { type filter hook output priority 0; ip daddr { 10.77.0.1, 10.77.0.2 } tcp flags syn reject; }; }";
        // Rank 0 only looks at its status. The tree has no link between hosts 2 and 3, or to all of their ranks.
        let job = runner.program("service", "idle").env("WEFTLINE_SILENCE", "3");
        let hosts = (0..4).map(|host| {
            cluster.on(host, launched(runner, 4, host, "-n 3 --keep-going --tag", job.clone())).start()
        });
        let hosts = hosts.collect::<Result<Vec<_>>>()?;
        eventually("idle ranks", || hosts.iter().all(|host| host.printed().matches("idle").count() == 3))?;
        cluster.partition(&[2, 3])?;
        [2, 3].into_iter().try_for_each(|host| cluster.shell(host, &format!("echo '{rules}' | nft -f -")))?;
        for (host, running) in hosts.into_iter().enumerate() {
            let ending = running.finish()?;
            ending.said(3, &["is lost: its host has been silent for 3s"])?;
            match host {
                0 | 1 => ending.succeeded()?.expect(
                    ending.stdout.matches("went on with [0, 1, 2, 3, 4, 5]").count() == 3,
                    "a shrink",
                )?,
                _ => ending.refused()?.said(3, &["no majority", "rank 0 (host node0"])?,
            };
        }
        Ok(())
    });

    runner.scenario("services::a_short_outage_heals_and_a_stopped_rank_is_not_lost", |runner| {
        let (cluster, job) =
            (Cluster::new(2)?, runner.program("service", "survivor").env("WEFTLINE_SILENCE", "6"));
        let hosts =
            (0..2).map(|host| cluster.on(host, launched(runner, 2, host, "-n 1", job.clone())).start());
        let hosts = hosts.collect::<Result<Vec<_>>>()?;
        let steps = || hosts[0].printed().matches("job ").count();
        let goes_on = || {
            let before = steps();
            eventually("more steps", || steps() > before + 2)
        };
        goes_on()?;
        let pid = hosts[1].printed().split(' ').nth(1).context("a process id")?.to_owned();
        cluster.partition(&[1])?;
        std::thread::sleep(std::time::Duration::from_secs(4));
        cluster.partition(&[]).and_then(|()| goes_on())?;
        cluster.shell(1, &format!("kill -STOP {pid}; sleep 8; kill -CONT {pid}")).and_then(|()| goes_on())?;
        let complaints = String::from_iter(hosts.iter().map(Running::complaints));
        ensure!(complaints.is_empty(), "{complaints}");
        Ok(())
    });

    for (name, ranks, flag) in [("in_shared_memory", 4, ""), ("over_tcp", 6, "--net-only")] {
        runner.scenario(
            &format!("services::two_hundred_communicators_{name}_fit_1024_descriptors"),
            |runner| {
                let job = runner
                    .program("service", &format!("crowd 200 {flag}"))
                    .env("WEFTLINE_NET", "tcp")
                    .env("WEFTLINE_SCRATCH", "8M");
                let run = runner.program("weftline", &format!("run -n {ranks} --")).running(job);
                let ending = Cluster::alone(Job::new("prlimit").argument("--nofile=1024").running(run))?;
                let costs: Value =
                    serde_json::from_str(ending.succeeded()?.stdout.lines().next().unwrap_or_default())?;
                println!("{costs}");
                ending.expect(costs["threads"].as_u64() < Some(5), "a few threads").map(drop)
            },
        );
    }

    let scale = |ranks: usize| {
        move |runner: &Runner<'_>| {
            let run = runner
                .program("weftline", &format!("run -n {ranks} --restart 1 --"))
                .running(runner.program("service", "scale"));
            let ending = Cluster::alone(Job::new("prlimit").argument("--nofile=1024").running(run))?;
            print!("{}", ending.succeeded()?.stdout);
            ending
                .expect(ending.stdout.contains(&format!("growing to {ranks} ranks")), "the whole job")
                .map(drop)
        }
    };
    // More newcomers than this wait at the root without a connection.
    runner.scenario("services::ranks_140_connect_shrink_and_grow", scale(140));
    runner.slow_scenario("services::ranks_256_connect_shrink_and_grow", scale(256));
}

/// `job` under the launcher of one of `nodes` hosts, which leaves its process id in the host's folder.
fn launched(runner: &Runner<'_>, nodes: usize, host: usize, options: &str, job: Job) -> Job {
    let run = runner.program(
        "weftline",
        &format!("run {options} --nodes {nodes} --node-rank {host} --root node0:29400 --"),
    );
    Job::new("sh")
        .argument("-c")
        .argument(r#"echo $$ > $TMPDIR/launcher; exec "$@""#)
        .argument("sh")
        .running(run.running(job))
}

/// The client is the fourth host.
fn serve(runner: &Runner<'_>) -> Result<()> {
    let mut cluster = Cluster::new(4)?;
    let server = runner.program("examples/server", "0.0.0.0:8000").env("WEFTLINE_SILENCE", "3");
    let start = |cluster: &Cluster, host| {
        cluster.on(host, launched(runner, 3, host, "-n 2 --restart 5 --tag", server.clone())).start()
    };
    let request = |cluster: &Cluster, host, limit: u32| {
        let script = format!(
            "until exec 3<>/dev/tcp/{}/8000; do sleep 0.1; done 2>/dev/null; echo {limit} >&3; cat <&3",
            address(host)
        );
        cluster.on(3, Job::new("timeout").arguments("90 bash -c").argument(script)).start()
    };
    let expect = |request: Running, answer: &str| {
        let ending = request.finish()?;
        ending.expect(ending.stdout.trim() == answer, answer).map(drop)
    };
    let mut hosts = (0..3).map(|host| start(&cluster, host)).collect::<Result<Vec<_>>>()?;
    expect(request(&cluster, 0, 100_000)?, "9592 by 6 ranks")?;

    // The second host to go has the root address and rank 0. Its request goes with it, and the client asks the next.
    for (lost, limit, primes) in [(1, 1_500_000, 114_155), (0, 2_000_000, 148_933)] {
        let mut pending = request(&cluster, 0, limit)?;
        eventually("a request under way", || {
            hosts[lost].printed().contains(&format!("counts below {limit}"))
        })?;
        cluster.cut_power(lost)?;
        if lost == 0 {
            pending = request(&cluster, 1, limit)?;
        }
        expect(pending, &format!("{primes} by 4 ranks"))?;
        cluster.reboot(lost)?;
        hosts[lost] = start(&cluster, lost)?;
        eventually("the host's return", || {
            hosts[lost].printed().contains(&format!("[{}] rank {0} of 6", 2 * lost + 1))
        })?;
        expect(request(&cluster, 0, 500_000)?, "41538 by 6 ranks")?;
    }

    let pending = request(&cluster, 0, 1_000_000)?;
    eventually("a request under way", || {
        hosts.iter().all(|host| host.printed().matches("counts below 1000000").count() == 2)
    })?;
    (0..3).try_for_each(|host| cluster.shell(host, "kill -TERM $(cat $TMPDIR/launcher)"))?;
    expect(pending, "78498 by 6 ranks")?;
    hosts.into_iter().try_for_each(|host| {
        let ending = host.finish()?;
        ending
            .succeeded()?
            .said(0, &["started again"])?
            .expect(ending.stdout.matches("has stopped").count() == 2, "clean stops")
            .map(drop)
    })
}
