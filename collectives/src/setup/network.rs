//! Chooses a network provider: all ranks open one on their NICs, try it, and fall back together if any rank fails.

use std::ptr::NonNull;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weftline_hal_core::memory::Staging;
use weftline_hal_core::net::{DeviceMemory, Endpoint, EndpointOptions, Nic, NicFilter, Provider};
use weftline_hal_core::{Bytes, Error, Rank, Result};
use weftline_hal_support::nics::MOST_RAILS;
use weftline_hal_support::numa;
use weftline_hal_support::sockets::interface_nics_of;

use super::mirror::Mirror;
use super::on_device::OnDevice;
use super::rails::Rails;
use super::reopenable::Reopenable;
use super::striped::{self, Rail, Striped};
use super::{Setup, network_trial};
use crate::config::{Config, Features};
use crate::geometry::Geometry;
use crate::memory::{Block, Placement, Releasable};
use crate::proxy::{Proxy, RegisteredEndpoint};

/// With shorter queues, few chunks would be long enough for a mirror.
const LEAST_MIRRORED_QUEUE: Bytes = Bytes::kib(256);

/// A transport that works on every rank.
pub(super) struct Opened {
    pub name: String,
    pub net: RegisteredEndpoint,
    pub rails: Rails,
    pub mirror: Option<Mirror>,
}

/// The memory that is registered with a rank's endpoints.
#[derive(Clone)]
pub(super) struct Registered {
    pub staging: Arc<dyn Staging>,
    pub mirror: Option<Arc<Block>>,
}

/// The kind of device memory for a mirror.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mirroring {
    /// Virtual memory, which a suspended communicator gives back.
    Virtual,
    /// The device's basic memory, which more NICs reach.
    Basic,
}

/// A transport that a rank would try, or a provider that can offer it none.
#[derive(Serialize, Deserialize)]
struct Offer {
    name: String,
    obstacle: Option<Error>,
}

/// Opens the first transport that works on every rank.
pub(super) fn open(
    setup: &Setup,
    config: &Config,
    disabled: Features,
    geometry: &Geometry,
) -> Result<Opened> {
    setting_up(setup, || choose(setup, config, disabled, geometry))
}

/// Runs `work` with the device current. A library may call the device's API as soon as it is asked what it offers.
pub(super) fn setting_up<T>(setup: &Setup, work: impl Fn() -> Result<T>) -> Result<T> {
    let Ok(rdma) = setup.device.memory().rdma() else { return work() };
    let mut result = None;
    rdma.setting_up(&mut || work().map(|value| result = Some(value)))?;
    result.ok_or_else(|| Error::invalid("the backend did not run the network's set-up"))
}

fn choose(setup: &Setup, config: &Config, disabled: Features, geometry: &Geometry) -> Result<Opened> {
    let (providers, ours): (Vec<_>, Vec<_>) = (config.providers.iter())
        .flat_map(|provider| offers(&**provider).into_iter().map(move |offer| (provider, offer)))
        .unzip();
    let all = setup.bootstrap.agree("listing network providers", Ok(ours))?;

    if setup.rank.0 == 0
        && let Some((name, rank)) = passed_over(&all)
    {
        let rank = setup.bootstrap.describe(rank);
        tracing::warn!(
            "{rank} would try the {name} network provider, but rank 0 has no NIC or setting for it"
        );
    }
    let mut failure = None;
    // All ranks try the transports in rank 0's order.
    for Offer { name, .. } in &all[0] {
        if let Some(error) = failure.take().filter(|_| setup.rank.0 == 0) {
            tracing::warn!("moving on to the {name} network provider: {error}");
        }
        let positions = all.iter().zip(0..).map(|(offers, rank)| find(offers, name, Rank(rank)));
        let outcome = match positions.collect::<Result<Vec<_>>>() {
            Ok(positions) => {
                let provider = providers[positions[setup.rank.index()]];
                Transport { setup, provider, name, disabled, geometry }.open(&config.nics)?
            }
            Err(error) => Err(error),
        };
        match outcome {
            Ok(opened) => return Ok(opened),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| {
        Error::unsupported("some ranks have no link between them, and rank 0 has no network provider")
    }))
}

