//! An all-reduce as two that can run side by side.

use std::num::NonZeroUsize;
use std::ops::Range;

use weftline_hal_core::{Address, Bytes, Collective, Count};

use super::buffers::Side;
use super::operation::{Kind, Operation};

/// The second half starts at a multiple of this many elements, so that the halves share no cache line.
const STEP: usize = 64;

impl Operation<'_> {
    /// The halves of an all-reduce of at least `least`. Any other operation has none, and nor has one whose buffers are
    /// wrong in a way that its [parts](Self::part) would hide.
    pub(crate) fn halves(&self, least: Bytes) -> Option<[Self; 2]> {
        let (input, output, data_type) = (self.buffers.input, self.buffers.output, self.buffers.data_type);
        let size = input.count.0.checked_mul(data_type.size().0).filter(|&size| size >= least.0)? as u64;
        let distance = input.address.0.abs_diff(output.address.0);
        let is_placed = |Side { address: Address(at), .. }| {
            at != 0 && at.is_multiple_of(data_type.size().0 as u64) && at.checked_add(size).is_some()
        };
        let is_divisible = matches!(self.kind, Kind::Collective { collective: Collective::AllReduce, .. })
            && input.count == output.count
            && is_placed(input)
            && is_placed(output)
            && (distance == 0 || distance >= size);
        let middle = input.count.0 / (2 * STEP) * STEP;
        is_divisible.then(|| [0..middle, middle..input.count.0].map(|elements| self.part(elements)))
    }

    /// The all-reduce of these elements alone. It matches only parts of all-reduces with this one's count. So a half
    /// never matches another rank's shorter call, and errors give the count that the program knows.
    pub(crate) fn part(&self, elements: Range<usize>) -> Self {
        let (mut part, offset) = (self.again(), Count(elements.start).bytes(self.buffers.data_type));
        for side in [&mut part.buffers.input, &mut part.buffers.output] {
            *side = Side { address: side.address + offset, count: Count(elements.len()) };
        }
        part.steering.whole = NonZeroUsize::new(self.buffers.input.count.0);
        part
    }
}
