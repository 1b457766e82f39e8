//! The receiver's side: puts messages back in order, and brings each to its receive.

use weftline_hal_core::net::{Completion, Request};
use weftline_hal_core::{Bytes, Rank, Result};

use super::packet::{Arrival, Header, PACKET_SIZE, PACKET_TAG};
use super::{OfiEndpoint, Purpose, Transfer, broken_protocol};
use crate::queue::{Operation, Verb};

/// Where the tags of pieces start again from 1. Every provider matches on at least 32 bits.
pub(super) const PIECE_TAGS: u64 = 1 << 31;

impl OfiEndpoint {
    pub(super) fn open_inbox(&mut self, buffer: usize) {
        let (verb, data) = (Verb::Receive { tag: PACKET_TAG }, self.buffers.at(buffer * PACKET_SIZE));
        // SAFETY: the buffer is read only between one receive and the next.
        unsafe {
            self.queue.submit(Operation { verb, data, size: PACKET_SIZE, purpose: Purpose::Inbox(buffer) })
        };
    }

    pub(super) fn read_packet(&mut self, buffer: usize, length: usize) -> Result<()> {
        let start = self.buffers.at(buffer * PACKET_SIZE);
        // SAFETY: the buffer's receive has completed, and the next is posted after this call.
        let packet = unsafe { std::slice::from_raw_parts(start.as_ptr(), length.min(PACKET_SIZE)) };
        let parts = (packet.split_at_checked(size_of::<Header>()))
            .map(|(header, data)| (bytemuck::pod_read_unaligned::<Header>(header), data))
            .filter(|(header, _)| header.job == self.job && (header.from as usize) < self.peers.len());
        let Some((header, data)) = parts else {
            tracing::debug!("dropping a packet that is not from this job");
            return Ok(());
        };
        match header.kind {
            Header::MESSAGE if data.len() == header.size as usize => self.order(header, data)?,
            Header::OFFER if self.is_superseded(&header) => {}
            Header::OFFER if header.size > 0 => self.order(header, &[])?,
            Header::PULL | Header::TAKEN => self.hear_answer(header)?,
            Header::SLOT if self.writes() => self.hear_of_slot(header),
            _ => return Err(broken_protocol(Rank(header.from))),
        }
        Ok(())
    }

    pub(super) fn order(&mut self, header: Header, data: &[u8]) -> Result<()> {
        let (from, tag) = (Rank(header.from), header.tag);
        let mut next = self.next_in.get(&(from, tag)).copied().unwrap_or(0);
        if header.number != next {
            self.early.insert(header.id(), Arrival { header, data: data.to_vec() });
            return Ok(());
        }
        self.admit(header, data)?;
        next = next.wrapping_add(1);
        while let Some(Arrival { header, data }) = self.early.remove(&(from, tag, next)) {
            self.admit(header, &data)?;
            next = next.wrapping_add(1);
        }
        self.next_in.insert((from, tag), next);
        Ok(())
    }

    fn admit(&mut self, header: Header, data: &[u8]) -> Result<()> {
        let (from, tag) = (Rank(header.from), header.tag.into());
        match self.matcher.claim(from, tag) {
            Some(request) => self.deliver(header, data, request)?,
            None => self.matcher.keep(from, tag, Arrival { header, data: data.to_vec() }),
        }
        Ok(())
    }

    /// Completes the receive of a message that is short or already in place, or starts to move a long one there.
    pub(super) fn deliver(&mut self, header: Header, data: &[u8], request: Request) -> Result<()> {
        self.close_slot(&header);
        let (peer, size) = (Rank(header.from), Bytes(header.size as usize));
        match header.kind {
            Header::OFFER => return self.fetch(header, request),
            Header::MESSAGE if self.is_on_device(&request) => {
                self.failure.get_or_insert(broken_protocol(peer));
                return Ok(());
            }
            // SAFETY: the message and the receive both hold that many bytes, and the receive's memory is ours until it
            // completes.
            Header::MESSAGE => unsafe {
                request.data.as_ptr().copy_from_nonoverlapping(data.as_ptr(), size.min(request.size).0);
            },
            _ => {}
        }
        self.finished.push(Completion { token: request.token, peer, size });
        Ok(())
    }

    /// Starts to move an offered message to its receive.
    fn fetch(&mut self, offer: Header, request: Request) -> Result<()> {
        let (peer, size) = (Rank(offer.from), Bytes(offer.size as usize));
        let kept = size.min(request.size).0;
        let (pieces, reads) = (self.pieces(kept), self.abilities.has_rma != 0 && !self.writes());
        let read_from = reads.then_some(offer.transfer);
        let transfer = self.add_transfer(Transfer {
            pieces: pieces.len(),
            read_from,
            ..Transfer::new(peer, request, size)
        });
        let pull = Header { kind: Header::PULL, size: kept as u32, transfer, offer: offer.transfer, ..offer };
        if self.writes() {
            let (address, key) = self.exposed(&request)?;
            self.send_packet(peer, Header { address, key, ..pull }, None);
            return Ok(());
        }
        let first_tag = if self.next_piece_tag < PIECE_TAGS { self.next_piece_tag } else { 1 };
        self.next_piece_tag = first_tag + pieces.len() as u64;
        for ((offset, size), tag) in pieces.zip(first_tag..) {
            let (from, address) = (self.peers[peer.index()], offer.address.wrapping_add(offset as u64));
            let verb =
                if reads { Verb::Read { from, address, key: offer.key } } else { Verb::Receive { tag } };
            let data = request.data.map_addr(|start| start.saturating_add(offset));
            // SAFETY: the piece lies in the receive, which completes only after all of its pieces.
            unsafe { self.queue.submit(Operation { verb, data, size, purpose: Purpose::Piece(transfer) }) };
        }
        if !reads {
            self.send_packet(peer, Header { key: first_tag, ..pull }, None);
        }
        Ok(())
    }
}
