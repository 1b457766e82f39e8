//! Transfers: from symbolic places to addresses, and through LL slots where the plan says so.

use std::sync::atomic::{AtomicU64, Ordering};

use weftline_hal_core::exec::channel::{self, Header, Role};
use weftline_hal_core::exec::queue::Envelope;
use weftline_hal_core::exec::{Cut, Parts, Scalar};
use weftline_hal_core::plan::{Part, Place, Slot, Transfer};
use weftline_hal_core::{Address, Bytes, Count, LocalRank, Operator};

use super::doorbell::Bells;
use super::loans::Homes;
use super::piece::{Flow, Piece, Stop};
use crate::reduce::{self, Fold, Source};

/// Memory that transfers reuse.
pub(super) struct Operands {
    sources: Vec<Source>,
    targets: Vec<*mut u8>,
    /// The payloads of LL sources, and then the result for LL targets.
    payloads: Vec<u64>,
    /// Rows as `f32`, for the steps on rows.
    pub floats: Vec<f32>,
    /// Counts of rows, for those steps too.
    pub tallies: Vec<u32>,
}

impl Operands {
    /// With room for transfers of up to `words` words, between up to `places` places on each side.
    pub fn with_room(places: usize, words: usize) -> Self {
        let (sources, targets) = (Vec::with_capacity(places), Vec::with_capacity(places + 1));
        Self {
            sources,
            targets,
            payloads: vec![0; (places + 1) * words],
            floats: Vec::new(),
            tallies: Vec::new(),
        }
    }
}

// SAFETY: the pointers mean nothing outside the one transfer that fills them in.
unsafe impl Send for Operands {}

/// One chunk of a piece.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub cut: Cut,
    pub number: u32,
}

