//! Jobs that start with no settings on the networks that people really have, and in containers.

use anyhow::{Result, ensure};

use super::Runner;
use super::hosts::Cluster;
use super::job::{Ending, Job};
use super::rails::sent;
use super::tools;

/// What is done to three hosts before ranks meet there by an id. `$N` is the host's number from 1, and `eth1` is a second
/// network that joins them all. `lead_nowhere NAME ADDRESS` adds an interface that has no other end.
const SET_UPS: [(&str, &str); 9] = [
    (
        "a_vpn_that_has_taken_the_routes",
        "lead_nowhere tun0 10.8.0.$N/24; ip route add 0.0.0.0/1 via 10.8.0.99; ip route add 128.0.0.0/1 via 10.8.0.99",
    ),
    (
        "a_default_route_that_reaches_no_peer",
        "lead_nowhere wan0 10.9.$N.2/24; ip route add default via 10.9.$N.1",
    ),
    (
        "a_container_bridge_with_one_address_on_every_host",
        "lead_nowhere bridge0 172.17.0.1/16; ip route add default via 172.17.0.99",
    ),
    (
        "dead_interfaces",
        "for i in 1 2 3 4 5 6 7 8 9 10 11 12; do lead_nowhere a$i 10.$i.$N.1/24; ip link set a$i-end down; done; ip link del eth0",
    ),
    (
        "routable_addresses_on_lo_alone",
        "ip link del eth1; ip address flush eth0; ip address add 10.5.0.$N/32 dev lo; ip route add 10.5.0.0/24 dev eth0 src 10.5.0.$N",
    ),
    ("ipv6_alone", "ip -4 address flush eth0; ip -4 address flush eth1"),
    ("one_host_without_ipv4", "[ $N != 2 ] || { ip -4 address flush eth0; ip -4 address flush eth1; }"),
    (
        "link_local_addresses_alone",
        "ip link del eth1; ip address flush eth0; ip address add 169.254.7.$N/16 dev eth0",
    ),
    // Hosts 1 and 2 reach host 0 over one network, and each other only over the other.
    (
        "no_one_network_that_joins_all",
        "case $N in 1) ip link del eth1;; *) ip route add blackhole 10.77.0.$((5 - N)); ip route add blackhole fd77::$((5 - N));; esac",
    ),
];

const PRELUDE: &str = "lead_nowhere() { ip link add $1 up type veth peer name $1-end; ip link set $1-end up; ip address add $2 dev $1; }";

/// Drops all connections from other hosts but those to the root's port, and to `$OPEN`.
const FIREWALL: &str = "nft \"add table inet f; add chain inet f i { type filter hook input priority 0; policy drop; }
    add rule inet f i iif lo accept; add rule inet f i ct state established accept; add rule inet f i meta l4proto ipv6-icmp accept
    add rule inet f i tcp dport { 29400, $OPEN } accept\"";

