//! The work of gets, and of puts of lists.
//!
//! A list becomes several works, each of one piece, which moves a batch of blocks in one step. Over a link the batches
//! are spread over the workers that one long put would have. Over the network each batch is a parcel.

use std::sync::Arc;

use weftline_hal_core::exec::channel::Channels;
use weftline_hal_core::exec::{Parts, Span, Work};
use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::{Address, Algorithm, Bytes, Collective, Count, Operator, Rank, Result, Signature};

use super::Caller;
use super::arguments::overlap;
use super::block::{Block, BlockChecker, Cutter};
use super::buffers::{Buffers, Side};
use super::lower::{LaunchBuilder, check_apart, copy_work, plain_work};
use super::one_sided::check_range;
use super::operation::Deadline;
use crate::algorithms::blocks::{MOST_BLOCKS, Passage, room_for};
use crate::geometry::{Geometry, ONE_SIDED_TAG};
use crate::memory::WindowState;
use crate::planner::UNSTAGED_CHUNK;
use crate::proxy::parcel::{self, Manifest};

/// Over a link, a block is cut only at a multiple of this many bytes from its start.
const LINE: usize = 128;

const _: () =
    assert!(parcel::MOST_DATA.0 <= UNSTAGED_CHUNK, "a parcel is one chunk, and so posts one ticket");

/// What a put or a get moves.
#[derive(Clone, Copy)]
pub(super) enum Selection<'a> {
    /// All of this rank's buffer, from this offset of the window on.
    From(usize),
    Blocks(&'a [Block]),
}

/// The memory that lists reuse.
#[derive(Default)]
pub(super) struct Lists {
    checker: BlockChecker,
    batch: Vec<Block>,
}

/// A put or a get whose arguments have been checked.
struct Checked<'a> {
    window: &'a Arc<WindowState>,
    /// Its root is the peer, and its count all the elements that move.
    signature: Signature,
    /// The start of this rank's buffer.
    buffer: Address,
    deadline: Deadline,
}

impl Checked<'_> {
    fn is_get(&self) -> bool {
        self.signature.collective == Collective::Get
    }

    /// The source and the target, given what stands for the peer's window.
    fn sides(&self, window: Address) -> [Address; 2] {
        if self.is_get() { [window, self.buffer] } else { [self.buffer, window] }
    }
}

