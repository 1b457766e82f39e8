//! How a collective's buffers divide among the ranks. All counts and offsets are in elements.

/// Where one rank's parts lie in [`Operation::all_to_all_at`](super::Operation::all_to_all_at).
///
/// Each list has one entry per rank. The parts may be in any order, with gaps between them.
#[derive(Clone, Copy, Debug)]
pub struct AllToAllLayout<'a> {
    /// The number of elements for each rank.
    pub send_counts: &'a [usize],
    /// The element of the input at which the part for each rank starts.
    pub send_offsets: &'a [usize],
    /// The number of elements from each rank.
    pub receive_counts: &'a [usize],
    /// The element of the output at which the part from each rank starts.
    pub receive_offsets: &'a [usize],
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Division<'a> {
    Even,
    /// One count per rank, packed in rank order.
    Counts(&'a [usize]),
    /// The counts to and from each rank, each with offsets or else packed.
    Pairs {
        counts: [&'a [usize]; 2],
        offsets: Option<[&'a [usize]; 2]>,
    },
}

impl<'a> From<AllToAllLayout<'a>> for Division<'a> {
    fn from(layout: AllToAllLayout<'a>) -> Self {
        Self::Pairs {
            counts: [layout.send_counts, layout.receive_counts],
            offsets: Some([layout.send_offsets, layout.receive_offsets]),
        }
    }
}
