//! Test hosts: sets of namespaces on one bridge, with no route to anything else.
//!
//! Host `h` is called `nodeh`, and has 10.77.0.(h+1) and fd77::(h+1) on its `eth0`. As on Debian, its own
//! name resolves to loopback. Its first process waits on a pipe from this one, so the host and all that
//! runs on it end when the cluster is dropped, or this process dies.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::TempDir;

use super::job::{Ending, Job};
use super::tools::{self, Missing};

/// The script that starts a host, given its name and its hosts file. It prints its process id outside the host.
const BOOT: &str = r#"set -e
read -r pid _ < /proc/self/stat
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount --bind "$2" /etc/hosts
echo "$1" > /proc/sys/kernel/hostname
ip link set lo up
echo "$pid"
read -r _"#;

struct Host {
    keeper: Child,
    pid: String,
}

pub struct Cluster {
    hosts: Vec<Host>,
    folder: TempDir,
}

impl Cluster {
    pub fn new(count: usize) -> Result<Self> {
        tools::program("ip", "iproute2")?;
        let mut cluster = Self { hosts: Vec::new(), folder: tempfile::tempdir()? };
        // The switch is a host too, the last.
        for host in 0..=count {
            let line = |other| match other == host {
                true => format!("127.0.1.1 node{other}\n"),
                false => format!("{} node{other}\n", address(other)),
            };
            let file = cluster.folder.path().join(format!("hosts{host}"));
            std::fs::write(
                &file,
                "127.0.0.1 localhost\n".to_owned() + &(0..count).map(line).collect::<String>(),
            )?;
            std::fs::create_dir(cluster.folder.path().join(format!("tmp{host}")))?;
            let booted = boot(&format!("node{host}"), file);
            cluster
                .hosts
                .push(booted.context(Missing("the right to make namespaces, which root has".into()))?);
        }
        cluster.add_network(0).map(|()| cluster)
    }

    /// Joins the hosts by a bridge, at their interfaces `eth{number}`, on 10.77.`number`.0/24 and fd77:`number`::/64.
    /// The switch's end of host 0's cable is `eth{number}-of0`.
    pub fn add_network(&self, number: usize) -> Result<()> {
        let count = self.hosts.len() - 1;
        self.shell(count, &format!("ip link add switch{number} up type bridge"))?;
        (0..count).try_for_each(|host| self.plug_in(host, number))
    }

    fn plug_in(&self, host: usize, number: usize) -> Result<()> {
        let (count, name) = (self.hosts.len() - 1, format!("eth{number}"));
        // A process id means nothing inside another host, so the cable is laid from outside.
        let (pid, switch, port) = (&self.hosts[host].pid, &self.hosts[count].pid, format!("{name}-of{host}"));
        // A host keeps its hardware address when it starts again, as other hosts' caches expect.
        let end = format!("name {name} address 02:77:00:00:{number:02x}:{host:02x} netns {pid}");
        let cable = format!("--target {switch} --net ip link add {port} type veth peer {end}");
        Job::new("nsenter").arguments(&cable).run()?.succeeded()?;
        self.shell(count, &format!("ip link set {port} master switch{number} up"))?;
        let (v4, v6) = (format!("10.77.{number}.{}", host + 1), format!("fd77:{number}::{}", host + 1));
        self.shell(
                host,
                &format!(
                    "ip address add {v4}/24 dev {name}; ip address add {v6}/64 dev {name} nodad; ip link set {name} up
                     until grep -q up /sys/class/net/{name}/operstate; do sleep 0.02; done"
                ),
            )
    }

    /// Cuts `some` hosts off from the rest on the first network, and joins all others. No host sees its link go down.
    pub fn partition(&self, some: &[usize]) -> Result<()> {
        let count = self.hosts.len() - 1;
        let switch = |host| {
            format!(
                "link set eth0-of{host} master {}\n",
                if some.contains(&host) { "island" } else { "switch0" }
            )
        };
        let script = format!(
            "ip link add island up type bridge 2>/dev/null || true; echo '{}' | ip -batch -",
            String::from_iter((0..count).map(switch))
        );
        self.shell(count, &script)
    }

