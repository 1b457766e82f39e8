//! Chooses a network provider: all ranks open one, try it, and move on together if any of them fails.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weftline_hal_core::memory::{Mapping, Staging};
use weftline_hal_core::net::{DeviceMemory, EndpointOptions, Provider};
use weftline_hal_core::{Bytes, Error, Rank, Result};

use super::network_trial;
use super::on_device::OnDevice;
use crate::config::{Config, Features};
use crate::engine::{Engine, Line};
use crate::geometry::Geometry;
use crate::hub::Hub;

/// With shorter queues, few chunks would be long enough for a mirror.
const LEAST_MIRRORED_QUEUE: Bytes = Bytes::kib(512);

/// A transport that a rank would try, or a provider that can offer it none.
#[derive(Serialize, Deserialize)]
struct Offer {
    name: String,
    obstacle: Option<Error>,
}

/// The name of the transport that works on every rank, and an engine on it. If the queues get a mirror,
/// they give it half their room in `geometry`.
pub(super) fn open(
    hub: &Arc<Hub>,
    config: &Config,
    disabled: Features,
    geometry: &mut Geometry,
) -> Result<(String, Engine)> {
    let (providers, ours): (Vec<_>, Vec<_>) = (config.providers.iter())
        .flat_map(|provider| offers(&**provider).into_iter().map(move |offer| (provider, offer)))
        .unzip();
    let all = hub.agree("listing network providers", Ok(ours))?;

    let mut failure = None;
    // Rank 0's order counts.
    for Offer { name, .. } in &all[0] {
        if let Some(error) = failure.take().filter(|_| hub.rank.0 == 0) {
            tracing::warn!("moving on to the {name} network provider: {error}");
        }
        let positions = all.iter().zip(0..).map(|(offers, rank)| find(offers, name, Rank(rank)));
        let outcome = match positions.collect::<Result<Vec<_>>>() {
            Ok(positions) => {
                let provider = &**providers[positions[hub.rank.index()]];
                match attempt_mirrored(hub, provider, name, disabled, geometry)? {
                    Some(line) => Ok(line),
                    None => attempt(hub, provider, name, geometry, false)?,
                }
            }
            Err(error) => Err(error),
        };
        match outcome {
            Ok(line) => return Ok((name.clone(), Engine::start(hub.clone(), line, geometry)?)),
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

/// A line that reaches device memory, if every rank can have one.
fn attempt_mirrored(
    hub: &Hub,
    provider: &dyn Provider,
    name: &str,
    disabled: Features,
    geometry: &mut Geometry,
) -> Result<Option<Line>> {
    let mut halved = *geometry;
    halved.queue_size = Bytes((geometry.queue_size.0 / 2) & !4095);
    if disabled.contains(Features::RDMA) || halved.queue_size < LEAST_MIRRORED_QUEUE {
        return Ok(None);
    }
    let offered =
        hub.device.memory().rdma().and_then(|_| provider.device_memory(name, &hub.device.info().backend));
    if let Err(reason) =
        hub.vote("looking for a way from the NIC to the device", offered.map_err(Error::from))?
    {
        tracing::debug!("network traffic passes through host memory: {reason}");
        return Ok(None);
    }
    let line = attempt(hub, provider, name, &halved, true)?;
    match &line {
        Ok(_) => *geometry = halved,
        Err(error) if hub.rank.0 == 0 => {
            tracing::warn!("{name} cannot use device memory, so traffic passes through host memory: {error}");
        }
        Err(_) => {}
    }
    Ok(line.ok())
}

/// A line that has passed its trial on every rank, or the reason why not that all agree on.
fn attempt(
    hub: &Hub,
    provider: &dyn Provider,
    name: &str,
    geometry: &Geometry,
    is_mirrored: bool,
) -> Result<Result<Line>> {
    let (control, size) = (&hub.control, Engine::staging_size(geometry));
    let (peers, me) = (control.peers(), hub.rank.index());
    let mut options = EndpointOptions::new(hub.rank, peers.len(), control.secret(), control.local_address());
    options.offer = Some(name.into());
    options.pci_address = hub.device.info().pci_address.clone();
    options.local_rank = peers[..me].iter().filter(|peer| peer.host == peers[me].host).count();
    // A rank that gives up must still be in time for the vote.
    options.timeout = hub.timeout / 2;

    let mut line = match hub
        .vote(&format!("opening the {name} provider"), new_line(hub, provider, options, size, is_mirrored))?
    {
        Ok(line) => line,
        Err(error) => return Ok(Err(error)),
    };
    let addresses = hub.agree("exchanging network addresses", Ok(line.endpoint.address()))?;
    // No rank sends before all can tell who is sending.
    if let Err(error) =
        hub.vote(&format!("connecting the {name} provider"), line.endpoint.set_peers(&addresses))?
    {
        return Ok(Err(error));
    }
    Ok(network_trial::run(hub, &mut line, size, name)?.map(|()| line))
}

/// Each attempt has its own memory, since a provider that failed may not have let go of the last.
fn new_line(
    hub: &Hub,
    provider: &dyn Provider,
    mut options: EndpointOptions,
    size: Bytes,
    is_mirrored: bool,
) -> Result<Line> {
    let memory = hub.device.memory();
    let staging: Arc<dyn Staging> = memory.staging(size)?.into();
    let mirror: Option<Arc<dyn Mapping>> =
        is_mirrored.then(|| memory.allocate(size)).transpose()?.map(Arc::from);
    let endpoint = if let Some(mirror) = &mirror {
        let (backend, ordinal) = (&hub.device.info().backend, memory.rdma()?.ordinal());
        options.device_memory = Some(DeviceMemory::new(backend, ordinal, mirror.address(), size));
        Box::new(OnDevice::open(&hub.device, provider, &options)?)
    } else {
        provider.open(&options)?
    };
    let mut line = Line { endpoint, staging, mirror };
    // SAFETY: each owner is the memory itself, which the line drops after the endpoint.
    unsafe {
        line.endpoint.register(line.staging.host(), size, Arc::new(line.staging.clone()))?;
        if let Some(mirror) = &line.mirror
            && let Some(data) = std::ptr::NonNull::new(mirror.address().pointer())
        {
            line.endpoint.register(data, size, Arc::new(mirror.clone()))?;
        }
    }
    Ok(line)
}
