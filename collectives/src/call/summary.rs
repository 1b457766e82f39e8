//! How the flight recorder sees an operation.

use weftline_hal_core::plan::Direction;
use weftline_hal_core::{Collective, Count};

use super::operation::{Kind, OneSided, Operation};
use super::transfers::Selection;
use crate::recorder::Summary;

impl Operation<'_> {
    /// Whether every rank issues the operation.
    #[inline]
    pub(crate) fn is_collective(&self) -> bool {
        !matches!(self.kind, Kind::Pair { .. } | Kind::OneSided { .. })
    }

    /// The operation in a few words, for the flight recorder.
    pub(crate) fn summary(&self) -> Summary {
        let Operation { kind, buffers, steering, .. } = self;
        let count =
            steering.whole.map_or(buffers.input.count.max(buffers.output.count), |whole| Count(whole.get()));
        let data = Some((count, buffers.data_type));
        let with = |name, data, part, peer| Summary { name, data, operator: None, other: Some((part, peer)) };
        let of = |selection| match selection {
            Selection::From(_) => data,
            Selection::Blocks(blocks) => {
                Some((Count(blocks.iter().map(|block| block.len).sum()), buffers.data_type))
            }
        };
        match *kind {
            Kind::Collective { collective, reduction, root, .. } => Summary {
                name: collective.name(),
                data: data.filter(|_| collective != Collective::Barrier),
                operator: collective.reduces().then_some(reduction.operator),
                other: collective.is_rooted().then_some(("root", root)),
            },
            Kind::Norm(_) => {
                Summary { name: Collective::AllReduceRmsNorm.name(), data, operator: None, other: None }
            }
            // Only the device knows how much these move.
            Kind::Routed(routed) => Summary { name: routed.name(), data: None, operator: None, other: None },
            Kind::Pair { peer, direction: Direction::Send, .. } => with("send", data, "to", peer),
            Kind::Pair { peer, .. } => with("receive", data, "from", peer),
            Kind::OneSided { peer, action: OneSided::Put(moved), .. } => with("put", of(moved), "to", peer),
            Kind::OneSided { peer, action: OneSided::Get(moved), .. } => with("get", of(moved), "from", peer),
            Kind::OneSided { peer, action: OneSided::Signal(_), .. } => with("signal", None, "to", peer),
            Kind::OneSided { peer, action: OneSided::Wait { .. }, .. } => with("wait", None, "for", peer),
        }
    }
}
