//! The parameter of the LL kernel, in which a few short calls' plans are resolved to addresses. Such a call takes less
//! time than interpreting its plan would.

use bytemuck::{Pod, Zeroable};

use super::declare::records;
use super::fast::{BlockShape, Resolver};
use super::records::{BatchRecord, WorkRecord};
use crate::Operator;
use crate::exec::{Binding, Work};
use crate::plan::{Action, Kind, Place, Transfer};

/// The words of the parameter, which are enough for an exchange of sends among eight ranks. Within a call, a byte holds a
/// word's distance from the call's first.
pub(super) const LL_WORDS: usize = 512;
/// The longest chunk of a copy within a rank. For a longer one, the interpreter's wider accesses are worth its start.
const LONGEST_COPY: u32 = 16 << 10;
/// How many times 8 bytes each thread moves at once in a deep step.
pub(super) const LL_DEPTH: usize = 4;
/// The input's number among the sources of a transfer that does not read it.
const NOWHERE: u8 = 127;
/// Below this, the kernel's division by a reciprocal is exact.
const MOST_TILES: usize = 1 << 10;

records! {
    /// A transfer of the LL kernel, with the addresses of piece 0 and half 0.
    LlTransfer as LlTransfer {
        /// Where the input is read, or 0 if it is no source.
        input: u64,
        /// Where the output is written, or 0 if it is no target.
        output: u64,
        /// The size of the whole part, in bytes.
        size: u32,
        /// The first of a word for each source and each target. A source has its slot's offset in the arena, and in the
        /// upper half its writer. A target has its slot's address.
        places_at: u8,
        /// How many sources there are, the input included.
        sources: u8,
        /// How many LL slots are written.
        targets: u8,
        /// The input's number among the sources, or 127, and in the top bit whether an average divides here.
        order: u8,
    }

    /// A move of the LL kernel. A tile is what one warp moves at once.
    LlStep as LlStep {
        /// The first of its transfers.
        transfers_at: u8,
        /// Whether a thread moves LL_DEPTH times 8 bytes at once.
        is_deep: u8,
        /// The tiles of all its transfers.
        tiles: u16,
        /// The tiles per transfer in the low 10 bits, and above them 2^20 over that number, rounded up.
        tiling: u32,
    }

    /// A call of the LL kernel. A word for each peer follows, in order: its mailbox for this rank.
    LlWork as LlWork {
        /// The call.
        work: WorkRecord,
        /// The size of a chunk, in bytes.
        chunk: u32,
        /// The next call.
        next_at: u16,
        /// How many peers there are.
        peers: u8,
        /// How many steps are in use.
        step_count: u8,
        /// The moves, in order.
        steps: [LlStep; 3],
    }

    /// The parameter of the LL kernel.
    LlLaunch as LlLaunch {
        /// A batch, and then its calls, each of which takes as many blocks as it has pieces.
        words: [u64; LL_WORDS],
    }
}

impl LlLaunch {
    /// The parameter for a launch of `work`, or `None` if that needs the interpreter.
    pub fn of(binding: &Binding, work: &[Work], shape: BlockShape) -> Option<Self> {
        let (mut launch, mut blocks) = (Self::zeroed(), 0);
        let mut writer =
            Writer { words: &mut launch.words, used: size_of::<BatchRecord>() / 8, call_at: 0, shape };
        for each in work {
            writer.work(Resolver::single_chunk(binding, each).filter(|_| each.workers.first == blocks)?)?;
            blocks += each.pieces;
        }
        writer.set(0, BatchRecord::of(binding, blocks, work))?;
        Some(launch)
    }
}

/// Fills in the parameter. Its methods give `None` if a call does not fit.
struct Writer<'a> {
    words: &'a mut [u64; LL_WORDS],
    used: usize,
    /// Where the call starts that is being written.
    call_at: usize,
    shape: BlockShape,
}

