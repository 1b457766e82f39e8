//! A NIC's access to a tile's memory, which the driver exports as a dma-buf.

use std::sync::Arc;

use once_cell::sync::OnceCell;
use weftline_hal_core::memory::{Mapping, Rdma};
use weftline_hal_core::{Absent, Address, Bytes, Capability, Result};

use super::plain;
use crate::gpu::Gpu;

const WORD: Bytes = Bytes(size_of::<u64>());

pub struct ZeRdma {
    gpu: Arc<Gpu>,
    /// What a flush reads. Set-up's trial makes the first flush, so no call waits for the allocation.
    word: OnceCell<Box<dyn Mapping>>,
}

impl ZeRdma {
    /// Level Zero has no attribute for RDMA, so only a provider's trial can tell whether it works.
    pub fn new(gpu: &Arc<Gpu>) -> Capability<Self> {
        if !gpu.streams.copies_beside_kernels() {
            return Err(Absent::because("the tile has no copy engine to order a NIC's writes with"));
        }
        Ok(Self { gpu: gpu.clone(), word: OnceCell::new() })
    }
}

impl Rdma for ZeRdma {
    fn ordinal(&self) -> usize {
        self.gpu.tile.parent_index
    }

    /// Level Zero has no call for this. MPI libraries rely on a command that is submitted after a receive seeing its
    /// data, so this submits one that reads the tile's memory, and waits for it.
    fn flush(&self) -> Result<()> {
        let word = self.word.get_or_try_init(|| plain::allocate(&self.gpu, WORD))?;
        let mut copy = 0_u64;
        // SAFETY: both ranges hold a word, and the copy ends before this returns.
        unsafe { self.gpu.streams.copy_now(Address::of(&raw mut copy), word.address(), WORD) }
    }

    /// Level Zero has no current device.
    fn within(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }
}
