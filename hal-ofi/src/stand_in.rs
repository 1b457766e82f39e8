//! A libfabric that imitates how `efa`, `cxi` and `verbs;ofi_rxm` list NICs and open endpoints, after their sources in
//! release 2.1, and the tests that need it. It moves no data, and nothing that it makes is freed.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;

use weftline_hal_core::net::{DeviceMemory, EndpointOptions, NicFilter, Provider};
use weftline_hal_core::{Address, Bytes, Rank, Result};
use weftline_hal_support::nics::{Fabric, RdmaPort};

use crate::catalogue::{Catalogue, Extras};
use crate::sys::{self, Api, FI_HMEM, fi_info, fid};
use crate::{OfiProvider, nic};

const FI_SOCKADDR_IN: u32 = 2;
const FI_EOPNOTSUPP: c_int = 95;
const FI_ENOSYS: c_int = 38;

#[derive(Clone, Copy)]
enum Listed {
    V4,
    LinkLocal,
    Native,
}

/// The host's provider, and what has been asked of it.
#[derive(Default)]
struct Machine {
    stack: &'static CStr,
    release: u32,
    entries: Vec<(&'static CStr, Listed)>,
    reaches_gpu: bool,
    registers_device_memory: bool,
    /// Whether the endpoint calls `cudaHostRegister` when a pool of its buffers grows.
    pins_in_mid_call: bool,
    /// Whether the endpoint's sends know that their memory may be a device's.
    sends_from_device: bool,
    may_call_cuda: bool,
    is_enabled: bool,
    queue_size: usize,
}

thread_local! {
    static MACHINE: RefCell<Machine> = RefCell::default();
}

fn install(stack: &'static CStr, (major, minor): (u32, u32), entries: &[(&'static CStr, Listed)]) {
    let (release, entries) = (major << 16 | minor, entries.to_vec());
    MACHINE.set(Machine { stack, release, entries, reaches_gpu: true, ..Machine::default() });
    let api = Api { release, getinfo, dupinfo, freeinfo, fabric, strerror };
    sys::SUBSTITUTE.set(Some(Box::leak(Box::new(api))));
}

fn leak<T>(value: T) -> *mut T {
    Box::leak(Box::new(value))
}

/// Zeroed memory for a `T`, whose fields are set through the pointer.
fn blank<T>() -> *mut T {
    leak(MaybeUninit::<T>::zeroed()).cast()
}

unsafe extern "C" fn dupinfo(original: *const fi_info) -> *mut fi_info {
    /// # Safety
    /// `original` must be null or valid, and zeros must be a valid `T`.
    unsafe fn copy<T>(original: *const T) -> *mut T {
        // SAFETY: the caller's promise.
        if original.is_null() { blank() } else { leak(unsafe { original.read() }) }
    }
    // SAFETY: the structures are plain data, and each pointer in them is null or valid.
    unsafe {
        let info = &mut *copy(original);
        (info.next, info.tx_attr, info.rx_attr) = (null_mut(), copy(info.tx_attr), copy(info.rx_attr));
        (info.ep_attr, info.domain_attr) = (copy(info.ep_attr), copy(info.domain_attr));
        info.fabric_attr = copy(info.fabric_attr);
        info
    }
}

unsafe extern "C" fn freeinfo(_: *mut fi_info) {}

unsafe extern "C" fn strerror(_: c_int) -> *const c_char {
    c"refused by the stand-in".as_ptr()
}

unsafe extern "C" fn getinfo(
    version: u32,
    _: *const c_char,
    _: *const c_char,
    _: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the caller's pointers are valid, and every copy has all its attributes.
    MACHINE.with_borrow_mut(|machine| unsafe {
        let caps = (*hints).caps;
        if version > machine.release {
            return -FI_ENOSYS;
        }
        // The NICs are efa's first generation, whose RDMA is off before API 1.18.
        if machine.stack == c"efa" && caps & FI_HMEM != 0 && version < 1 << 16 | 18 {
            return -sys::FI_ENODATA;
        }
        machine.may_call_cuda = caps & FI_HMEM != 0 && version >= 1 << 16 | 18;
        for &(name, listed) in machine.entries.iter().rev() {
            let info = &mut *dupinfo(hints);
            ((*info.tx_attr).caps, (*info.rx_attr).caps) = (caps, caps);
            ((*info.domain_attr).name, (*info.fabric_attr).prov_name) =
                (name.as_ptr(), machine.stack.as_ptr().cast_mut());
            info.addr_format = match listed {
                Listed::V4 => FI_SOCKADDR_IN,
                Listed::Native => sys::FI_SOCKADDR_IB,
                Listed::LinkLocal => {
                    let sin6_addr =
                        libc::in6_addr { s6_addr: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).octets() };
                    let address =
                        libc::sockaddr_in6 { sin6_family: libc::AF_INET6 as _, sin6_addr, ..zeroed() };
                    (info.src_addrlen, info.src_addr) = (size_of_val(&address), leak(address).cast());
                    sys::FI_SOCKADDR_IN6
                }
            };
            info.next = *list;
            *list = info;
        }
        0
    })
}