/// `automatic` is the provider that a job across hosts gets when it names none.
pub(super) fn scenarios(runner: &mut Runner<'_>, automatic: &str) {
    for (name, script) in SET_UPS {
        runner.scenario(&format!("networks::{name}"), |runner| {
            let cluster = Cluster::new(3)?;
            cluster.add_network(1)?;
            (0..3)
                .try_for_each(|host| cluster.shell(host, &format!("{PRELUDE}; N={}; {script}", host + 1)))?;
            meet_by_id(runner, &cluster, &[1, 2, 1], |job| job)?
                .iter()
                .try_for_each(|ending| ending.succeeded().map(drop))
        });
    }

    // Each has the root address of rank 0, and that of the other ranks.
    for (name, first, others) in [
        ("a_wildcard_on_rank_0", "0.0.0.0", "node0"),
        ("localhost_on_rank_0", "localhost", "node0"),
        ("a_name_that_rank_0_cannot_resolve", "master-0.invalid", "10.77.0.1"),
        ("a_root_on_a_host_without_rank_0", "node1", "node1"),
        ("a_root_address_on_a_host_without_rank_0", "10.77.0.2", "10.77.0.2"),
    ] {
        runner.scenario(&format!("networks::{name}"), |runner| {
            let root = |rank| format!("{}:29400", if rank == 0 { first } else { others });
            let endings = Cluster::new(2)?
                .run_ranks(&[1, 2], |rank| runner.bench("").env("WEFTLINE_ROOT", root(rank)))?;
            endings[0].measured(3, Some(automatic))
        });
    }

    let on_eth1 = |runner: &Runner<'_>, options: &str| {
        let bench = format!("bench all_reduce --backend host --net tcp --json -b 16M -e 16M -w 0 {options}");
        runner.program("weftline", &bench).env("WEFTLINE_IFACE", "eth1")
    };
    runner.scenario(
        "networks::a_named_interface_carries_the_traffic_although_another_has_its_subnet",
        |runner| {
            let cluster = two_interfaces_in_one_subnet(
                "cd /proc/sys/net/ipv4/conf; echo 1 > all/arp_ignore; echo 2 > eth0/arp_announce",
            )?;
            cluster.run_ranks(&[1, 1], |_| on_eth1(runner, "-n 1"))?[0]
                .said(0, &["arp_ignore"])?
                .measured(2, Some("tcp"))?;
            for host in 0..2 {
                let (other, named) = (sent(&cluster, host, "eth0")?, sent(&cluster, host, "eth1")?);
                ensure!(
                    named > 16 << 20 && other < 1 << 20,
                    "host {host} sent {other} B on eth0 and {named} B on eth1"
                );
            }
            Ok(())
        },
    );

    runner.scenario("networks::a_job_survives_an_address_that_moves_between_two_interfaces", |runner| {
        // By default either interface may claim the address at any time. Here the peer's table is made to alternate.
        let cluster = two_interfaces_in_one_subnet(
            "while :; do for nic in 1 0; do for own in eth0 eth1; do \
             ip neighbour replace 10.77.0.1$PEER lladdr 02:00:00:00:0$PEER:0$nic dev $own; \
             done; sleep 0.2; done; done > /dev/null 2>&1 &",
        )?;
        let endings = cluster.run_ranks(&[1, 1], |_| on_eth1(runner, "-n 5 --pause 200"))?;
        endings[0].said(1, &["eth0", "eth1", "arp_ignore=1"])?.measured(2, Some("tcp"))
    });

    runner.scenario("networks::a_firewall_is_named_and_a_range_of_ports_passes_it", |runner| {
        tools::program("nft", "nftables")?;
        let walled = |open: &str| {
            let cluster = Cluster::new(2)?;
            (0..2)
                .try_for_each(|host| cluster.shell(host, &format!("OPEN={open}; {FIREWALL}")))
                .map(|()| cluster)
        };
        let in_range = |job: Job| job.env("WEFTLINE_PORTS", "40000-40009");
        meet_by_id(runner, &walled("40000-40009")?, &[2, 2], in_range)?
            .iter()
            .try_for_each(|ending| ending.succeeded().map(drop))?;
        // With one port open the ranks meet, and then find no way for their data.
        let bench = in_range(
            runner
                .bench("--net tcp")
                .env("WEFTLINE_TIMEOUT", "8")
                .env("WEFTLINE_ROOT", "node0:29400")
                .env("WEFTLINE_SIZE", "2"),
        );
        for (open, address) in [("1", ":40000: no answer"), ("40000", ":40001: no answer")] {
            for ending in walled(open)?
                .try_ranks(&[1, 1], |rank, _, _| bench.clone().env("WEFTLINE_RANK", rank.to_string()))?
            {
                ending.refused()?.said(1, &["error", "10.77.0.", address, "WEFTLINE_PORTS"])?;
            }
        }
        Ok(())
    });

    runner.scenario("networks::the_containers_of_a_pod_share_memory_and_shrink", |runner| {
        let contained =
            |job: Job| Job::new("unshare").arguments("--pid --uts --ipc --fork --mount-proc").running(job);
        let cluster = Cluster::new(1)?;
        let endings = cluster.run_ranks(&[3], |_| contained(runner.bench("")))?;
        endings[0].said(0, &[""])?.measured(3, None)?;
        meet_by_id(runner, &cluster, &[3], contained)?
            .iter()
            .try_for_each(|ending| ending.succeeded().map(drop))
    });
}

/// Runs ranks that meet by an id, talk in all pairs, shrink and split.
fn meet_by_id(
    runner: &Runner<'_>,
    cluster: &Cluster,
    layout: &[usize],
    prepare: impl Fn(Job) -> Job,
) -> Result<Vec<Ending>> {
    let folder = tempfile::tempdir()?;
    let job = runner
        .program("service", "by-id")
        .argument(folder.path().join("id"))
        .env("WEFTLINE_NET", "tcp")
        .env("WEFTLINE_TIMEOUT", "60");
    cluster.try_ranks(layout, |rank, _, size| {
        prepare(job.clone().env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_SIZE", size.to_string()))
    })
}

/// Two hosts whose `eth0` and `eth1` are on one switch and in one subnet. Each runs `script`, with `PEER` as the other.
fn two_interfaces_in_one_subnet(script: &str) -> Result<Cluster> {
    let cluster = Cluster::new(2)?;
    cluster.add_network(1)?;
    cluster.shell(2, "ip link set eth1-of0 master switch0; ip link set eth1-of1 master switch0")?;
    for host in 0..2 {
        let cards = format!("for nic in 0 1; do ip link set eth$nic address 02:00:00:00:0{host}:0$nic; done");
        let address = format!("ip address flush eth1; ip address add 10.77.0.1{host}/24 dev eth1");
        cluster.shell(host, &format!("{cards}; {address}; PEER={}; {script}", 1 - host))?;
    }
    Ok(cluster)
}
