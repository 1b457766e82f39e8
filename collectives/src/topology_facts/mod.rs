//! What a topology means for speed, worked out once. No fact depends on which rank asks.

mod host_memory;
mod model;
mod rings;
pub mod tuning;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use weftline_hal_core::links::LinkKind;
use weftline_hal_core::topology::{Domain, Topology};
use weftline_hal_core::{LocalRank, Rank};

pub(crate) use self::host_memory::limits_on;
use self::model::LinkFigures;
pub use self::model::Model;
use self::rings::Rings;

/// Bytes per microsecond at 1 GB/s.
pub(crate) const GBS: f64 = 1000.0;

/// A topology and its bottlenecks.
pub(crate) struct TopologyFacts {
    pub topology: Arc<Topology>,
    pub model: Model,
    /// The number of ranks.
    pub size: u32,
    /// The number of domains.
    pub domains: u32,
    /// The size of the largest domain.
    pub largest: u32,
    /// The size of the smallest domain.
    pub smallest: u32,
    /// Whether all pairs have direct links of one kind and, between accelerators, of one speed.
    pub uniform: bool,
    /// Whether the ranks of each domain have one memory and one cache: they are CPUs, or share a device.
    pub shares_memory: bool,
    /// Whether all ranks are CPUs of one host.
    pub is_one_host: bool,
    /// The worst figures among the links inside domains.
    pub figures: LinkFigures,
    /// The most lanes that can run at once.
    pub lanes: u32,
    /// Whether a domain of several ranks has multicast.
    pub multicast: bool,
    /// Whether any domain's multicast is emulated by CPUs, which makes it slower than plain stores.
    pub emulated_multicast: bool,
    /// For each rank, the lowest rank that uses the same NIC.
    nics: Vec<usize>,
    pair_gbs: f64,
    mesh_gbs: f64,
    nic_gbs: f64,
    shared_nic_gbs: f64,
    rings: OnceLock<Rings>,
}

impl TopologyFacts {
    pub fn new(topology: Arc<Topology>, model: Model, lanes: u32) -> Self {
        let sizes = || topology.domains().iter().map(|domain| domain.ranks().len() as u32);
        let with_multicast =
            || topology.domains().iter().filter(|domain| domain.has_multicast() && domain.ranks().len() > 1);
        let mut facts = Self {
            size: topology.size() as u32,
            domains: topology.domains().len() as u32,
            largest: sizes().max().unwrap_or(1),
            smallest: sizes().min().unwrap_or(1),
            uniform: false,
            shares_memory: false,
            is_one_host: false,
            figures: *model.link(LinkKind::SharedMemory),
            lanes,
            multicast: with_multicast().next().is_some(),
            emulated_multicast: with_multicast()
                .any(|domain| domain.link(LocalRank(0), LocalRank(1)).kind == LinkKind::SharedMemory),
            nics: Vec::new(),
            pair_gbs: f64::INFINITY,
            mesh_gbs: f64::INFINITY,
            nic_gbs: f64::INFINITY,
            shared_nic_gbs: f64::INFINITY,
            rings: OnceLock::new(),
            topology,
            model,
        };
        facts.measure_links();
        facts.measure_nics();
        facts
    }

    /// The microseconds per byte of a part, when each rank spreads `parts` evenly over its domain.
    pub fn mesh(&self, parts: u32) -> f64 {
        f64::from(parts) / (self.mesh_gbs * GBS)
    }

    /// The microseconds per byte of a part, when a rank sends `parts` to one peer of its domain.
    pub fn pair(&self, parts: u32) -> f64 {
        f64::from(parts) / (self.pair_gbs * GBS)
    }

    /// The microseconds per byte of a part, when one rank sends `parts` over the network.
    pub fn nic(&self, parts: u32) -> f64 {
        f64::from(parts) / (self.nic_gbs * GBS)
    }

    /// The microseconds per byte of a part, when every rank sends `parts` over the network, and some share a NIC.
    pub fn shared_nic(&self, parts: u32) -> f64 {
        f64::from(parts) / (self.shared_nic_gbs * GBS)
    }

    pub fn rings(&self) -> &Rings {
        self.rings.get_or_init(|| Rings::new(self))
    }

