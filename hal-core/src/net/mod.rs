//! Network providers: reliable, tagged messages between ranks that share no memory.

mod selection;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::time::Duration;

pub use self::selection::{AddressFamily, NicFilter};
use crate::exec::Keep;
use crate::plan::Direction;
use crate::{Absent, Address, Bytes, Capability, Error, Rank, Result};

/// A way to reach other hosts. Constructing a provider loads nothing.
pub trait Provider: Send + Sync {
    /// The name that selects the provider, in lower case.
    fn name(&self) -> &str;

    /// The transports that are worth trying on this host, best first. Ranks agree on a transport by its name. The
    /// method is called only when a job needs a network, and may load a library.
    fn offers(&self) -> Result<Vec<String>> {
        Ok(vec![self.name().into()])
    }

    /// Whether an offer's endpoints can take [memory](EndpointOptions::device_memory) of this backend.
    fn device_memory(&self, offer: &str, backend: &str) -> Capability {
        Err(Absent::because(format!("{offer} cannot reach the memory of {backend} devices")))
    }

    /// The NICs that are nearest to this rank's device, in the same order for all ranks of a host that have the same
    /// ones. The ranks share them out, and each opens an endpoint for every [NIC](EndpointOptions::nic) that it gets.
    /// If the list is empty, a rank opens one endpoint, and a host's ranks are taken to share one NIC.
    fn nics(&self, _options: &EndpointOptions) -> Result<Vec<Nic>> {
        Ok(Vec::new())
    }

    /// Opens this rank's endpoint. All ranks open theirs at the same time, and any rank may fail.
    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>>;
}

/// A network card, or an interface of the kernel's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Nic {
    /// A name that no other NIC of the host has.
    pub name: String,
    /// The NUMA node nearest to the NIC, if known.
    pub numa_node: Option<u32>,
    /// The address of an interface, which becomes its endpoint's [local address](EndpointOptions::local_address).
    pub address: Option<IpAddr>,
}

impl Nic {
    /// A card with this name.
    pub fn new(name: impl Into<String>, numa_node: Option<u32>) -> Self {
        Self { name: name.into(), numa_node, address: None }
    }

    /// An interface with this name and address.
    pub fn interface(name: impl Into<String>, address: IpAddr) -> Self {
        Self { address: Some(address), ..Self::new(name, None) }
    }
}

/// What an endpoint needs to know about its job.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct EndpointOptions {
    /// This rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
    /// A key that only the ranks of this communicator know.
    pub secret: [u8; 32],
    /// The local address that routes to the other ranks.
    pub local_address: IpAddr,
    /// Whether other ranks may need another of this host's addresses. A provider that can try several then listens
    /// on all, and offers the local address first.
    #[serde(default)]
    pub offers_all_addresses: bool,
    /// The TCP ports that the user allows to listen on. By default any will do.
    #[serde(default)]
    pub ports: Option<RangeInclusive<u16>>,
    /// The interfaces that the user has named. They are the [NICs](Provider::nics) of a provider that runs on sockets.
    #[serde(default)]
    pub interfaces: Vec<Nic>,
    /// The only family of addresses that the user allows. The local address and the interfaces' are of that family.
    #[serde(default)]
    pub family: Option<AddressFamily>,
    /// The cards that the user allows, among the [NICs](Provider::nics) of a provider that does not run on sockets.
    #[serde(default)]
    pub nic_filter: NicFilter,
    /// The name of the one of the provider's [NICs](Provider::nics) to open. By default the provider chooses.
    pub nic: Option<String>,
    /// The one of the provider's [offers](Provider::offers) to open. By default it is the first.
    pub offer: Option<String>,
    /// The PCI address of this rank's device, near which the NIC should be.
    pub pci_address: Option<String>,
    /// This rank's number among those on its host, by which they share out equally near NICs.
    pub local_rank: usize,
    /// The longest that opening the endpoint, or setting its peers, may wait for other ranks.
    pub timeout: Duration,
    /// The longest outage of the network that the job is meant to outlive.
    pub outage: Duration,
    /// Memory that will be [registered](Endpoint::register), and that the host cannot dereference. The field is set
    /// on all ranks or none, and only if [`Provider::device_memory`] allows it. A message from such memory is
    /// received into such memory, and has at least [`DeviceMemory::LEAST_MESSAGE`]. The endpoint is opened, used
    /// and dropped [within](crate::memory::Rdma::within) the device.
    pub device_memory: Option<DeviceMemory>,
}

/// A range of an accelerator's memory.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The name of the device's backend.
    pub backend: String,
    /// The device's [number](crate::memory::Rdma::ordinal).
    pub ordinal: usize,
    /// The first address.
    pub address: Address,
    /// The length.
    pub size: Bytes,
}

impl DeviceMemory {
    /// A NIC or its library may bring a shorter message into host memory, for the CPU to copy into place.
    pub const LEAST_MESSAGE: Bytes = Bytes::kib(8);

    /// The range with these fields.
    pub fn new(backend: impl Into<String>, ordinal: usize, address: Address, size: Bytes) -> Self {
        Self { backend: backend.into(), ordinal, address, size }
    }

    /// Whether the byte at `data` lies in the range.
    pub fn holds(&self, data: NonNull<u8>) -> bool {
        (self.address..self.address + self.size).contains(&Address::of(data.as_ptr()))
    }
}

