//! Finds the network messages that can travel from, or into, the caller's own buffers.
//!
//! A plan copies each chunk to a staging slot before it sends it, and out of one after it has received it. Such a slot
//! can instead have its *home* in the part of the buffer that it is a copy of, if no other step gets in the way while the
//! network has it. In a call that works in place, some do.
//!
//! All steps that run on one chunk touch the same position of their parts. So it is enough to follow one chunk through
//! the lane, and the answer holds for all.

use weftline_hal_core::exec::{Binding, Call, Work};
use weftline_hal_core::plan::{Action, Direction, Lane, Part, Place, Slot, StepKinds, Transfer};
use weftline_hal_core::{Address, Bytes, Operator};

/// Copying a shorter chunk costs less than finding its home.
const LEAST_LENT: Bytes = Bytes::kib(16);

/// A step's lag and then its index, which is the order in which steps run on one chunk.
type Time = (u32, usize);
/// The fields of a slot.
type SlotKey = (u32, u8, u32, i32);

fn key(Slot { base, depth, turn }: Slot) -> SlotKey {
    (base, depth, turn.period, turn.phase)
}

/// The homes of one lane's slots, by step and slot. Each is the address of a part's first chunk.
#[derive(Default)]
pub(super) struct Loans(Vec<((usize, SlotKey), Address)>);

/// The homes of the slots that one step names.
#[derive(Clone, Copy)]
pub(super) struct Homes<'a> {
    loans: &'a Loans,
    step: usize,
}

impl Homes<'_> {
    #[inline]
    pub fn of(self, slot: Slot) -> Option<Address> {
        let homes = &self.loans.0;
        homes.binary_search_by_key(&(self.step, key(slot)), |home| home.0).ok().map(|index| homes[index].1)
    }
}

impl Loans {
    /// The loans of a piece of `work`.
    #[inline]
    pub fn of(binding: &Binding, work: &Work, piece: u32) -> Self {
        if !binding.network.as_ref().is_some_and(|network| network.takes_loans) {
            return Self::default();
        }
        let (plan, call) = (&work.staged.plan, &work.call);
        let is_long =
            work.staged.chunk.min(call.parts.longest()).bytes(call.signature.data_type) >= LEAST_LENT;
        // What local ranks do to this rank's buffers does not show in its own plan.
        // A norm's uses of the buffers and of the staging are not traced.
        let is_traced = work.direct.is_none() && !plan.needs().contains(StepKinds::NORM);
        if !is_long || !is_traced || !plan.needs().contains(StepKinds::NETWORK) {
            return Self::default();
        }
        Self::in_lane(&plan.lanes()[piece as usize % plan.lanes().len()], call)
    }

    #[inline]
    pub fn at(&self, step: usize) -> Homes<'_> {
        Homes { loans: self, step }
    }

    fn in_lane(lane: &Lane, call: &Call) -> Self {
        let Trace { mut accesses, mut uses } = Trace::of(lane, call);
        accesses.sort_unstable_by_key(|access| (access.start, access.end));
        if accesses.windows(2).any(|pair| pair[0].start != pair[1].start && pair[0].end > pair[1].start) {
            return Self::default();
        }
        uses.sort_unstable_by_key(|each| (each.slot, each.time));
        let lives = uses.chunk_by(|earlier, later| earlier.slot == later.slot && !later.kind.fills());

        // Sends come first, since a send that has a home there may keep a receive out.
        let mut homes = Vec::new();
        for grant in [grant_send, grant_receive] {
            for life in lives.clone().filter(|life| life.iter().all(|each| each.size == life[0].size)) {
                if let Some(home) = grant(life, &mut accesses) {
                    homes.extend(life.iter().map(|each| ((each.time.1, each.slot), home)));
                }
            }
        }
        homes.sort_unstable();
        Self(homes)
    }
}

/// The home of a slot that is written, sent and settled, if nothing writes there in the meantime.
fn grant_send(life: &[Use], accesses: &mut [Access]) -> Option<Address> {
    let [write, send, settle] = life else { return None };
    let (Kind::Write(Some(home)), Kind::Send, Kind::Settle) = (write.kind, send.kind, settle.kind) else {
        return None;
    };
    let there = accesses_at(home, accesses);
    if there.iter().any(|access| access.writes && write.time < access.time && access.time < settle.time) {
        return None;
    }
    let access = there.iter_mut().find(|access| access.time == write.time)?;
    access.until = access.until.max(settle.time);
    Some(home)
}

