//! The endpoint. A short message is copied into a [packet]. A long one moves once its receive is known: it
//! is written into a [slot](slots), or else offered in a packet. The receiver of an offer asks for a write, or reads the
//! message, or posts receives of the exact size and pulls it, whichever is the first that all ranks can do.
//!
//! So a provider never holds a long message for which there is no receive, and never truncates one.
//! Several providers stall other traffic in the first case, and lose the connection in the second.

mod packet;
mod receiving;
mod sending;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use once_cell::sync::OnceCell;
use weftline_hal_core::exec::Keep;
use weftline_hal_core::net::{Completion, DeviceMemory, Endpoint, EndpointOptions, Request};
use weftline_hal_core::{Address, Bytes, Error, ErrorKind, Rank, Result};
use weftline_hal_support::auth;
use weftline_hal_support::matching::Matcher;
use weftline_hal_support::wait::Backoff;

use self::packet::{Arrival, MessageId, PACKET_SIZE, Unsent};
use self::slots::Slots;
use crate::port::{Exposure, Port};
use crate::queue::{Lent, Queue};

/// The packet buffers for each direction.
const BUFFERS: usize = 64;
/// How long closing waits for the last packets to reach their peers.
const LINGER: Duration = Duration::from_secs(1);
/// How long closing waits where the provider does not report that the last packets have arrived.
const RESEND_LINGER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum Purpose {
    /// A buffer that waits for a packet.
    Inbox(usize),
    /// A buffer whose packet is leaving. The packet `is_owed` if a request was reported complete before the packet
    /// had left.
    Outbox { buffer: usize, to: Rank, is_owed: bool },
    /// A piece of the long message with this number.
    Piece(u32),
}

/// A long message, at either end.
struct Transfer {
    peer: Rank,
    request: Request,
    /// The length as sent.
    size: Bytes,
    /// The pieces in flight.
    pieces: usize,
    /// The sender's number for the message, if the sender must be told when the message has been read.
    read_from: Option<u32>,
    /// The message, if this is a send or a slot.
    id: Option<MessageId>,
}

impl Transfer {
    fn new(peer: Rank, request: Request, size: Bytes) -> Self {
        Self { peer, request, size, pieces: 0, read_from: None, id: None }
    }
}

/// What precedes the provider's own name in an address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Abilities {
    address_format: u32,
    has_rma: u16,
    writes: u16,
    max_message: u64,
    /// Identifies the process if the provider allows only one rank per process, and is 0 otherwise.
    lone_process: u64,
}

pub struct OfiEndpoint {
    queue: Queue<Purpose>,
    rank: Rank,
    size: usize,
    job: u64,
    name: Vec<u8>,
    /// This rank's abilities, and once the peers are set, the abilities that all ranks have.
    abilities: Abilities,
    /// The provider's number for each rank.
    peers: Vec<u64>,
    /// Device memory, whose messages never pass through a packet buffer.
    device_memory: Option<DeviceMemory>,
    buffers: Arc<Lent<u8>>,
    free_buffers: Vec<usize>,
    unsent: VecDeque<Unsent>,
    /// How many packets must still get through before the endpoint may close.
    owed: usize,
    /// The numbers of the next messages, by peer and tag.
    next_out: HashMap<(Rank, u16), u32>,
    next_in: HashMap<(Rank, u16), u32>,
    /// Messages that overtook others, by peer, tag and number.
    early: HashMap<MessageId, Arrival>,
    matcher: Matcher<Arrival>,
    transfers: HashMap<u32, Transfer>,
    last_transfer: u32,
    slots: Slots,
    next_piece_tag: u64,
    /// The peers that an operation has failed to reach.
    unreachable: HashMap<Rank, Error>,
    finished: Vec<Completion>,
    failure: Option<Error>,
    backoff: Backoff,
}

// SAFETY: the pointers name registered memory, which is not tied to a thread.
unsafe impl Send for OfiEndpoint {}

