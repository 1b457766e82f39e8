//! An open tile: what the ranks of this process that use it have in common.

use std::sync::{Arc, Mutex, Weak};

use once_cell::sync::OnceCell;
use weftline_hal_core::{Capability, DeviceInfo, Error, Result};

use crate::context::{Context, Owned};
use crate::links;
use crate::streams::Streams;
use crate::sys::{self, lock};
use crate::tiles::{self, Tile};

pub type Module = Owned<sys::_ze_module_handle_t>;

pub struct Gpu {
    pub index: usize,
    pub tile: &'static Tile,
    pub info: DeviceInfo,
    pub streams: Streams,
    /// The kernel's code, which the first session builds, and that with the steps on rows, which the first such work does.
    pub modules: [OnceCell<Module>; 2],
    /// The outcome of the trial of exporting virtual memory.
    pub descriptors: OnceCell<Capability>,
    pub context: Arc<Context>,
}

impl Gpu {
    pub fn open(index: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<(usize, Weak<Gpu>)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|(_, gpu)| gpu.strong_count() > 0);
        if let Some(gpu) = open.iter().filter(|(other, _)| *other == index).find_map(|(_, gpu)| gpu.upgrade())
        {
            return Ok(gpu);
        }
        let gpu = Arc::new(Self::new(index).map_err(|error| error.during(format!("opening tile {index}")))?);
        open.push((index, Arc::downgrade(&gpu)));
        Ok(gpu)
    }

    fn new(index: usize) -> Result<Self> {
        let tiles = tiles::all()?;
        let tile = tiles
            .get(index)
            .ok_or_else(|| Error::invalid(format!("this process sees {} tiles", tiles.len())))?;
        let (context, mut info) = (Context::of(tile)?, tile.info.clone());
        info.link_data = links::link_data(tile, tiles);
        let streams = Streams::new(&context, tile)?;
        Ok(Self {
            index,
            tile,
            info,
            streams,
            modules: Default::default(),
            descriptors: OnceCell::new(),
            context,
        })
    }
}