/// The home of a slot that is received, settled and read, if nothing needs that memory in the meantime.
fn grant_receive(life: &[Use], accesses: &mut [Access]) -> Option<Address> {
    let [receive, settle, read] = life else { return None };
    let (Kind::Receive, Kind::Settle, Kind::Read(Some(home))) = (receive.kind, settle.kind, read.kind) else {
        return None;
    };
    let is_in_the_way = |access: &Access| receive.time < access.until && access.time < read.time;
    (!accesses_at(home, accesses).iter().any(is_in_the_way)).then_some(home)
}

fn accesses_at(start: Address, sorted: &mut [Access]) -> &mut [Access] {
    let first = sorted.partition_point(|access| access.start < start);
    let end = sorted.partition_point(|access| access.start <= start);
    &mut sorted[first..end]
}

/// A transfer's read or write of a part of the caller's buffers.
struct Access {
    start: Address,
    end: Address,
    writes: bool,
    time: Time,
    /// Later than `time` if a send goes on reading the part.
    until: Time,
}

/// What a step does with a staging slot.
struct Use {
    slot: SlotKey,
    time: Time,
    /// The size of the part whose chunks pass through the slot.
    size: Bytes,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    /// With the part that holds the same data afterwards, if there is one.
    Write(Option<Address>),
    /// With the part that gets a plain copy, if there is one.
    Read(Option<Address>),
    Send,
    Receive,
    Settle,
    /// Any use by a step that leaves out some chunks.
    Irregular,
}

impl Kind {
    fn fills(self) -> bool {
        matches!(self, Self::Write(_) | Self::Receive)
    }
}

/// All that a lane does to one chunk of the buffers and of the staging.
#[derive(Default)]
struct Trace {
    accesses: Vec<Access>,
    uses: Vec<Use>,
}

impl Trace {
    fn of(lane: &Lane, call: &Call) -> Self {
        let mut trace = Self::default();
        for (index, step) in lane.steps().iter().enumerate() {
            let (time, known) = ((step.lag, index), trace.uses.len());
            match &step.action {
                Action::Move(transfers) => transfers.iter().for_each(|each| trace.add(each, time, call)),
                Action::Post(messages) | Action::Settle(messages) => {
                    trace.uses.extend(messages.iter().map(|message| {
                        let kind = match (&step.action, message.direction) {
                            (Action::Settle(_), _) => Kind::Settle,
                            (_, Direction::Send) => Kind::Send,
                            (_, Direction::Receive) => Kind::Receive,
                        };
                        Use { slot: key(message.slot), time, size: size_of(message.extent, call), kind }
                    }));
                }
                _ => {}
            }
            if step.last_only {
                trace.uses[known..].iter_mut().for_each(|each| each.kind = Kind::Irregular);
            }
        }
        trace
    }

    fn add(&mut self, transfer: &Transfer, time: Time, call: &Call) {
        let size = size_of(transfer.extent, call);
        if size.0 == 0 {
            return;
        }
        let output = transfer.targets.iter().find_map(|place| start_of(place, call));
        let copied = copied_source(transfer, call);
        let read = Kind::Read(output.filter(|_| copied.is_some()));
        let write = Kind::Write(output.or_else(|| start_of(copied?, call)));
        for (places, kind) in [(&transfer.sources, read), (&transfer.targets, write)] {
            for place in places {
                if let Place::Staging(slot) = *place {
                    self.uses.push(Use { slot: key(slot), time, size, kind });
                } else if let Some(start) = start_of(place, call) {
                    let (end, writes) = (start + size, kind.fills());
                    self.accesses.push(Access { start, end, writes, time, until: time });
                }
            }
        }
    }
}

/// The source of a transfer that needs no arithmetic.
fn copied_source<'a>(transfer: &'a Transfer, call: &Call) -> Option<&'a Place> {
    let [source] = &transfer.sources[..] else { return None };
    let computes = match call.signature.operator {
        Operator::PreMulSum => matches!(source, Place::Input { .. }),
        Operator::Average => transfer.finishes,
        _ => false,
    };
    (!computes && transfer.weights.is_empty()).then_some(source)
}

