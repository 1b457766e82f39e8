//! Transfers, and the outputs that they must add up to.

use weftline_hal_core::exec::channel::Role;
use weftline_hal_core::exec::{Parts, Span, queue};
use weftline_hal_core::plan::{Message, Norm, Part, Place, Slot, Step, Transfer};
use weftline_hal_core::{Bytes, LocalRank, Rank};

use super::case::Task;
use super::machine::{Context, Machine, Progress};
use super::memory::{Access, Buffers, ChannelHalf};
use super::value::{Normalised, Value};
use super::{Defect, Flaw};
use crate::geometry::factors_at;

/// The most that providers carry in one message.
const LARGEST_MESSAGE: Bytes = Bytes::mib(1);

fn span(parts: &Parts, part: Part) -> Result<Span, Flaw> {
    let missing = matches!(parts, Parts::Listed(spans) if part.0 as usize >= spans.len());
    Defect::Bounds.when(missing || part.0 >= 1 << 22, "there is no such part")?;
    Ok(parts.span(part))
}

impl Context<'_> {
    pub fn length(&self, part: Part) -> Result<usize, Flaw> {
        Ok(self.cut.length(self.chunk, span(&self.task.parts, part)?).0)
    }

    pub fn skips(&self, guard: Option<Part>) -> bool {
        guard.is_some_and(|part| {
            span(&self.task.parts, part).is_ok_and(|span| self.cut.skips(self.chunk, span))
        })
    }

    /// The messages that their guards let through.
    pub fn due<'m>(&self, messages: &'m [Message]) -> impl Iterator<Item = &'m Message> {
        messages.iter().filter(|message| !self.skips(message.guarded.then_some(message.extent)))
    }

    fn slot(&self, slot: Slot) -> Result<u32, Flaw> {
        let valid = slot.depth.is_power_of_two() && slot.depth <= Slot::MAX_DEPTH && slot.base < 1 << 22;
        Defect::Malformed.when(!valid, "a slot is out of range")?;
        Ok(slot.at(self.chunk))
    }
}

