//! Finds a provider's NICs, and those among them that are nearest to a rank's device.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use weftline_hal_core::Result;
use weftline_hal_core::net::{EndpointOptions, Nic, NicFilter};
use weftline_hal_support::nics::{self, Card, Fabric, RdmaPort};

use crate::catalogue::{Catalogue, Entry};
use crate::sys;

/// Providers that run on the kernel's sockets, and so must use an interface that routes to the peers.
const ON_SOCKETS: [&str; 4] = ["tcp", "net", "sockets", "udp"];
/// The providers that let one process drive several NICs. The PSM family and OPX bind a process to one.
const ON_SEVERAL_NICS: [&str; 3] = ["cxi", "efa", "verbs"];

/// The NICs that a rank should use, among those of one provider.
pub fn list(catalogue: &Catalogue, ports: &[RdmaPort], options: &EndpointOptions) -> Result<Vec<Nic>> {
    let Some(stack) = catalogue.entries().next().map(|best| best.stack()) else { return Ok(Vec::new()) };
    if ON_SOCKETS.contains(&crate::core_of(&stack)) {
        return Ok(options.interfaces.clone());
    }
    let Cards { usable, left_out } = Cards::of(catalogue, ports, &options.nic_filter)?;
    if options.local_rank == 0 && !left_out.is_empty() {
        tracing::warn!(
            "libfabric's {stack} leaves out {}, which lack the kind of IP address that the host's other NICs have",
            left_out.join(", ")
        );
    }
    let mut nics = Vec::from_iter(nearest(&usable, options).into_iter().map(|(nic, _)| nic));
    if !nics.is_empty() && !ON_SEVERAL_NICS.contains(&crate::core_of(&stack)) {
        return Ok(vec![nics.swap_remove(options.local_rank % nics.len())]);
    }
    Ok(nics)
}

/// The entry for the NIC that `options` names, or else for a nearest one.
pub fn choose<'a>(
    catalogue: &'a Catalogue,
    ports: &[RdmaPort],
    options: &EndpointOptions,
) -> Result<Option<Entry<'a>>> {
    let Some(best) = catalogue.entries().next() else { return Ok(None) };
    let stack = best.stack();
    if ON_SOCKETS.contains(&crate::core_of(&stack)) {
        return Ok((catalogue.entries())
            .find(|entry| entry.stack() == stack && entry.ip() == Some(options.local_address)));
    }
    let cards = nearest(&Cards::of(catalogue, ports, &options.nic_filter)?.usable, options);
    Ok(match &options.nic {
        Some(name) => cards.iter().find(|(nic, _)| nic.name == *name).map(|&(_, entry)| entry),
        None if cards.is_empty() => Some(best),
        None => Some(cards[options.local_rank % cards.len()].1),
    })
}

/// The cards of a catalogue's first provider.
pub struct Cards<'a> {
    /// An entry for each card, by PCI address. All have one format of address, since formats cannot talk to each other.
    usable: BTreeMap<String, Entry<'a>>,
    /// The names of the cards that lack that format.
    pub left_out: Vec<String>,
}

impl<'a> Cards<'a> {
    /// Takes the format that the most cards have, and of those the first. `verbs` lists a card once for each of its IP
    /// addresses, and then with InfiniBand's own. In most releases it gives no PCI address, which the `ports` have.
    /// It is an error if there are cards, and `filter` leaves none to use.
    pub fn of(catalogue: &'a Catalogue, ports: &[RdmaPort], filter: &NicFilter) -> Result<Self> {
        let mut refused = BTreeSet::new();
        let stack = catalogue.entries().next().map(|best| best.stack());
        let (mut formats, mut all) = (Vec::<(u32, BTreeMap<String, Entry<'a>>)>::new(), BTreeMap::new());
        for entry in catalogue.entries().filter(|entry| Some(entry.stack()) == stack) {
            let (name, format) = (entry.name(), entry.address_format());
            let port = ports.iter().find(|port| port.device == name);
            let Some(address) = entry.pci_address().or_else(|| Some(port?.pci_address.clone())) else {
                continue;
            };
            if !is_admitted(&name, ports, filter) {
                refused.insert(name);
                continue;
            }
            all.insert(address.clone(), name);
            let is_link_local = matches!(entry.ip(), Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
            let is_on_ethernet = port.is_some_and(|port| port.fabric == Fabric::Roce);
            if is_link_local || format == sys::FI_SOCKADDR_IB && is_on_ethernet {
                continue;
            }
            let index = formats.iter().position(|(known, _)| *known == format).unwrap_or_else(|| {
                formats.push((format, BTreeMap::new()));
                formats.len() - 1
            });
            formats[index].1.entry(address).or_insert(entry);
        }
        let usable =
            formats.into_iter().rev().map(|(_, cards)| cards).max_by_key(BTreeMap::len).unwrap_or_default();
        if usable.is_empty() && !refused.is_empty() {
            return Err(filter.refusal(&Vec::from_iter(refused)));
        }
        all.retain(|address, _| !usable.contains_key(address));
        Ok(Self { usable, left_out: all.into_values().collect() })
    }
}

/// Whether `filter` admits some port of the card that libfabric calls `name`. An entry does not say which port it uses.
fn is_admitted(name: &str, ports: &[RdmaPort], filter: &NicFilter) -> bool {
    // `efa` adds the kind of endpoint to the device's name.
    let device = name.trim_end_matches("-rdm");
    let mut numbers =
        Vec::from_iter(ports.iter().filter(|port| port.device == device).map(|port| port.number));
    numbers.extend(numbers.is_empty().then_some(1));
    numbers.into_iter().any(|number| filter.admits_port(device, number))
}

/// The `cards` nearest to the rank's device, in the order of their PCI addresses.
fn nearest<'a>(cards: &BTreeMap<String, Entry<'a>>, options: &EndpointOptions) -> Vec<(Nic, Entry<'a>)> {
    let describe = |(address, entry): (&String, &Entry<'_>)| Card {
        name: format!("{} at {address}", entry.name()),
        pci_address: address.clone(),
        speed: entry.speed(),
    };
    let described = Vec::from_iter(cards.iter().map(describe));
    let with_entry = |nic: Nic| {
        let card = described.iter().find(|card| card.name == nic.name)?;
        Some((nic, cards[&card.pci_address]))
    };
    nics::nearest(options.pci_address.as_deref(), &described).into_iter().filter_map(with_entry).collect()
}
