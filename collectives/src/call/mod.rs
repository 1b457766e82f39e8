//! From an operation to the work of a launch: check the arguments, ask the planner, and hand out the workers.

mod arguments;
mod block;
mod buffers;
mod crew;
mod division;
mod fuse;
mod halves;
mod lower;
mod norm;
mod offer;
mod one_sided;
mod operand;
mod operation;
mod pairs;
mod routed;
mod steering;
mod summary;
mod transfers;
mod work_list;

use weftline_hal_core::memory::Memory;
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Address, Rank};

pub use self::block::Block;
pub use self::buffers::Buffers;
pub use self::division::AllToAllLayout;
pub(crate) use self::lower::LaunchBuilder;
pub use self::norm::{RmsNorm, Scale};
pub use self::operation::{Operation, Reduction};
pub(crate) use self::routed::TableReader;
pub use self::routed::{DeviceCounts, ExpertIndex, ExpertRows};
use crate::geometry::Geometry;
use crate::memory::MemoryManager;

/// The rank that makes a call, and the parts of its communicator that decide what the call becomes.
pub(crate) struct Caller<'a> {
    pub rank: Rank,
    pub size: usize,
    /// Checks addresses on an accelerator. The host backend has none, as nothing can be learnt about its addresses.
    pub device_memory: Option<&'a dyn Memory>,
    /// Whether an address that fails the check is good all the same, as that of a graph's own allocation.
    pub may_be_in_graph: &'a dyn Fn(Address) -> bool,
    pub topology: &'a Topology,
    pub geometry: &'a Geometry,
    pub arena: Address,
    pub memory: &'a MemoryManager,
}