impl EndpointOptions {
    /// Options with everything that has no default.
    pub fn new(rank: Rank, size: usize, secret: [u8; 32], local_address: IpAddr) -> Self {
        let timeout = Duration::from_secs(600);
        Self {
            rank,
            size,
            secret,
            local_address,
            offers_all_addresses: false,
            ports: None,
            interfaces: Vec::new(),
            family: None,
            nic_filter: NicFilter::default(),
            nic: None,
            offer: None,
            pci_address: None,
            local_rank: 0,
            timeout,
            outage: Duration::from_secs(60),
            device_memory: None,
        }
    }
}

/// A message's memory, and the number by which its completion is reported.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Messages from one rank with equal tags arrive in the order sent. Below 2^15.
    pub tag: u32,
    /// The first byte, inside [registered](Endpoint::register) memory.
    pub data: NonNull<u8>,
    /// The message's length, or the most that a receive accepts. From 1 to [`Self::MAX_SIZE`].
    pub size: Bytes,
    /// Comes back in the [`Completion`].
    pub token: u64,
}

// SAFETY: a request only names memory; `Endpoint::send` and `Endpoint::receive` govern access to it.
unsafe impl Send for Request {}

impl Request {
    /// The longest message.
    pub const MAX_SIZE: Bytes = Bytes::mib(4);

    /// Checks the request, and that `peer` is one of the `peers` whose addresses an endpoint has.
    pub fn check(&self, peer: Option<Rank>, peers: usize) -> Result<()> {
        const TAGS: u32 = 1 << 15;
        Err(Error::invalid(match peer {
            _ if peers == 0 => "the peers' addresses are not set".into(),
            Some(peer) if peer.index() >= peers => format!("{peer} is out of range for {peers} ranks"),
            _ if self.tag >= TAGS => format!("tag {} is not below {TAGS}", self.tag),
            _ if !(Bytes(1)..=Self::MAX_SIZE).contains(&self.size) => {
                format!("a message has 1 B to {}, not {}", Self::MAX_SIZE, self.size)
            }
            _ => return Ok(()),
        }))
    }
}

/// Memory that is not registered, and in which a message goes on after its [`Request`]'s own.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    /// The first byte, in host memory.
    pub data: NonNull<u8>,
    /// The length. Together with the request's it is at most [`Request::MAX_SIZE`].
    pub size: Bytes,
}

/// A finished send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The request's token.
    pub token: u64,
    /// The other rank.
    pub peer: Rank,
    /// The message's length as sent. If that is more than a receive accepted, the rest was dropped. A receive
    /// into device memory may get nothing of a message that has another length.
    pub size: Bytes,
}

/// One rank's connection to the network. Once its peers are set, only [`Self::wait`] blocks.
///
/// Dropping an endpoint cancels its requests; afterwards it touches none of their memory. If it cannot
/// cancel one, it leaks the memory's [owner](Self::register). Messages whose sends had completed are
/// still delivered.
pub trait Endpoint: Send {
    /// What peers need to reach this endpoint.
    fn address(&self) -> Vec<u8>;

    /// Takes every rank's [address](Self::address), in rank order.
    fn set_peers(&mut self, addresses: &[Vec<u8>]) -> Result<()>;

    /// Announces memory that requests will name.
    ///
    /// # Safety
    /// The memory must outlive the endpoint, and stay allocated for as long as `owner` lives.
    unsafe fn register(&mut self, data: NonNull<u8>, size: Bytes, owner: Keep) -> Result<()>;

    /// Announces more memory of the endpoint's [device](EndpointOptions::device_memory), from which sends may come. It
    /// overlaps no other. If this fails, the endpoint works as before.
    ///
    /// # Safety
    /// The memory must stay allocated while a send from it is pending and the endpoint still gets calls.
    unsafe fn add_source(&mut self, address: Address, size: Bytes) -> Result<()> {
        let _ = (address, size);
        Err(Error::unsupported("the network provider sends only from the staging"))
    }

    /// Forgets the [source](Self::add_source) at `address`, from which no send is pending. Its memory may be gone.
    fn remove_source(&mut self, _address: Address) {}

    /// Starts a send. The send may or may not complete before the peer has started the receive, and messages that
    /// wait for their receives hold up no other tag.
    ///
    /// # Safety
    /// The memory must stay unchanged until the request completes or the endpoint is dropped.
    unsafe fn send(&mut self, to: Rank, request: Request) -> Result<()>;

    /// Starts a receive from one rank, or from any. A tag is used in only one of those two ways.
    ///
    /// # Safety
    /// Nothing else may touch the memory until the request completes or the endpoint is dropped.
    unsafe fn receive(&mut self, from: Option<Rank>, request: Request) -> Result<()>;

    /// Whether the endpoint has [`Self::lend`]. That promises that it touches a loan only during its own methods, and
    /// not as it is dropped. A caller that has failed can then take its memory back at once, by making no more calls.
    fn takes_loans(&self) -> bool {
        false
    }

    /// Starts a send or a receive of the request's bytes followed by the loan's. The peer sees an ordinary message.
    ///
    /// # Safety
    /// As for [`Self::send`] or [`Self::receive`], except that the loan need last only until the last call of a method.
    unsafe fn lend(&mut self, direction: Direction, peer: Rank, request: Request, loan: Loan) -> Result<()> {
        let _ = (direction, peer, request, loan);
        Err(Error::unsupported("the network provider takes only registered memory"))
    }

    /// Makes progress and appends what has finished. An error is final, and names the peer if there
    /// is one. A peer that has closed is an error only for a request that needs it.
    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<()>;

    /// Sleeps until [`Self::poll`] may have something to do, or for `limit`. The call may return early.
    fn wait(&mut self, limit: Duration);
}
