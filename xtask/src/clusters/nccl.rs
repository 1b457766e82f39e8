//! libnccl under NCCL's variables and files. The ranks are those of `nccl-abi/tests/settings.c`.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::Runner;
use super::hosts::Cluster;
use super::job::{Ending, Job};
use crate::{dist, shell, stand_in};

const ROOT: &str = "node0:29400";

/// Gives a host an `/etc` of its own, which lacks the real `nccl.conf`.
const PRIVATE_ETC: &str = "cp -L /etc/hosts /etc/ld.so.cache $TMPDIR; mount -t tmpfs tmpfs /etc
    mv $TMPDIR/hosts $TMPDIR/ld.so.cache /etc; echo 'hosts: files' > /etc/nsswitch.conf";

/// Has the kernel seem to list an InfiniBand NIC. No library can open it.
const FALSE_NIC: &str =
    "mount -t tmpfs tmpfs /sys/class; nic=/sys/class/infiniband/mlx5_0; mkdir -p $nic/ports/1
    echo '1: CA' > $nic/node_type; echo InfiniBand > $nic/ports/1/link_layer";

/// Runs a command on what seems to be the host `$STAND_IN_HOST`, with an IMEX channel. The stand-in's fabric needs all
/// processes in one pid namespace.
const DISGUISE: &str = r#"mount -t tmpfs tmpfs /dev; mkdir /dev/nvidia-caps-imex-channels
    : > /dev/nvidia-caps-imex-channels/channel0; echo $STAND_IN_HOST > /dev/boot
    mount --bind /dev/boot /proc/sys/kernel/random/boot_id; exec "$@""#;

pub(super) fn scenarios(runner: &mut Runner<'_>) {
    let built = OnceCell::new();
    for (name, body) in [
        (
            "the_environment_wins_over_the_users_file_and_that_over_the_systems",
            files as fn(&Lab<'_>) -> Result<()>,
        ),
        ("ranks_with_ids_of_their_own_meet_at_an_address_if_they_have_the_secret", comm_id),
        ("a_bad_variable_on_one_host_fails_every_rank_with_its_cause", one_bad_host),
        ("traffic_keeps_to_one_family_of_addresses", family),
        ("algorithms_and_links_follow_variables_that_are_set_late", algorithms),
        ("stand_in_gpus_keep_their_multicast_unless_it_is_turned_down", gpus),
        ("stand_in_hosts_with_nvlink_between_them_do_without_it_on_request", fabric),
        ("infiniband_is_left_out_on_request", infiniband),
    ] {
        runner.scenario(&format!("nccl::{name}"), |runner| {
            let cluster = Cluster::new(2)?;
            if built.get().is_none() {
                let _ = built.set(build(&runner.programs)?);
            }
            built.get().iter().try_for_each(|folder| body(&Lab { cluster: &cluster, folder: folder.path() }))
        });
    }
}

fn build(programs: &Path) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    dist::lay_out(&programs.join("weftline"), folder.path())?;
    let mut compile = std::process::Command::new("cc");
    compile.current_dir(folder.path()).args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Iinclude",
        "-Llib",
        "-o",
        "settings",
    ]);
    shell::run(compile.arg(shell::root().join("nccl-abi/tests/settings.c")).args(["-lnccl", "-ldl"]))?;
    Ok(folder)
}

/// Two hosts, and the folder with the library and the program.
struct Lab<'a> {
    cluster: &'a Cluster,
    folder: &'a Path,
}