impl Piece<'_> {
    /// Runs a transfer, or nothing of it if LL data has yet to arrive.
    #[inline]
    pub fn transfer(
        &self,
        transfer: &Transfer,
        chunk: Chunk,
        homes: Homes<'_>,
        operands: &mut Operands,
        bells: &mut Bells,
    ) -> Flow {
        let call = &self.work.call;
        let count = chunk.cut.length(chunk.number, call.parts.span(transfer.extent));
        if count.0 == 0 {
            return Ok(());
        }
        let Operands { sources, targets, payloads, .. } = operands;
        let (me, size) = (self.binding.me, count.bytes(call.signature.data_type));
        let words = size.0.div_ceil(8);
        let is_ll = |place: &&Place| matches!(place, Place::Ll { .. });
        let writes_ll = transfer.targets.iter().any(|place| is_ll(&place));
        let needed = (transfer.sources.iter().filter(is_ll).count() + usize::from(writes_ll)) * words;
        if payloads.len() < needed {
            payloads.resize(needed, 0);
        }
        let mut rest = &mut payloads[..];
        let mut next_room = || rest.split_off_mut(..words).expect("there is room for every LL operand");

        let home_of = |place: &Place| if let Place::Staging(slot) = *place { homes.of(slot) } else { None };

        sources.clear();
        for place in &transfer.sources {
            if let Place::Ll { peer, slot } = *place {
                let room = next_room();
                // SAFETY: the room and the slot both have that many words.
                if !unsafe {
                    self.read_ll(peer, self.ll_slot(me, self.half(), slot, chunk), room.as_mut_ptr(), words)
                } {
                    return Err(Stop::Awaits(peer));
                }
                sources.push(Source::plain(room.as_ptr().cast()));
            } else if let Some(home) = home_of(place) {
                sources.push(Source::plain(self.in_part(home, chunk).pointer()));
            } else {
                let scaled =
                    call.signature.operator == Operator::PreMulSum && matches!(place, Place::Input { .. });
                self.resolve(place, chunk, |address| {
                    sources.push(Source { scaled, ..Source::plain(address.pointer()) })
                });
            }
        }
        let mut fold = self.fold(transfer.finishes);
        if !transfer.weights.is_empty() {
            sources.iter_mut().zip(&transfer.weights).for_each(|(source, &weight)| source.weight = weight);
            fold.divisor = Some(transfer.weights.iter().sum());
        }
        let mut result: *const u64 = sources[0].data.cast();
        targets.clear();
        // Whole words that need no arithmetic are sent from where they are.
        if writes_ll && !(fold.copies(sources) && size.0.is_multiple_of(8)) {
            let room = next_room().as_mut_ptr();
            targets.push(room.cast());
            result = room;
        }
        // A slot's home is the source of a copy, or another of the targets.
        for place in transfer.targets.iter().filter(|place| !is_ll(place) && home_of(place).is_none()) {
            self.resolve(place, chunk, |address| targets.push(address.pointer()));
        }
        if !targets.is_empty() {
            // SAFETY: every address holds `count` elements, and the plan orders all other access to them.
            unsafe { reduce::fold(&fold, sources, targets, count) };
        }

        for place in &transfer.targets {
            if let Place::Ll { peer, slot } = *place {
                // SAFETY: the result and the slot both have that many words.
                unsafe { self.write_ll(result, self.ll_slot(peer, self.half(), slot, chunk), words) };
                bells.add(peer);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn fold(&self, finishes: bool) -> Fold {
        let call = &self.work.call;
        let (data_type, operator) = (call.signature.data_type, call.signature.operator);
        let scalar = match call.scalar {
            Scalar::Bits(bits) => bits,
            Scalar::At(address) => {
                let mut bytes = [0; 8];
                // SAFETY: the work's scalar is one readable element.
                unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(address.pointer(), data_type.size().0) };
                u64::from_le_bytes(bytes)
            }
        };
        Fold {
            data_type,
            operator,
            divisor: (finishes && operator == Operator::Average).then_some(call.ranks),
            scalar,
        }
    }

    /// The chunk that picks a slot of scratch. It counts on from the chunks that would have passed through this half if
    /// all calls had been like this one, so that in a loop a ring's lines stay with the rank that has last read them.
    /// The local ranks agree on this number, since they have the same chunks.
    #[inline]
    pub fn turned(&self, chunk: Chunk) -> Chunk {
        let is_even =
            self.work.channels.role == Role::Collective && matches!(self.work.call.parts, Parts::Even { .. });
        let earlier =
            if is_even { ((self.sequence >> 1) as u32).wrapping_mul(chunk.cut.chunks()) } else { 0 };
        Chunk { number: chunk.number.wrapping_add(earlier) % u32::from(Slot::MAX_DEPTH), ..chunk }
    }

    /// Only the staged plan has slots.
    #[inline]
    pub fn slot_offset(&self, slot: Slot, chunk: Chunk) -> usize {
        slot.at(chunk.number) as usize * self.work.staged.chunk.bytes(self.work.call.signature.data_type).0
    }

    #[inline]
    pub fn ll_slot(&self, owner: LocalRank, half: usize, slot: Slot, chunk: Chunk) -> Address {
        // One word of LL data fits behind a header, and then costs no cache miss of its own. A plan's first
        // slots are one for each other local rank, in order. Any other use of those slots is merely no faster.
        let (call, number) = (&self.work.call, slot.at(chunk.number) as usize);
        if matches!(call.parts, Parts::Even { .. })
            && call.parts.longest().bytes(call.signature.data_type).0 <= 8
            && self.work.channels.role == Role::Collective
            && number < self.binding.arenas.len() - 1
        {
            let writer = LocalRank((number + usize::from(number >= owner.index())) as u16);
            return Address::of(&self.mailbox(half, writer, owner)[Header::WORDS]);
        }
        self.channel_of(owner)
            + self.work.channels.layout.ll_at(half)
            + Bytes(2 * self.slot_offset(slot, chunk))
    }

    /// Reads words from the LL slot that `peer` writes, unless a word does not land within the piece's spins.
    ///
    /// # Safety
    /// `slot` must be LL memory for `words` words, and `room` writable for as many.
    #[inline]
    pub unsafe fn read_ll(&self, peer: LocalRank, slot: Address, room: *mut u64, words: usize) -> bool {
        let flag = u64::from(channel::tag(self.sequence)) << 32;
        (0..words).all(|index| {
            // SAFETY: the caller's promise. LL memory is only ever accessed atomically.
            let pair = unsafe { &*slot.pointer::<[AtomicU64; 2]>().add(index) };
            let landed = self.spin_for(peer, || {
                self.touch_header(peer);
                // Relaxed is enough: each word carries its own flag.
                let [low, high] = pair.each_ref().map(|word| word.load(Ordering::Relaxed) ^ flag);
                ((low | high) >> 32 == 0).then_some(low | high << 32)
            });
            // SAFETY: the caller's promise.
            landed.map(|word| unsafe { room.add(index).write(word) }).is_ok()
        })
    }

    /// Writes words to an LL slot, 4 bytes of data beside each flag.
    ///
    /// # Safety
    /// `slot` must be LL memory for `words` words, and `data` readable for as many.
    #[inline]
    pub unsafe fn write_ll(&self, data: *const u64, slot: Address, words: usize) {
        let flag = u64::from(channel::tag(self.sequence)) << 32;
        for index in 0..words {
            // SAFETY: the caller's promise. LL memory is only ever accessed atomically.
            let (word, [low, high]) =
                unsafe { (data.add(index).read_unaligned(), &*slot.pointer::<[AtomicU64; 2]>().add(index)) };
            low.store(flag | word & 0xffff_ffff, Ordering::Relaxed);
            high.store(flag | word >> 32, Ordering::Relaxed);
        }
    }

    /// Where `chunk` lies in the part that starts at `start`.
    #[inline]
    pub fn in_part(&self, start: Address, chunk: Chunk) -> Address {
        start + chunk.cut.position(chunk.number).bytes(self.work.call.signature.data_type)
    }

    /// Yields the addresses of a place: one per local rank for multicast, and none for LL.
    #[inline]
    pub fn resolve(&self, place: &Place, chunk: Chunk, mut each: impl FnMut(Address)) {
        let (call, channels) = (&self.work.call, &self.work.channels);
        let in_buffer = |own: Address, side: usize, peer: Option<LocalRank>, part: Option<Part>| {
            let base = match peer.filter(|&peer| peer != self.binding.me) {
                None => own,
                Some(peer) => {
                    let buffers = self.header(peer).and_then(|header| header.buffers);
                    Address(
                        buffers
                            .expect("a direct plan runs only when every local rank has offered its buffers")
                            [side],
                    )
                }
            };
            let offset = part.map_or(0, |part| call.parts.span(part).offset.0);
            base + Count(offset + chunk.cut.position(chunk.number).0).bytes(call.signature.data_type)
        };
        let turned = self.turned(chunk);
        let in_channel =
            |slot: Slot| Bytes(channels.layout.scratch_at(self.half()).0 + self.slot_offset(slot, turned));
        match *place {
            Place::Input { peer, part } => each(in_buffer(call.input, 0, peer, part)),
            Place::Output { peer, part } => each(in_buffer(call.output, 1, peer, part)),
            Place::Scratch { owner, slot } => each(self.channel_of(owner) + in_channel(slot)),
            Place::Staging(slot) => {
                each(self.queue() + self.envelope_at(slot, chunk.number) + Bytes(size_of::<Envelope>()))
            }
            Place::Ll { .. } => {}
            Place::Multicast(slot) => {
                let table =
                    self.binding.multicast.expect("a plan with multicast steps is given a multicast address");
                // SAFETY: a software multicast address is that of a table with one view per local rank.
                let views: &[Address] =
                    unsafe { std::slice::from_raw_parts(table.pointer(), self.binding.arenas.len()) };
                let channel = Bytes(channels.own.0 + self.channel as usize * channels.stride.0);
                views.iter().for_each(|&view| each(view + channel + in_channel(slot)));
            }
            _ => unreachable!("the limits declare no step with {place:?}"),
        }
    }
}