    /// The bandwidth from one local rank to another, with nothing else running.
    fn link_gbs(&self, domain: &Domain, from: LocalRank, to: LocalRank) -> f64 {
        let link = domain.link(from, to);
        let whole = self.model.link(link.kind).bandwidth_gbs * f64::from(link.width);
        let node = |local_rank: LocalRank| self.topology.site(domain.ranks()[local_rank.index()]).numa_node;
        match link.kind {
            LinkKind::SameDevice => whole / domain.ranks().len() as f64,
            LinkKind::Pcie | LinkKind::HostMemory | LinkKind::SharedMemory => {
                whole * self.numa_share(node(from), node(to))
            }
            _ => whole,
        }
    }

    /// The bandwidth from `rank` to the network, with nothing else running.
    fn rank_nic_gbs(&self, rank: Rank) -> f64 {
        let site = self.topology.site(rank);
        let whole = self.model.network.bandwidth_gbs * f64::from(site.nic_count);
        whole * self.numa_share(site.numa_node, site.nic_numa_node)
    }

    /// A number below the number of ranks, equal for ranks that share a NIC.
    fn nic_of(&self, rank: Rank) -> usize {
        self.nics[rank.index()]
    }

    fn numa_share(&self, a: Option<u32>, b: Option<u32>) -> f64 {
        if a.zip(b).is_some_and(|(a, b)| a != b) { self.model.cross_numa } else { 1.0 }
    }

    fn measure_links(&mut self) {
        let topology = Arc::clone(&self.topology);
        let (mut kinds, mut fastest_gbs) = (Vec::new(), 0.0_f64);
        for domain in topology.domains() {
            let local_ranks = || (0..domain.ranks().len() as u16).map(LocalRank);
            for from in local_ranks() {
                // The time to send a byte to each peer: one after another through a port, and at once over links of
                // their own.
                let (mut port, mut dedicated) = (0.0, 0.0_f64);
                for to in local_ranks().filter(|&to| to != from) {
                    let (kind, gbs) = (domain.link(from, to).kind, self.link_gbs(domain, from, to));
                    if !kinds.contains(&kind) {
                        kinds.push(kind);
                    }
                    self.pair_gbs = self.pair_gbs.min(gbs);
                    fastest_gbs = fastest_gbs.max(gbs);
                    if kind.shares_port() {
                        port += 1.0 / gbs;
                    } else {
                        dedicated = dedicated.max(1.0 / gbs);
                    }
                }
                if local_ranks().len() > 1 {
                    self.mesh_gbs = self.mesh_gbs.min((local_ranks().len() - 1) as f64 / dedicated.max(port));
                }
            }
        }
        self.shares_memory = matches!(kinds[..], [LinkKind::SharedMemory | LinkKind::SameDevice]);
        self.uniform = self.domains == 1
            && matches!(kinds[..], [kind] if !kind.is_relayed())
            && (self.shares_memory || fastest_gbs == self.pair_gbs);
        self.is_one_host = self.domains == 1 && kinds == [LinkKind::SharedMemory];
        let worst = kinds.iter().map(|&kind| *self.model.link(kind)).reduce(|a, b| LinkFigures {
            latency_us: a.latency_us.max(b.latency_us),
            fence_us: a.fence_us.max(b.fence_us),
            bandwidth_gbs: a.bandwidth_gbs.min(b.bandwidth_gbs),
            worker_gbs: a.worker_gbs.min(b.worker_gbs),
        });
        self.figures = worst.unwrap_or(self.figures);
    }

    fn measure_nics(&mut self) {
        let mut first_users = BTreeMap::new();
        let mut busy = vec![0.0; self.topology.size()];
        for rank in self.topology.ranks() {
            let (site, gbs) = (self.topology.site(rank), self.rank_nic_gbs(rank));
            let nic = *first_users.entry((site.host, site.nic)).or_insert(rank.index());
            self.nics.push(nic);
            self.nic_gbs = self.nic_gbs.min(gbs);
            busy[nic] += 1.0 / gbs;
        }
        self.shared_nic_gbs = 1.0 / busy.into_iter().fold(0.0, f64::max);
    }
}