impl Lab<'_> {
    /// One rank that takes `steps`, and passes ids on through the folder `ids`.
    fn rank(&self, rank: usize, size: usize, ids: &TempDir, steps: &str) -> Job {
        let job =
            Job::new(self.folder.join("settings")).arguments(&format!("{rank} {size}")).argument(ids.path());
        job.arguments("WEFTLINE_BACKEND=host WEFTLINE_TIMEOUT=60 WEFTLINE_NCCL_CONF=off")
            .arguments(steps)
            .env("LD_LIBRARY_PATH", self.folder.join("lib"))
    }

    /// Has `layout[h]` ranks on host `h` take `steps`, however that ends.
    fn attempt(&self, layout: &[usize], steps: impl Fn(usize) -> String) -> Result<Vec<Ending>> {
        let ids = tempfile::tempdir()?;
        self.cluster.try_ranks(layout, |rank, _, size| self.rank(rank, size, &ids, &steps(rank)))
    }

    /// Like [`Self::attempt`], for steps that must succeed on every rank. It returns how rank 0 has ended.
    fn run(&self, layout: &[usize], steps: &str) -> Result<Ending> {
        let mut endings = self.attempt(layout, |_| steps.into())?;
        endings.iter().try_for_each(|ending| ending.succeeded().map(drop))?;
        Ok(endings.swap_remove(0))
    }

    fn on_both(&self, script: &str) -> Result<()> {
        (0..2).try_for_each(|host| self.cluster.shell(host, script))
    }
}

fn files(lab: &Lab<'_>) -> Result<()> {
    lab.cluster.add_network(1)?;
    // Only the second network leads anywhere, and each file names another interface.
    lab.cluster.partition(&[0])?;
    lab.on_both(&format!(
        "{PRIVATE_ETC}; mkdir /etc/home
         printf 'NCCL_SOCKET_IFNAME=eth1\\nNCCL_BUFFSIZE=1\\nFI_EFA_FORK_SAFE=1\\nNCCL_MAX_CTAS=0\\n' > /etc/nccl.conf
         echo NCCL_SOCKET_IFNAME=from_home > /etc/home/.nccl.conf
         echo NCCL_SOCKET_IFNAME=from_named > /etc/named.conf"
    ))?;
    let steps =
        "WEFTLINE_NCCL_CONF=on HOME=/etc NCCL_PROTO=LL NCCL_VERSION=2 shared shared NCCL_CROSS_NIC=1 shared";
    lab.run(&[1, 1], steps)?
        .said(
            1,
            &["ignores FI_EFA_FORK_SAFE (in /etc/nccl.conf), NCCL_BUFFSIZE (in /etc/nccl.conf), NCCL_PROTO"],
        )?
        .said(1, &["ignores NCCL_CROSS_NIC"])?
        .said(1, &["ignoring NCCL_MAX_CTAS (in /etc/nccl.conf): 0 is not from 1"])?
        .said(3, &[""])?
        .said(0, &["NCCL_VERSION"])?;

    let alone = |steps: &str| {
        lab.attempt(&[1], |_| format!("WEFTLINE_NCCL_CONF=on HOME=/etc/home {steps} own"))
            .map(|mut all| all.remove(0))
    };
    for (steps, source) in [
        ("", "NCCL_SOCKET_IFNAME (in /etc/home/.nccl.conf): from_home"),
        ("NCCL_CONF_FILE=/etc/named.conf", "NCCL_SOCKET_IFNAME (in /etc/named.conf): from_named"),
        (
            "NCCL_CONF_FILE=/etc/named.conf NCCL_SOCKET_IFNAME=from_outside",
            "NCCL_SOCKET_IFNAME: from_outside",
        ),
    ] {
        alone(steps)?.refused()?.said(1, &["error", source])?;
    }
    // A named file takes the place of the one at home, and not of the system's.
    alone("NCCL_CONF_FILE=/etc/absent")?
        .succeeded()?
        .said(1, &["ignoring /etc/absent"])?
        .said(1, &["NCCL_BUFFSIZE"])?;
    alone("NCCL_SOCKET_IFNAME= NCCL_DEBUG=LOUD")?.succeeded()?.said(1, &["ignoring NCCL_DEBUG"])?;
    alone("WEFTLINE_IFACE=lo")?.succeeded()?;
    // The account's home folder comes before the one that `HOME` names.
    lab.cluster.shell(
        0,
        "mkdir /etc/account; echo NCCL_SOCKET_IFNAME=from_account > /etc/account/.nccl.conf
         echo root:x:0:0::/etc/account:/bin/sh > /etc/passwd",
    )?;
    alone("")?.refused()?.said(1, &["error", "(in /etc/account/.nccl.conf): from_account"])?;
    alone("WEFTLINE_NCCL_CONF=off")?.succeeded()?.said(0, &[""]).map(drop)
}

