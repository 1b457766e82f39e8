//! Chooses a network provider: all ranks open one, try it, and move on to the next together if any rank fails.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weftline_hal_core::memory::{Mapping, Staging};
use weftline_hal_core::net::{DeviceMemory, EndpointOptions, Provider};
use weftline_hal_core::{Bytes, Error, Rank, Result};

use super::Setup;
use super::network_trial;
use super::on_device::OnDevice;
use crate::config::{Config, Features};
use crate::geometry::Geometry;
use crate::numa;
use crate::proxy::{Proxy, RegisteredEndpoint};

/// With shorter queues, few chunks would be long enough for a mirror.
const LEAST_MIRRORED_QUEUE: Bytes = Bytes::kib(512);

/// A transport that a rank would try, or a provider that can offer it none.
#[derive(Serialize, Deserialize)]
struct Offer {
    name: String,
    obstacle: Option<Error>,
}

/// The name of the transport that works on every rank, and an endpoint on it. If the queues get a mirror in device
/// memory, their size in `geometry` is halved to make room for it.
pub(super) fn open(
    setup: &Setup,
    config: &Config,
    disabled: Features,
    geometry: &mut Geometry,
) -> Result<(String, RegisteredEndpoint)> {
    let (providers, ours): (Vec<_>, Vec<_>) = (config.providers.iter())
        .flat_map(|provider| offers(&**provider).into_iter().map(move |offer| (provider, offer)))
        .unzip();
    let all = setup.bootstrap.agree("listing network providers", Ok(ours))?;

    let mut failure = None;
    // All ranks try the transports in rank 0's order.
    for Offer { name, .. } in &all[0] {
        if let Some(error) = failure.take().filter(|_| setup.rank.0 == 0) {
            tracing::warn!("moving on to the {name} network provider: {error}");
        }
        let positions = all.iter().zip(0..).map(|(offers, rank)| find(offers, name, Rank(rank)));
        let outcome = match positions.collect::<Result<Vec<_>>>() {
            Ok(positions) => {
                let provider = &**providers[positions[setup.rank.index()]];
                match attempt_mirrored(setup, provider, name, disabled, geometry)? {
                    Some(net) => Ok(net),
                    None => attempt(setup, provider, name, geometry, false)?,
                }
            }
            Err(error) => Err(error),
        };
        match outcome {
            Ok(net) => return Ok((name.clone(), net)),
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

/// An endpoint that reaches device memory, if every rank can have one.
fn attempt_mirrored(
    setup: &Setup,
    provider: &dyn Provider,
    name: &str,
    disabled: Features,
    geometry: &mut Geometry,
) -> Result<Option<RegisteredEndpoint>> {
    let mut halved = *geometry;
    halved.queue_size = Bytes((geometry.queue_size.0 / 2) & !4095);
    if disabled.contains(Features::RDMA) || halved.queue_size < LEAST_MIRRORED_QUEUE {
        return Ok(None);
    }
    let offered =
        setup.device.memory().rdma().and_then(|_| provider.device_memory(name, &setup.device.info().backend));
    if let Err(reason) =
        setup.bootstrap.vote("looking for a way from the NIC to the device", offered.map_err(Error::from))?
    {
        tracing::debug!("network traffic passes through host memory: {reason}");
        return Ok(None);
    }
    let net = attempt(setup, provider, name, &halved, true)?;
    match &net {
        Ok(_) => *geometry = halved,
        Err(error) if setup.rank.0 == 0 => {
            tracing::warn!("{name} cannot use device memory, so traffic passes through host memory: {error}");
        }
        Err(_) => {}
    }
    Ok(net.ok())
}

/// An endpoint that has passed its trial on every rank, or one reason, the same on all ranks, why there is none.
fn attempt(
    setup: &Setup,
    provider: &dyn Provider,
    name: &str,
    geometry: &Geometry,
    is_mirrored: bool,
) -> Result<Result<RegisteredEndpoint>> {
    let (bootstrap, size) = (&setup.bootstrap, Proxy::staging_size(geometry));
    let (peers, me) = (bootstrap.peers(), setup.rank.index());
    let mut options =
        EndpointOptions::new(setup.rank, peers.len(), bootstrap.secret(), bootstrap.local_address());
    options.offer = Some(name.into());
    options.pci_address = setup.device.info().pci_address.clone();
    options.local_rank = peers[..me].iter().filter(|peer| peer.host == peers[me].host).count();
    // A rank that gives up must still be in time for the vote.
    options.timeout = setup.bootstrap.timeout() / 2;

    let mut net = match setup.bootstrap.vote(
        &format!("opening the {name} provider"),
        open_endpoint(setup, provider, options, size, is_mirrored),
    )? {
        Ok(net) => net,
        Err(error) => return Ok(Err(error)),
    };
    let addresses = setup.bootstrap.agree("exchanging network addresses", Ok(net.endpoint.address()))?;
    // No rank sends before all can tell who is sending.
    if let Err(error) = setup
        .bootstrap
        .vote(&format!("connecting the {name} provider"), net.endpoint.set_peers(&addresses))?
    {
        return Ok(Err(error));
    }
    Ok(network_trial::run(setup, &mut net, size, name)?.map(|()| net))
}

/// Opens an endpoint and registers fresh memory with it. A provider that failed may still hold the memory of an
/// earlier attempt.
fn open_endpoint(
    setup: &Setup,
    provider: &dyn Provider,
    mut options: EndpointOptions,
    size: Bytes,
    is_mirrored: bool,
) -> Result<RegisteredEndpoint> {
    let memory = setup.device.memory();
    let staging: Arc<dyn Staging> =
        numa::run_on(setup.device.info().numa_node, || memory.staging(size))?.into();
    let mirror: Option<Arc<dyn Mapping>> =
        is_mirrored.then(|| memory.allocate(size)).transpose()?.map(Arc::from);
    let endpoint = if let Some(mirror) = &mirror {
        let (backend, ordinal) = (&setup.device.info().backend, memory.rdma()?.ordinal());
        options.device_memory = Some(DeviceMemory::new(backend, ordinal, mirror.address(), size));
        Box::new(OnDevice::open(&setup.device, provider, &options)?)
    } else {
        provider.open(&options)?
    };
    let mut net = RegisteredEndpoint { endpoint, staging, mirror };
    // SAFETY: each owner is the memory itself, which `net` drops after the endpoint.
    unsafe {
        net.endpoint.register(net.staging.host(), size, Arc::new(net.staging.clone()))?;
        if let Some(mirror) = &net.mirror
            && let Some(data) = std::ptr::NonNull::new(mirror.address().pointer())
        {
            net.endpoint.register(data, size, Arc::new(mirror.clone()))?;
        }
    }
    Ok(net)
}