impl Machine<'_> {
    /// Runs a move, or a step of a `norm`.
    pub fn run_move(&mut self, context: Context<'_>, norm: Option<Norm>, transfers: &[Transfer]) -> Progress {
        let (me, local_rank) = (context.me, self.environment.topology.local_rank(context.me));
        let places: usize =
            transfers.iter().map(|transfer| transfer.sources.len() + transfer.targets.len()).sum();
        Defect::Malformed.when(places > Step::MAX_PLACES, "a move names too many places")?;
        let is_plain =
            transfers.len() == 1 || (transfers.len() <= Step::MAX_NORMS && places == transfers.len());
        Defect::Malformed.when(norm.is_some() && !is_plain, "a norm has too many transfers")?;
        let state = &self.states[me.index()];
        let sequence = state.at.sequence;
        for transfer in transfers {
            let absent = |place: &Place| match place {
                Place::Ll { slot, .. } => {
                    !state.halves[sequence % 2].has_ll_slot(sequence, slot.at(context.chunk))
                }
                _ => false,
            };
            if context.length(transfer.extent)? > 0 && transfer.sources.iter().any(absent) {
                return Ok(false);
            }
        }
        let clock = state.clock.clone();
        for (index, transfer) in transfers.iter().enumerate() {
            let length = context.length(transfer.extent)?;
            if length > 0 {
                let access =
                    Access { event: clock.next(local_rank, index + 1), clock: &clock, sequence, length };
                match norm {
                    Some(norm) => self.normalize(context, norm, transfer, &access)?,
                    None => self.transfer(context, transfer, &access)?,
                }
            }
        }
        self.states[me.index()].clock.see(clock.next(local_rank, transfers.len()));
        Ok(true)
    }

    fn transfer(
        &mut self,
        context: Context<'_>,
        transfer: &Transfer,
        access: &Access<'_>,
    ) -> Result<(), Flaw> {
        let Transfer { sources, targets, finishes, weights, .. } = transfer;
        Defect::Malformed.when(sources.is_empty() || targets.is_empty(), "a transfer lacks an end")?;
        let (places, multicast_load) =
            if let [all @ (Place::Multicast(_) | Place::MulticastInput(_))] = sources[..] {
                self.multicast_loads += 1;
                (self.copies(context, all)?.collect(), Some(self.multicast_loads))
            } else {
                (sources.clone(), None)
            };
        let values = places.into_iter().map(|place| self.read(context, place, access));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let is_plain = values.iter().all(|value| value.normalised == Normalised::No);
        Defect::Wrong.when(!is_plain, "it moves rows that have been normalised")?;
        let mut value = Value::fold(&values, multicast_load)?;
        value.weigh(&values, weights, *finishes)?;
        Defect::Wrong.when(*finishes && value.finished, "it finishes a reduction twice")?;
        value.finished |= finishes;
        targets.iter().try_for_each(|&place| self.write(context, place, access, &value))
    }

    pub fn read(&mut self, context: Context<'_>, place: Place, access: &Access<'_>) -> Result<Value, Flaw> {
        let me = context.me;
        match place {
            Place::Input { peer, part } => {
                let (owner, input, at) = self.address(context, peer, part, |task| task.input, access)?;
                self.states[owner.index()].buffers.read_input(owner, input, at, access)
            }
            Place::Output { peer, part } => {
                let (owner, _, at) = self.address(context, peer, part, |task| task.output, access)?;
                self.states[owner.index()].buffers.read_output(at, access)
            }
            Place::Scratch { owner, slot } => {
                let slot = self.channel_slot(context, slot, 1, self.scratch_for_slots(context))?;
                self.half(context, owner, access)?.scratch.read(slot, access)
            }
            Place::Ll { peer, slot } => {
                let half = self.half(context, self.environment.topology.local_rank(me), access)?;
                let written = half.ll.get(&context.slot(slot)?);
                let expected =
                    written.filter(|(writer, value)| *writer == peer && value.length == access.length);
                let value = expected.map(|(_, value)| value.clone());
                value.ok_or_else(|| Defect::Wrong.because("it reads LL data of another writer or length"))
            }
            Place::Staging(slot) => {
                let slot = self.idle_staging_slot(context, slot)?;
                self.states[me.index()].staging.read(slot, access)
            }
            Place::Multicast(_) | Place::MulticastInput(_) => {
                Err(Defect::Malformed.because("a multicast load must be the only source"))
            }
            _ => unreachable!("no algorithm writes {place:?}"),
        }
    }

    pub fn write(
        &mut self,
        context: Context<'_>,
        place: Place,
        access: &Access<'_>,
        value: &Value,
    ) -> Result<(), Flaw> {
        match place {
            Place::Input { .. } => Err(Defect::Malformed.because("it writes the input")),
            Place::Output { peer, part } => {
                let (owner, _, at) = self.address(context, peer, part, |task| task.output, access)?;
                let input = self.task(owner).map(|task| task.input).unwrap_or_default();
                let is_again = self.states[owner.index()].buffers.written(at).is_some();
                let is_plain = value.normalised == Normalised::No;
                Defect::Wrong.when(is_again && !is_plain, "it adds to the residual twice")?;
                let changes_nothing = value.holds(owner.0, owner.0 + 1)
                    && is_plain
                    && input.count.0 != 0
                    && input.offset.0 + value.offset == at;
                self.states[owner.index()].buffers.write(at, access, value.clone(), changes_nothing)
            }
            Place::Scratch { owner, slot } => {
                let slot = self.channel_slot(context, slot, 1, self.scratch_for_slots(context))?;
                self.half(context, owner, access)?.scratch.write(slot, access, value.clone())
            }
            Place::Ll { peer, slot } => {
                let slot = self.channel_slot(context, slot, 2, self.environment.layout.ll)?;
                let before = self
                    .half(context, peer, access)?
                    .ll
                    .insert(slot, (access.event.local_rank, value.clone()));
                Defect::Race.when(before.is_some(), "a piece writes an LL slot twice")
            }
            Place::Staging(slot) => {
                let slot = self.idle_staging_slot(context, slot)?;
                self.states[context.me.index()].staging.write(slot, access, value.clone())
            }
            Place::Multicast(_) | Place::MulticastOutput(_) => {
                self.copies(context, place)?.try_for_each(|place| self.write(context, place, access, value))
            }
            _ => unreachable!("no algorithm writes {place:?}"),
        }
    }

    /// The places at all local ranks that a multicast place stands for.
    fn copies(&self, context: Context<'_>, all: Place) -> Result<impl Iterator<Item = Place> + use<>, Flaw> {
        let domain = self.environment.topology.domain_of(context.me);
        Defect::Malformed.when(!domain.has_multicast(), "the domain has no multicast")?;
        let me = self.environment.topology.local_rank(context.me);
        Ok((0..domain.ranks().len() as u16).map(LocalRank).map(move |owner| {
            let peer = (owner != me).then_some(owner);
            match all {
                Place::MulticastInput(part) => Place::Input { peer, part: Some(part) },
                Place::MulticastOutput(part) => Place::Output { peer, part: Some(part) },
                Place::Multicast(slot) => Place::Scratch { owner, slot },
                single => single,
            }
        }))
    }

    /// The owner of a buffer, the buffer, and the chunk's address.
    fn address(
        &mut self,
        context: Context<'_>,
        peer: Option<LocalRank>,
        part: Option<Part>,
        buffer: impl Fn(&Task) -> Span,
        access: &Access<'_>,
    ) -> Result<(Rank, Span, usize), Flaw> {
        let owner = peer.map_or(Ok(context.me), |peer| self.local_rank(context.me, peer))?;
        let at = self.states[owner.index()].at;
        let task = self.task(owner).filter(|_| at.running && at.sequence == access.sequence);
        let task = task
            .ok_or_else(|| Defect::Race.because(format!("it uses a buffer of {owner} outside its call")))?;
        self.states[owner.index()].visits.see(access.event);
        self.states[context.me.index()].unconfirmed.extend(peer.map(|peer| (peer, access.event)));

        let (buffer, position) = (buffer(task), context.cut.position(context.chunk).0);
        let part = part.map_or(Ok(Span { count: buffer.count, ..Span::default() }), |part| {
            span(&context.task.parts, part)
        })?;
        let end = position + access.length;
        Defect::Bounds
            .when(end > part.count.0 || part.offset.0 + end > buffer.count.0, "a chunk leaves its buffer")?;
        Ok((owner, buffer, buffer.offset.0 + part.offset.0 + position))
    }

    fn half(
        &mut self,
        context: Context<'_>,
        owner: LocalRank,
        access: &Access<'_>,
    ) -> Result<&mut ChannelHalf, Flaw> {
        let owner = self.local_rank(context.me, owner)?;
        let has_one = match context.task.role {
            Role::Collective => true,
            Role::Sender(_) => owner != context.me,
            Role::Receiver(_) => owner == context.me,
            Role::Alone => false,
        };
        Defect::Bounds.when(!has_one, "it uses scratch of a rank that holds none")?;
        self.states[owner.index()].halves[access.sequence % 2].open(access)
    }

    fn chunk_size(&self, context: Context<'_>) -> Bytes {
        context.task.route.chunk.bytes(self.case(context.me).data_type)
    }

    /// The scratch that slots may take. With a norm, each row of theirs has 8 bytes of factors in the rest.
    fn scratch_for_slots(&self, context: Context<'_>) -> Bytes {
        let (case, layout) = (self.case(context.me), self.environment.layout);
        case.row.map_or(layout.scratch, |row| factors_at(layout, row.bytes(case.data_type)))
    }

    /// The number of a slot that takes `swell` times the chunk's size out of `room`.
    fn channel_slot(&self, context: Context<'_>, slot: Slot, swell: usize, room: Bytes) -> Result<u32, Flaw> {
        let slot = context.slot(slot)?;
        let end = (slot as usize + 1) * swell * self.chunk_size(context).0;
        Defect::Bounds.when(end > room.0, "a slot leaves its channel").map(|()| slot)
    }

    pub fn staging_slot(&self, context: Context<'_>, slot: Slot) -> Result<u32, Flaw> {
        let (slot, chunk) = (context.slot(slot)?, self.chunk_size(context));
        let fits = (slot as usize) < queue::RING_ENTRIES
            && queue::slot_at(slot + 1, chunk) <= self.environment.queue_size;
        Defect::Bounds.when(!fits || chunk > LARGEST_MESSAGE, "a slot leaves its queue").map(|()| slot)
    }

    fn idle_staging_slot(&self, context: Context<'_>, slot: Slot) -> Result<u32, Flaw> {
        let slot = self.staging_slot(context, slot)?;
        Defect::Race
            .when(self.network.posting(context.me, slot).is_some(), "it uses a slot that the network has")?;
        Ok(slot)
    }

    /// Compares the output of a finished call with the promise, and hands the buffers back.
    pub fn check_output(&mut self, me: Rank, task: &Task) -> Result<(), Flaw> {
        let state = &mut self.states[me.index()];
        let (buffers, call): (Buffers, _) = (std::mem::take(&mut state.buffers), state.at.call);
        let size = self.environment.topology.size() as u32;
        let mut start = 0;
        for promise in &task.promises {
            let (first, end) = promise.from.map_or((0, size), |rank| (rank.0, rank.0 + 1));
            let mut done = 0;
            while done < promise.count {
                let element = start + done;
                let wrong =
                    |what: &str| Defect::Wrong.because(format!("element {element} of the output {what}"));
                let value =
                    buffers.written(task.output.offset.0 + element).ok_or_else(|| wrong("is not written"))?;
                if !value.holds(first, end)
                    || value.offset != promise.offset + done
                    || done + value.length > promise.count
                {
                    return Err(wrong(&format!("holds {}", value.describe())));
                }
                if (value.normalised == Normalised::Yes) != self.cases[call].row.is_some() {
                    return Err(wrong("is not normalised"));
                }
                if promise.from.is_none() && size > 1 {
                    if !value.finished {
                        return Err(wrong("would not be divided in an average"));
                    }
                    if *self.recipes.entry((call, value.offset)).or_insert(value.recipe) != value.recipe {
                        return Err(wrong("may have other bits than on another rank"));
                    }
                    if self.environment.reproducible && !value.in_order {
                        return Err(wrong("is not one fold in rank order"));
                    }
                }
                self.roundings = self.roundings.max(value.roundings);
                done += value.length;
            }
            start += promise.count;
        }
        Ok(())
    }
}