fn comm_id(lab: &Lab<'_>) -> Result<()> {
    let steps = format!("NCCL_COMM_ID={ROOT} own own own own split shared NCCL_COMM_ID=[fd77::1]:29401 own");
    lab.run(&[2, 2], &steps)?;
    lab.run(&[1, 1], &format!("NCCL_COMM_ID=node1:1 WEFTLINE_ROOT={ROOT} own"))?;
    lab.attempt(&[1], |_| "NCCL_COMM_ID=node0 own".into())?[0]
        .refused()?
        .said(1, &["error", "NCCL_COMM_ID", "host:port"])?;

    let (ids, other_ids) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let start = |rank, size, ids, steps: &str| {
        lab.cluster.on(rank, lab.rank(rank, size, ids, &format!("NCCL_COMM_ID={ROOT} {steps}"))).start()
    };
    let first = start(0, 2, &ids, "own")?;
    start(1, 2, &ids, "WEFTLINE_TOKEN=another own")?
        .finish()?
        .refused()?
        .said(1, &["error", "WEFTLINE_TOKEN"])?;
    start(1, 2, &ids, "own")?.finish()?.succeeded()?;
    first.finish()?.succeeded()?;

    // Rank 1 has been handed the id of another communicator, whose ranks would meet at the same address.
    start(0, 1, &other_ids, "shared")?.finish()?.succeeded()?;
    for rank in [start(0, 2, &ids, "shared")?, start(1, 2, &other_ids, "shared")?] {
        rank.finish()?.refused()?.said(1, &["error", "rank 1 has the id of another communicator"])?;
    }
    Ok(())
}

fn one_bad_host(lab: &Lab<'_>) -> Result<()> {
    for (bad, step) in [
        ("NCCL_ALGO=Rnig", "shared"),
        ("NCCL_ALGO=Rnig", "split"),
        ("NCCL_SOCKET_IFNAME=absent", "shared"),
        ("WEFTLINE_DISABLE=absent", "shared"),
        ("WEFTLINE_BACKEND=absent", "shared"),
    ] {
        let name = bad.split('=').next().unwrap_or_default();
        // The first communicator has the ranks arrive at the second together.
        let steps = |rank| format!("shared {} {step}", ["", bad][rank]);
        for ending in lab.attempt(&[1, 1], steps)? {
            ending.refused()?.said(1, &["error", "rank 1", name])?;
        }
    }
    Ok(())
}

fn family(lab: &Lab<'_>) -> Result<()> {
    super::tools::program("nft", "nftables")?;
    // Every TCP packet from the other host is counted by its family.
    let counters =
        "nft 'flush ruleset; add table inet t; add chain inet t i { type filter hook input priority 0; }
        add rule inet t i iif eth0 meta nfproto ipv4 meta l4proto tcp counter comment ipv4
        add rule inet t i iif eth0 meta nfproto ipv6 meta l4proto tcp counter comment ipv6'";
    for (settings, unused) in [
        ("NCCL_SOCKET_FAMILY=AF_INET6 shared split", "ipv4"),
        ("NCCL_SOCKET_FAMILY=AF_INET6 NCCL_SOCKET_IFNAME=eth shared split", "ipv4"),
        ("NCCL_SOCKET_FAMILY=AF_INET6 WEFTLINE_FAMILY=ipv4 shared split", "ipv6"),
    ] {
        lab.on_both(counters)?;
        lab.run(&[1, 1], settings)?;
        for host in 0..2 {
            let rules = lab.cluster.on(host, Job::new("nft").arguments("list ruleset")).run()?.stdout;
            let idle = Vec::from_iter(rules.lines().filter(|rule| rule.contains("packets 0 ")));
            ensure!(
                matches!(idle[..], [rule] if rule.contains(unused)),
                "with {settings}, host {host} has {rules}"
            );
        }
    }
    lab.run(&[1, 1], "NCCL_SOCKET_FAMILY=AF_INET6 NCCL_COMM_ID=10.77.0.1:29400 own split")?;

    lab.on_both("ip -6 address flush eth0 scope global")?;
    lab.run(&[1, 1], "NCCL_SOCKET_FAMILY=AF_INET6 shared")?
        .said(1, &["ignoring NCCL_SOCKET_FAMILY", "no usable IPv6"])?;
    lab.attempt(&[1], |_| "WEFTLINE_FAMILY=ipv6 own".into())?[0]
        .refused()?
        .said(1, &["error", "no IPv6 address"])
        .map(drop)
}

