//! Machines that are known by name.

use weftline_hal_core::Result;

use super::{Conditions, Link, LinkKind, Site, Topology, one_domain, repeat};

#[derive(strum::EnumString, strum::VariantNames)]
pub(super) enum Preset {
    #[strum(serialize = "a100-pcie-4")]
    A100Pcie4,
    #[strum(serialize = "a100-8")]
    A100,
    #[strum(serialize = "hgx-b200-8")]
    HgxB200,
    #[strum(serialize = "hgx-b200-2x8")]
    HgxB200Pair,
    #[strum(serialize = "gb200-nvl72")]
    Gb200Nvl72,
    #[strum(serialize = "max1550-8")]
    Max1550,
}

/// The Xe Link plane of each tile. Tiles of one plane are linked directly, and the two tiles of a card
/// are in different planes.
const PLANES: [u8; 8] = [0, 1, 1, 0, 0, 1, 0, 1];

/// Forgives case, surrounding spaces, and `_` for `-`.
pub(super) fn find(name: &str) -> Option<Result<Topology>> {
    let switched = |width| move |_, _| Link { kind: LinkKind::NvSwitch, width };
    let blackwell = |sites| {
        let mut conditions = Conditions::default();
        conditions.nvlink_generation = Some(5);
        Ok(one_domain(sites, true, switched(18))?.under(conditions))
    };
    Some(match name.trim().to_ascii_lowercase().replace('_', "-").parse().ok()? {
        // Peer access over PCIe is used only inside one NUMA node.
        Preset::A100Pcie4 => one_domain(vec![sites(1, 4, 1)[0]; 4], false, |_, _| LinkKind::Pcie.into()),
        Preset::A100 => one_domain(sites(1, 8, 8), false, switched(12)),
        Preset::HgxB200 => blackwell(sites(1, 8, 8)),
        Preset::HgxB200Pair => blackwell(sites(1, 8, 8)).and_then(|node| repeat(&node, 2)),
        Preset::Gb200Nvl72 => blackwell(sites(18, 4, 4)),
        Preset::Max1550 => one_domain(sites(1, 8, 2), false, tile_link),
    })
}

/// Hosts of two sockets, whose devices and NICs are split evenly between them.
fn sites(hosts: u32, devices: u32, nics: u32) -> Vec<Site> {
    let site = |rank: u32| {
        let (mut site, device) = (Site::on_host(rank / devices), rank % devices);
        site.numa_node = Some(2 * device / devices);
        site.nic = device * nics / devices;
        site.nic_numa_node = Some(2 * site.nic / nics);
        site
    };
    (0..hosts * devices).map(site).collect()
}

fn tile_link(from: usize, to: usize) -> Link {
    if from / 2 == to / 2 {
        return LinkKind::Mdfi.into();
    }
    Link { kind: if PLANES[from] == PLANES[to] { LinkKind::XeLink } else { LinkKind::XeLinkMdfi }, width: 8 }
}