impl LaunchBuilder {
    /// A get, or a put of a list.
    pub(super) fn transfer(
        &mut self,
        caller: &Caller<'_>,
        (window, peer): (&Arc<WindowState>, Rank),
        (collective, selection): (Collective, Selection<'_>),
        deadline: Deadline,
        buffers: &Buffers<'_>,
    ) -> Result<()> {
        let (data_type, is_get) = (buffers.data_type, collective == Collective::Get);
        let (name, side) = if is_get { ("output", buffers.output) } else { ("data", buffers.input) };
        caller.check_side(name, side, buffers)?;
        let (algorithm, operator) = (Algorithm::OneShot, Operator::Sum);
        let signature = Signature {
            collective,
            data_type,
            operator,
            algorithm,
            root: peer,
            count: side.count,
            digest: 0,
        };
        let mut call = Checked { window, signature, buffer: side.address, deadline };
        let whole;
        let blocks = match selection {
            Selection::From(offset) => {
                check_range(window.len, offset, side.count)?;
                if peer == caller.rank {
                    check_apart(side, window.address + Count(offset).bytes(data_type), data_type)?;
                }
                whole = [Block { source: offset, target: 0, len: side.count.0 }];
                &whole
            }
            Selection::Blocks(blocks) => {
                let (own, theirs) = ((name, side.count.0), ("window", window.len));
                let checker = &mut self.lists.checker;
                call.signature.count =
                    checker.check(blocks, if is_get { [theirs, own] } else { [own, theirs] })?;
                if peer == caller.rank && overlap(side, Side::new((window.address, window.len)), data_type) {
                    checker.check_apart(blocks, call.sides(window.address), data_type)?;
                }
                blocks
            }
        };

        let Some((start, _)) = window.view(caller.rank, peer) else {
            self.planner.selector().require(StepKinds::NETWORK, "use the network")?;
            return self.parcels(caller, &call, blocks);
        };
        let gate = (peer != caller.rank).then(|| window.gate(peer));
        let channels = if let Selection::From(offset) = selection {
            let source = Side { address: start + Count(offset).bytes(data_type), ..side };
            let mut work =
                copy_work(&mut self.planner, caller.geometry, collective, data_type, source, side.address)?;
            (work.call.signature, work.call.result, work.call.gate) = (call.signature, side.count, gate);
            let pieces = work.pieces;
            self.push_transfer(&call, work);
            pieces
        } else {
            self.spread(caller, &call, blocks, start, gate)
        };
        match gate.filter(|_| is_get) {
            Some(gate) => self.check_gate(caller, &call, gate, channels),
            None => Ok(()),
        }
    }

    /// Gives each channel an equal share of a list, for a window that is mapped at `start`. Returns how many it used.
    fn spread(
        &mut self,
        caller: &Caller<'_>,
        call: &Checked<'_>,
        blocks: &[Block],
        start: Address,
        gate: Option<Address>,
    ) -> u32 {
        let Signature { data_type, count, .. } = call.signature;
        let share = count.0.div_ceil(self.planner.copy_pieces(count.bytes(data_type)) as usize).max(1);
        let mut cutter = Cutter::new(blocks, LINE / data_type.size().0, false);
        let (mut batch, mut channels) =
            (std::mem::take(&mut self.lists.batch), Geometry::bare_channels(caller.geometry.channels, 0));
        let mut left = share;
        loop {
            cutter.fill(&mut batch, MOST_BLOCKS, &mut left);
            let mut work = self.batch_work(call, Passage::Mapped, channels, &batch, start);
            work.call.gate = gate;
            self.push_transfer(call, work);
            if cutter.is_empty() {
                break;
            }
            // Only a channel that has had a whole share gives way, so the channels last.
            if left == 0 {
                (channels.first, left) = (channels.first + 1, share);
            }
        }
        self.lists.batch = batch;
        channels.first + 1
    }

    /// Makes each worker of a get over a link look at the gate after its last copy. A closed gate has let nothing pass,
    /// and the worker then waits until the communicator has failed.
    fn check_gate(
        &mut self,
        caller: &Caller<'_>,
        call: &Checked<'_>,
        gate: Address,
        channels: u32,
    ) -> Result<()> {
        self.planner.selector().require(StepKinds::COUNTERS, "wait for a window")?;
        let (peer, health) = (call.signature.root, &caller.memory.health);
        // A lost rank's gates are closed in the background, which a call that knows of the loss must not overtake.
        if health.departure(peer).is_some() {
            health.fail(health.lost(peer, call.signature.to_words()));
        }
        let awaits = Some(Some(caller.topology.local_rank(peer)));
        let mut work = self.counter_work(awaits, peer, call.window.gate_checks(caller.rank), gate);
        let total = Count(channels as usize * work.staged.chunk.0);
        (work.call.signature, work.call.parts) = (call.signature, Parts::Even { stride: total, total });
        (work.pieces, work.channels) = (channels, Geometry::bare_channels(caller.geometry.channels, 0));
        self.push_transfer(call, work);
        Ok(())
    }

    /// Makes a work of each parcel of a list, for a peer on the network.
    fn parcels(&mut self, caller: &Caller<'_>, call: &Checked<'_>, blocks: &[Block]) -> Result<()> {
        let (manifests, Signature { data_type, root: peer, .. }) =
            (&caller.memory.windows.targets.manifests, call.signature);
        let (buffers, elements) = (manifests.buffers(peer)?, |size: Bytes| size.0 / data_type.size().0);
        let passage = if call.is_get() { Passage::From(peer) } else { Passage::To(peer) };
        let (grain, mut manifest) = (elements(Bytes(parcel::ALIGNMENT)), Manifest::new(call.window.number));
        let (mut cutter, mut batch, mut works) =
            (Cutter::new(blocks, grain, true), std::mem::take(&mut self.lists.batch), Vec::new());
        // Even an empty list has a parcel, so that an empty get fails where another would.
        while works.is_empty() || !cutter.is_empty() {
            cutter.fill(&mut batch, parcel::MOST_RUNS, &mut elements(parcel::MOST_DATA));
            let mut next = elements(manifest.start_parcel());
            for Block { source, target, len } in &mut batch {
                let offset = std::mem::replace(if call.is_get() { source } else { target }, next);
                manifest.add(Count(offset).bytes(data_type), Count(*len).bytes(data_type));
                next += len.next_multiple_of(grain);
            }
            works.push(self.batch_work(
                call,
                passage,
                Geometry::bare_channels(1, ONE_SIDED_TAG),
                &batch,
                buffers,
            ));
        }
        self.lists.batch = batch;
        let manifest = Arc::new(manifest);
        let signature =
            Signature { algorithm: parcel::PARCELLED, digest: manifests.file(&manifest), ..call.signature };
        works[0].keep[1] = Some(manifest);
        for mut work in works {
            work.call.signature = signature;
            self.push_transfer(call, work);
        }
        Ok(())
    }

    /// The work that moves `batch` between this rank's buffer and the memory at `other`.
    fn batch_work(
        &mut self,
        call: &Checked<'_>,
        passage: Passage,
        channels: Channels,
        batch: &[Block],
        other: Address,
    ) -> Work {
        let (room, mut spans) = (room_for(batch.len()), self.work_list.spare_spans());
        let span = |offset, len| Span { offset: Count(offset), count: Count(len) };
        spans.extend(batch.iter().map(|block| span(block.source, block.len)));
        spans.resize(room + 1, Span::default());
        spans.extend(batch.iter().map(|block| span(block.target, block.len)));
        spans.resize(2 * (room + 1), Span::default());
        let ([source, target], schedule) =
            (call.sides(other), self.planner.blocks(passage, call.signature.data_type, room));
        let mut work = plain_work(schedule, channels, call.signature, source, target);
        (work.call.parts, work.call.lists_results) = (Parts::Listed(spans), call.is_get());
        work
    }

    fn push_transfer(&mut self, call: &Checked<'_>, work: Work) {
        self.push_one_sided(call.window, call.deadline, work);
    }
}
