//! Binds memory of each domain's ranks to one multicast object: create, share, join and bind, with a vote after each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use weftline_hal_core::memory::{Allocation, Memory, MulticastBinding, Team};
use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Absent, Address, Bytes, Capability, Error, Result};

use super::{Imports, MemoryManager, Placement, Registered, Registration};
use crate::bootstrap::Bootstrap;

/// Calls on less memory than this are too short to use the switch.
const LEAST_BOUND: Bytes = Bytes::kib(256);
/// The most bindings of buffers in one process. A switch has a limited number of multicast objects, and each later
/// communicator needs one.
const MOST_BOUND: usize = 64;
/// A buffer's name has its offset in the bits below this, and the number of its multicast object above.
const OFFSET_BITS: u32 = 40;

static BOUND: AtomicUsize = AtomicUsize::new(0);

/// One rank, as it takes part in making a multicast object.
pub(crate) struct Member<'a> {
    pub bootstrap: &'a Bootstrap,
    pub imports: &'a Imports,
    pub memory: &'a dyn Memory,
    pub topology: &'a Topology,
}

impl Member<'_> {
    /// Binds the first bytes of an allocation, whose number is the same on all ranks of a domain. The binding is `None`
    /// for a rank that is alone in its domain. The inner error is the same on all ranks, and leaves them healthy.
    pub fn bind(
        &self,
        memory: Result<(&dyn Allocation, Bytes)>,
        views: &[Address],
    ) -> Result<Result<Option<Box<dyn MulticastBinding>>>> {
        let (bootstrap, me) = (self.bootstrap, self.bootstrap.rank());
        let local_ranks = self.topology.domain_of(me).ranks();
        let create = || -> Result<Box<dyn Team>> {
            let (multicast, (_, size)) = (self.memory.multicast()?, memory.clone()?);
            let team = match Placement::of(self.topology, me) {
                Placement::Fabric => multicast.create_across_hosts(local_ranks.len(), size)?,
                _ => multicast.create(local_ranks.len(), size)?,
            };
            local_ranks[1..]
                .iter()
                .try_for_each(|&peer| Imports::offer_team(bootstrap, peer, team.export()?))?;
            Ok(team)
        };
        let (takes_part, leads) = (local_ranks.len() > 1, local_ranks[0] == me);
        let created =
            bootstrap.vote("creating a multicast object", (takes_part && leads).then(create).transpose())?;
        // The handle is taken whatever the vote, because its descriptor would keep the multicast object alive.
        let offered = self.imports.take_team();
        let created = match created {
            Ok(created) => created,
            Err(error) => return Ok(Err(error)),
        };
        let join = || -> Result<Box<dyn Team>> {
            let mut team = created.map_or_else(|| self.memory.multicast()?.import(offered?), Ok)?;
            team.join().map(|()| team)
        };
        // Binding would wait for ever for a local rank that has failed to join.
        let mut team =
            match bootstrap.vote("joining a multicast object", takes_part.then(join).transpose())? {
                Ok(team) => team,
                Err(error) => return Ok(Err(error)),
            };
        let binding = team.as_mut().map(|team| team.bind(memory?.0, views));
        bootstrap.vote("binding to a multicast object", binding.transpose())
    }
}

/// A registered buffer's place in a multicast object. The fields drop in the order to unbind and release.
pub(super) struct Symmetric {
    /// The same on every rank, and never 0.
    number: u64,
    binding: Box<dyn MulticastBinding>,
    _memory: Box<dyn Allocation>,
}

/// How the switch reaches the same byte of every rank's buffer.
pub(crate) struct Alias {
    /// Equal on two ranks only for the same byte of the same multicast object.
    pub name: u64,
    pub address: Address,
}

impl Symmetric {
    pub fn alias(&self, offset: Bytes) -> Alias {
        Alias { name: self.number << OFFSET_BITS | offset.0 as u64, address: self.binding.address() + offset }
    }
}