impl Writer<'_> {
    fn set<T: Pod>(&mut self, at: usize, record: T) -> Option<()> {
        self.words.get_mut(at..at + size_of::<T>() / 8).map(|room| super::set(room, &record))
    }

    fn reserve<T>(&mut self, records: usize) -> usize {
        let next = self.used + records * size_of::<T>() / 8;
        std::mem::replace(&mut self.used, next)
    }

    fn push(&mut self, word: u64) -> Option<()> {
        let at = self.reserve::<u64>(1);
        self.set(at, word)
    }

    fn work(&mut self, resolver @ Resolver { binding, work }: Resolver<'_>) -> Option<()> {
        let (plan, chunk) = (&work.staged.plan, resolver.bytes(work.staged.chunk)?);
        let moves = match plan.kind() {
            Kind::Local(_) if chunk <= LONGEST_COPY => match &plan.lanes()[0].steps()[0].action {
                Action::Move(copy) => std::slice::from_ref(copy),
                _ => return None,
            },
            kind => kind.ll_moves()?,
        };
        self.call_at = self.reserve::<LlWork>(1);
        let mut record =
            LlWork { work: WorkRecord::of(work), chunk, step_count: moves.len() as u8, ..Zeroable::zeroed() };
        for peer in work.channels.role.peers(binding.me, binding.arenas.len()) {
            self.push(resolver.outbox(peer))?;
            record.peers += 1;
        }
        let has_threads = usize::from(record.peers) <= self.shape.threads;
        let steps = record.steps.get_mut(..moves.len()).filter(|steps| has_threads && !steps.is_empty())?;
        for (step, transfers) in steps.iter_mut().zip(moves) {
            *step = self.step(resolver, transfers)?;
        }
        record.next_at = self.used as u16;
        self.set(self.call_at, record)
    }

    fn step(&mut self, resolver: Resolver<'_>, transfers: &[Transfer]) -> Option<LlStep> {
        let (work, first) = (resolver.work, self.reserve::<LlTransfer>(transfers.len()));
        for (index, transfer) in transfers.iter().enumerate() {
            let record = self.transfer(resolver, transfer)?;
            self.set(first + index * size_of::<LlTransfer>() / 8, record)?;
        }

        // Short tiles keep the most warps busy, until those would need several each.
        let (tile, warps) = (8 * self.shape.warp_size, self.shape.threads / self.shape.warp_size);
        let size = resolver.bytes(work.staged.chunk.min(work.call.parts.longest()))?.max(1) as usize;
        let is_deep = transfers.len() * size.div_ceil(tile) > 2 * warps;
        let each = size.div_ceil(if is_deep { tile * LL_DEPTH } else { tile });
        let tiles = Some(each * transfers.len()).filter(|tiles| (1..MOST_TILES).contains(tiles))?;
        let tiling = (each | (1_usize << 20).div_ceil(each) << 10) as u32;
        Some(LlStep {
            transfers_at: (first - self.call_at).try_into().ok()?,
            is_deep: is_deep.into(),
            tiles: tiles as u16,
            tiling,
        })
    }

    fn transfer(&mut self, resolver: Resolver<'_>, transfer: &Transfer) -> Option<LlTransfer> {
        let Resolver { binding, work: Work { call, .. } } = resolver;
        let mut record = LlTransfer {
            size: resolver.bytes(call.parts.span(transfer.extent).count)?,
            places_at: (self.used - self.call_at).try_into().ok()?,
            sources: transfer.sources.len().try_into().ok().filter(|&count| count < NOWHERE)?,
            order: NOWHERE,
            ..Zeroable::zeroed()
        };
        for (index, source) in transfer.sources.iter().enumerate() {
            match *source {
                Place::Input { part, .. } => {
                    (record.input, record.order) = (resolver.in_buffer(call.input, part)?, index as u8);
                    self.push(0)?;
                }
                Place::Ll { peer, slot } => {
                    let offset = resolver.ll_slot(binding.me, slot) - binding.arenas[binding.me.index()].0;
                    self.push(offset | u64::from(peer.0) << 32)?;
                }
                _ => return None,
            }
        }
        for target in &transfer.targets {
            match *target {
                Place::Output { part, .. } => record.output = resolver.in_buffer(call.output, part)?,
                Place::Ll { peer, slot } => {
                    self.push(resolver.ll_slot(peer, slot))?;
                    record.targets += 1;
                }
                _ => return None,
            }
        }
        // Finishing a sum takes no arithmetic, and a lone source must keep the bits of its NaNs.
        record.order |= u8::from(transfer.finishes && call.signature.operator == Operator::Average) << 7;
        Some(record)
    }
}
