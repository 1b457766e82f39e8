//! Whether to tie sockets to an interface's device, so that their traffic leaves by it whatever the routes say.
//!
//! A tied socket also receives from that device alone, and the kernel resets its connection if a packet comes by another.

use std::sync::Once;

use if_addrs::{IfAddr, Interface};

use super::interfaces::usable;

/// The device behind an interface, if the routes could send its traffic by another and a tie is safe.
pub(super) fn device_to_tie(interface: &Interface) -> Option<String> {
    let mut rivals = usable().ok()?;
    rivals.retain(|other| device(other) != "lo" && device(other) != device(interface));
    if let Some(rival) = rivals.iter().find(|rival| may_claim(rival, interface)) {
        static WARNING: Once = Once::new();
        let (name, rival) = (&interface.name, &rival.name);
        WARNING.call_once(|| {
            tracing::warn!(
                "{rival} has the subnet of {name} and may answer for its address, so the routes choose the interface; to \
                 keep traffic on {name}, set net.ipv4.conf.all.arp_ignore=1 and net.ipv4.conf.all.arp_announce=2"
            );
        });
        return None;
    }
    (device(interface) != "lo" && !rivals.is_empty()).then(|| device(interface).into())
}

/// An alias such as `eth0:1` belongs to `eth0`.
fn device(interface: &Interface) -> &str {
    interface.name.split(':').next().unwrap_or_default()
}

/// Whether peers may come to send to `rival` what is meant for `interface`. By default, Linux gives any of its IPv4
/// addresses in the ARP replies and requests of any device.
fn may_claim(rival: &Interface, interface: &Interface) -> bool {
    let (IfAddr::V4(theirs), IfAddr::V4(ours)) = (&rival.addr, &interface.addr) else { return false };
    // The kernel takes the greater of the device's value and that for all.
    let setting = |name: &str| {
        let read = |scope| std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}")).ok();
        ["all", device(rival)].into_iter().filter_map(|scope| read(scope)?.trim().parse::<u8>().ok()).max()
    };
    rival.is_oper_up()
        && theirs.ip & theirs.netmask == ours.ip & theirs.netmask
        && !(matches!(setting("arp_ignore"), Some(1 | 2 | 8)) && setting("arp_announce") == Some(2))
}
