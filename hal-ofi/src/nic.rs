//! Finds a provider's NICs, and those among them that are nearest to a rank's device.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use weftline_hal_core::net::{EndpointOptions, Nic};

use crate::catalogue::{Catalogue, Entry};

/// Providers that run on the kernel's sockets, and so must use an interface that routes to the peers.
const ON_SOCKETS: [&str; 4] = ["tcp", "net", "sockets", "udp"];
/// The providers that let one process drive several NICs. The PSM family and OPX bind a process to one.
const ON_SEVERAL_NICS: [&str; 3] = ["cxi", "efa", "verbs"];
const RDMA_DEVICES: &str = "/sys/class/infiniband";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The NICs that a rank should use, among those of one provider.
pub fn list(catalogue: &Catalogue, options: &EndpointOptions) -> Vec<Nic> {
    let Some(stack) = catalogue.entries().next().map(|best| best.stack()) else { return Vec::new() };
    if ON_SOCKETS.contains(&crate::core_of(&stack)) {
        return options.interfaces.clone();
    }
    let mut nics = Vec::from_iter(nearest_cards(catalogue, options).into_iter().map(|(nic, _)| nic));
    if !nics.is_empty() && !ON_SEVERAL_NICS.contains(&crate::core_of(&stack)) {
        return vec![nics.swap_remove(options.local_rank % nics.len())];
    }
    nics
}

/// The entry for the NIC that `options` names, or else for a nearest one.
pub fn choose<'a>(catalogue: &'a Catalogue, options: &EndpointOptions) -> Option<Entry<'a>> {
    let best = catalogue.entries().next()?;
    let stack = best.stack();
    if ON_SOCKETS.contains(&crate::core_of(&stack)) {
        return (catalogue.entries())
            .find(|entry| entry.stack() == stack && entry.ip() == Some(options.local_address));
    }
    let cards = nearest_cards(catalogue, options);
    match &options.nic {
        Some(name) => cards.iter().find(|(nic, _)| nic.name == *name).map(|&(_, entry)| entry),
        None if cards.is_empty() => Some(best),
        None => Some(cards[options.local_rank % cards.len()].1),
    }
}

/// The cards nearest to the rank's device, in the order of their PCI addresses. Only the entries that are like the
/// provider's first count, since the others cannot talk to it.
fn nearest_cards<'a>(catalogue: &'a Catalogue, options: &EndpointOptions) -> Vec<(Nic, Entry<'a>)> {
    let kind = |entry: &Entry<'_>| (entry.stack(), entry.address_format());
    let best = catalogue.entries().next().as_ref().map(kind);
    let mut cards = BTreeMap::new();
    for entry in catalogue.entries().filter(|entry| Some(kind(entry)) == best) {
        if let Some(address) =
            entry.pci_address().or_else(|| rdma_address(Path::new(RDMA_DEVICES), &entry.name()))
        {
            cards.entry(address).or_insert(entry);
        }
    }
    let locate = |address: &String| Place::of(Path::new(PCI_DEVICES), address);
    let places = Vec::from_iter(cards.iter().map(|(address, entry)| (locate(address), entry.speed())));
    let (cards, device) =
        (Vec::from_iter(cards), options.pci_address.as_ref().map(locate).unwrap_or_default());
    let describe = |index: usize| {
        let (address, entry) = &cards[index];
        (Nic::new(format!("{} at {address}", entry.name()), places[index].0.numa_node), *entry)
    };
    nearest(&device, &places).into_iter().map(describe).collect()
}

/// The PCI address of the RDMA device `name`, which `verbs` does not report in most releases.
fn rdma_address(devices: &Path, name: &str) -> Option<String> {
    Some(devices.join(name).join("device").read_link().ok()?.file_name()?.to_str()?.into())
}

/// Where a PCI function is, as far as is known.
#[derive(Default)]
struct Place {
    /// The path in sysfs, which has a component for each bridge above the function.
    path: PathBuf,
    numa_node: Option<u32>,
}

impl Place {
    fn of(devices: &Path, address: &str) -> Self {
        let link = devices.join(address.to_ascii_lowercase());
        let numa_node =
            std::fs::read_to_string(link.join("numa_node")).ok().and_then(|node| node.trim().parse().ok());
        Self { path: link.canonicalize().unwrap_or_default(), numa_node }
    }

    /// Grows with the bridges that two functions share, and then with their being on one NUMA node.
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let shared = self.path.components().zip(other.path.components()).take_while(|(a, b)| a == b).count();
        (shared, self.numa_node.is_some() && self.numa_node == other.numa_node)
    }
}

/// The indices of the fastest of the NICs nearest to `device`, each of which is given with its speed. Every NIC of a
/// stripe carries the same share, so a slower one would hold up the others.
fn nearest(device: &Place, nics: &[(Place, usize)]) -> Vec<usize> {
    let merit = |(place, speed): &(Place, usize)| (device.nearness(place), *speed);
    let best = nics.iter().map(merit).max();
    (0..nics.len()).filter(|&index| Some(merit(&nics[index])) == best).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(path: &str, numa_node: u32) -> Place {
        Place { path: Path::new("/sys/devices").join(path), numa_node: Some(numa_node) }
    }

    #[test]
    fn a_shared_switch_beats_a_shared_numa_node_which_beats_nothing() {
        let nics =
            [place("root0/a/nic", 0), place("root1/b/nic", 1), place("root1/c/nic", 1)].map(|nic| (nic, 0));
        assert_eq!(nearest(&place("root1/c/gpu", 1), &nics), [2]);
        assert_eq!(nearest(&place("root2/d/gpu", 0), &nics), [0]);
        assert_eq!(nearest(&place("root3/e/gpu", 1), &nics), [1, 2]);
    }

    #[test]
    fn an_rdma_device_has_the_address_that_its_link_ends_in() {
        let devices = tempfile::tempdir().unwrap();
        std::fs::create_dir(devices.path().join("mlx5_3")).unwrap();
        std::os::unix::fs::symlink("../../../0000:5e:00.0", devices.path().join("mlx5_3/device")).unwrap();
        assert_eq!(rdma_address(devices.path(), "mlx5_3").as_deref(), Some("0000:5e:00.0"));
        assert_eq!(rdma_address(devices.path(), "eth0"), None);
    }

    #[test]
    fn a_rank_without_a_device_gets_all_the_fastest_nics() {
        let nics = [(place("root0/a", 0), 400), (place("root0/b", 0), 25), (place("root1/c", 1), 400)];
        assert_eq!(nearest(&Place::default(), &nics), [0, 2]);
        assert_eq!(nearest(&Place::default(), &[]), [0; 0]);
    }
}
