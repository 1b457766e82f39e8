//! Jobs across hosts under Cray's PALS and `weftline run`, and the secret that admits their ranks.

#[path = "../../../weftline/tests/jobs/apinfo.rs"]
mod apinfo;

use super::Runner;
use super::hosts::Cluster;
use super::job::Job;
use super::tcp::under_torchrun;

pub(super) fn scenarios(runner: &mut Runner<'_>) {
    runner.scenario("launchers::a_pals_job_needs_no_setting", |runner| {
        // In the second job, rank 0 is on the host that the file lists last.
        let jobs: [(&[&str], &[usize], &[usize], _); 2] =
            [(&["node0"], &[0, 0], &[2], None), (&["node1", "node0"], &[1, 0, 0], &[1, 2], Some("tcp"))];
        for (hosts, places, layout, net) in jobs {
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, apinfo::apinfo(hosts, places))?;
            let job = |rank: usize, local_rank: usize, _| {
                (runner.bench("--net tcp").env("PALS_APID", "5f1c-77").env("PALS_APINFO", file.path()))
                    .env("PALS_RANKID", rank.to_string())
                    .env("PMIX_RANK", rank.to_string())
                    .env("PALS_LOCAL_RANKID", local_rank.to_string())
            };
            Cluster::new(layout.len())?.try_ranks(layout, job)?[0].measured(places.len(), net)?;
        }
        Ok(())
    });

    runner.scenario("launchers::weftline_run_spans_hosts_or_refuses", |runner| {
        let cluster = Cluster::new(2)?;
        let run = |share: &str| {
            let run = runner.program("weftline", &format!("run -n 2 {share} --"));
            run.env("WEFTLINE_ROOT", "node0:29400").running(runner.bench("--net tcp"))
        };
        cluster.on(1, run("")).run()?.said(1, &["error", "on another host"])?;
        let job = |host: usize, _, _| run(&format!("--first-rank {}", 2 * host)).env("WEFTLINE_SIZE", "4");
        cluster.try_ranks(&[1, 1], job)?[0].measured(4, Some("tcp"))
    });

    runner.scenario("launchers::a_host_without_the_users_secret_is_refused", |runner| {
        let (cluster, elsewhere) = (Cluster::new(2)?, tempfile::tempdir()?);
        let rank = |rank| under_torchrun(runner.bench("--net tcp"), rank, 0, 2);
        let (unwritable, own) = ("/dev/null".as_ref(), elsewhere.path());
        for (first, second) in [(None, own), (Some(unwritable), unwritable)] {
            let in_home =
                |job: Job| first.into_iter().fold(job, |job, home| job.env("XDG_CONFIG_HOME", home));
            let root = cluster.on(0, in_home(rank(0))).start()?;
            let stranger = cluster.on(1, rank(1).env("XDG_CONFIG_HOME", second)).run()?;
            stranger.refused()?.said(1, &["set WEFTLINE_TOKEN", "or copy"])?;
            cluster.on(0, in_home(rank(1))).run()?.succeeded()?;
            root.finish()?.said(1, &["WARN", "10.77.0.2", "a different secret"])?.measured(2, None)?;
        }
        Ok(())
    });
}
