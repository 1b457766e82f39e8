//! `ncclCollConfig_t`, the config of one collective.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::LazyLock;

use weftline::{Algorithm, Collective, Error, ErrorKind, Operation, Result, Stream};

use crate::selection;
use crate::versioned::{Header, UNSET, Versioned};

#[repr(C)]
pub struct RawCallConfig {
    header: Header,
    extensions: *const c_void,
    min_blocks: c_int,
    max_blocks: c_int,
    nvls_blocks: c_int,
    cluster_size: c_int,
    selection: *const c_char,
    is_selection_forced: c_int,
    block_policy: c_int,
    profiler_tag: u64,
    launch_event: usize,
}

#[derive(Default)]
pub struct CallConfig {
    max_blocks: Option<u32>,
    selection: Option<String>,
    is_selection_forced: bool,
    pub launch_event: Option<Event>,
}

impl CallConfig {
    /// # Safety
    /// `given` must be null, or as large as its first field says.
    pub unsafe fn read(given: *const RawCallConfig) -> Result<Self> {
        // SAFETY: the caller's promise.
        let Some(given) = (unsafe { Versioned::open(given, "NCCL_COLLCONFIG_INITIALIZER") })? else {
            return Ok(Self::default());
        };
        // SAFETY: each field is read as its own type, and the caller's promise covers the string.
        let (max_blocks, is_forced, policy, selection, event) = unsafe {
            let text = given.field::<*const c_char>(offset_of!(RawCallConfig, selection));
            (
                given.field(offset_of!(RawCallConfig, max_blocks)).unwrap_or(UNSET),
                given.field::<c_int>(offset_of!(RawCallConfig, is_selection_forced)).unwrap_or(1),
                given.field(offset_of!(RawCallConfig, block_policy)).unwrap_or(UNSET),
                text.filter(|text| !text.is_null())
                    .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()),
                given.field::<usize>(offset_of!(RawCallConfig, launch_event)),
            )
        };
        if !(0..=1).contains(&is_forced) {
            return Err(Error::invalid(format!("forceAlgSelection must be 0 or 1, not {is_forced}")));
        }
        if policy != UNSET && !(0..=3).contains(&policy) {
            return Err(Error::invalid(format!("CTAPolicy must be from 0 to 3, not {policy}")));
        }
        Ok(Self {
            // As in NCCL, a bound that makes no sense is no bound.
            max_blocks: (max_blocks > 0).then_some(max_blocks as u32),
            selection: selection.filter(|text| !text.is_empty()),
            is_selection_forced: is_forced == 1,
            launch_event: event.filter(|&event| event != 0).map(Event),
        })
    }

    /// Gives the config to `operation`, which is a `collective`. `is_alone` says that the communicator has one rank.
    pub fn steer<'a>(
        &self,
        mut operation: Operation<'a>,
        collective: Collective,
        is_alone: impl FnOnce() -> bool,
    ) -> Result<Operation<'a>> {
        if let Some(blocks) = self.max_blocks {
            operation = operation.max_workers(blocks);
        }
        let Some(text) = self.selection.as_ref().filter(|_| selection::has_choice(collective) && !is_alone())
        else {
            return Ok(operation);
        };
        let algorithms: Result<Vec<Algorithm>> = selection::algorithms(text, collective);
        match self.is_selection_forced {
            true => Ok(operation.require(&algorithms?)),
            false => Ok(operation.prefer(&algorithms.unwrap_or_default())),
        }
    }
}

/// A `cudaEvent_t` of the caller's.
#[derive(Clone, Copy)]
pub struct Event(usize);

impl Event {
    /// # Safety
    /// The event and the stream must be live, and of one context.
    pub unsafe fn record(self, stream: Stream) -> Result<()> {
        type Record = unsafe extern "C" fn(usize, usize) -> c_int;
        // SAFETY: this is CUDA's driver, which whoever made the event has loaded already.
        static DRIVER: LazyLock<Option<libloading::Library>> =
            LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1") }.ok());
        // SAFETY: that is the function's type.
        let record =
            DRIVER.as_ref().and_then(|driver| unsafe { driver.get::<Record>(b"cuEventRecord") }.ok());
        let record = record.ok_or_else(|| Error::invalid("launchCompletionEvent needs CUDA's driver"))?;
        // SAFETY: the caller's promise.
        match unsafe { record(self.0, stream.0) } {
            0 => Ok(()),
            code => Err(Error::new(
                ErrorKind::System,
                format!("recording launchCompletionEvent: CUDA's error {code}"),
            )),
        }
    }
}