    /// Ends all that runs on a host, of which no packet tells the others.
    pub fn cut_power(&mut self, host: usize) -> Result<()> {
        self.shell(self.hosts.len() - 1, &format!("ip link delete eth0-of{host}"))?;
        Ok(self.hosts[host].keeper.wait().map(drop)?)
    }

    /// Starts a host again, with its old name and address on the first network.
    pub fn reboot(&mut self, host: usize) -> Result<()> {
        self.hosts[host] = boot(&format!("node{host}"), self.folder.path().join(format!("hosts{host}")))?;
        self.plug_in(host, 0)
    }

    /// Runs a job on a host of its own.
    pub fn alone(job: Job) -> Result<Ending> {
        let cluster = Self::new(1)?;
        cluster.on(0, job).run()
    }

    /// A job that runs `job` on a host.
    pub fn on(&self, host: usize, job: Job) -> Job {
        let enter = Job::new("nsenter")
            .arguments(&format!("--target {} --net --mount --uts --ipc --pid", self.hosts[host].pid));
        // The hosts share a home, as far as the user's secret goes, and it is not the real one.
        let enter = enter.env("XDG_CONFIG_HOME", self.folder.path().join("config"));
        enter.env("TMPDIR", self.folder.path().join(format!("tmp{host}"))).running(job)
    }

    pub fn shell(&self, host: usize, script: &str) -> Result<()> {
        self.on(host, Job::new("sh").argument("-ec").argument(script)).run()?.succeeded().map(drop)
    }

    /// Starts `layout[h]` ranks on host `h`, as `weftline run` would if it spanned hosts, and waits for
    /// all. They must succeed.
    pub fn run_ranks(&self, layout: &[usize], job: impl Fn(usize) -> Job) -> Result<Vec<Ending>> {
        let endings = self.try_ranks(layout, |rank, local_rank, size| {
            let place = [("RANK", rank), ("LOCAL_RANK", local_rank), ("SIZE", size)];
            let env = Job::new("env").env("WEFTLINE_ROOT", "node0:29400");
            let env = place
                .iter()
                .fold(env, |env, (name, value)| env.env(&format!("WEFTLINE_{name}"), value.to_string()));
            env.running(job(rank))
        })?;
        let failures: Vec<_> =
            endings.iter().filter_map(|ending| Some(ending.succeeded().err()?.to_string())).collect();
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(endings)
    }

    /// Runs the job for each rank, local rank and size, however it ends.
    pub fn try_ranks(
        &self,
        layout: &[usize],
        job: impl Fn(usize, usize, usize) -> Job,
    ) -> Result<Vec<Ending>> {
        let slots =
            layout.iter().enumerate().flat_map(|(host, &ranks)| (0..ranks).map(move |local| (host, local)));
        let start = |(rank, (host, local))| self.on(host, job(rank, local, layout.iter().sum())).start();
        let running: Vec<_> = slots.enumerate().map(start).collect::<Result<_>>()?;
        running.into_iter().map(|rank| rank.finish()).collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.keeper.wait();
    }
}

pub fn address(host: usize) -> String {
    format!("10.77.0.{}", host + 1)
}

fn boot(name: &str, hosts_file: PathBuf) -> Result<Host> {
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "sh", "-c", BOOT, "boot", name]);
    let keeper = unshare
        .arg(hosts_file)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut host = Host { keeper, pid: String::new() };
    host.pid =
        host.keeper.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok()).ok_or_else(
            || {
                let complaint = host.keeper.stderr.take().and_then(|err| std::io::read_to_string(err).ok());
                anyhow!("{}", complaint.unwrap_or_default().trim())
            },
        )?;
    Ok(host)
}
