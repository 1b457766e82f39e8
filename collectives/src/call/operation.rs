//! Operations as data. Every call, alone or in a group, is one of these.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use weftline_hal_core::exec::{Call, Scalar};
use weftline_hal_core::plan::Direction;
use weftline_hal_core::{Address, Collective, DataType, Element, Operator, Rank};

use super::division::{AllToAllLayout, Division};
use super::norm::NormArguments;
use super::routed::Routed;
use super::steering::Steering;
use super::transfers::Selection;
use super::{Block, Buffers};
use crate::bootstrap::FOR_EVER;
use crate::memory::{LazyWindow, Region, Window, WindowState};

/// How the ranks' elements combine: an [`Operator`], with a factor if it needs one.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub(super) operator: Operator,
    pub(super) factor: Option<(DataType, Scalar)>,
}

impl Reduction {
    /// The sum, with this rank's input multiplied by `factor`. Ranks may give different factors.
    pub fn premultiplied_sum<T: Element>(factor: T) -> Self {
        let mut bits = [0; 8];
        bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&factor));
        Self::premultiplied_sum_of_bits(T::TYPE, u64::from_le_bytes(bits))
    }

    /// Like [`Self::premultiplied_sum`], for a type known only at run time. The factor is the low bytes
    /// of `bits`.
    pub fn premultiplied_sum_of_bits(data_type: DataType, bits: u64) -> Self {
        Self { operator: Operator::PreMulSum, factor: Some((data_type, Scalar::Bits(bits))) }
    }

    /// Like [`Self::premultiplied_sum`], with a factor that the device reads when the operation runs.
    ///
    /// # Safety
    /// `factor` must hold one element of `data_type` that the device can read until the operation has ended.
    pub unsafe fn premultiplied_sum_at(data_type: DataType, factor: Address) -> Self {
        Self { operator: Operator::PreMulSum, factor: Some((data_type, Scalar::At(factor))) }
    }
}