fn algorithms(lab: &Lab<'_>) -> Result<()> {
    // Each has the algorithm of the sum, and whether the ranks use the network.
    let cases = [
        ("shared", "one_shot", false),
        ("NCCL_ALGO=Tree split", "tree", false),
        ("NCCL_ALGO=Ring split", "ring", false),
        ("NCCL_ALGO=^NVLS shared", "one_shot", false),
        ("NCCL_ALGO=Ring,Tree NCCL_CUMEM_ENABLE=0 NCCL_IB_HCA=mlx5 shared", "one_shot", false),
        ("NCCL_ALGO=PAT NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0 NCCL_P2P_DISABLE=1 shared", "one_shot", false),
        ("NCCL_ALGO=NVLS NCCL_IB_DISABLE=1 shared", "one_shot", false),
        ("NCCL_ALGO=tree;allreduce:ring shared", "ring", false),
        ("WEFTLINE_EXCLUDE=none shared", "one_shot", false),
        ("WEFTLINE_EXCLUDE= WEFTLINE_ALGO=two_shot NCCL_SHM_DISABLE=1 shared", "two_shot", true),
    ];
    let ending = lab.run(&[3], &format!("NCCL_DEBUG=TRACE {}", cases.map(|(steps, ..)| steps).join(" ")))?;
    let connections = Vec::from_iter(ending.stderr.lines().filter(|line| line.contains(": connected ")));
    for (index, (steps, algorithm, uses_network)) in cases.into_iter().enumerate() {
        ending.said(1, &["TRACE", &format!("all_reduce(count {},", index + 1), &format!(" {algorithm})")])?;
        let has_network = connections.get(index).map(|line| line.contains("network="));
        ending.expect(has_network == Some(uses_network), &format!("the right links after {steps}"))?;
    }
    ending.said(0, &["ignor"])?;

    // What one rank rules out is ruled out for all.
    let endings =
        lab.attempt(&[2], |rank| ["NCCL_DEBUG=TRACE shared", "NCCL_ALGO=Ring shared"][rank].into())?;
    endings[0].succeeded()?.said(1, &["TRACE", "all_reduce(count 1,", " ring)"])?;
    lab.attempt(&[1], |_| "NCCL_ALGO=Rnig own".into())?[0]
        .refused()?
        .said(1, &["error", "NCCL_ALGO", "\"Rnig\""])
        .map(drop)
}