impl Drop for Symmetric {
    fn drop(&mut self) {
        BOUND.fetch_sub(1, Ordering::Relaxed);
    }
}

impl MemoryManager {
    /// Whether calls can use buffers through the switch. The answer is the same on every rank.
    pub fn has_symmetric_plans(&self) -> bool {
        let steps = self.topology.conditions().limits.map(|limits| limits.steps);
        matches!(self.topology.domains(), [only] if only.has_multicast())
            && steps.is_some_and(|steps| steps.contains(StepKinds::SYMMETRIC))
    }

    /// How much to allocate for a buffer of `size`, so that it can be bound.
    pub(super) fn bindable_size(&self, size: Bytes) -> Bytes {
        let round_up = || {
            let granularity =
                self.device.memory().multicast().ok()?.granularity(self.topology.size()).ok()?;
            size.round_up(granularity)
        };
        (size >= LEAST_BOUND && self.has_symmetric_plans()).then(round_up).flatten().unwrap_or(size)
    }

    /// Binds a registered buffer of every rank to a multicast object, or says why not. The calling thread must hold the
    /// communicator's turn, since this gathers.
    pub fn bind(&self, registration: Option<&Registration>) -> Result<Capability> {
        if !self.has_symmetric_plans() {
            return Ok(Err(Absent::because("the ranks are not all behind one switch that has multicast")));
        }
        let (bootstrap, memory) = (&*self.health.bootstrap, self.device.memory());
        let number = self.next_multicast.fetch_add(1, Ordering::Relaxed) + 1;
        let candidate = registration.ok_or_else(|| Error::invalid("a rank has no buffer"));
        let candidate = candidate.and_then(|registration| self.prepare(registration, number));
        let ours = candidate.as_ref().map(|&(_, _, size)| size).map_err(Clone::clone);
        let sizes = bootstrap.agree("offering a buffer for multicast", Ok(ours))?;
        let (entry, allocation, size) = match sizes.into_iter().collect::<Result<Vec<_>>>() {
            Ok(sizes) if sizes.iter().all(|&size| size == sizes[0]) => candidate?,
            Ok(_) => return Ok(Err(Absent::because("the ranks' buffers differ in size"))),
            Err(error) => return Ok(Err(error.into())),
        };
        let member = Member { bootstrap, imports: &self.imports, memory, topology: &self.topology };
        let outcome = member.bind(Ok((&*allocation, size)), &entry.views)?;
        Ok(outcome.map_err(Absent::from).map(|binding| {
            if let Some(binding) = binding {
                BOUND.fetch_add(1, Ordering::Relaxed);
                _ = entry.symmetric.set(Symmetric { number, binding, _memory: allocation });
            }
        }))
    }

    /// What this rank would bind: the buffer, its memory, and the size of the multicast object.
    fn prepare<'a>(
        &self,
        registration: &'a Registration,
        number: u64,
    ) -> Result<(&'a Arc<Registered>, Box<dyn Allocation>, Bytes)> {
        let (entry, multicast) = (&registration.shared, self.device.memory().multicast()?);
        registration.zero_copy()?;
        let refusal = if !std::ptr::eq(entry.health.as_ptr(), &*self.health) {
            "the buffer is registered with another communicator"
        } else if entry.symmetric.get().is_some() {
            "the buffer is bound already"
        } else if entry.size < LEAST_BOUND {
            "the buffer is too short to gain by multicast"
        } else if entry.size.0 >> OFFSET_BITS != 0 || number >> (u64::BITS - OFFSET_BITS) != 0 {
            "the buffer is too long, or too many have been bound"
        } else if BOUND.load(Ordering::Relaxed) >= MOST_BOUND {
            "too many other buffers are bound"
        } else {
            let size = self.bindable_size(entry.size);
            return Ok((entry, multicast.allocation_at(entry.start, size)?, size));
        };
        Err(Error::unsupported(refusal))
    }
}
