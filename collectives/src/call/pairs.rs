//! Turns sends and receives into work.

use weftline_hal_core::exec::PeerArguments;
use weftline_hal_core::plan::Direction;
use weftline_hal_core::{Collective, Count, Error, Rank, Result};

use super::Caller;
use super::buffers::Buffers;
use super::lower::{LaunchBuilder, copy_work, plain_signature, plain_work};
use super::operation::Deadline;
use super::work_list::Track;
use crate::geometry::{Geometry, PAIR_TAG};
use crate::sync::lock;

impl LaunchBuilder {
    pub(super) fn pair(
        &mut self,
        caller: &Caller<'_>,
        peer: Rank,
        direction: Direction,
        deadline: Deadline,
        buffers: &Buffers<'_>,
    ) -> Result<()> {
        caller.check_rank("peer", peer)?;
        let (me, data_type, sending) = (caller.rank, buffers.data_type, direction == Direction::Send);
        let side = if sending { buffers.input } else { buffers.output };
        caller.check_side("buffer", side, buffers)?;
        if peer == me {
            self.loops[usize::from(!sending)].push((data_type, side));
            return Ok(());
        }
        let schedule = self.planner.pair(peer, direction, data_type, side.count)?;
        self.predicted_us = self.predicted_us.max(schedule.predicted_us);
        let Caller { topology, geometry, .. } = caller;
        let channels = match topology.are_linked(me, peer) {
            true => geometry.pair_channels(topology.local_rank(me), topology.local_rank(peer), sending),
            false => Geometry::bare_channels(geometry.network_pair_channels(), PAIR_TAG),
        };
        let signature = plain_signature(Collective::SendRecv, data_type, side.count, schedule);
        let mut work = plain_work(schedule, channels, signature, side.address, side.address);
        work.call.result = if sending { Count(0) } else { side.count };
        deadline.apply(&mut work.call);
        if schedule.is_pooled {
            work.call.peers =
                PeerArguments::Pool([geometry.pool_at(), geometry.pool].map(|size| size.0 as u64));
        }
        if let Some(route) = &schedule.lending
            && let Some(entry) = lock(&caller.memory.registry).find_source(side.address, side.size(data_type))
        {
            (work.staged, work.call.peers) = (route.clone(), PeerArguments::Source);
            work.keep[0] = Some(entry);
        }
        let size = caller.size as u32;
        let track = match sending {
            true => Track::Send((peer.0 + size - me.0) % size),
            false => Track::Receive((me.0 + size - peer.0) % size),
        };
        self.work_list.push(track, work);
        Ok(())
    }

    /// Pairs this rank's sends to itself with its receives from itself, in order.
    #[inline]
    pub(super) fn close_loops(&mut self, geometry: &Geometry) -> Result<()> {
        let [sends, receives] = &self.loops;
        if sends.len() != receives.len() {
            let message =
                format!("the rank has {} sends to itself and {} receives", sends.len(), receives.len());
            return Err(Error::invalid(message).with_hint("put each in one group with its counterpart"));
        }
        for (&(data_type, input), &(received_type, output)) in sends.iter().zip(receives) {
            if (data_type, input.count) != (received_type, output.count) {
                let (sent, received) = (input.count.0, output.count.0);
                let message = format!(
                    "the rank sends itself {sent} of {data_type}, but receives {received} of {received_type}"
                );
                return Err(Error::invalid(message));
            }
            let mut work = copy_work(
                &mut self.planner,
                geometry,
                Collective::SendRecv,
                data_type,
                input,
                output.address,
            )?;
            work.call.result = output.count;
            self.work_list.push(Track::Local, work);
        }
        Ok(())
    }
}
