//! The steps that move no data: flags, network messages, and windows' counters and gates.

use std::sync::atomic::{AtomicU64, Ordering};

use weftline_hal_core::exec::PeerArguments;
use weftline_hal_core::exec::channel::{self, FLAGS_OFFSET};
use weftline_hal_core::exec::gate::Gate;
use weftline_hal_core::exec::queue::{Control, Envelope, Order, RING_ENTRIES, Stamp};
use weftline_hal_core::plan::{Direction, Flag, Message, Part, Turn};
use weftline_hal_core::{Address, LocalRank};

use super::doorbell::Bells;
use super::loans::Homes;
use super::moves::Chunk;
use super::piece::{Flow, Piece, Stop};

impl Piece<'_> {
    #[inline]
    fn skips(&self, guard: Option<Part>, chunk: Chunk) -> bool {
        guard.is_some_and(|part| chunk.cut.skips(chunk.number, self.work.call.parts.span(part)))
    }

    #[inline]
    fn flag(&self, index: u8, writer: LocalRank, reader: LocalRank) -> &AtomicU64 {
        &self.mailbox(self.half(), writer, reader)[FLAGS_OFFSET / 8 + usize::from(index)]
    }

    #[inline]
    pub fn signal(&self, turn: Turn, flags: &[Flag], chunk: Chunk, bells: &mut Bells) {
        let value =
            u64::from(channel::tag(self.sequence)) << 32 | u64::from((turn.at(chunk.number) + 1) as u32);
        for flag in flags.iter().filter(|flag| !self.skips(flag.guard, chunk)) {
            // Release: whoever sees the flag sees the earlier steps.
            self.flag(flag.index, self.binding.me, flag.peer).store(value, Ordering::Release);
            bells.add(flag.peer);
        }
    }

    #[inline]
    pub fn wait(&self, turn: Turn, flags: &[Flag], chunk: Chunk) -> Flow {
        let Ok(count) = u32::try_from(turn.at(chunk.number)) else { return Ok(()) };
        for flag in flags.iter().filter(|flag| !self.skips(flag.guard, chunk)) {
            let word = self.flag(flag.index, flag.peer, self.binding.me);
            self.spin_for(flag.peer, || {
                self.touch_header(flag.peer);
                let value = word.load(Ordering::Acquire);
                ((value >> 32) as u32 == channel::tag(self.sequence) && value as u32 > count).then_some(())
            })?;
        }
        Ok(())
    }

    fn due<'m>(&self, messages: &'m [Message], chunk: Chunk) -> impl Iterator<Item = &'m Message> {
        messages.iter().filter(move |message| !self.skips(message.guarded.then_some(message.extent), chunk))
    }

    pub fn post(&self, messages: &[Message], chunk: Chunk, homes: Homes<'_>) {
        let call = &self.work.call;
        // SAFETY: a queue starts with its control block, whose words are atomic.
        let control: &Control = unsafe { &*self.queue().pointer() };
        let mut posted = control.posted.load(Ordering::Relaxed);
        for message in self.due(messages, chunk) {
            let part = call.parts.span(message.extent);
            let mut stamp = Stamp { signature: call.signature.to_words(), sequence: self.sequence };
            if matches!(call.peers, PeerArguments::Counts(_)) {
                stamp.signature[1] = part.count.0 as u64;
            }
            let mut order = Order {
                flags: (u32::from(message.direction == Direction::Receive) * Order::RECEIVE)
                    | (u32::from(call.patient) * Order::PATIENT)
                    | (u32::from(call.timeout.is_some()) * Order::TIMED),
                peer: message.peer.0,
                tag: self.work.channels.tag
                    + self.channel * u32::from(Message::STREAMS)
                    + u32::from(message.stream),
                size: chunk.cut.length(chunk.number, part).bytes(call.signature.data_type).0 as u64,
                position: chunk.cut.position(chunk.number).0 as u64,
            };
            let offset = self.envelope_at(message.slot, chunk.number);
            let envelope = (self.queue() + offset).pointer::<Envelope>();
            // SAFETY: the slot lies in the queue, and the proxy is done with its last message. The room for its chunk
            // follows the envelope.
            unsafe {
                if let Some(home) = homes.of(message.slot).filter(|_| order.size != 0) {
                    order.flags |= Order::LENT;
                    envelope.add(1).cast::<Address>().write(self.in_part(home, chunk));
                }
                envelope.write(Envelope { done: 0.into(), order, stamp });
            }
            control.ring[posted as usize % RING_ENTRIES].store(offset.0 as u32, Ordering::Relaxed);
            posted = posted.wrapping_add(1);
        }
        // Release: the proxy sees the chunks, the envelopes and the ring before the count.
        control.posted.store(posted, Ordering::Release);
        // Receives can wait for the next poll, which comes with a send or with any wait.
        let sends = messages.iter().any(|message| message.direction == Direction::Send);
        if let Some(network) = self.binding.network.as_ref().filter(|_| sends) {
            network.pump.poll();
        }
    }

    pub fn settle(&self, messages: &[Message], chunk: Chunk) -> Flow {
        let is_done = |message: &Message| {
            let envelope =
                (self.queue() + self.envelope_at(message.slot, chunk.number)).pointer::<Envelope>();
            // SAFETY: the envelope was written when the message was posted. Only its atomic word is touched.
            unsafe { (*envelope).done.load(Ordering::Acquire) != 0 }
        };
        if self.due(messages, chunk).all(is_done) { Ok(()) } else { Err(Stop::AwaitsNetwork) }
    }

    /// Runs the piece's lane, unless it is a put into a window that its owner has closed. A put never waits.
    #[inline]
    pub fn through_gate(&self, lane: impl FnOnce() -> Flow) -> Flow {
        // SAFETY: the work keeps its gate alive, whose words are atomic.
        let gate = self.work.call.gate.map(|gate| unsafe { &*gate.pointer::<Gate>() });
        // Sequentially consistent with the closing of the gate: either the closer sees this count, or this put sees the mark.
        let is_open = gate.is_none_or(|gate| {
            gate.inside.fetch_add(1, Ordering::SeqCst);
            gate.closed.load(Ordering::SeqCst) == 0
        });
        let outcome = if is_open { lane() } else { Ok(()) };
        gate.inspect(|gate| _ = gate.inside.fetch_sub(1, Ordering::Release));
        outcome
    }

    /// The call's private counter and its shared one.
    fn counters(&self) -> [&AtomicU64; 2] {
        // SAFETY: the input and the output of a counter step are aligned words, accessed atomically.
        [self.work.call.input, self.work.call.output]
            .map(|address| unsafe { AtomicU64::from_ptr(address.pointer()) })
    }

    pub fn notify(&self, bells: &mut Bells) {
        let [calls, shared] = self.counters();
        // Release: whoever sees the count sees the earlier puts.
        shared.store(calls.fetch_add(1, Ordering::Relaxed).wrapping_add(1), Ordering::Release);
        // The step does not say whose counter it is, and a needless ring costs one load.
        (0..self.binding.arenas.len() as u16).for_each(|local_rank| bells.add(LocalRank(local_rank)));
    }

    pub fn await_count(&self, writer: Option<LocalRank>) -> Flow {
        let [calls, shared] = self.counters();
        let wanted = calls.load(Ordering::Relaxed).wrapping_add(1);
        if shared.load(Ordering::Acquire).wrapping_sub(wanted).cast_signed() < 0 {
            return Err(writer.map_or(Stop::AwaitsNetwork, Stop::Awaits));
        }
        calls.store(wanted, Ordering::Relaxed);
        Ok(())
    }
}
