//! Chaos rounds on several hosts, in which hosts vanish, the network is partitioned, and the job grows again.
//!
//! Every rank shrinks after a failure and takes in newcomers, and its launcher starts it again if it is left out. A round
//! fails if two jobs ever run side by side, if a result is wrong, or if the job is not whole again soon after the last
//! harm has been undone. After one harm that leaves a majority, that majority must also have gone on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::Runner;
use super::hosts::Cluster;
use super::job::{Running, eventually};

/// How many rounds run at once. Most of a round is waiting.
const JOBS: u64 = 16;
const SILENCE: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    /// A host loses power, and comes back.
    Vanish,
    /// Some hosts are cut off from the rest for longer than the silence.
    Partition,
    /// The same, for about as long as the silence, so that some ranks give others up and some do not.
    Flap,
    /// A rank is killed.
    Kill,
}

/// A step that a communicator has made.
struct Step {
    time: u128,
    /// Whether the communicator was made with no rank of an earlier one.
    is_fresh: bool,
    processes: BTreeSet<u32>,
}

struct Round<'a> {
    runner: &'a Runner<'a>,
    rng: Rng,
    cluster: Cluster,
    /// The number of ranks on each host.
    layout: Vec<usize>,
    root: usize,
    /// Every launcher that has been started, each with its host.
    launchers: Vec<(usize, Running)>,
}

pub(super) fn play_all(runner: &Runner<'_>, first_seed: u64, rounds: u64) -> Result<()> {
    let (started, tallies) = (AtomicU64::new(0), Mutex::new(BTreeMap::<String, [u64; 2]>::new()));
    let next = || Some(started.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < rounds);
    let play = |number: u64| {
        let (seed, mut harms) = (first_seed.wrapping_add(number), Vec::new());
        let outcome = Round::new(runner, seed)
            .and_then(|mut round| round.play(&mut harms).with_context(|| round.logs()));
        let outcome = outcome
            .inspect_err(|error| println!("FAILED seed {seed}, {harms:?}: {}\n{error}", error.root_cause()));
        let sort = format!(
            "{:?}{}",
            harms.first().unwrap_or(&Harm::Kill),
            if harms.len() > 1 { " and more" } else { "" }
        );
        tallies.lock().unwrap().entry(sort.to_lowercase()).or_default()[usize::from(outcome.is_err())] += 1;
    };
    std::thread::scope(|scope| {
        (0..JOBS).for_each(|_| drop(scope.spawn(|| std::iter::from_fn(next).for_each(play))))
    });
    let tallies = tallies.into_inner().unwrap();
    println!("\n{:<18} passed failed", "harm");
    tallies.iter().for_each(|(sort, [passed, failed])| println!("{sort:<18} {passed:>6} {failed:>6}"));
    ensure!(tallies.values().all(|[_, failed]| *failed == 0), "rounds have failed");
    Ok(())
}

impl<'a> Round<'a> {
    fn new(runner: &'a Runner<'a>, seed: u64) -> Result<Self> {
        let mut rng = Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let layout = Vec::from_iter((0..rng.usize(2..=4)).map(|_| rng.usize(1..=3)));
        let (cluster, root) = (Cluster::new(layout.len())?, rng.usize(..layout.len()));
        Ok(Self { runner, rng, cluster, layout, root, launchers: Vec::new() })
    }

    fn size(&self) -> usize {
        self.layout.iter().sum()
    }

    fn launch(&mut self, host: usize) -> Result<()> {
        let (count, first) = (self.layout[host], self.layout[..host].iter().sum::<usize>());
        let run = format!(
            "run -n {count} --first-rank {first} --root node{}:29400 --restart 1000 --tag --",
            self.root
        );
        let job = self.runner.program("weftline", &run).running(self.runner.program("service", "survivor"));
        let job =
            job.env("WEFTLINE_SIZE", self.size().to_string()).env("WEFTLINE_SILENCE", SILENCE.to_string());
        let running =
            self.cluster.on(host, job.env("WEFTLINE_NET", "tcp").env("WEFTLINE_SCRATCH", "8M")).start()?;
        self.launchers.push((host, running));
        Ok(())
    }

    fn play(&mut self, harms: &mut Vec<Harm>) -> Result<()> {
        (0..self.layout.len()).try_for_each(|host| self.launch(host))?;
        let first = self.await_whole_job()?;
        let count = if self.rng.bool() { 1 } else { self.rng.usize(2..=3) };
        let mut must_go_on = count == 1;
        for _ in 0..count {
            let harm = [Harm::Vanish, Harm::Partition, Harm::Flap, Harm::Kill][self.rng.usize(..4)];
            harms.push(harm);
            must_go_on &= self.strike(harm, count == 1)?;
            // The next harm comes at any point of the shrink or the growth that follows this one.
            std::thread::sleep(Duration::from_millis(self.rng.u64(..1800)));
        }
        let last = self.await_whole_job()?;
        ensure!(
            !must_go_on || !last.is_fresh && !last.processes.is_disjoint(&first.processes),
            "the majority did not go on"
        );
        ensure!(
            !self.launchers.iter().any(|(_, launcher)| launcher.complaints().contains("panicked")),
            "a result was wrong"
        );
        self.check_history()
    }

