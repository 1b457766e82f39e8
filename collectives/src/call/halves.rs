//! An all-reduce as two that can run side by side.

use std::num::NonZeroUsize;

use weftline_hal_core::{Bytes, Collective, Count};

use super::buffers::Side;
use super::operation::{Kind, Operation};

/// The second half starts at a multiple of this many elements, so that the halves share no cache line.
const STEP: usize = 64;

impl Operation<'_> {
    /// The halves of an all-reduce of at least `least`. Any other operation has none, and nor has one whose buffers are
    /// wrong in a way that the halves would hide.
    pub(crate) fn halves(&self, least: Bytes) -> Option<[Self; 2]> {
        let (input, output, data_type) = (self.buffers.input, self.buffers.output, self.buffers.data_type);
        let size = input.count.0.checked_mul(data_type.size().0).filter(|&size| size >= least.0)? as u64;
        let distance = input.address.0.abs_diff(output.address.0);
        let is_placed = |side: Side| side.address.0 != 0 && side.address.0.checked_add(size).is_some();
        let is_divisible = matches!(self.kind, Kind::Collective { collective: Collective::AllReduce, .. })
            && input.count == output.count
            && is_placed(input)
            && is_placed(output)
            && (distance == 0 || distance >= size);
        let middle = input.count.0 / (2 * STEP) * STEP;
        is_divisible.then(|| {
            [0..middle, middle..input.count.0].map(|elements| {
                let (offset, count) = (Count(elements.start).bytes(data_type), Count(elements.len()));
                let mut half = self.as_one_part();
                half.buffers.input = Side { address: input.address + offset, count };
                half.buffers.output = Side { address: output.address + offset, count };
                half
            })
        })
    }

    /// The same operation, which matches only those that are a part of one with the same count. So a half never matches
    /// another rank's shorter call, and errors give the count that the program knows.
    pub(crate) fn as_one_part(&self) -> Self {
        let mut part = self.again();
        part.steering.whole = NonZeroUsize::new(self.buffers.input.count.0);
        part
    }
}