impl OfiEndpoint {
    pub fn new(mut port: Port, options: &EndpointOptions) -> Result<Self> {
        let entry = port.entry();
        if entry.max_message() < PACKET_SIZE {
            let (stack, most) = (entry.stack(), Bytes(entry.max_message()));
            return Err(Error::unsupported(format!("{stack} carries messages of only {most}")));
        }
        // Endpoints of shm in one process share their mappings, so closing one crashes the others.
        let lone_process = if entry.stack() == "shm" { process_key()? } else { 0 };
        let abilities = Abilities {
            lone_process,
            address_format: entry.address_format(),
            has_rma: entry.has_rma().into(),
            writes: port.writes.into(),
            max_message: entry.max_message() as u64,
        };
        // The other half of the provider's receives is for long messages.
        let inboxes = (entry.receive_depth() / 2).clamp(1, BUFFERS);
        let buffers = Lent::new(2 * BUFFERS * PACKET_SIZE);
        port.hold(buffers.clone());
        // SAFETY: the port holds the buffers.
        unsafe { port.register(buffers.at(0), 2 * BUFFERS * PACKET_SIZE, Exposure::None, None) }?;
        let mut endpoint = Self {
            name: port.name()?,
            queue: Queue::new(port),
            rank: options.rank,
            size: options.size,
            job: bytemuck::pod_read_unaligned(&auth::derive(&options.secret, b"libfabric")[..8]),
            abilities,
            peers: Vec::new(),
            device_memory: options.device_memory.clone(),
            buffers,
            free_buffers: (BUFFERS..2 * BUFFERS).collect(),
            unsent: VecDeque::new(),
            owed: 0,
            next_out: HashMap::new(),
            next_in: HashMap::new(),
            early: HashMap::new(),
            matcher: Matcher::default(),
            transfers: HashMap::new(),
            last_transfer: u32::from_ne_bytes(auth::random()?),
            slots: Slots::default(),
            // A piece has no header, so its tag is all that a stranger would have to know.
            next_piece_tag: 1 + u64::from(u32::from_ne_bytes(auth::random()?)) % receiving::PIECE_TAGS,
            unreachable: HashMap::new(),
            finished: Vec::new(),
            failure: None,
            backoff: Backoff::default(),
        };
        (0..inboxes).for_each(|buffer| endpoint.open_inbox(buffer));
        Ok(endpoint)
    }

    fn check(&self, peer: Option<Rank>, request: &Request) -> Result<()> {
        request.check(peer, self.peers.len())?;
        self.queue.port.region(request.data, request.size.0)?;
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn is_on_device(&self, request: &Request) -> bool {
        self.queue.port.region(request.data, request.size.0).is_ok_and(|region| region.is_on_device)
    }

    fn turn(&mut self) -> Result<()> {
        self.queue.turn()?;
        while let Some((purpose, outcome)) = self.queue.done.pop_front() {
            self.backoff.reset();
            match purpose {
                Purpose::Inbox(buffer) => {
                    match outcome {
                        Ok(length) => self.read_packet(buffer, length)?,
                        // A sender that is lost in the middle of a packet takes the receive with it.
                        Err(error) => tracing::debug!("a packet was not received: {error}"),
                    }
                    self.open_inbox(buffer);
                    if self.queue.done.back().is_some_and(|(_, outcome)| outcome.is_err()) {
                        // The provider may refuse the receive at once, again and again.
                        break;
                    }
                }
                Purpose::Outbox { buffer, to, is_owed } => {
                    self.free_buffers.push(buffer);
                    self.owed -= usize::from(is_owed);
                    // The peer may have closed because it has all that it needs.
                    if let Err(error) = outcome {
                        self.unreachable.entry(to).or_insert(error);
                    }
                }
                Purpose::Piece(transfer) => self.finish_piece(transfer, outcome)?,
            }
        }
        while let Some(transfer) = self.queue.written.pop_front() {
            self.backoff.reset();
            self.note_written(transfer)?;
        }
        self.flush();
        Ok(())
    }

    fn writes(&self) -> bool {
        self.abilities.writes != 0
    }

    /// The address and the key by which peers reach a request's memory.
    fn exposed(&self, request: &Request) -> Result<(u64, u64)> {
        let region = self.queue.port.region(request.data, request.size.0)?;
        Ok(((request.data.addr().get() - region.origin) as u64, region.key))
    }

    fn add_transfer(&mut self, transfer: Transfer) -> u32 {
        self.last_transfer = self.last_transfer.wrapping_add(1);
        // A patient receive can outlast a full turn of the numbers.
        while self.transfers.contains_key(&self.last_transfer) {
            self.last_transfer = self.last_transfer.wrapping_add(1);
        }
        self.transfers.insert(self.last_transfer, transfer);
        self.last_transfer
    }

    /// The offsets and lengths in which `size` bytes fit every rank's provider.
    fn pieces(&self, size: usize) -> impl ExactSizeIterator<Item = (usize, usize)> + use<> {
        let most = self.abilities.max_message as usize;
        (0..size).step_by(most).map(move |offset| (offset, most.min(size - offset)))
    }

    fn finish_piece(&mut self, number: u32, outcome: Result<usize>) -> Result<()> {
        let Some(transfer) = self.transfers.get_mut(&number) else { return Ok(()) };
        outcome.map_err(|error| reaching(transfer.peer, error))?;
        transfer.pieces -= 1;
        if transfer.pieces == 0 {
            self.finish_transfer(number);
        }
        Ok(())
    }

    fn finish_transfer(&mut self, number: u32) {
        if let Some(Transfer { peer, request, size, read_from, id, .. }) = self.transfers.remove(&number) {
            id.and_then(|id| self.slots.offered.remove(&id));
            read_from.into_iter().for_each(|transfer| self.report_taken(peer, transfer));
            self.finished.push(Completion { token: request.token, peer, size });
        }
    }
}

/// A key that differs between processes, even if they are in different containers and have the same process id.
fn process_key() -> Result<u64> {
    static KEY: OnceCell<u64> = OnceCell::new();
    let key = KEY.get_or_try_init(|| auth::random().map(u64::from_ne_bytes))?;
    Ok(key ^ u64::from(std::process::id()))
}

fn reaching(peer: Rank, error: Error) -> Error {
    error.during(format!("reaching {peer} through libfabric")).with_peer(peer)
}

fn broken_protocol(peer: Rank) -> Error {
    reaching(peer, Error::new(ErrorKind::Network, "it broke the protocol"))
}

impl Endpoint for OfiEndpoint {
    fn address(&self) -> Vec<u8> {
        [bytemuck::bytes_of(&self.abilities), &self.name].concat()
    }

