//! What an `ncclUniqueId` holds, which depends on `NCCL_COMM_ID`.

use std::collections::BTreeSet;
use std::sync::Mutex;

use weftline::{Builder, Communicator, Error, ErrorKind, Rank, Result, UniqueId};
use weftline_hal_support::auth;

use super::network::{self, interface};
use super::variables::{describe, variable};
use crate::boundary::lock;

const SIZE: usize = 128;
/// The start of an id that holds a root address. A [`Serial`] follows, then the address as text, and then zeros.
const ADDRESS_MARK: &[u8] = b"WEFTROOT";

/// Random bytes that tell one id with an address from another. They are no secret.
type Serial = [u8; 8];

/// Those of the ids that this process has made.
static OWN_SERIALS: Mutex<BTreeSet<Serial>> = Mutex::new(BTreeSet::new());

/// Where ranks meet. Either way, only those that have the user's secret get in.
#[derive(Clone)]
pub enum Rendezvous {
    /// At a root that the id's maker has started.
    Id(UniqueId),
    /// At a `host:port`, where a root is started for each communicator in turn. Ranks need not have the same id.
    Address(String, Serial),
}

impl Rendezvous {
    /// Starts a root in this process, at the addresses that the variables allow.
    pub fn start_root() -> Result<UniqueId> {
        UniqueId::for_user_within(interface()?.as_deref(), network::family()?)
    }

    /// The bytes of a new id.
    pub fn make_id() -> Result<[u8; SIZE]> {
        let Some(theirs) = variable("NCCL_COMM_ID") else {
            return Ok(*Self::start_root()?.as_bytes());
        };
        let (name, address) =
            variable("WEFTLINE_ROOT").map_or(("NCCL_COMM_ID", theirs), |ours| ("WEFTLINE_ROOT", ours));
        let serial = auth::random()?;
        lock(&OWN_SERIALS).insert(serial);
        Self::encode(&address, serial).map_err(|error| error.during(describe(name)))
    }

    fn encode(address: &str, serial: Serial) -> Result<[u8; SIZE]> {
        let room = SIZE - ADDRESS_MARK.len() - serial.len();
        let is_port = |port: &str| port.parse::<std::num::NonZeroU16>().is_ok();
        if address.len() > room
            || !address.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && is_port(port))
        {
            return Err(Error::invalid(format!(
                "{address:?} is not a host and a port in at most {room} bytes"
            ))
            .with_hint("write host:port, such as node0:29400 or [fd00::1]:29400"));
        }
        let bytes = [ADDRESS_MARK, &serial, address.as_bytes()].concat();
        Ok(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
    }

    /// Reads what [`Self::make_id`] gave, in this process or another.
    pub fn from_id(bytes: &[u8; SIZE]) -> Result<Self> {
        if let Some((&serial, text)) = bytes.strip_prefix(ADDRESS_MARK).and_then(<[u8]>::split_first_chunk) {
            return Ok(Self::Address(String::from_utf8_lossy(text).trim_end_matches('\0').into(), serial));
        }
        let id = UniqueId::from_bytes(bytes)?;
        // Whoever can write to the program's store could have put the id of their own bootstrap root there.
        if !id.is_for_user() {
            return Err(Error::invalid("the unique id does not come from ncclGetUniqueId"));
        }
        Ok(Self::Id(id))
    }

    /// Joins as one of `size` ranks.
    pub fn connect(self, builder: Builder, rank: u32, size: usize) -> Result<Communicator> {
        let (address, serial) = match self {
            Self::Id(id) => return builder.connect(id, rank, size),
            // A rank that is alone meets nobody, and must not take the port from ranks that do.
            Self::Address(..) if size == 1 => return builder.connect(UniqueId::loopback()?, rank, size),
            Self::Address(address, serial) => (address, serial),
        };
        let communicator = builder.root(&address).connect_at_root(rank, size)?;
        let is_own = lock(&OWN_SERIALS).contains(&serial);
        match stray(&communicator.exchange((serial, is_own))?) {
            None => Ok(communicator),
            Some(stray) => {
                let message =
                    format!("{stray} has the id of another communicator, which also meets at {address}");
                Err(Error::new(ErrorKind::Mismatch, message)
                    .with_peer(stray)
                    .with_hint("unset NCCL_COMM_ID, or make one communicator at a time"))
            }
        }
    }
}

/// A rank that has come to the wrong communicator, given each rank's serial and whether its process made that id.
///
/// Groups that form at the same time, as PyTorch's may, would otherwise mix at the address and reduce each other's data.
/// There each rank 0 hands its id out. So if rank 0 has made its id, every other id must come from one of these ranks.
fn stray(ids: &[(Serial, bool)]) -> Option<Rank> {
    let made_here = BTreeSet::from_iter(ids.iter().filter(|(_, is_own)| *is_own).map(|(serial, _)| serial));
    let index = ids.iter().position(|(serial, _)| !made_here.contains(serial))?;
    (index > 0).then_some(Rank(index as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_holds_a_host_and_a_port() {
        for address in ["node0:1", "[fe80::1%eth0]:29400", &format!("{}:65535", "n".repeat(106))] {
            let read = Rendezvous::from_id(&Rendezvous::encode(address, [0; 8]).unwrap());
            assert!(matches!(read, Ok(Rendezvous::Address(read, _)) if read == address), "{address}");
        }
        for bad in
            ["node0", ":1", "node0:0", "node0:65536", "[fd00::1]", &format!("{}:65535", "n".repeat(107))]
        {
            let error = Rendezvous::encode(bad, [0; 8]).unwrap_err();
            assert!(error.to_string().contains("write host:port"), "{bad}");
        }
    }

    #[test]
    fn ids_may_come_from_any_ranks_or_from_launchers_but_not_from_another_groups_rank() {
        // A letter is an id, and its capital is the rank that made it.
        let stray_in = |ranks: &str| {
            stray(&Vec::from_iter(
                ranks.bytes().map(|id| ([id.to_ascii_lowercase(); 8], id.is_ascii_uppercase())),
            ))
        };
        for sound in ["ABCD", "Aaaa", "aaAa", "AaBb", "aaaa", "aabb"] {
            assert_eq!(stray_in(sound), None, "{sound}");
        }
        assert_eq!(stray_in("Aabb"), Some(Rank(2)));
    }
}