fn offers(provider: &dyn Provider) -> Vec<Offer> {
    match provider.offers() {
        Ok(names) => names.into_iter().map(|name| Offer { name, obstacle: None }).collect(),
        Err(error) => vec![Offer { name: provider.name().into(), obstacle: Some(error) }],
    }
}

/// A provider that some rank prefers and that rank 0 does not list, with the first such rank.
fn passed_over(all: &[Vec<Offer>]) -> Option<(&str, Rank)> {
    let favourites = all.iter().zip((0..).map(Rank));
    let mut favourites = favourites.filter_map(|(offers, rank)| Some((offers.first()?.name.as_str(), rank)));
    let is_listed =
        |name: &str| all[0].iter().any(|offer| name.starts_with(&offer.name) || offer.name.starts_with(name));
    favourites.find(|(name, _)| !is_listed(name))
}

/// Where `name` is among a rank's offers, or why that rank cannot try it.
fn find(offers: &[Offer], name: &str, rank: Rank) -> Result<usize> {
    offers.iter().position(|offer| offer.name == name && offer.obstacle.is_none()).ok_or_else(|| {
        let mut related = offers.iter().filter(|offer| name.starts_with(&offer.name));
        let error = related.find_map(|offer| offer.obstacle.clone()).unwrap_or_else(|| {
            let names: Vec<&str> = offers.iter().map(|offer| offer.name.as_str()).collect();
            Error::unsupported(format!("this rank has only [{}]", names.join(", ")))
        });
        error.during(format!("looking for the {name} provider")).on_rank(rank)
    })
}

/// One offer of a provider, which all ranks try together. An outer error ends set-up. An inner one is the same on all
/// ranks, and says why an attempt failed.
pub(super) struct Transport<'a> {
    pub setup: &'a Setup,
    pub provider: &'a Arc<dyn Provider>,
    pub name: &'a str,
    pub disabled: Features,
    pub geometry: &'a Geometry,
}

