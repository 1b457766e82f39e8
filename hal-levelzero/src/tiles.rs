//! Finds the tiles, which are the backend's devices.
//!
//! The FLAT and COMBINED hierarchies list tiles. COMPOSITE lists cards, whose sub-devices are the tiles that
//! `ZE_AFFINITY_MASK` leaves; a card with one tile has none. So the tiles are always the tree's leaves.

use std::ptr::null_mut;

use once_cell::sync::OnceCell;
use weftline_hal_core::{Bytes, DeviceInfo, Error, Result};
use weftline_kernels_sycl::LANES;

use crate::sys::{self, Api, Raw, list, tagged, ze};

const INTEL: u32 = 0x8086;

pub struct Tile {
    pub api: &'static Api,
    pub driver: Raw<sys::_ze_driver_handle_t>,
    /// The version of the API that the driver has, as the major in the high half and the minor.
    pub version: u32,
    pub handle: Raw<sys::_ze_device_handle_t>,
    /// The listed device that is, or contains, the tile.
    pub parent: Raw<sys::_ze_device_handle_t>,
    /// The position of `parent` in its driver's list, by which other libraries name it.
    pub parent_index: usize,
    /// All but the link data.
    pub info: DeviceInfo,
    pub model: u32,
    pub cores: u32,
    pub largest_group: u32,
    pub memory: Bytes,
    /// Beyond this, an allocation must ask for relaxed limits.
    pub usual_allocation: Bytes,
}

/// The tiles that can run the kernel, at least one. The outcome of the first attempt stands.
pub fn all() -> Result<&'static [Tile]> {
    static TILES: OnceCell<Result<Vec<Tile>>> = OnceCell::new();
    TILES.get_or_init(find).as_deref().map_err(Clone::clone)
}

fn find() -> Result<Vec<Tile>> {
    let (api, mut tiles) = (sys::api()?, Vec::new());
    let mut obstacle = Error::unsupported("Level Zero lists no GPU").with_hint("check ZE_AFFINITY_MASK");
    for driver in sys::drivers(api)? {
        // SAFETY: `list` passes room for as many handles as the count says.
        let parents =
            list(null_mut(), |count, devices| unsafe { ze!(api, zeDeviceGet(driver, count, devices)) })?;
        for (parent_index, parent) in parents.into_iter().enumerate() {
            // SAFETY: `list` passes room for as many handles as the count says.
            let parts = list(null_mut(), |count, parts| unsafe {
                ze!(api, zeDeviceGetSubDevices(parent, count, parts))
            })?;
            for handle in if parts.is_empty() { vec![parent] } else { parts } {
                match Tile::describe(api, driver, parent, parent_index, handle) {
                    Ok(tile) => tiles.push(tile),
                    Err(error) => {
                        tracing::debug!("leaving out a device: {error}");
                        obstacle = error;
                    }
                }
            }
        }
    }
    if tiles.is_empty() { Err(obstacle) } else { Ok(tiles) }
}

impl Tile {
    fn describe(
        api: &'static Api,
        driver: sys::ze_driver_handle_t,
        parent: sys::ze_device_handle_t,
        parent_index: usize,
        handle: sys::ze_device_handle_t,
    ) -> Result<Self> {
        let mut device = tagged!(ze_device_properties_t: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
        let mut compute =
            tagged!(ze_device_compute_properties_t: ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES);
        let mut module = tagged!(ze_device_module_properties_t: ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES);
        let bank = tagged!(ze_device_memory_properties_t: ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES);
        let mut version = 0;
        // SAFETY: the handles are the driver's, and each query writes only what it is given.
        let banks = unsafe {
            ze!(api, zeDriverGetApiVersion(driver, &mut version))?;
            ze!(api, zeDeviceGetProperties(handle, &mut device))?;
            ze!(api, zeDeviceGetComputeProperties(handle, &mut compute))?;
            ze!(api, zeDeviceGetModuleProperties(handle, &mut module))?;
            list(bank, |count, banks| ze!(api, zeDeviceGetMemoryProperties(handle, count, banks)))?
        };

        let name = sys::text(&device.name);
        let sub_groups = compute.subGroupSizes.iter().take(compute.numSubGroupSizes as usize);
        let flaws = [
            (device.type_ != sys::ZE_DEVICE_TYPE_GPU || device.vendorId != INTEL, "is not an Intel GPU"),
            (
                device.flags & sys::ZE_DEVICE_PROPERTY_FLAG_INTEGRATED != 0,
                "is integrated, so use the host backend",
            ),
            (
                module.flags & sys::ZE_DEVICE_MODULE_FLAG_FP64 == 0,
                "has no 64-bit floats, which the kernel needs",
            ),
            (!sub_groups.copied().any(|size| size == LANES), "lacks the kernel's size of sub-group"),
        ];
        if let Some((_, flaw)) = flaws.iter().find(|(has_it, _)| *has_it) {
            return Err(Error::unsupported(format!("{name} {flaw}")));
        }

        // Where a driver gives a card's tiles one identifier, they get the last byte that others give them.
        if device.flags & sys::ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE != 0 && device.uuid.id[15] == 0 {
            device.uuid.id[15] = device.subdeviceId as u8 + 1;
        }
        let mut info = DeviceInfo::new("levelzero", name, device.uuid.id);
        info.pci_address = pci_address(api, handle);
        info.numa_node = info.pci_address.as_ref().and_then(|address| {
            std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/numa_node"))
                .ok()?
                .trim()
                .parse()
                .ok()
        });
        Ok(Self {
            api,
            driver: Raw(driver),
            version,
            handle: Raw(handle),
            parent: Raw(parent),
            parent_index,
            info,
            model: device.deviceId,
            cores: device.numSlices * device.numSubslicesPerSlice,
            largest_group: compute.maxTotalGroupSize.min(compute.maxGroupSizeX),
            memory: Bytes(banks.iter().map(|bank| bank.totalSize as usize).sum()),
            usual_allocation: Bytes(device.maxMemAllocSize as usize),
        })
    }

    /// Whether the driver has version 1.`minor` of the API. A loader has entry points that its driver lacks.
    pub fn has_api(&self, minor: u32) -> bool {
        self.version >= 1 << 16 | minor
    }

    pub fn describe_driver(&self) -> Option<String> {
        let mut driver = tagged!(ze_driver_properties_t: ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES);
        // SAFETY: the query only writes `driver`.
        unsafe { ze!(self.api, zeDriverGetProperties(self.driver.0, &mut driver)) }.ok()?;
        let (major, minor) = (self.version >> 16, self.version & 0xffff);
        Some(format!("Level Zero {major}.{minor}, build {}", driver.driverVersion & 0xffff))
    }

    pub fn is_on_card_of(&self, other: &Self) -> bool {
        self.parent.0 == other.parent.0 || self.has_address_of(&other.info)
    }

    /// The tiles of a card are one PCI function.
    pub fn has_address_of(&self, other: &DeviceInfo) -> bool {
        self.info.pci_address.is_some() && self.info.pci_address == other.pci_address
    }
}

fn pci_address(api: &Api, device: sys::ze_device_handle_t) -> Option<String> {
    let mut pci = tagged!(ze_pci_ext_properties_t: ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES);
    // SAFETY: the query only writes `pci`.
    unsafe { ze!(api, zeDevicePciGetPropertiesExt(device, &mut pci)) }.ok()?;
    let sys::ze_pci_address_ext_t { domain, bus, device, function } = pci.address;
    // Bus 0 holds no card, so this is a driver that does not know.
    (bus != 0).then(|| format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
}