/// Makes an object of type `T`, which starts with a `fid`, and hands it `out`.
///
/// # Safety
/// `out` must be valid, and `complete` must set every table of the object's that is used.
unsafe fn give<T>(out: *mut *mut fid, complete: impl FnOnce(*mut T)) -> c_int {
    unsafe extern "C" fn close(_: *mut fid) -> c_int {
        0
    }
    unsafe extern "C" fn bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
        0
    }
    unsafe extern "C" fn control(_: *mut fid, command: c_int, _: *mut c_void) -> c_int {
        MACHINE.with_borrow_mut(|machine| machine.is_enabled |= command == sys::FI_ENABLE);
        0
    }
    let object = blank::<T>();
    complete(object);
    // SAFETY: the caller's promise.
    unsafe {
        *out = object.cast();
        (**out).ops = leak(sys::fi_ops { _size: 0, close, bind, control });
    }
    0
}

unsafe extern "C" fn fabric(_: *mut sys::fi_fabric_attr, out: *mut *mut fid, _: *mut c_void) -> c_int {
    // SAFETY: the caller's pointer is valid, as in all the functions below.
    unsafe { give::<sys::fid_fabric>(out, |it| (*it).ops = leak(sys::fi_ops_fabric { _size: 0, domain })) }
}

unsafe extern "C" fn domain(_: *mut fid, info: *mut fi_info, out: *mut *mut fid, _: *mut c_void) -> c_int {
    unsafe extern "C" fn av_open(
        _: *mut fid,
        _: *mut sys::fi_av_attr,
        out: *mut *mut fid,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: as for `fabric`.
        unsafe { give::<sys::fid_av>(out, drop) }
    }
    // SAFETY: as for `fabric`.
    unsafe {
        MACHINE.with_borrow_mut(|machine| machine.registers_device_memory = (*info).caps & FI_HMEM != 0);
        give::<sys::fid_domain>(out, |it| {
            (*it).ops = leak(sys::fi_ops_domain { _size: 0, av_open, cq_open, endpoint })
        })
    }
}

unsafe extern "C" fn cq_open(
    _: *mut fid,
    wish: *mut sys::fi_cq_attr,
    out: *mut *mut fid,
    _: *mut c_void,
) -> c_int {
    // SAFETY: as for `fabric`.
    unsafe {
        MACHINE.with_borrow_mut(|machine| {
            let default = if machine.stack == c"efa" { 8192 } else { 1024 };
            machine.queue_size = if (*wish).size == 0 { default } else { (*wish).size };
        });
        give::<sys::fid_cq>(out, drop)
    }
}

unsafe extern "C" fn endpoint(_: *mut fid, info: *mut fi_info, out: *mut *mut fid, _: *mut c_void) -> c_int {
    unsafe extern "C" fn getopt(_: *mut fid, _: c_int, _: c_int, _: *mut c_void, _: *mut usize) -> c_int {
        -FI_EOPNOTSUPP
    }
    // SAFETY: as for `fabric`.
    unsafe {
        let [all, sending, receiving] =
            [(*info).caps, (*(*info).tx_attr).caps, (*(*info).rx_attr).caps].map(|caps| caps & FI_HMEM != 0);
        if (sending || receiving) && !all {
            return -sys::FI_ENODATA;
        }
        MACHINE.with_borrow_mut(|machine| {
            machine.sends_from_device = sending;
            machine.pins_in_mid_call = machine.stack == c"cxi" && receiving || machine.stack == RXM && all;
        });
        give::<sys::fid_ep>(out, |it| (*it).ops = leak(sys::fi_ops_ep { _unused: [0; 2], getopt, setopt }))
    }
}

unsafe extern "C" fn setopt(
    _: *mut fid,
    _: c_int,
    option: c_int,
    value: *const c_void,
    size: usize,
) -> c_int {
    MACHINE.with_borrow_mut(|machine| {
        if (option, size) != (10, 1) || machine.is_enabled || machine.stack == RXM || !machine.reaches_gpu {
            return -FI_EOPNOTSUPP;
        }
        // SAFETY: the caller's value has one byte.
        machine.may_call_cuda = unsafe { value.cast::<bool>().read() };
        0
    })
}

