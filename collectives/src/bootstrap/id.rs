//! The 128 bytes that tell ranks where to meet, and let them in.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::str::FromStr;
use std::sync::Mutex;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use weftline_hal_core::net::AddressFamily;
use weftline_hal_core::{Error, Result};
use weftline_hal_support::auth::{self, WIRE_VERSION};
use weftline_hal_support::sockets::{self, Ports, Scope, Socket};

use super::handover::Handover;
use super::message::Verdict;
use super::root::{self, RootThread};
use super::user_secret::UserSecret;
use crate::sync::lock;

const SIZE: usize = 128;
const MAGIC: &[u8; 8] = b"WEFTLINE";
const VERSION: Range<usize> = 8..10;
/// 1 if the id admits only its maker's user.
const FOR_USER: usize = 10;
const SECRET: Range<usize> = 11..43;
/// The root's candidate addresses, as a list in `postcard`'s form.
const ADDRESSES: Range<usize> = 43..120;
const CHECKSUM: Range<usize> = 120..SIZE;

/// The bootstrap roots that this process has started, each with the process id: a forked child inherits the list
/// but no thread.
static ROOTS: Mutex<Vec<(u32, UniqueId, RootThread)>> = Mutex::new(Vec::new());

/// The addresses and the secret of one bootstrap root. One process makes the id and passes it to every rank, by any
/// means.
///
/// Whoever has the id can join. An id serves one communicator, and the process that made it must live until that
/// communicator exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; SIZE]);

impl UniqueId {
    /// Starts a bootstrap root in this process, which need not be a rank.
    ///
    /// The root listens on the interface that `WEFTLINE_IFACE` names, or else on all of this host's addresses,
    /// and on a port within `WEFTLINE_PORTS`. The id has only addresses of `WEFTLINE_FAMILY`, if that is set. A
    /// background thread serves the root until all ranks have joined or one has failed to.
    pub fn new() -> Result<Self> {
        Self::within(None, None)
    }

    /// Like [`Self::new`], with an `interface` and a `family` that take the place of the variables if they are given.
    pub fn within(interface: Option<&str>, family: Option<AddressFamily>) -> Result<Self> {
        Self::open(&scope(interface, family)?, &ports()?, None, false)
    }

    /// Starts a bootstrap root for an id that outsiders may read or replace on its way, as in PyTorch's store. A
    /// rank then needs the id, and also this process's `WEFTLINE_TOKEN` or else its user's secret file. Such a rank
    /// should accept no id that [is not of this sort](Self::is_for_user).
    pub fn for_user(interface: Option<&str>) -> Result<Self> {
        Self::for_user_within(interface, None)
    }

    /// Like [`Self::for_user`], with only addresses of `family` if one is given.
    pub fn for_user_within(interface: Option<&str>, family: Option<AddressFamily>) -> Result<Self> {
        Self::open(&scope(interface, family)?, &ports()?, None, true)
    }

    /// Whether the id comes from [`Self::for_user`].
    pub fn is_for_user(&self) -> bool {
        self.0[FOR_USER] != 0
    }

    /// Starts a bootstrap root on one of this host's network interfaces.
    pub fn on_interface(name: &str) -> Result<Self> {
        Self::within(Some(name), None)
    }

    /// Starts a bootstrap root on one of this host's addresses.
    pub fn on_address(ip: IpAddr) -> Result<Self> {
        if ip.is_unspecified() {
            return Err(Error::invalid(format!("ranks cannot meet at {ip}"))
                .with_hint("give an address of this host that all of them reach"));
        }
        // No firewall is in the way of loopback, so it leaves the open ports to others.
        let ports = if ip.is_loopback() { None } else { ports()? };
        Self::open(&Scope::Address(ip.to_canonical()), &ports, None, false)
    }

    /// Starts a root, and offers the `preferred` address first.
    pub(super) fn open(
        scope: &Scope,
        ports: &Ports,
        preferred: Option<IpAddr>,
        is_for_user: bool,
    ) -> Result<Self> {
        let listeners = scope.listen(ports)?;
        let bound: std::io::Result<Vec<_>> = listeners.iter().map(Socket::local_address).collect();
        let bound = bound.map_err(|cause| Error::system("listening for ranks", cause))?;
        let id = Self::encode(scope.candidates(&bound, preferred), auth::random()?, is_for_user);
        let (key, user) = id.key()?;
        let handover = Handover::unless_saved(user.as_ref(), "", id.addresses()[0].port(), key)?;
        let rendezvous = root::open(listeners, key, handover, false)?;
        let (pid, mut roots) = (std::process::id(), lock(&ROOTS));
        roots.retain(|(owner, _, rendezvous)| *owner != pid || !rendezvous.is_finished());
        roots.push((pid, id, rendezvous));
        Ok(id)
    }

