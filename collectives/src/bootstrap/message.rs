//! What travels on bootstrap connections: frames of a 32-bit length and a `postcard` message.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weftline_hal_core::{Error, Rank, Result};

use super::UniqueId;
use super::peer::{Fate, Name, Peer};

/// The most bytes in a request, a reply or a notice, and in all the values of one `all_gather`.
pub(super) const MAX_BODY: usize = 64 << 20;
/// The most ranks in a communicator.
pub const MAX_RANKS: usize = 1 << 16;
/// Leaves room for the lengths and names around the bodies.
const MAX_FRAME: usize = MAX_BODY + (1 << 20);

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// From a rank to the bootstrap root.
    Arrival(Arrival),
    /// The root's answer to an arrival. The communicator's secret is derived from the salt. Unless the connection
    /// is `held`, it now closes.
    Admitted { salt: [u8; 32], held: bool },
    /// How the rendezvous has ended, from the root or from a neighbour.
    Verdict(Verdict),
    /// The same from the root, on a connection of its own, for the rank with this token.
    CallBack { to: u64, verdict: Verdict },
    /// From a running job to the root: asks who is waiting, and sends the ranks with these numbers on.
    Recruit(Vec<(Rank, Summons)>),
    /// The answer to that: each rank that is waiting, and the size of the job that it expects.
    Waiting(Vec<(Rank, usize)>),
    /// Opens a link between two processes, and says who has dialled.
    Hello { node: Name, host: Name },
    /// Says between which ranks the link's next messages go.
    Route(Route),
    /// The sender's process is exiting.
    Exiting,
    /// The last message on a link.
    Closing,
    /// Opens an edge of the tree. Each end sends one.
    Neighbour { rank: Rank, has_roster: bool },
    /// Says that the rank which was addressed is gone, or is to be taken for gone.
    Absent(Fate),
    /// An event, which is flooded through the tree.
    Event(Event),
    /// Tells a rank that is leaving that its goodbye has been passed on.
    Farewell,
    /// One rank's value for a gather, on its way up the tree.
    Contribution { round: u64, from: Rank, value: Contribution },
    /// Says that a rank's deadline for a gather has come. It goes up the tree.
    Overdue { round: u64 },
    /// The result of a gather, flooded from the root of the tree.
    Gathered { round: u64, values: Vec<Vec<u8>> },
    /// A request for the rank with the token `to`, on a connection of its own.
    Request { to: u64, from: Rank, body: Vec<u8> },
    /// The answer to a request, after which the connection closes.
    Reply(Result<Vec<u8>>),
}

/// The tokens of a message's receiver and sender.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Route {
    pub to: u64,
    pub from: u64,
}

/// How a rank's rendezvous has ended.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Verdict {
    /// All have arrived, and this is their list.
    Met(Vec<Peer>),
    Refused(Error),
    /// A running job takes the rank in.
    Summoned(Summons),
    /// This root has ended, and the rank is to look for the next at the same address.
    Again,
}

/// Where a running job wants a newcomer.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Summons {
    pub id: UniqueId,
    pub rank: Rank,
    pub size: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Arrival {
    pub rank: Rank,
    pub size: usize,
    pub peer: Peer,
    /// Whether the rank listens on all of its host's addresses.
    pub is_everywhere: bool,
    /// Why the rank cannot take part, if it cannot. Such a rank arrives all the same, so that the others need not
    /// wait for it.
    pub failure: Option<Error>,
    /// The id of the joining thread, which tells that thread's second attempt from another's claim to the same rank.
    pub thread: i32,
    /// What is left of the rank's timeout.
    pub patience: Duration,
    /// How long the rank's host may be silent.
    pub silence: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Contribution {
    pub stage: String,
    pub bytes: Vec<u8>,
}

/// Something that every rank must hear of.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Event {
    Gone {
        rank: Rank,
        fate: Fate,
    },
    /// The rank takes part in nothing more, but keeps its place in the tree until it is gone.
    Resigned {
        rank: Rank,
        fate: Fate,
    },
    Failed {
        from: Rank,
        error: Error,
    },
    GatherFailed(Error),
    Notice {
        from: Rank,
        number: u64,
        body: Vec<u8>,
    },
}

/// An encoded message, which many connections can queue without copying.
#[derive(Clone)]
pub(super) struct Frame(Arc<Vec<u8>>);

impl Frame {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn encode(&self) -> Frame {
        let mut bytes = postcard::to_extend(self, vec![0; 4]).expect("messages are plain data");
        let length = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        Frame(Arc::new(bytes))
    }

    /// The first message in `bytes` and the length of its frame, if all of it is there.
    pub fn decode(bytes: &[u8]) -> io::Result<Option<(Self, usize)>> {
        let invalid = |message| io::Error::new(ErrorKind::InvalidData, message);
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME {
            return Err(invalid(format!("a frame of {length} bytes is over the limit of {MAX_FRAME}")));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(|cause| invalid(format!("a bad frame: {cause}")))?;
        Ok(Some((message, 4 + length)))
    }
}

/// Refuses a body that no frame can hold.
pub(super) fn check_size(what: &str, size: usize) -> Result<()> {
    if size > MAX_BODY {
        return Err(Error::invalid(format!("{what} has {size} bytes, over the limit of {MAX_BODY}")));
    }
    Ok(())
}
