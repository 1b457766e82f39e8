//! The work of puts, signals and waits. That of gets and of lists is in [`super::transfers`].

use std::sync::{Arc, Weak};

use weftline_hal_core::exec::Work;
use weftline_hal_core::plan::{Action, Lane, Plan, Step};
use weftline_hal_core::{Address, Collective, Count, DataType, Error, LocalRank, Rank, Result, Signature};

use super::Caller;
use super::buffers::{Buffers, Side};
use super::lower::{LaunchBuilder, check_apart, copy_work, plain_signature, plain_work};
use super::operation::{Deadline, OneSided};
use super::transfers::Selection;
use super::work_list::Track;
use crate::geometry::{Geometry, ONE_SIDED_TAG};
use crate::memory::{Counter, WindowState};

impl LaunchBuilder {
    pub(super) fn one_sided(
        &mut self,
        caller: &Caller<'_>,
        window: &Arc<WindowState>,
        peer: Rank,
        action: OneSided<'_>,
        deadline: Deadline,
        buffers: &Buffers<'_>,
    ) -> Result<()> {
        caller.check_rank("peer", peer)?;
        if Weak::as_ptr(&window.windows) != Arc::as_ptr(&caller.memory.windows) {
            return Err(Error::invalid("the window belongs to another communicator"));
        }
        window.level_with(caller.rank, peer)?;
        // A wait uses only this rank's side.
        let owner = if matches!(action, OneSided::Wait { .. }) { caller.rank } else { peer };
        let (len, signals) = window.reach(caller.rank, owner)?;
        if let OneSided::Signal(index) | OneSided::Wait { index, .. } = action
            && index >= signals
        {
            return Err(Error::invalid(format!(
                "{owner} has {signals} signals, and so none with index {index}"
            )));
        }
        let (data_type, data, view) = (buffers.data_type, buffers.input, window.view(caller.rank, peer));
        let work = match (action, view) {
            (OneSided::Get(selection), _) => {
                return self.transfer(
                    caller,
                    (window, peer),
                    (Collective::Get, selection),
                    deadline,
                    buffers,
                );
            }
            (OneSided::Put(list @ Selection::Blocks(_)), _) => {
                return self.transfer(caller, (window, peer), (Collective::Put, list), deadline, buffers);
            }
            (OneSided::Put(Selection::From(offset)), _) => {
                caller.check_side("data", data, buffers)?;
                check_range(len, offset, data.count)?;
                match view {
                    Some((start, _)) => {
                        let offset = Count(offset).bytes(data_type);
                        // A put to oneself writes through a second mapping, so overlap is checked at the address
                        // that the caller knows.
                        if peer == caller.rank {
                            check_apart(data, window.address + offset, data_type)?;
                        }
                        let (planner, geometry) = (&mut self.planner, caller.geometry);
                        let mut work =
                            copy_work(planner, geometry, Collective::Put, data_type, data, start + offset)?;
                        work.call.gate = (peer != caller.rank).then(|| window.gate(peer));
                        work
                    }
                    None => self.message(Collective::Put, window, peer, data_type, data, Count(offset))?,
                }
            }
            (OneSided::Signal(index), None) => {
                self.message(Collective::Signal, window, peer, data_type, data, Count(index))?
            }
            (OneSided::Signal(index), Some((_, counters))) => {
                let arrived = counters + window.layout.counter(Counter::Arrived, index, caller.rank);
                self.counter_work(None, peer, window.counter(Counter::Sent, index, peer), arrived)
            }
            (OneSided::Wait { index, count }, _) => {
                let is_linked = peer == caller.rank || caller.topology.are_linked(caller.rank, peer);
                let writer = is_linked.then(|| caller.topology.local_rank(peer));
                let [awaited, arrived] =
                    [Counter::Awaited, Counter::Arrived].map(|table| window.counter(table, index, peer));
                window.announce(&caller.memory.windows);
                // These all have the first channel, so one worker runs them in turn.
                for _ in 0..count.get() {
                    let work = self.counter_work(Some(writer), peer, awaited, arrived);
                    if !is_linked {
                        window.target.expect(peer, index, &work.call.signature);
                    }
                    self.push_one_sided(window, deadline, work);
                }
                return Ok(());
            }
        };
        self.push_one_sided(window, deadline, work);
        Ok(())
    }

    pub(super) fn push_one_sided(&mut self, window: &Arc<WindowState>, deadline: Deadline, mut work: Work) {
        work.keep[0] = Some(window.clone());
        deadline.apply(&mut work.call);
        self.work_list.push(Track::Local, work);
    }

    /// A put or a signal for the proxy of a peer on the network.
    fn message(
        &mut self,
        kind: Collective,
        window: &WindowState,
        peer: Rank,
        data_type: DataType,
        data: Side,
        offset: Count,
    ) -> Result<Work> {
        let schedule = self.planner.put(peer, data_type, data.count)?;
        let signature =
            Signature { digest: window.number, ..plain_signature(kind, data_type, offset, schedule) };
        Ok(plain_work(
            schedule,
            Geometry::bare_channels(1, ONE_SIDED_TAG),
            signature,
            data.address,
            Address(0),
        ))
    }

    /// A wait if `awaits` is set, and otherwise a signal. The inner option is the peer's local rank, or `None` for
    /// a peer on the network.
    pub(super) fn counter_work(
        &mut self,
        awaits: Option<Option<LocalRank>>,
        peer: Rank,
        calls: Address,
        shared: Address,
    ) -> Work {
        let plan = self.counter_plans.entry(awaits).or_insert_with(|| {
            let step =
                Step { action: awaits.map_or(Action::Notify, Action::Await), lag: 0, last_only: false };
            Arc::new(Plan::new(vec![Lane::new(vec![step])]))
        });
        // A counter's step runs as one piece of one empty chunk, so the schedule of an empty copy fits it.
        let schedule = self.planner.copy(DataType::U8, Count(0));
        let signature =
            Signature { root: peer, ..plain_signature(Collective::Signal, DataType::U8, Count(0), schedule) };
        let mut work = plain_work(schedule, Geometry::bare_channels(1, 0), signature, calls, shared);
        work.staged.plan = plan.clone();
        work
    }
}

pub(super) fn check_range(len: usize, offset: usize, Count(count): Count) -> Result<()> {
    if offset.checked_add(count).is_none_or(|end| end > len) {
        return Err(Error::invalid(format!("{count} elements from offset {offset} do not fit in {len}")));
    }
    Ok(())
}