    /// Starts a bootstrap root that only this host can reach.
    pub fn loopback() -> Result<Self> {
        Self::on_address(Ipv4Addr::LOCALHOST.into())
    }

    /// Reads what [`Self::as_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |message: String| {
            Error::invalid(message).with_hint("pass every rank the whole id, as one process made it")
        };
        let id = bytes.try_into().map(Self);
        let id = id.map_err(|_| invalid(format!("a unique id has {SIZE} bytes, not {}", bytes.len())))?;
        if !bytes.starts_with(MAGIC) {
            return Err(invalid("these bytes are not a Weftline unique id".into()));
        }
        let version = u16::from_le_bytes(id.field(VERSION));
        if version != WIRE_VERSION {
            return Err(Error::invalid(format!(
                "the unique id has wire version {version}, not {WIRE_VERSION}"
            ))
            .with_hint("use the same Weftline release in every process"));
        }
        if id.field(CHECKSUM) != id.checksum() || id.addresses().is_empty() {
            return Err(invalid("the unique id is damaged: its checksum is wrong".into()));
        }
        Ok(id)
    }

    /// The id as bytes, to pass to other processes.
    pub fn as_bytes(&self) -> &[u8; SIZE] {
        &self.0
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        postcard::from_bytes(&self.0[ADDRESSES]).unwrap_or_default()
    }

    pub(super) fn secret(&self) -> [u8; 32] {
        self.field(SECRET)
    }

    /// The key that admits a rank, and the user's secret if the key is derived from that.
    pub(super) fn key(&self) -> Result<([u8; 32], Option<UserSecret>)> {
        if !self.is_for_user() {
            return Ok((self.secret(), None));
        }
        UserSecret::derive(&variable("WEFTLINE_TOKEN"), &self.secret())
    }

    /// Ends the root of an id that this process has made and will not use.
    pub(crate) fn abandon(&self, reason: Error) {
        self.take_root_thread().inspect(|root| root.end(Verdict::Refused(reason)));
    }

    /// The root's thread, for the first caller in the process that runs it.
    pub(super) fn take_root_thread(&self) -> Option<RootThread> {
        let mut root_thread = lock(&ROOTS);
        let index =
            root_thread.iter().position(|(owner, id, _)| *owner == std::process::id() && id == self)?;
        Some(root_thread.swap_remove(index).2)
    }

    /// Leaves out the least likely `addresses` if there is no room for all, but keeps some of each family.
    pub(super) fn encode(mut addresses: Vec<SocketAddr>, secret: [u8; 32], is_for_user: bool) -> Self {
        let mut bytes = [0; SIZE];
        while postcard::to_slice(&addresses, &mut bytes[ADDRESSES]).is_err() {
            let drops_ipv6 = addresses.iter().filter(|address| address.is_ipv6()).count() > 1;
            addresses
                .iter()
                .rposition(|address| address.is_ipv6() == drops_ipv6)
                .map(|last| addresses.remove(last));
        }
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[VERSION].copy_from_slice(&WIRE_VERSION.to_le_bytes());
        bytes[FOR_USER] = is_for_user.into();
        bytes[SECRET].copy_from_slice(&secret);
        let checksum = Self(bytes).checksum();
        bytes[CHECKSUM].copy_from_slice(&checksum);
        Self(bytes)
    }

    fn field<const N: usize>(&self, range: Range<usize>) -> [u8; N] {
        std::array::from_fn(|i| self.0[range.start + i])
    }

    fn checksum(&self) -> [u8; 8] {
        let digest = auth::derive(b"checksum", &self.0[..CHECKSUM.start]);
        std::array::from_fn(|i| digest[i])
    }
}

fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().into()
}

/// Where a root listens. The variables stand in for what is not given.
fn scope(interfaces: Option<&str>, family: Option<AddressFamily>) -> Result<Scope> {
    let named = parsed("WEFTLINE_IFACE", |list| Ok(list.to_owned()))?;
    let family = if family.is_some() { family } else { parsed("WEFTLINE_FAMILY", str::parse)? };
    Scope::new(interfaces.or(named.as_deref()), family)
}

fn ports() -> Result<Ports> {
    parsed("WEFTLINE_PORTS", sockets::parse_ports)
}

fn parsed<T>(name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let text = Some(variable(name)).filter(|text| !text.is_empty());
    text.map(|text| parse(&text).map_err(|error| error.during(name))).transpose()
}

/// As its bytes, secret included.
impl Serialize for UniqueId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0[..].serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for UniqueId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// Hexadecimal, secret included.
impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").field("addresses", &self.addresses()).finish_non_exhaustive()
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 2 * SIZE).ok_or_else(|| {
            Error::invalid(format!("a unique id is written as {} hexadecimal digits", 2 * SIZE))
        })?;
        Self::from_bytes(&digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect::<Vec<_>>())
    }
}
