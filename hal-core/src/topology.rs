//! Where ranks are, and what joins them.

use crate::exec::Limits;
use crate::links::{Link, LinkKind};
use crate::{Bytes, DataType, Error, LocalRank, Operator, Rank, Result};

/// Where one rank's device sits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// The host's number in the job.
    pub host: u32,
    /// The NUMA node nearest to the device, if known.
    pub numa_node: Option<u32>,
    /// The number, on its host, of the first NIC that the rank uses. Ranks with equal numbers share their NICs.
    pub nic: u32,
    /// How many NICs the rank stripes its traffic over. It is at least 1.
    pub nic_count: u32,
    /// The NUMA node nearest to those NICs, if known.
    pub nic_numa_node: Option<u32>,
}

impl Site {
    /// A site on `host`, using its first NIC.
    pub fn on_host(host: u32) -> Self {
        Self { host, numa_node: None, nic: 0, nic_count: 1, nic_numa_node: None }
    }
}

impl Default for Site {
    fn default() -> Self {
        Self::on_host(0)
    }
}

/// What a job's plans depend on besides its sites and links. A live job records what it has agreed on. Where a value
/// is missing, a plan assumes what is typical for the links.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conditions {
    /// The name of the network provider.
    pub provider: Option<String>,
    /// The most scratch per rank, if the user has set it.
    pub scratch: Option<Bytes>,
    /// The least that any rank's executor can do.
    pub limits: Option<Limits>,
    /// The oldest generation of NVLink among the devices: 3 on Ampere, 4 on Hopper and 5 on Blackwell.
    pub nvlink_generation: Option<u32>,
    /// What multicast loads can reduce.
    pub multicast_reductions: Option<Vec<(DataType, Operator)>>,
}

/// Ranks that can all load from and store to each other's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    ranks: Vec<Rank>,
    links: Vec<Link>,
    multicast: bool,
}

impl Domain {
    /// A domain of `ranks`, in any order, where `link` gives the path from one to another.
    pub fn new(mut ranks: Vec<Rank>, multicast: bool, mut link: impl FnMut(Rank, Rank) -> Link) -> Self {
        ranks.sort_unstable();
        let pairs = ranks.iter().flat_map(|&from| ranks.iter().map(move |&to| (from, to)));
        let links = pairs
            .map(|(from, to)| if from == to { LinkKind::SameDevice.into() } else { link(from, to) })
            .collect();
        Self { ranks, links, multicast }
    }

    /// The domain's ranks, in order.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// The path from one local rank to another.
    pub fn link(&self, from: LocalRank, to: LocalRank) -> Link {
        self.links[from.index() * self.ranks.len() + to.index()]
    }

    /// Whether the ranks' scratch is bound to one multicast object.
    pub fn has_multicast(&self) -> bool {
        self.multicast
    }
}

/// The agreed picture of a job. Every rank is in one domain; the network joins the domains.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    sites: Vec<Site>,
    domains: Vec<Domain>,
    /// Each rank's domain, by its index, and its local rank there.
    slots: Vec<(usize, LocalRank)>,
    conditions: Conditions,
}

impl Topology {
    /// The most ranks in one job.
    pub const MAX_RANKS: usize = 1 << 20;

    /// A topology with one site per rank. The domains are put in the order of their first ranks.
    pub fn new(sites: Vec<Site>, mut domains: Vec<Domain>) -> Result<Self> {
        if !(1..=Self::MAX_RANKS).contains(&sites.len()) {
            let message = format!("a topology has 1 to {} ranks, not {}", Self::MAX_RANKS, sites.len());
            return Err(Error::invalid(message));
        }
        if let Some(rank) = sites.iter().position(|site| site.nic_count == 0) {
            return Err(Error::invalid(format!("rank {rank} uses 0 NICs, and the least is 1")));
        }
        domains.sort_by_key(|domain| domain.ranks.first().copied());
        let mut slots = vec![None; sites.len()];
        for (index, domain) in domains.iter().enumerate() {
            let size = domain.ranks.len();
            if !(1..=LocalRank::LIMIT).contains(&size) {
                return Err(Error::invalid(format!(
                    "a link domain has 1 to {} ranks, not {size}",
                    LocalRank::LIMIT
                )));
            }
            if domain.links.iter().any(|link| link.kind == LinkKind::Network || link.width == 0) {
                let first = domain.ranks[0];
                return Err(Error::invalid(format!("the link domain of {first} has a pair with no link")));
            }
            for (local_rank, rank) in domain.ranks.iter().enumerate() {
                let slot = slots.get_mut(rank.index()).ok_or_else(|| {
                    Error::invalid(format!("a link domain names {rank}, but there are {} ranks", sites.len()))
                })?;
                if slot.replace((index, LocalRank(local_rank as u16))).is_some() {
                    return Err(Error::invalid(format!("{rank} is listed twice in the link domains")));
                }
            }
        }
        let slots = (slots.into_iter().enumerate())
            .map(|(rank, slot)| {
                slot.ok_or_else(|| Error::invalid(format!("rank {rank} is in no link domain")))
            })
            .collect::<Result<_>>()?;
        Ok(Self { sites, domains, slots, conditions: Conditions::default() })
    }

    /// The same sites and links under other conditions.
    #[must_use]
    pub fn under(self, conditions: Conditions) -> Self {
        Self { conditions, ..self }
    }

    /// What plans depend on besides the sites and links.
    pub fn conditions(&self) -> &Conditions {
        &self.conditions
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.sites.len()
    }

    /// All ranks, in order.
    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> + ExactSizeIterator + Clone + use<> {
        (0..self.sites.len() as u32).map(Rank)
    }

    /// Where `rank` is.
    pub fn site(&self, rank: Rank) -> &Site {
        &self.sites[rank.index()]
    }

    /// The link domains, in the order of their first ranks.
    pub fn domains(&self) -> &[Domain] {
        &self.domains
    }

    /// The index in [`Self::domains`] of the domain that holds `rank`.
    pub fn domain_index(&self, rank: Rank) -> usize {
        self.slots[rank.index()].0
    }

    /// The domain that holds `rank`.
    pub fn domain_of(&self, rank: Rank) -> &Domain {
        &self.domains[self.domain_index(rank)]
    }

    /// The position of `rank` in its domain.
    pub fn local_rank(&self, rank: Rank) -> LocalRank {
        self.slots[rank.index()].1
    }

    /// Whether two ranks are in one domain.
    pub fn are_linked(&self, a: Rank, b: Rank) -> bool {
        self.domain_index(a) == self.domain_index(b)
    }

    /// The path from one rank to another.
    pub fn link(&self, from: Rank, to: Rank) -> Link {
        if self.are_linked(from, to) {
            self.domain_of(from).link(self.local_rank(from), self.local_rank(to))
        } else {
            LinkKind::Network.into()
        }
    }
}
