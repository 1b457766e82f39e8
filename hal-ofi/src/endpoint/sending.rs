//! The sender's side: packets, offers, and the pieces that a receiver pulls.

use weftline_hal_core::net::{Completion, Request};
use weftline_hal_core::{Rank, Result};

use super::packet::{Header, PACKET_SIZE, PACKET_TAG, SHORT, Unsent};
use super::{OfiEndpoint, Purpose, Transfer, broken_protocol, reaching};
use crate::queue::{Operation, Verb};

/// Every so many messages of a tag, a short message is offered like a long one. An offered message waits for its
/// receive, which bounds how far a sender can run ahead, and so what the receiver must keep.
const RUN_AHEAD: u32 = 128;

impl OfiEndpoint {
    pub(super) fn start_send(&mut self, to: Rank, request: Request) -> Result<()> {
        if let Some(error) = self.unreachable.get(&to) {
            return Err(reaching(to, error.clone()));
        }
        let (tag, size) = (request.tag as u16, request.size);
        let next = self.next_out.entry((to, tag)).or_default();
        let mut header =
            Header { kind: Header::MESSAGE, tag, number: *next, size: size.0 as u32, ..Header::default() };
        *next = next.wrapping_add(1);
        let is_short = size.0 <= SHORT && !next.is_multiple_of(RUN_AHEAD) && !self.is_on_device(&request);
        let id = (to, tag, header.number);
        let slot = self.take_slot(id, &request);
        if is_short && slot.is_none() {
            self.send_packet(to, header, Some(request));
            return Ok(());
        }
        (header.address, header.key) = self.exposed(&request)?;
        header.transfer = self.add_transfer(Transfer { id: Some(id), ..Transfer::new(to, request, size) });
        match slot {
            Some(slot) => self.fill(header.transfer, &slot),
            None => {
                self.slots.offered.insert(id, header.transfer);
                self.send_packet(to, Header { kind: Header::OFFER, ..header }, None);
            }
        }
        Ok(())
    }

    pub(super) fn report_taken(&mut self, to: Rank, offer: u32) {
        self.send_packet(to, Header { kind: Header::TAKEN, offer, ..Header::default() }, None);
    }

    pub(super) fn send_packet(&mut self, to: Rank, header: Header, request: Option<Request>) {
        self.owed += usize::from(header.kind == Header::TAKEN);
        self.unsent.push_back(Unsent {
            to,
            header: Header { job: self.job, from: self.rank.0, ..header },
            request,
        });
        self.flush();
    }

    /// Hands packets to the provider for as long as there are buffers. Handing its packet over completes a short
    /// send.
    pub(super) fn flush(&mut self) {
        while let Some(&buffer) = self.free_buffers.last()
            && let Some(Unsent { to, header, request }) = self.unsent.pop_front()
        {
            self.free_buffers.pop();
            let (data, mut size) = (self.buffers.at(buffer * PACKET_SIZE), size_of::<Header>());
            // SAFETY: the buffer is free.
            unsafe { data.cast().write_unaligned(header) };
            if let Some(request) = request {
                // SAFETY: the send is short enough for the buffer, and its memory is ours until it completes.
                unsafe { data.add(size).copy_from_nonoverlapping(request.data, request.size.0) };
                size += request.size.0;
                self.owed += 1;
                self.finished.push(Completion { token: request.token, peer: to, size: request.size });
            }
            let purpose =
                Purpose::Outbox { buffer, to, is_owed: request.is_some() || header.kind == Header::TAKEN };
            let verb = Verb::Send { to: self.peers[to.index()], tag: PACKET_TAG };
            // SAFETY: the buffer is not free again until the operation is done.
            unsafe { self.queue.submit(Operation { verb, data, size, purpose }) };
        }
    }

    /// Acts on a receiver's answer to an offer.
    pub(super) fn hear_answer(&mut self, header: Header) -> Result<()> {
        let (peer, wanted) = (Rank(header.from), header.size as usize);
        let (pieces, writes) = (self.pieces(wanted), self.writes());
        let transfer = (self.transfers.get_mut(&header.offer))
            .filter(|transfer| transfer.peer == peer && transfer.pieces == 0 && wanted <= transfer.size.0)
            .ok_or_else(|| broken_protocol(peer))?;
        if header.kind == Header::TAKEN {
            self.finish_transfer(header.offer);
            return Ok(());
        }
        transfer.pieces = pieces.len();
        let (to, purpose) = (self.peers[peer.index()], Purpose::Piece(header.offer));
        let Header { address, key, transfer: notice, .. } = header;
        for ((offset, size), index) in pieces.zip(0..) {
            let verb = match writes {
                true => Verb::Write { to, address: address.wrapping_add(offset as u64), key, notice },
                false => Verb::Send { to, tag: key.wrapping_add(index) },
            };
            // SAFETY: the piece lies in the send, which completes only after all of its pieces.
            unsafe {
                self.queue.submit(Operation { verb, data: transfer.request.data.add(offset), size, purpose })
            };
        }
        Ok(())
    }
}