fn gpus(lab: &Lab<'_>) -> Result<()> {
    // Each has the algorithm of the sum, and why there is no multicast if there is none.
    let cases = [
        ("NCCL_CUMEM_ENABLE=0 NCCL_MNNVL_ENABLE=0", "nvls", None),
        ("NCCL_ALGO=^NVLS", "two_shot", None),
        ("NCCL_ALGO=NVLS NCCL_NVLS_ENABLE=0", "two_shot", Some("it is turned off")),
        ("NCCL_ALGO= NCCL_NVLS_ENABLE=1 NCCL_P2P_DISABLE=1", "", Some("it needs virtual memory")),
        ("NCCL_CUMEM_ENABLE=1", "", Some("host_memory")),
    ];
    let steps = String::from_iter(cases.map(|(settings, ..)| format!("{settings} gpus ")));
    let job =
        lab.rank(0, 1, &tempfile::tempdir()?, &format!("WEFTLINE_BACKEND=cuda NCCL_DEBUG=TRACE {steps}"));
    let libraries = std::env::join_paths([lab.folder.join("lib"), stand_in::build_cuda()?])?;
    let ending = lab
        .cluster
        .on(0, job.env("LD_LIBRARY_PATH", libraries).env("STAND_IN_MACHINE", "h100_nvswitch"))
        .run()?;
    // Rank 0's sum is the last that it logs of each communicator.
    let mut logs = ending.succeeded()?.stderr.split_inclusive(") rank=0 ");
    for (settings, algorithm, obstacle) in cases {
        let log = logs.next().unwrap_or_default();
        let said = log.lines().find_map(|line| Some(line.split_once("no multicast: ")?.1));
        let is_explained =
            obstacle.map_or(said.is_none(), |obstacle| said.is_some_and(|said| said.contains(obstacle)));
        ending.expect(
            is_explained && log.ends_with(&format!("{algorithm}) rank=0 ")),
            &format!("another choice with {settings}"),
        )?;
    }
    Ok(())
}

fn fabric(lab: &Lab<'_>) -> Result<()> {
    // Each has the number of link domains on two hosts with two GPUs each.
    let cases = [("", 1), ("NCCL_MNNVL_ENABLE=0", 2), ("NCCL_MNNVL_ENABLE=1 NCCL_CUMEM_ENABLE=0", 2)];
    let steps = String::from_iter(cases.map(|(settings, _)| format!("{settings} join ")));
    let ids = tempfile::tempdir()?;
    let libraries = std::env::join_paths([lab.folder.join("lib"), stand_in::build_cuda()?])?;
    let endings = lab.cluster.try_ranks(&[4], |rank, _, size| {
        let job = lab.rank(rank, size, &ids, &format!("WEFTLINE_BACKEND=cuda NCCL_DEBUG=INFO {steps}"));
        let disguise = Job::new("unshare").arguments("--mount sh -ec").argument(DISGUISE).argument("sh");
        (disguise.running(job).env("LD_LIBRARY_PATH", &libraries).env("STAND_IN_MACHINE", "gb200"))
            .env("STAND_IN_HOST", (rank / 2).to_string())
            .env("CUDA_VISIBLE_DEVICES", (rank % 2).to_string())
    })?;
    endings.iter().try_for_each(|ending| ending.succeeded().map(drop))?;
    let mut connections = endings[0].stderr.lines().filter(|line| line.contains(": connected "));
    for (settings, domains) in cases {
        let is_right = connections.next().is_some_and(|line| line.contains(&format!("domains={domains}")));
        endings[0].expect(is_right, &format!("{domains} domains with {settings:?}"))?;
    }
    endings[0].said(0, &["no multicast"]).map(drop)
}

fn infiniband(lab: &Lab<'_>) -> Result<()> {
    lab.on_both(FALSE_NIC)?;
    let tried = ["moving on to the tcp network provider"];
    lab.run(&[1, 1], "NCCL_IB_DISABLE=1 shared")?.said(0, &[""])?;
    lab.run(&[1, 1], "NCCL_IB_HCA=^mlx5 shared shared")?
        .said(0, &tried)?
        .said(1, &["NCCL_IB_HCA matches none of mlx5_0:1"])?;
    let steps =
        "NCCL_IB_HCA==mlx5_0:1 shared NCCL_IB_DISABLE=1 WEFTLINE_NICS=mlx5 shared WEFTLINE_NICS=mlx4 shared";
    lab.run(&[1, 1], steps)?.said(2, &tried).map(drop)
}