    fn set_peers(&mut self, addresses: &[Vec<u8>]) -> Result<()> {
        if addresses.len() != self.size {
            return Err(Error::invalid(format!("{} addresses for {} ranks", addresses.len(), self.size)));
        }
        let insert = |(address, peer): (&Vec<u8>, Rank)| {
            let (theirs, name) = (address.split_at_checked(size_of::<Abilities>()))
                .map(|(theirs, name)| (bytemuck::pod_read_unaligned::<Abilities>(theirs), name))
                .filter(|(theirs, _)| theirs.address_format == self.abilities.address_format)
                .filter(|(theirs, _)| theirs.max_message >= PACKET_SIZE as u64)
                .ok_or_else(|| reaching(peer, Error::unsupported("it has another kind of address")))?;
            if peer != self.rank
                && theirs.lone_process != 0
                && theirs.lone_process == self.abilities.lone_process
            {
                return Err(reaching(
                    peer,
                    Error::unsupported("this provider needs each rank in a process of its own"),
                ));
            }
            self.abilities.has_rma &= theirs.has_rma;
            self.abilities.writes &= theirs.writes;
            self.abilities.max_message = self.abilities.max_message.min(theirs.max_message);
            self.queue.port.insert(name).map_err(|error| reaching(peer, error))
        };
        self.peers = addresses.iter().zip((0..).map(Rank)).map(insert).collect::<Result<_>>()?;
        Ok(())
    }

    unsafe fn register(&mut self, data: NonNull<u8>, size: Bytes, owner: Keep) -> Result<()> {
        self.queue.port.hold(owner);
        let device = self.device_memory.as_ref().filter(|device| device.holds(data));
        // SAFETY: the port holds the memory's owner.
        unsafe { self.queue.port.register(data, size.0, Exposure::Full, device) }
    }

    unsafe fn add_source(&mut self, address: Address, size: Bytes) -> Result<()> {
        let (Some(device), Some(data)) = (&self.device_memory, NonNull::new(address.pointer())) else {
            return Err(Error::unsupported("the endpoint does not reach device memory"));
        };
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.queue.port.register(data, size.0, Exposure::Source, Some(device)) };
        outcome.inspect_err(|_| self.remove_source(address))
    }

    fn remove_source(&mut self, address: Address) {
        self.queue.port.remove_source(address.0 as usize);
    }

    unsafe fn send(&mut self, to: Rank, request: Request) -> Result<()> {
        self.check(Some(to), &request)?;
        self.backoff.reset();
        self.start_send(to, request)
    }

    unsafe fn receive(&mut self, from: Option<Rank>, request: Request) -> Result<()> {
        self.check(from, &request)?;
        self.backoff.reset();
        let arrival = self.matcher.receive(from, request);
        if let Some(from) = from.filter(|_| self.writes()) {
            self.advertise(from, request, arrival.is_none())?;
        }
        arrival.map_or(Ok(()), |(_, Arrival { header, data })| self.deliver(header, &data, request))
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<()> {
        if self.failure.is_none()
            && let Err(error) = self.turn()
        {
            self.failure = Some(error);
        }
        if !self.finished.is_empty() {
            // What finished before a failure is reported first: it may be all that the caller wanted.
            finished.append(&mut self.finished);
            return Ok(());
        }
        if self.failure.is_none() && !self.unreachable.is_empty() {
            // A slot needs no more of its peer than any other receive: the message may be on its way.
            let moving =
                self.transfers.iter().filter(|&(&number, transfer)| !self.slots.is_own(number, transfer));
            let mut needed = moving.map(|(_, transfer)| transfer.peer);
            self.failure = needed.find_map(|peer| Some(reaching(peer, self.unreachable.get(&peer)?.clone())));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn wait(&mut self, limit: Duration) {
        if self.finished.is_empty() {
            self.backoff.sleep(limit);
        }
    }
}

impl Drop for OfiEndpoint {
    fn drop(&mut self) {
        // An endpoint that cannot be closed cannot be flushed by closing it either, and its provider may
        // still have to send again what it has reported as sent.
        let may_resend = !self.peers.is_empty() && self.queue.port.entry().must_stay_connected();
        let deadline = Instant::now() + if may_resend { RESEND_LINGER } else { LINGER };
        while self.failure.is_none()
            && self.turn().is_ok()
            && (may_resend || self.owed > 0)
            && Instant::now() < deadline
        {
            self.backoff.sleep(LINGER);
        }
        self.queue.port.is_interrupted = !self.transfers.is_empty();
    }
}
