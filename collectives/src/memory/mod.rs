//! Memory that peers can reach: buffers, registrations, windows and the workspaces of experts.

mod block;
mod buffer;
mod expert_shape;
mod experts;
mod exports;
mod handle;
mod imports;
mod lazy_order;
mod lazy_window;
mod multicast;
mod region;
mod registration;
mod releasable;
mod usage;
mod views;
mod window;
mod windows;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};

use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Device, Result};

pub(crate) use self::block::{Block, Placement};
pub use self::buffer::Buffer;
pub use self::expert_shape::ExpertShape;
pub use self::experts::Experts;
pub(crate) use self::experts::{Stage, Workspace};
pub(crate) use self::exports::Exports;
pub use self::handle::WindowHandle;
pub(crate) use self::imports::Imports;
pub use self::lazy_window::LazyWindow;
pub(crate) use self::multicast::Member;
pub use self::region::{RawRegion, Region};
use self::registration::Registered;
pub use self::registration::Registration;
pub(crate) use self::registration::Registry;
pub(crate) use self::releasable::Releasable;
pub use self::usage::{MemoryHolding, MemoryLocation, MemoryPurpose, MemoryUsage};
pub use self::window::Window;
pub(crate) use self::window::{Counter, WindowState};
pub(crate) use self::windows::Windows;
use crate::config::Features;
use crate::health::Health;
use crate::proxy::Sources;
use crate::sync::lock;

/// Makes one communicator's buffers, registrations and windows.
pub(crate) struct MemoryManager {
    pub health: Arc<Health>,
    pub windows: Arc<Windows>,
    imports: Arc<Imports>,
    device: Arc<dyn Device>,
    topology: Arc<Topology>,
    sources: Option<Sources>,
    /// What any rank has turned off.
    disabled: Features,
    pub registry: Mutex<Registry>,
    /// The number of the next window, which is the same on every rank.
    next_window: AtomicU64,
    /// Held while a lazy window is being opened, so that those are numbered in the order in which they come to exist.
    opening: Mutex<lazy_window::Slab>,
    /// How many buffers have been offered for multicast, which is also the same.
    next_multicast: AtomicU64,
    /// The number of the next handle for experts, likewise.
    next_experts: AtomicU64,
    /// The memory of the buffers and windows that the communicator has allocated.
    buffers: Mutex<Vec<(Weak<Block>, Placement)>>,
    workspaces: Mutex<Vec<Weak<Workspace>>>,
}

impl MemoryManager {
    pub fn new(
        health: Arc<Health>,
        windows: Arc<Windows>,
        imports: Arc<Imports>,
        device: Arc<dyn Device>,
        topology: Arc<Topology>,
        sources: Option<Sources>,
        disabled: Features,
    ) -> Self {
        let (registry, next_window, next_multicast, next_experts, buffers, workspaces) = Default::default();
        Self {
            health,
            windows,
            imports,
            device,
            topology,
            sources,
            disabled,
            registry,
            next_window,
            opening: Mutex::default(),
            next_multicast,
            next_experts,
            buffers,
            workspaces,
        }
    }

    /// The workspaces that a handle, a graph or work in flight still holds.
    pub fn workspaces(&self) -> Vec<Arc<Workspace>> {
        lock(&self.workspaces).iter().filter_map(Weak::upgrade).collect()
    }

    /// What the buffers, windows and workspaces hold.
    pub fn holdings(&self) -> Vec<MemoryHolding> {
        let buffers = lock(&self.buffers).clone().into_iter().filter_map(|(block, placement)| {
            Some(MemoryHolding::lasting(
                MemoryPurpose::Buffers,
                placement.location(),
                block.upgrade()?.mapping().size(),
            ))
        });
        buffers.chain(self.workspaces().iter().flat_map(|workspace| workspace.holdings())).collect()
    }

    /// Has every other rank of the domain map `memory` under `number`, at the address of its view if it has one.
    pub fn share(&self, memory: &Releasable, number: u64) -> Result<()> {
        let bootstrap = &self.health.bootstrap;
        let mut exports = Exports::of(bootstrap, self.device.memory(), &self.topology, self.disabled, memory);
        let mut others = self
            .topology
            .domain_of(bootstrap.rank())
            .ranks()
            .iter()
            .filter(|&&peer| peer != bootstrap.rank());
        others.try_for_each(|&peer| exports.offer(peer, number).map(drop))
    }

    fn note_buffer(&self, block: &Arc<Block>, placement: Placement) {
        let mut buffers = lock(&self.buffers);
        buffers.retain(|(block, _)| block.strong_count() > 0);
        buffers.push((Arc::downgrade(block), placement));
    }
}
