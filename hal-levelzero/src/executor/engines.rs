//! A tile's engines, and what each is used for. Lists on one engine may hold each other up.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use weftline_hal_core::{Error, Result};

use crate::sys::{self, list, tagged, ze};
use crate::tiles::Tile;

/// Engines of one group, which are handed out in turn.
pub struct Group {
    ordinal: u32,
    indices: Range<u32>,
    next: AtomicU32,
}

impl Group {
    fn new(ordinal: usize, indices: Range<u32>) -> Option<Self> {
        (!indices.is_empty()).then(|| Self { ordinal: ordinal as u32, indices, next: AtomicU32::new(0) })
    }

    pub fn size(&self) -> usize {
        self.indices.len()
    }

    /// The ordinal and the index of the next engine.
    pub fn pick(&self) -> (u32, u32) {
        let turn = self.next.fetch_add(1, Ordering::Relaxed) % self.indices.len() as u32;
        (self.ordinal, self.indices.start + turn)
    }
}

pub struct Engines {
    pub compute: Group,
    /// The main copy engine serves the host's reads and writes alone, so that they wait for no plan.
    pub host: Option<Group>,
    /// The first of the other copy engines, which on a Max card drive its links. Its copies wait for kernels.
    pub moves: Option<Group>,
    /// The rest of them, for the copies that kernels wait for.
    pub ferries: Option<Group>,
}

impl Engines {
    pub fn of(tile: &Tile) -> Result<Self> {
        let blank =
            tagged!(ze_command_queue_group_properties_t: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
        // SAFETY: `list` passes room for as many groups as the count says.
        let groups = list(blank, |count, groups| unsafe {
            ze!(tile.api, zeDeviceGetCommandQueueGroupProperties(tile.handle.0, count, groups))
        })?;
        let [computes, copies] = [
            sys::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE,
            sys::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY,
        ];
        let sized = |wanted: u32, among: u32| {
            let matching = groups.iter().enumerate().filter(move |(_, group)| group.flags & among == wanted);
            matching.map(|(ordinal, group)| (ordinal, group.numQueues))
        };
        let compute = sized(computes, computes).find_map(|(ordinal, count)| Group::new(ordinal, 0..count));
        let mut copiers = sized(copies, computes | copies);
        let (main, other) = (copiers.next(), copiers.next());
        let spare = other
            .map(|(ordinal, count)| (ordinal, 0, count))
            .or(main.map(|(ordinal, count)| (ordinal, 1, count)));
        Ok(Self {
            compute: compute.ok_or_else(|| Error::unsupported("the tile has no compute engine"))?,
            host: main.and_then(|(ordinal, _)| Group::new(ordinal, 0..1)),
            moves: spare.and_then(|(ordinal, first, end)| Group::new(ordinal, first..end.min(first + 1))),
            ferries: spare.and_then(|(ordinal, first, end)| Group::new(ordinal, first + 1..end)),
        })
    }
}
