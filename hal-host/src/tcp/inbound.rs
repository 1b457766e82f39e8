//! Reads a connection's frames, and puts each message in its receive or in the stash.

use std::io::{self, IoSliceMut, Read};

use weftline_hal_core::net::{Completion, Request};
use weftline_hal_core::{Bytes, Rank};

use super::flow::Receiving;
use super::header::Header;
use super::message::Message;
use super::peer::{Context, Peer};

/// The size of the buffer that all connections are read through.
pub(super) const BUFFER: usize = 64 << 10;
/// How much is read before it is known where it belongs. The rest of a large message skips the buffer.
const LOOKAHEAD: usize = 8 << 10;
/// The most reads of one connection in one poll.
const READS: usize = 32;
/// For how many polls a long message that has no receive stays in the socket. Its receive is often only a step away,
/// and the stash would cost two more copies.
const PATIENCE: u8 = 8;

#[derive(Default)]
pub(super) struct Inbound {
    header: Header,
    /// How much of `header` has arrived, while there is no `body`.
    header_filled: usize,
    body: Option<Body>,
    /// The length of the stream so far, wrapping.
    pub read: u32,
}

/// The message that is arriving.
struct Body {
    /// Where the message goes, if not to the stash.
    receive: Option<Message>,
    size: usize,
    filled: usize,
    /// The polls that are left before the rest is stashed.
    patience: u8,
}

impl Body {
    /// The part of the receive's memory that is yet to be filled.
    fn space(&mut self) -> [&mut [u8]; 2] {
        let Some(receive) = self.receive else { return Default::default() };
        // SAFETY: the receive's memory is ours until it completes.
        receive.ranges(self.filled..self.size).map(|mut range| unsafe { range.as_mut() })
    }
}

impl Inbound {
    /// If a message with this tag is going into the stash of `flow`, sends it to the flow's first receive instead, and
    /// says so. The stash must hold no whole message.
    pub fn divert(&mut self, tag: u16, flow: &mut Receiving) -> bool {
        let body = self.body.as_mut().filter(|body| self.header.tag == tag && body.receive.is_none());
        body.map(|body| body.receive = flow.hand_over(body.filled)).is_some()
    }

    pub fn is_filling_a_receive(&self) -> bool {
        self.body.as_ref().is_some_and(|body| body.receive.is_some())
    }
}

impl Peer {
    /// Takes in what has arrived. An error, the end of the stream included, ends the connection.
    pub(super) fn read(&mut self, buffer: &mut [u8], context: &mut Context) -> io::Result<()> {
        for _ in 0..READS {
            let Some(socket) = self.socket.as_mut().filter(|_| !self.parking.has_heard) else { break };
            let stashing = self.inbound.body.as_mut().filter(|body| body.receive.is_none());
            let buffer = &mut buffer[..if stashing.is_some() { BUFFER } else { LOOKAHEAD }];
            if let Some(body) = stashing.filter(|body| body.patience > 0) {
                body.patience -= 1;
                break;
            }
            let [first, second] = self.inbound.body.as_mut().map(Body::space).unwrap_or_default();
            let direct = first.len() + second.len();
            let outcome = if direct == 0 {
                socket.read(buffer)
            } else {
                rustix::io::readv(socket, &mut [first, second, buffer].map(IoSliceMut::new))
                    .map_err(Into::into)
            };
            let count = match outcome {
                Ok(0) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection"));
                }
                Ok(count) => count,
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    break;
                }
                Err(error) => return Err(error),
            };
            self.inbound.read = self.inbound.read.wrapping_add(count as u32);
            self.advance_body(count.min(direct), context);
            self.parse(&buffer[..count.saturating_sub(direct)], context)?;
            if count < direct + buffer.len() {
                break;
            }
        }
        Ok(())
    }

    fn parse(&mut self, mut bytes: &[u8], context: &mut Context) -> io::Result<()> {
        while !bytes.is_empty() {
            let Inbound { header, header_filled, body, .. } = &mut self.inbound;
            let wanted = body.as_ref().map_or(Header::SIZE - *header_filled, |body| body.size - body.filled);
            let piece;
            (piece, bytes) = bytes.split_at(wanted.min(bytes.len()));
            match body {
                Some(body) => {
                    match body.receive {
                        // SAFETY: the receive completes only when its body is whole.
                        Some(receive) => unsafe { receive.write(body.filled, piece) },
                        None => self.receiving.entry(header.tag).or_default().stash(piece),
                    }
                    self.advance_body(piece.len(), context);
                }
                None => {
                    bytemuck::bytes_of_mut(header)[*header_filled..][..piece.len()].copy_from_slice(piece);
                    *header_filled = (*header_filled + piece.len()) % Header::SIZE;
                    if *header_filled == 0 {
                        self.obey(context)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn obey(&mut self, context: &mut Context) -> io::Result<()> {
        let broken = || Err(io::Error::new(io::ErrorKind::InvalidData, "it broke the protocol"));
        let Header { kind, tag, value, read } = self.inbound.header;
        self.outbound.peer_read = read;
        match kind {
            Header::GRANT => self.grant(tag, value),
            Header::PARK => {
                // A peer that closed since it asked will never answer.
                if self.is_deaf {
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
                self.parking.has_heard = true;
                self.park();
            }
            Header::ASK => {
                self.receiving.entry(tag).or_default().note_asked();
                self.offer(tag, context);
                self.review(tag);
            }
            Header::DATA if (1..=Request::MAX_SIZE.0).contains(&(value as usize)) => {
                let size = value as usize;
                if self.receiving.entry(tag).or_default().begin(size) {
                    self.offer(tag, context);
                }
                let flow = self.receiving.entry(tag).or_default();
                let receive = flow.posted.pop_front();
                if receive.is_none() && !flow.has_room_for(size) {
                    return broken();
                }
                let patience = if size > 4 * LOOKAHEAD { PATIENCE } else { 0 };
                self.inbound.body = Some(Body { receive, size, filled: 0, patience });
            }
            _ => return broken(),
        }
        Ok(())
    }

    fn advance_body(&mut self, count: usize, context: &mut Context) {
        let is_whole = |body: &mut Body| {
            body.filled += count;
            body.filled == body.size
        };
        let Some(Body { receive, size, .. }) = self.inbound.body.take_if(is_whole) else { return };
        let tag = self.inbound.header.tag;
        let flow = self.receiving.entry(tag).or_default();
        match receive {
            Some(receive) => {
                flow.note_finished(size);
                context.finished.push(completion(self.rank, (receive, size)));
            }
            None => flow.seal(size),
        }
        self.review(tag);
    }
}

pub(super) fn completion(peer: Rank, (receive, size): (Message, usize)) -> Completion {
    Completion { token: receive.token, peer, size: Bytes(size) }
}