impl From<Operator> for Reduction {
    fn from(operator: Operator) -> Self {
        Self { operator, factor: None }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Kind<'a> {
    Collective { collective: Collective, reduction: Reduction, root: Rank, division: Division<'a> },
    Pair { peer: Rank, direction: Direction },
    OneSided { window: &'a Arc<WindowState>, peer: Rank, action: OneSided<'a> },
    Norm(NormArguments),
    Routed(Routed<'a>),
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum OneSided<'a> {
    Put(Selection<'a>),
    Get(Selection<'a>),
    /// The signal with this index.
    Signal(usize),
    Wait {
        index: usize,
        count: NonZeroU16,
    },
}

/// How long an operation's waits may last. Calls that share a plan get the least of theirs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Deadline {
    /// In nanoseconds.
    Own(u64),
    /// The communicator's timeout.
    Usual,
    Never,
}

impl Deadline {
    #[inline]
    pub fn apply(self, call: &mut Call) {
        call.patient = self == Self::Never;
        call.timeout = if let Self::Own(limit) = self { Some(Duration::from_nanos(limit)) } else { None };
    }
}

/// One rank's side of a call, with its buffers.
///
/// Give it to [`Communicator::run`](crate::Communicator::run), to
/// [`Communicator::enqueue`](crate::Communicator::enqueue) or to a [`Group`](crate::Group). Counts and
/// offsets are in elements.
#[must_use = "an operation does nothing until it is run"]
pub struct Operation<'a> {
    pub(super) kind: Kind<'a>,
    pub(super) buffers: Buffers<'a>,
    pub(super) deadline: Deadline,
    pub(super) steering: Steering,
}

impl<'a> Operation<'a> {
    pub(super) fn new(kind: Kind<'a>, buffers: Buffers<'a>) -> Self {
        Self { kind, buffers, deadline: Deadline::Usual, steering: Steering::default() }
    }

    /// Gives the operation a timeout of its own, in place of the communicator's. With `None` it waits for as long as
    /// its peers live, as the ranks of an idle server do for their next request.
    ///
    /// The timeout bounds each wait for a peer, and reaching it fails the communicator. Ranks need not give the same.
    /// A group's short collectives may share their waits, and then have the shortest of their own timeouts.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        let own = |limit: Duration| Deadline::Own(limit.min(FOR_EVER).as_nanos().max(1) as u64);
        Self { deadline: timeout.into().map_or(Deadline::Never, own), ..self }
    }

    fn collective(
        collective: Collective,
        buffers: Buffers<'a>,
        reduction: Reduction,
        root: Rank,
        division: Division<'a>,
    ) -> Self {
        Self::new(Kind::Collective { collective, reduction, root, division }, buffers)
    }

    fn moving(collective: Collective, buffers: Buffers<'a>, root: Rank, division: Division<'a>) -> Self {
        Self::collective(collective, buffers, Operator::Sum.into(), root, division)
    }

    fn one_sided(
        window: &'a Arc<WindowState>,
        peer: Rank,
        action: OneSided<'a>,
        buffers: Buffers<'a>,
    ) -> Self {
        Self::new(Kind::OneSided { window, peer, action }, buffers)
    }

    /// Whether the operation is a signal or a wait, whose point is its order among others.
    pub(crate) fn is_ordering(&self) -> bool {
        matches!(self.kind, Kind::OneSided { action: OneSided::Signal(_) | OneSided::Wait { .. }, .. })
    }

    /// Whether the operation takes several launches, because its counts are in device memory.
    #[inline]
    pub(crate) fn is_routed(&self) -> bool {
        matches!(self.kind, Kind::Routed(_))
    }

    /// The same operation, for a caller that runs one of the two at a time.
    pub(crate) fn again(&self) -> Self {
        Self { buffers: self.buffers.again(), ..*self }
    }

    /// Every rank's output becomes the reduction of all inputs.
    pub fn all_reduce(buffers: Buffers<'a>, reduction: impl Into<Reduction>) -> Self {
        Self::collective(Collective::AllReduce, buffers, reduction.into(), Rank(0), Division::Even)
    }

    /// The root's output becomes the reduction of all inputs. No other output is written.
    pub fn reduce(buffers: Buffers<'a>, reduction: impl Into<Reduction>, root: impl Into<Rank>) -> Self {
        Self::collective(Collective::Reduce, buffers, reduction.into(), root.into(), Division::Even)
    }

    /// The output of rank `r` becomes part `r` of the reduction of all inputs.
    pub fn reduce_scatter(buffers: Buffers<'a>, reduction: impl Into<Reduction>) -> Self {
        Self::collective(Collective::ReduceScatter, buffers, reduction.into(), Rank(0), Division::Even)
    }

    /// [`Self::reduce_scatter`] where part `r` has `counts[r]` elements. All ranks give the same counts.
    pub fn reduce_scatter_uneven(
        buffers: Buffers<'a>,
        reduction: impl Into<Reduction>,
        counts: &'a [usize],
    ) -> Self {
        Self::collective(
            Collective::ReduceScatter,
            buffers,
            reduction.into(),
            Rank(0),
            Division::Counts(counts),
        )
    }

    /// Every rank's output becomes all inputs, in rank order.
    pub fn all_gather(buffers: Buffers<'a>) -> Self {
        Self::moving(Collective::AllGather, buffers, Rank(0), Division::Even)
    }

    /// [`Self::all_gather`] where rank `r` has `counts[r]` elements. All ranks give the same counts.
    pub fn all_gather_uneven(buffers: Buffers<'a>, counts: &'a [usize]) -> Self {
        Self::moving(Collective::AllGather, buffers, Rank(0), Division::Counts(counts))
    }

    /// Every rank's output becomes the root's input.
    pub fn broadcast(buffers: Buffers<'a>, root: impl Into<Rank>) -> Self {
        Self::moving(Collective::Broadcast, buffers, root.into(), Division::Even)
    }

    /// The root's output becomes all inputs, in rank order.
    pub fn gather(buffers: Buffers<'a>, root: impl Into<Rank>) -> Self {
        Self::moving(Collective::Gather, buffers, root.into(), Division::Even)
    }

    /// [`Self::gather`] where rank `r` has `counts[r]` elements. Unlike in `MPI_Gatherv`, all ranks give the counts,
    /// and they give the same.
    pub fn gather_uneven(buffers: Buffers<'a>, root: impl Into<Rank>, counts: &'a [usize]) -> Self {
        Self::moving(Collective::Gather, buffers, root.into(), Division::Counts(counts))
    }

    /// The output of rank `r` becomes part `r` of the root's input.
    pub fn scatter(buffers: Buffers<'a>, root: impl Into<Rank>) -> Self {
        Self::moving(Collective::Scatter, buffers, root.into(), Division::Even)
    }

    /// [`Self::scatter`] where part `r` has `counts[r]` elements. Unlike in `MPI_Scatterv`, all ranks give the counts,
    /// and they give the same.
    pub fn scatter_uneven(buffers: Buffers<'a>, root: impl Into<Rank>, counts: &'a [usize]) -> Self {
        Self::moving(Collective::Scatter, buffers, root.into(), Division::Counts(counts))
    }

    /// Part `s` of the output of rank `r` becomes part `r` of the input of rank `s`.
    pub fn all_to_all(buffers: Buffers<'a>) -> Self {
        Self::moving(Collective::AllToAll, buffers, Rank(0), Division::Even)
    }

    /// [`Self::all_to_all`] with `send[r]` elements to rank `r` and `receive[r]` from it, packed in rank
    /// order. In place, the two lists must be equal.
    pub fn all_to_all_uneven(buffers: Buffers<'a>, send: &'a [usize], receive: &'a [usize]) -> Self {
        let division = Division::Pairs { counts: [send, receive], offsets: None };
        Self::moving(Collective::AllToAll, buffers, Rank(0), division)
    }

    /// [`Self::all_to_all_uneven`] with each part at an offset of its own. The parts of the output must not overlap.
    pub fn all_to_all_at(buffers: Buffers<'a>, layout: AllToAllLayout<'a>) -> Self {
        Self::moving(Collective::AllToAll, buffers, Rank(0), layout.into())
    }

    /// No rank gets past this before all have reached it.
    pub fn barrier() -> Self {
        Self::moving(Collective::Barrier, Buffers::NONE, Rank(0), Division::Even)
    }

    /// Sends the input to `peer`, whose receive must have the same type and count.
    ///
    /// A send may wait for its receive, so ranks that both send and receive do so in a group. A send
    /// to oneself must be in the same group as its receive.
    pub fn send(buffers: Buffers<'a>, peer: impl Into<Rank>) -> Self {
        Self::new(Kind::Pair { peer: peer.into(), direction: Direction::Send }, buffers)
    }

    /// Receives the next send from `peer` into the output.
    pub fn receive(buffers: Buffers<'a>, peer: impl Into<Rank>) -> Self {
        Self::new(Kind::Pair { peer: peer.into(), direction: Direction::Receive }, buffers)
    }

    /// [`Self::receive`] with no [timeout](Self::timeout): it waits for as long as the peer lives.
    pub fn receive_patiently(buffers: Buffers<'a>, peer: impl Into<Rank>) -> Self {
        Self::receive(buffers, peer).timeout(None)
    }

    /// Writes `data` into the window of `peer`, from `offset` on. The peer makes no matching call.
    ///
    /// One-sided operations run in the order issued. Puts and gets can also be part of a group, in which they have no
    /// order. Signals and waits cannot.
    pub fn put<T: Element>(
        data: &'a (impl Region<Element = T> + ?Sized),
        window: &'a Window<T>,
        peer: impl Into<Rank>,
        offset: usize,
    ) -> Self {
        Self::one_sided(
            &window.state,
            peer.into(),
            OneSided::Put(Selection::From(offset)),
            Buffers::input(data),
        )
    }

    /// Writes blocks of `data` into the window of `peer`, in one launch. `data` may be this rank's side of the window.
    ///
    /// If a block is out of range, or two are written to the same place, the error names them and nothing is written.
    /// The list is read when the operation is issued, so it can be reused at once, and a graph replays the list that
    /// it captured.
    pub fn put_blocks<T: Element>(
        data: &'a (impl Region<Element = T> + ?Sized),
        window: &'a Window<T>,
        peer: impl Into<Rank>,
        blocks: &'a [Block],
    ) -> Self {
        Self::one_sided(
            &window.state,
            peer.into(),
            OneSided::Put(Selection::Blocks(blocks)),
            Buffers::input(data),
        )
    }

    /// Fills `output` from the window of `peer`, from `offset` on. The peer makes no matching call.
    ///
    /// The get sees this rank's earlier puts to the peer, and what the peer wrote before a signal that this rank has
    /// waited for. If the peer is lost, has failed or has dropped the window, the communicator fails.
    pub fn get<T: Element>(
        output: &'a mut (impl Region<Element = T> + ?Sized),
        window: &'a Window<T>,
        peer: impl Into<Rank>,
        offset: usize,
    ) -> Self {
        Self::one_sided(
            &window.state,
            peer.into(),
            OneSided::Get(Selection::From(offset)),
            Buffers::output(output),
        )
    }

    /// Like [`Self::get`], for a list as in [`Self::put_blocks`]. Only the blocks' targets in `output` are written, also
    /// by a failure.
    pub fn get_blocks<T: Element>(
        output: &'a mut (impl Region<Element = T> + ?Sized),
        window: &'a Window<T>,
        peer: impl Into<Rank>,
        blocks: &'a [Block],
    ) -> Self {
        Self::one_sided(
            &window.state,
            peer.into(),
            OneSided::Get(Selection::Blocks(blocks)),
            Buffers::output(output),
        )
    }

    /// [`Self::get_blocks`] whose output is this rank's side of the same window.
    pub fn get_blocks_in_place<T: Element>(
        window: &'a mut Window<T>,
        peer: impl Into<Rank>,
        blocks: &'a [Block],
    ) -> Self {
        // SAFETY: the window is memory of the rank's device, and the operation borrows it mutably.
        let mut buffers = unsafe { Buffers::raw(T::TYPE, (Address(0), 0), window.locate_mut()) };
        buffers.is_on_device = !window.is_host_memory();
        Self::one_sided(&window.state, peer.into(), OneSided::Get(Selection::Blocks(blocks)), buffers)
    }

    /// Signals `peer` through the window, after this rank's earlier puts to it and gets from it.
    pub fn signal<T>(window: &'a Window<T>, peer: impl Into<Rank>) -> Self {
        Self::one_sided(&window.state, peer.into(), OneSided::Signal(0), Buffers::NONE)
    }

    /// Waits for the next signal from `peer` through the window. Signals are counted, so none is missed.
    pub fn wait<T>(window: &'a Window<T>, peer: impl Into<Rank>) -> Self {
        Self::one_sided(
            &window.state,
            peer.into(),
            OneSided::Wait { index: 0, count: NonZeroU16::MIN },
            Buffers::NONE,
        )
    }
}

/// These keep their order with each other, and with the one-sided operations on all the communicator's other windows.
impl LazyWindow {
    /// Like [`Operation::put`], in bytes.
    pub fn put<'a>(
        &'a self,
        data: &'a (impl Region<Element = u8> + ?Sized),
        peer: impl Into<Rank>,
        offset: usize,
    ) -> Operation<'a> {
        Operation::one_sided(
            &self.state,
            peer.into(),
            OneSided::Put(Selection::From(offset)),
            Buffers::input(data),
        )
    }

    /// Like [`Operation::signal`], with the window's signal number `index`.
    pub fn signal(&self, peer: impl Into<Rank>, index: usize) -> Operation<'_> {
        Operation::one_sided(&self.state, peer.into(), OneSided::Signal(index), Buffers::NONE)
    }

    /// Waits, in one launch, until `peer` has sent the signal `index` another `count` times.
    pub fn wait(&self, peer: impl Into<Rank>, index: usize, count: NonZeroU16) -> Operation<'_> {
        Operation::one_sided(&self.state, peer.into(), OneSided::Wait { index, count }, Buffers::NONE)
    }
}
