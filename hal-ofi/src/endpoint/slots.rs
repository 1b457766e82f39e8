//! Slots: receives whose memory is advertised to the sender before their messages exist. The sender writes such a
//! message into place, and the write's own completion tells the receiver. Nothing else crosses the network meanwhile.
//!
//! A slot takes only a message of exactly its size, since a completion does not say how much was written. Any other
//! message travels as if there were no slot. A sender that has not heard of the slot yet offers its message. The receiver
//! ignores that offer, and the sender writes when the advertisement comes.

use std::collections::HashMap;

use weftline_hal_core::net::Request;
use weftline_hal_core::{Rank, Result};

use super::packet::{Header, MessageId, SHORT};
use super::{OfiEndpoint, Purpose, Transfer};
use crate::queue::{Operation, Verb};

#[derive(Default)]
pub(super) struct Slots {
    /// The numbers of the messages that the next receives will get, by peer and tag.
    next_receive: HashMap<(Rank, u16), u32>,
    /// The transfers that stand for this rank's slots.
    own: HashMap<MessageId, u32>,
    /// The advertisements of messages that this rank has yet to send.
    pub theirs: HashMap<MessageId, Header>,
    /// The transfers of the messages that this rank has offered, and for which a slot may yet be advertised.
    pub offered: HashMap<MessageId, u32>,
}

impl Slots {
    /// Whether the transfer with this number stands for one of this rank's slots.
    pub fn is_own(&self, number: u32, transfer: &Transfer) -> bool {
        transfer.id.is_some_and(|id| self.own.get(&id) == Some(&number))
    }
}

impl OfiEndpoint {
    /// Numbers a receive from `from`, and advertises it if it is long and its message `is_unknown`.
    pub(super) fn advertise(&mut self, from: Rank, request: Request, is_unknown: bool) -> Result<()> {
        let (tag, size) = (request.tag as u16, request.size);
        let next = self.slots.next_receive.entry((from, tag)).or_default();
        let number = std::mem::replace(next, next.wrapping_add(1));
        let id = (from, tag, number);
        let is_long = size.0 > SHORT || self.is_on_device(&request);
        if !is_long || !is_unknown || self.early.contains_key(&id) || self.pieces(size.0).len() > 1 {
            return Ok(());
        }
        let (address, key) = self.exposed(&request)?;
        let transfer = self.add_transfer(Transfer { id: Some(id), ..Transfer::new(from, request, size) });
        self.slots.own.insert(id, transfer);
        let header = Header {
            kind: Header::SLOT,
            tag,
            number,
            size: size.0 as u32,
            transfer,
            address,
            key,
            ..Header::default()
        };
        self.send_packet(from, header, None);
        Ok(())
    }

    /// Whether the message of an offer comes, or has come, by a write into a slot.
    pub(super) fn is_superseded(&self, offer: &Header) -> bool {
        let id @ (from, tag, number) = offer.id();
        let next = self.next_in.get(&(from, tag)).copied().unwrap_or(0);
        let slot = self.slots.own.get(&id).and_then(|transfer| self.transfers.get(transfer));
        slot.map_or(is_before(number, next), |slot| slot.size.0 == offer.size as usize)
    }

    /// Forgets the slot of a message that is being delivered, if it has one.
    pub(super) fn close_slot(&mut self, message: &Header) {
        if let Some(transfer) = self.slots.own.remove(&message.id()) {
            self.transfers.remove(&transfer);
        }
    }

    /// Acts on the completion of a peer's write, which names `transfer`.
    pub(super) fn note_written(&mut self, transfer: u32) -> Result<()> {
        match self.transfers.get(&transfer) {
            Some(slot @ &Transfer { id: Some((from, tag, number)), size, .. })
                if self.slots.is_own(transfer, slot) =>
            {
                let (kind, size) = (Header::WRITTEN, size.0 as u32);
                self.order(Header { kind, tag, from: from.0, number, size, ..Header::default() }, &[])
            }
            Some(Transfer { id: None, pieces: 1.., .. }) => self.finish_piece(transfer, Ok(0)),
            _ => {
                tracing::debug!("ignoring a write that no receive has asked for");
                Ok(())
            }
        }
    }

    pub(super) fn hear_of_slot(&mut self, slot: Header) {
        let id @ (peer, tag, number) = slot.id();
        if !is_before(number, self.next_out.get(&(peer, tag)).copied().unwrap_or(0)) {
            self.slots.theirs.insert(id, slot);
        } else if let Some(transfer) = self.slots.offered.remove(&id) {
            self.fill(transfer, &slot);
        }
    }

    /// Takes the slot for a message that is being sent, if one of its size is known.
    pub(super) fn take_slot(&mut self, id: MessageId, request: &Request) -> Option<Header> {
        self.slots.theirs.remove(&id).filter(|slot| slot.size as usize == request.size.0)
    }

    /// Writes a send into `slot`, if their sizes are equal.
    pub(super) fn fill(&mut self, number: u32, slot: &Header) {
        let fits = |transfer: &&mut Transfer| transfer.pieces == 0 && transfer.size.0 == slot.size as usize;
        let Some(transfer) = self.transfers.get_mut(&number).filter(fits) else { return };
        transfer.pieces = 1;
        let (to, Request { data, size, .. }) = (self.peers[transfer.peer.index()], transfer.request);
        let verb = Verb::Write { to, address: slot.address, key: slot.key, notice: slot.transfer };
        // SAFETY: the send completes only after the write.
        unsafe { self.queue.submit(Operation { verb, data, size: size.0, purpose: Purpose::Piece(number) }) };
    }
}

/// Whether one wrapping number comes before another.
fn is_before(number: u32, other: u32) -> bool {
    number.wrapping_sub(other).cast_signed() < 0
}
