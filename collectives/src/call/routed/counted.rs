//! The all-to-all whose counts are in device memory. Its launches swap the counts, check and list them, and swap the data.

use std::marker::PhantomData;

use bytemuck::Zeroable;
use weftline_hal_core::exec::operands::CountsRecord;
use weftline_hal_core::plan::{Routing, StepKinds};
use weftline_hal_core::{Collective, Count, Error, Result};

use super::{Identity, Routed};
use crate::call::Caller;
use crate::call::buffers::Buffers;
use crate::call::lower::LaunchBuilder;
use crate::call::operand::Operand;
use crate::call::operation::{Deadline, Kind, Operation};
use crate::memory::Region;

/// The most elements in a row.
const LONGEST_ROW: usize = 1 << 40;

/// The counts of [`Operation::all_to_all_counted`], one for each rank, in the memory of the rank's device.
#[derive(Debug)]
pub struct DeviceCounts<'a> {
    lists: [Operand; 2],
    row: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> DeviceCounts<'a> {
    /// The operation reads from `send` how much goes to each rank, and writes to `receive` how much came from each.
    pub fn new(
        send: &'a (impl Region<Element = i64> + ?Sized),
        receive: &'a mut (impl Region<Element = i64> + ?Sized),
    ) -> Self {
        Self { lists: [Operand::read(send), Operand::written(receive)], row: 1, borrow: PhantomData }
    }

    /// Makes the counts numbers of rows of so many elements. All ranks give the same.
    #[must_use]
    pub fn row(self, elements: usize) -> Self {
        Self { row: elements, ..self }
    }
}

impl<'a> Operation<'a> {
    /// [`Self::all_to_all_uneven`] with counts that the device reads when the operation runs. The receiver learns its own
    /// from the call, so no host waits, and a graph replays with new counts.
    ///
    /// The parts are packed in rank order, and the buffers may be longer than they need. The two must not overlap. A
    /// count that is negative, or counts that a buffer is too short for, fail the communicator.
    pub fn all_to_all_counted(buffers: Buffers<'a>, counts: DeviceCounts<'a>) -> Self {
        Self::new(Kind::Routed(Routed::Counted(counts.lists, counts.row)), buffers)
    }
}

impl LaunchBuilder {
    pub(super) fn counted(
        &mut self,
        caller: &Caller<'_>,
        [sent, received]: [Operand; 2],
        row: usize,
        deadline: Deadline,
        buffers: &Buffers<'_>,
    ) -> Result<()> {
        let [input, output] = Operand::sides(buffers);
        let named = [
            ("input", input),
            ("output", output),
            ("list of sent counts", sent),
            ("list of received counts", received),
        ];
        named[2..]
            .iter()
            .try_for_each(|(name, list)| list.check_len(name, caller.size, "one for each rank"))?;
        if !(1..=LONGEST_ROW).contains(&row) {
            return Err(Error::invalid(format!("a row cannot have {row} elements")));
        }
        caller.check_operands(&named)?;
        self.planner.selector().require(StepKinds::DEVICE_COUNTS, "read counts from device memory")?;

        let (collective, data_type) = (Collective::AllToAllCounted, buffers.data_type);
        let identity = Identity { collective, data_type, row: Count(row), digest: 0, deadline };
        let (lists, table) =
            ([sent, received].map(Operand::address), caller.arena + caller.geometry.table_at());
        let counts = self.swap_counts(caller, &identity, lists)?;

        let (mut listing, mut record) =
            (self.routing_work(caller, &identity, Routing::ListParts, 0), CountsRecord::zeroed());
        (record.counts, record.lengths) =
            (lists.map(|list| list.0), [input, output].map(|side| side.len() as u64));
        (record.row, record.table, record.ranks) = (row as u64, table.0, caller.size as u64);
        listing.call.set_operands(self.work_list.spare_words(), Zeroable::zeroed(), &record, []);

        let results = Operand::results([output, received, Operand::NONE]);
        let data =
            self.swap_parts(caller, &identity, [input, output].map(Operand::address), (table, results))?;
        [counts, listing, data].into_iter().for_each(|work| self.launches.push(work));
        Ok(())
    }
}