fn size_of(part: Part, call: &Call) -> Bytes {
    call.parts.span(part).count.bytes(call.signature.data_type)
}

/// Where a place's part starts, if that is in this rank's own buffers.
fn start_of(place: &Place, call: &Call) -> Option<Address> {
    let (buffer, part) = match *place {
        Place::Input { peer: None, part } => (call.input, part),
        Place::Output { peer: None, part } => (call.output, part),
        _ => return None,
    };
    Some(buffer + part.map_or(Bytes(0), |part| call.parts.span(part).offset.bytes(call.signature.data_type)))
}

#[cfg(test)]
mod tests {
    use weftline_hal_core::exec::Parts;
    use weftline_hal_core::plan::{Message, Step, Turn};
    use weftline_hal_core::{Count, DataType, Rank, Signature};

    use super::*;

    const INPUT: Address = Address(0x1000);
    const OUTPUT: Address = Address(0x2000);
    const PART: Option<Part> = Some(Part(1));
    const SENT: Slot = Slot { base: 0, depth: 2, turn: Turn::CHUNK };
    const RECEIVED: Slot = Slot { base: 2, ..SENT };

    /// A lane that sends part 1 of the input, and receives it in the output.
    fn exchange(receive_lag: u32, settle_lag: u32) -> Lane {
        let copy =
            |source, target| Action::Move(vec![Transfer::new(vec![source], vec![target], Part(1), false)]);
        let message = |direction, slot| {
            vec![Message { direction, peer: Rank(1), stream: 0, slot, extent: Part(1), guarded: false }]
        };
        let steps = [
            (0, copy(Place::Input { peer: None, part: PART }, Place::Staging(SENT))),
            (0, Action::Post(message(Direction::Send, SENT))),
            (receive_lag, Action::Post(message(Direction::Receive, RECEIVED))),
            (receive_lag + 1, Action::Settle(message(Direction::Receive, RECEIVED))),
            (receive_lag + 1, copy(Place::Staging(RECEIVED), Place::Output { peer: None, part: PART })),
            (settle_lag, Action::Settle(message(Direction::Send, SENT))),
        ];
        Lane::new(steps.map(|(lag, action)| Step { action, lag, last_only: false }).into())
    }

    /// The homes of the send and of the receive, as offsets from the input.
    fn homes(lane: &Lane, output: Address, operator: Operator) -> [Option<u64>; 2] {
        let mut signature = Signature::from_words([0; 3]).unwrap();
        (signature.data_type, signature.operator) = (DataType::F32, operator);
        let call = Call::new(signature, INPUT, output, Parts::Even { stride: Count(64), total: Count(128) });
        let loans = Loans::in_lane(lane, &call);
        [(0, 1, SENT), (4, 2, RECEIVED)].map(|(moved, posted, slot)| {
            assert_eq!(loans.at(moved).of(slot), loans.at(posted).of(slot));
            loans.at(moved).of(slot).map(|home| home.0 - INPUT.0)
        })
    }

    #[test]
    fn separate_buffers_need_no_staging_unless_there_is_arithmetic() {
        assert_eq!(homes(&exchange(0, 1), OUTPUT, Operator::Sum), [Some(0x100), Some(0x1100)]);
        assert_eq!(homes(&exchange(0, 1), OUTPUT, Operator::PreMulSum), [None, Some(0x1100)]);
    }

    #[test]
    fn in_place_nothing_overwrites_a_chunk_that_is_being_sent() {
        assert_eq!(homes(&exchange(0, 1), INPUT, Operator::Sum), [None, Some(0x100)]);
        assert_eq!(homes(&exchange(1, 1), INPUT, Operator::Sum), [Some(0x100), None]);
        assert_eq!(homes(&exchange(2, 1), INPUT, Operator::Sum), [Some(0x100), Some(0x100)]);
    }

    #[test]
    fn parts_that_overlap_askew_are_staged() {
        assert_eq!(homes(&exchange(2, 1), INPUT + Bytes(16), Operator::Sum), [None, None]);
    }
}