    /// Does harm and undoes it. Says whether some ranks were sure to be a majority, and if `is_alone` waits for those.
    fn strike(&mut self, harm: Harm, is_alone: bool) -> Result<bool> {
        let (hosts, victim) = (self.layout.len(), self.rng.usize(..self.layout.len()));
        let mut cut = Vec::from_iter(
            (0..hosts).filter(|&host| host == victim || harm != Harm::Vanish && self.rng.u8(..4) == 0),
        );
        cut.retain(|&host| host == victim || host != (victim + 1) % hosts);
        let ranks_cut: usize = cut.iter().map(|&host| self.layout[host]).sum();
        let does_rest_win = 2 * ranks_cut < self.size() || 2 * ranks_cut == self.size() && !cut.contains(&0);
        let (winners, since) = (if does_rest_win { self.size() - ranks_cut } else { ranks_cut }, now());
        let await_shrink = |round: &Self| {
            eventually("a shrink", || {
                round.steps().iter().any(|step| step.time > since && step.processes.len() == winners)
            })
        };
        let pause = Duration::from_millis(self.rng.u64(..(SILENCE + 3) * 1000));
        match harm {
            Harm::Kill => {
                let said = self
                    .launchers
                    .iter()
                    .rfind(|(host, _)| *host == victim)
                    .map(|(_, launcher)| launcher.printed());
                let pids = Vec::from_iter(
                    said.iter()
                        .flat_map(|said| said.lines())
                        .filter_map(|line| line.split_once("] process ")?.1.split(' ').next()),
                );
                // The latest processes are the likeliest to live.
                if let Some(pid) = pids.iter().rev().nth(self.rng.usize(..self.layout[victim])) {
                    self.cluster.shell(victim, &format!("kill -KILL {pid} 2>/dev/null || true"))?;
                }
                Ok(true)
            }
            Harm::Vanish => {
                self.cluster.cut_power(victim)?;
                if is_alone && does_rest_win {
                    await_shrink(self)?
                } else {
                    std::thread::sleep(pause)
                }
                self.cluster.reboot(victim).and_then(|()| self.launch(victim)).map(|()| does_rest_win)
            }
            Harm::Partition | Harm::Flap => {
                self.cluster.partition(&cut)?;
                match harm {
                    Harm::Flap => std::thread::sleep(Duration::from_secs(2) + pause / 2),
                    _ if is_alone => await_shrink(self)?,
                    _ => std::thread::sleep(Duration::from_secs(SILENCE + 2) + pause / 2),
                }
                self.cluster.partition(&[]).map(|()| harm == Harm::Partition)
            }
        }
    }

    /// Waits until all ranks have made steps together for a while.
    fn await_whole_job(&self) -> Result<Step> {
        let since = now();
        let whole = || {
            self.steps().into_iter().filter(|step| step.time > since && step.processes.len() == self.size())
        };
        eventually("a whole job", || whole().count() > self.size() + 2)?;
        whole().next_back().context("no step")
    }

    /// All steps so far, in the order in which they began.
    fn steps(&self) -> Vec<Step> {
        let parse = |line: &str| {
            let mut words = line.split_once("] job ")?.1.splitn(3, ' ');
            Some(Step {
                time: words.next()?.parse().ok()?,
                is_fresh: words.next()? == "true",
                processes: serde_json::from_str(words.next()?).ok()?,
            })
        };
        let mut steps = Vec::from_iter(
            self.launchers
                .iter()
                .flat_map(|(_, launcher)| Vec::from_iter(launcher.printed().lines().filter_map(parse))),
        );
        steps.sort_by_key(|step| step.time);
        steps
    }

    /// Each step's job must come from that of the step before, unless all ranks have started afresh.
    fn check_history(&self) -> Result<()> {
        let (steps, mut seen) = (self.steps(), BTreeSet::new());
        for (earlier, step) in steps.iter().zip(&steps[1..]) {
            seen.extend(&earlier.processes);
            let is_new_start = step.is_fresh && step.processes.is_disjoint(&seen);
            ensure!(
                is_new_start || !step.processes.is_disjoint(&earlier.processes),
                "two jobs ran side by side at {}",
                step.time
            );
        }
        Ok(())
    }

    /// What the ranks have said, without the steps that show nothing new.
    fn logs(&self) -> String {
        let describe = |(host, launcher): &(usize, Running)| {
            let (printed, mut last) = (launcher.printed(), None);
            let news = printed
                .lines()
                .filter(|line| last.replace(line.rsplit('[').next()) != Some(line.rsplit('[').next()));
            format!("host {host}:\n{}\n{}", Vec::from_iter(news).join("\n"), launcher.complaints())
        };
        format!(
            "ranks {:?}, root on host {}\n{}",
            self.layout,
            self.root,
            String::from_iter(self.launchers.iter().map(describe))
        )
    }
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()
}