const RXM: &CStr = c"verbs;ofi_rxm";
const ONE_NIC: &[(&CStr, Listed)] = &[(c"nic0", Listed::V4)];

fn options() -> EndpointOptions {
    EndpointOptions::new(Rank(0), 2, [7; 32], Ipv4Addr::LOCALHOST.into())
}

/// Opens an endpoint for a GPU's memory, and says what the provider has made of that.
fn open_for_gpu(name: &str) -> Result<Machine> {
    let (provider, mut options) = (OfiProvider::named(name), options());
    options.device_memory = Some(DeviceMemory::new("cuda", 0, Address(1 << 30), Bytes::mib(2)));
    provider.device_memory(name, "cuda")?;
    provider.open_port(name, &options).map(|_| MACHINE.take())
}

#[test]
fn efa_gets_rdma_and_no_leave_to_call_cuda() {
    install(c"efa", (2, 1), ONE_NIC);
    let machine = open_for_gpu("efa").unwrap();
    assert!(machine.registers_device_memory && !machine.may_call_cuda);

    install(c"efa", (2, 1), ONE_NIC);
    MACHINE.with_borrow_mut(|machine| machine.reaches_gpu = false);
    let refusal = open_for_gpu("efa").err().unwrap();
    assert!(refusal.to_string().contains("without CUDA's copies"), "{refusal}");
}

#[test]
fn rxm_and_cxi_register_device_memory_and_pin_nothing_in_mid_call() {
    for release in [(1, 17), (2, 1)] {
        for (name, stack) in [("verbs", RXM), ("cxi", c"cxi")] {
            install(stack, release, ONE_NIC);
            let machine = open_for_gpu(name).unwrap();
            assert!(machine.registers_device_memory && !machine.pins_in_mid_call, "{name}");
            assert!(machine.sends_from_device || stack == RXM);
        }
    }
}

#[test]
fn a_completion_queue_has_the_providers_size_and_on_cxi_hpes() {
    for (name, stack, size) in [("efa", c"efa", 8192), ("cxi", c"cxi", 131_072)] {
        install(stack, (2, 1), ONE_NIC);
        assert_eq!(open_for_gpu(name).unwrap().queue_size, size, "{name}");
    }
}

#[test]
fn nics_without_an_ip_address_count_on_infiniband_and_are_named_on_roce() {
    use Listed::{LinkLocal, Native, V4};
    let (first, second, third) = (c"mlx5_0", c"mlx5_1", c"mlx5_2");
    let entries = [
        (first, V4),
        (first, LinkLocal),
        (first, Native),
        (second, LinkLocal),
        (second, Native),
        (third, Native),
    ];
    install(RXM, (2, 1), &entries);
    let catalogue = Catalogue::query(Some("verbs"), Extras::None).unwrap();
    for (fabric, count, format, left_out) in [
        (Fabric::InfiniBand, 3, sys::FI_SOCKADDR_IB, &[][..]),
        (Fabric::Roce, 1, FI_SOCKADDR_IN, &["mlx5_1", "mlx5_2"]),
    ] {
        let ports = [0, 1, 2].map(|index| {
            let (device, pci_address) = (format!("mlx5_{index}"), format!("ffff:0{index}:00.0"));
            RdmaPort { device, number: 1, pci_address, fabric, speed: 400 }
        });
        let (nics, mut options) = (nic::list(&catalogue, &ports, &options()).unwrap(), options());
        assert_eq!(nics.len(), count);
        for nic in nics {
            options.nic = Some(nic.name);
            assert_eq!(nic::choose(&catalogue, &ports, &options).unwrap().unwrap().address_format(), format);
        }
        assert_eq!(nic::Cards::of(&catalogue, &ports, &NicFilter::default()).unwrap().left_out, left_out);

        (options.nic, options.nic_filter) = (None, NicFilter::new("^=mlx5_1,mlx5_2:1"));
        assert_eq!(nic::list(&catalogue, &ports, &options).unwrap().len(), 1);
        assert_eq!(nic::choose(&catalogue, &ports, &options).unwrap().unwrap().name(), "mlx5_0");
        options.nic_filter = NicFilter::new("mlx5_0:2");
        let refusal = nic::choose(&catalogue, &ports, &options).err().unwrap().to_string();
        assert!(refusal.contains("none of the NICs mlx5_0, mlx5_1, mlx5_2"), "{refusal}");
    }
}
