//! The two all-to-alls that operations with counts in device memory are built from.

use weftline_hal_core::exec::operands::OperandsRecord;
use weftline_hal_core::exec::{Parts, Work};
use weftline_hal_core::{Address, Collective, Count, Result};

use super::Identity;
use crate::call::Caller;
use crate::call::lower::{LaunchBuilder, plain_work};
use crate::planner::CallShape;

impl LaunchBuilder {
    /// The work that gives each rank its count of 8 bytes.
    pub(super) fn swap_counts(
        &mut self,
        caller: &Caller<'_>,
        identity: &Identity,
        lists: [Address; 2],
    ) -> Result<Work> {
        // The counts travel as elements of the operation's type, so that ranks compare that and errors name it.
        let count = Count(8 / identity.data_type.size().0);
        self.all_to_all(
            caller,
            identity,
            CallShape::new(Collective::AllToAll, identity.data_type, count),
            lists,
        )
    }

    /// The work of an all-to-all whose parts are in the table at `table`. `head` has its results.
    pub(super) fn swap_parts(
        &mut self,
        caller: &Caller<'_>,
        identity: &Identity,
        buffers: [Address; 2],
        (table, mut head): (Address, OperandsRecord),
    ) -> Result<Work> {
        let shape =
            CallShape { uneven: true, ..CallShape::new(Collective::AllToAll, identity.data_type, Count(0)) };
        let mut work = self.all_to_all(caller, identity, shape, buffers)?;
        (head.parts, head.part_count) = (table.0, 2 * caller.size as u64);
        work.call.set_operands(self.work_list.spare_words(), head, &(), []);
        work.call.parts = Parts::Even { stride: Count(0), total: Count(0) };
        Ok(work)
    }

    fn all_to_all(
        &mut self,
        caller: &Caller<'_>,
        identity: &Identity,
        shape: CallShape,
        [input, output]: [Address; 2],
    ) -> Result<Work> {
        let schedule = self.planner.collective(&shape)?;
        self.predicted_us += schedule.predicted_us;
        let signature = identity.signature(1 + u64::from(shape.uneven), schedule.digest);
        let mut work = plain_work(schedule, caller.geometry.collective_channels(0), signature, input, output);
        identity.deadline.apply(&mut work.call);
        Ok(work)
    }
}
