//! The handle for dispatch and combine, and the workspace through which its tokens travel.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use weftline_hal_core::exec::operands::ExpertsRecord;
use weftline_hal_core::memory::Mapping;
use weftline_hal_core::{Address, Bytes, DataType, Element, Error, ErrorKind, Rank, Result};

use super::{Buffer, ExpertShape, MemoryManager};
use crate::sync::lock;

/// A layer's experts, which the ranks of a communicator share, and the memory that takes tokens of `T` to them and back.
///
/// [`Communicator::experts`](crate::Communicator::experts) makes it. It remembers the routing of its last
/// [dispatch](crate::Operation::dispatch), for the [combine](crate::Operation::combine). So all layers of a model can
/// use one handle in turn, and batches that overlap need one each. Dropping it needs no other rank, and is safe while
/// calls or graphs that use it are outstanding.
pub struct Experts<T> {
    pub(crate) workspace: Arc<Workspace>,
    element: PhantomData<T>,
}

impl<T> Experts<T> {
    /// The experts of this rank.
    pub fn local_experts(&self) -> Range<usize> {
        self.experts_of(Rank(self.workspace.record.rank))
    }

    /// The experts of `rank`. Of `E` on `R` ranks, those of rank `r` start at `r * E / R`. A rank out of range has none.
    pub fn experts_of(&self, rank: impl Into<Rank>) -> Range<usize> {
        let (record, Rank(rank)) = (&self.workspace.record, rank.into());
        let own = if rank < record.ranks { record.experts_of(rank) } else { record.experts..record.experts };
        own.start as usize..own.end as usize
    }

    /// The most rows that a dispatch gives a rank, padding included. A buffer of that many is always enough, unless
    /// [`ExpertShape::max_rows`] or [`ExpertShape::rows_per_expert`] has set a lower limit.
    pub fn max_rows(&self) -> usize {
        self.workspace.max_rows
    }

    /// The device memory that the handle holds on each rank.
    pub fn size(&self) -> Bytes {
        Bytes(self.workspace.memory.len())
    }
}

impl<T> std::fmt::Debug for Experts<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Experts").field("shape", &self.workspace.shape).finish_non_exhaustive()
    }
}

/// The last half that has been issued on a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Fresh,
    TokensSent,
    /// A receive half of either operation.
    Dispatched,
    RowsSent,
}

/// The part of a handle that calls in flight keep alive.
pub(crate) struct Workspace {
    /// The handle's number, which is the same on every rank.
    pub number: u64,
    pub shape: ExpertShape,
    pub data_type: DataType,
    /// The fields that are the same in every call.
    pub record: ExpertsRecord,
    pub max_rows: usize,
    stage: Mutex<Stage>,
    memory: Buffer<u8>,
    /// The other local ranks' workspaces.
    _peers: Vec<Arc<dyn Mapping>>,
}

impl Workspace {
    /// The address of an offset in the record.
    pub fn at(&self, offset: u64) -> Address {
        Address(self.record.workspace + offset)
    }

    pub fn belongs_to(&self, manager: &MemoryManager) -> bool {
        self.memory.registration.shared.health.as_ptr() == Arc::as_ptr(&manager.health)
    }

    pub fn has_failed(&self) -> bool {
        self.memory.registration.shared.health.upgrade().is_none_or(|health| health.check().is_err())
    }

    pub fn stage(&self) -> Stage {
        *lock(&self.stage)
    }

    pub fn set_stage(&self, stage: Stage) {
        *lock(&self.stage) = stage;
    }
}

impl MemoryManager {
    /// Makes a handle on every rank, for launches of up to so many `pieces`.
    ///
    /// An error in any rank's `shape` is returned by all. The calling thread must hold the
    /// communicator's turn, since this gathers.
    pub fn open_experts<T: Element>(&self, shape: Result<ExpertShape>, pieces: u32) -> Result<Experts<T>> {
        let (bootstrap, me) = (&self.health.bootstrap, self.health.bootstrap.rank());
        let number = self.next_experts.fetch_add(1, Ordering::Relaxed);
        let own = shape.and_then(|shape| {
            let layout = shape.lay_out(T::TYPE, &self.topology, me, pieces)?;
            let memory = self.allocate_shared::<u8>(layout.size.0).map_err(|error| match error.kind() {
                ErrorKind::Exhausted => error.with_hint("lower the handle's max_tokens or max_rows"),
                _ => error,
            })?;
            memory.zero_copy()?;
            Ok((shape, layout, memory))
        });
        let offer =
            own.as_ref().map(|(shape, _, memory)| (T::TYPE, *shape, memory.registration.shared.number));
        let offers: Vec<(DataType, ExpertShape, u64)> =
            bootstrap.agree("making a handle for experts", offer.map_err(Clone::clone))?;
        let (first_type, first_shape, _) = offers[0];
        if let Some(rank) =
            offers.iter().position(|&(data_type, shape, _)| (data_type, shape) != (first_type, first_shape))
        {
            let ((data_type, shape, _), rank) = (offers[rank], Rank(rank as u32));
            let name = bootstrap.describe(rank);
            let message = format!(
                "a handle has {first_shape} in {first_type} on rank 0, but {shape} in {data_type} on {name}"
            );
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank));
        }

        let (shape, layout, mut memory) = own?;
        let mut addresses = vec![0_u64; self.topology.size()];
        addresses[me.index()] = memory.address().0;
        let others = self.topology.domain_of(me).ranks().iter().filter(|&&peer| peer != me);
        let map = |&peer: &Rank| {
            let mapping = self.imports.mapping(peer, offers[peer.index()].2)?;
            addresses[peer.index()] = mapping.address().0;
            Ok(mapping)
        };
        let peers: Result<Vec<_>> = others.map(map).collect();
        let peers = peers.and_then(|peers| memory.write(0, bytemuck::cast_slice(&addresses)).map(|()| peers));
        // The vote is a barrier, so no rank drops its handle before all hold their views of it.
        let _peers = bootstrap.vote("opening a handle for experts", peers)??;
        let (mut record, max_rows, stage) = (layout.record, layout.max_rows, Mutex::new(Stage::Fresh));
        record.workspace = memory.address().0;
        let workspace =
            Workspace { number, shape, data_type: T::TYPE, record, max_rows, stage, memory, _peers };
        Ok(Experts { workspace: Arc::new(workspace), element: PhantomData })
    }
}