impl Transport<'_> {
    /// Tries all the NICs that the ranks have near them and that `filter` admits, and then one for each rank.
    fn open(&self, filter: &NicFilter) -> Result<Result<Opened>> {
        let (Self { setup, name, .. }, bootstrap) = (self, &self.setup.bootstrap);
        let (peers, me) = (bootstrap.peers(), setup.rank.index());
        let mut options =
            EndpointOptions::new(setup.rank, peers.len(), bootstrap.secret(), bootstrap.local_address());
        (options.offers_all_addresses, options.ports) =
            (bootstrap.offers_all_addresses(), bootstrap.ports().clone());
        options.outage = bootstrap.silence();
        options.offer = Some((*name).into());
        (options.family, options.nic_filter) = (bootstrap.family(), filter.clone());
        if let Some(list) = &setup.interface {
            options.interfaces = interface_nics_of(list, options.family)?;
        }
        options.pci_address = setup.device.info().pci_address.clone();
        options.local_rank = peers[..me].iter().filter(|peer| peer.host == peers[me].host).count();
        // A rank that gives up must still be in time for the vote.
        options.timeout = bootstrap.timeout() / 2;

        let ours =
            match bootstrap.vote(&format!("opening the {name} provider"), self.provider.nics(&options))? {
                Ok(ours) => ours,
                Err(error) => return Ok(Err(error)),
            };
        let nearest = bootstrap.agree("listing NICs", Ok(ours))?;
        let rails = Rails::new(peers, &nearest, MOST_RAILS);
        let count = rails.count();
        match self.on_rails(rails, &options)? {
            Err(error) if count > 1 => {
                if me == 0 {
                    tracing::warn!("{name} cannot stripe over {count} NICs, so each rank uses one: {error}");
                }
                self.on_rails(Rails::new(peers, &nearest, 1), &options)
            }
            outcome => Ok(outcome),
        }
    }

    /// Tries device memory if every rank may have it, and then host memory.
    fn on_rails(&self, rails: Rails, options: &EndpointOptions) -> Result<Result<Opened>> {
        let (name, nics) = (self.name.to_owned(), rails.of(self.setup.rank));
        for &mirroring in self.mirrorings()? {
            match self.attempt(options, nics, Some(mirroring))? {
                Ok((net, mirror)) => return Ok(Ok(Opened { name, net, rails, mirror })),
                Err(error) if mirroring == Mirroring::Virtual => {
                    tracing::debug!("{name} cannot use virtual memory of the device: {error}");
                }
                Err(error) if self.setup.rank.0 == 0 => {
                    tracing::warn!(
                        "{name} cannot use device memory, so traffic passes through host memory: {error}"
                    );
                }
                Err(_) => {}
            }
        }
        Ok(self.attempt(options, nics, None)?.map(|(net, mirror)| Opened { name, net, rails, mirror }))
    }

    /// The kinds of mirror to try, which are the same on every rank.
    fn mirrorings(&self) -> Result<&'static [Mirroring]> {
        if !self.may_mirror()? {
            return Ok(&[]);
        }
        let ours = Block::has_vmm(self.setup.device.memory(), self.disabled);
        let lacks_vmm = self.setup.bootstrap.all_gather("looking for virtual memory", ours)?.contains(&false);
        Ok(if lacks_vmm { &[Mirroring::Basic] } else { &[Mirroring::Virtual, Mirroring::Basic] })
    }

    /// Whether a mirror of the queues in device memory is of use, and every rank's NICs may reach it.
    fn may_mirror(&self) -> Result<bool> {
        if self.disabled.contains(Features::RDMA) || self.geometry.queue_size < LEAST_MIRRORED_QUEUE {
            return Ok(false);
        }
        let device = &self.setup.device;
        let offered = device
            .memory()
            .rdma()
            .and_then(|_| self.provider.device_memory(self.name, &device.info().backend));
        let verdict = self
            .setup
            .bootstrap
            .vote("looking for a way from the NIC to the device", offered.map_err(Error::from))?;
        let verdict = verdict
            .inspect_err(|reason| tracing::debug!("network traffic passes through host memory: {reason}"));
        Ok(verdict.is_ok())
    }

    /// An endpoint on `nics`, with fresh memory. A provider that failed may still hold the memory of an earlier attempt.
    fn attempt(
        &self,
        options: &EndpointOptions,
        nics: &[Option<Nic>],
        mirroring: Option<Mirroring>,
    ) -> Result<Result<(RegisteredEndpoint, Option<Mirror>)>> {
        let (device, size) = (&self.setup.device, Proxy::staging_size(self.geometry));
        let stays = mirroring == Some(Mirroring::Basic);
        let allocate = || -> Result<_> {
            let staging = numa::run_on(device.info().numa_node, || device.memory().staging(size))?.into();
            let disabled = if stays { Features::VMM } else { Features::NONE };
            let mirror = mirroring
                .map(|_| Releasable::zeroed(device.memory(), size, disabled, Placement::Device))
                .transpose()?;
            Ok((Registered { staging, mirror: mirror.as_ref().map(Releasable::block).transpose()? }, mirror))
        };
        let allocated = allocate();
        let registered = allocated.as_ref().map(|(registered, _)| registered.clone()).map_err(Clone::clone);
        let endpoint = match self.connect(options, nics, registered)? {
            Ok(endpoint) => endpoint,
            Err(error) => return Ok(Err(error)),
        };
        let (registered, mirror) = allocated?;
        let staging = registered.staging.clone();
        let Some(memory) = mirror else {
            return Ok(Ok((RegisteredEndpoint { endpoint, staging, mirror: None }, None)));
        };
        let endpoint = Reopenable::new(endpoint, Arc::new(registered));
        let net = RegisteredEndpoint {
            endpoint: Box::new(endpoint.clone()),
            staging: staging.clone(),
            mirror: Some(memory.address()),
        };
        let (provider, name, options, nics) =
            (self.provider.clone(), self.name.into(), options.clone(), nics.into());
        Ok(Ok((net, Some(Mirror { endpoint, memory, stays, staging, provider, name, options, nics }))))
    }

    /// An endpoint on `nics`, each of which has passed its trial on every rank. The caller keeps `memory` for longer.
    pub fn connect(
        &self,
        options: &EndpointOptions,
        nics: &[Option<Nic>],
        memory: Result<Registered>,
    ) -> Result<Result<Box<dyn Endpoint>>> {
        let (bootstrap, name, size) = (&self.setup.bootstrap, self.name, Proxy::staging_size(self.geometry));
        let opened = memory.and_then(|memory| self.open_rails(options.clone(), nics, size, memory));
        let mut untried = match bootstrap.vote(&format!("opening the {name} provider"), opened)? {
            Ok(untried) => untried,
            Err(error) => return Ok(Err(error)),
        };
        let Untried { striped, memory: Registered { staging, mirror } } = &mut untried;
        let addresses = bootstrap.agree("exchanging network addresses", Ok(striped.address()))?;
        // No rank sends before all can tell who is sending.
        if let Err(error) =
            bootstrap.vote(&format!("connecting the {name} provider"), striped.set_peers(&addresses))?
        {
            return Ok(Err(error));
        }
        for rail in &mut striped.rails {
            if let Err(error) = network_trial::run(
                self.setup,
                rail,
                &**staging,
                mirror.as_deref().map(Block::mapping),
                size,
                name,
            )? {
                return Ok(Err(error));
            }
        }
        Ok(Ok(untried.striped.into_endpoint()))
    }

    /// Opens an endpoint on each NIC, and registers `memory` with them.
    fn open_rails(
        &self,
        mut options: EndpointOptions,
        nics: &[Option<Nic>],
        size: Bytes,
        memory: Registered,
    ) -> Result<Untried> {
        let (device, is_mirrored) = (&self.setup.device, memory.mirror.is_some());
        if let Some(mirror) = &memory.mirror {
            let (backend, ordinal) = (&device.info().backend, device.memory().rdma()?.ordinal());
            options.device_memory = Some(DeviceMemory::new(backend, ordinal, mirror.address(), size));
        }
        let open = |nic: &Option<Nic>| {
            let mut options = options.clone();
            options.nic = nic.as_ref().map(|nic| nic.name.clone());
            options.local_address = nic.as_ref().and_then(|nic| nic.address).unwrap_or(options.local_address);
            let endpoint = match is_mirrored {
                true => {
                    OnDevice::open(device, &**self.provider, &options).map(|endpoint| Box::new(endpoint) as _)
                }
                false => self.provider.open(&options),
            };
            let label = options.nic.filter(|_| nics.len() > 1);
            Ok(Rail::new(endpoint.map_err(|error| striped::blame(label.as_deref(), error))?, label))
        };
        let striped = Striped::new(self.setup.rank, nics.iter().map(open).collect::<Result<_>>()?);
        let mut untried = Untried { striped, memory };
        let Untried { striped, memory: Registered { staging, mirror } } = &mut untried;
        // SAFETY: each owner is the memory itself, which `untried` drops after the endpoints.
        unsafe {
            striped.register(staging.host(), size, Arc::new(staging.clone()))?;
            if let Some(mirror) = mirror
                && let Some(data) = NonNull::new(mirror.address().pointer())
            {
                striped.register(data, size, Arc::new(mirror.clone()))?;
            }
        }
        Ok(untried)
    }
}

/// A rank's endpoints before their trial, and the memory that is registered with them and must be dropped after them.
struct Untried {
    striped: Striped,
    memory: Registered,
}
