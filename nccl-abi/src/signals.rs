//! A communicator's signals. NCCL has a set for each of its contexts, and they belong to no window of the program's.

use std::ffi::c_int;
use std::sync::Arc;

use weftline::{Address, Bytes, Communicator, Error, LazyWindow, Result};

use crate::settings::{self, RawConfig};
use crate::versioned::{UNSET, Versioned};

/// Where `ncclConfig_t` has a field, and the first release that has it. An older struct may have padding there.
const CONTEXTS_FIELD: (usize, u32) = (84, 22900);
const INDICES_FIELD: (usize, u32) = (100, 23100);
const EAGER_FIELD: (usize, u32) = (104, 23100);

/// What a config says of signals.
#[derive(Clone, Copy, Default)]
pub struct SignalConfig {
    contexts: Option<c_int>,
    indices: Option<c_int>,
    /// Whether the signals exist from the start, and not only from the first window on.
    is_eager: Option<bool>,
}

impl SignalConfig {
    /// # Safety
    /// `given` must be null, or as large as its first field says.
    pub unsafe fn read(given: *const RawConfig) -> Result<Self> {
        // SAFETY: the caller's promise.
        let given = unsafe { Versioned::open(given, "NCCL_CONFIG_INITIALIZER") }?;
        let field = |(offset, since)| {
            let given = given.as_ref().filter(|given| given.header.version >= since);
            // SAFETY: all three fields are of this type.
            given.and_then(|given| unsafe { given.field::<c_int>(offset) }).unwrap_or(UNSET)
        };
        let indices = Some(field(INDICES_FIELD)).filter(|&indices| indices != UNSET);
        if let Some(bad @ ..0) = indices {
            return Err(Error::invalid(format!("numRmaSig cannot be {bad}")));
        }
        Ok(Self {
            contexts: settings::number("NCCL_NUM_RMA_CTX", field(CONTEXTS_FIELD), 0..=c_int::MAX)?,
            indices,
            is_eager: settings::number("NCCL_RMA_EAGER_INIT", field(EAGER_FIELD), 0..=1)?
                .map(|number| number == 1),
        })
    }

    /// The config of a child, which inherits what it does not set.
    pub fn or(self, parent: Self) -> Self {
        Self {
            contexts: self.contexts.or(parent.contexts),
            indices: self.indices.or(parent.indices),
            is_eager: self.is_eager.or(parent.is_eager),
        }
    }

    pub fn is_eager(self) -> bool {
        self.is_eager == Some(true)
    }

    fn counts(self) -> [c_int; 2] {
        [self.contexts, self.indices].map(|count| count.unwrap_or(1))
    }

    /// Opens the window that holds the signals. It must be the communicator's first lazy window, as on the other ranks.
    pub fn open(self, communicator: &Communicator) -> Result<Arc<LazyWindow>> {
        let [contexts, indices] = self.counts();
        // SAFETY: the window has no memory of the caller's.
        unsafe { communicator.lazy_window(Address(0), Bytes(0), contexts as usize * indices as usize) }
            .map(Arc::new)
    }

    /// The number that a signal has in that window.
    pub fn number(self, context: c_int, index: c_int) -> Result<usize> {
        let [contexts, indices] = self.counts();
        for (name, value, field, count) in
            [("ctx", context, "numRmaCtx", contexts), ("sigIdx", index, "numRmaSig", indices)]
        {
            if !(0..count).contains(&value) {
                return Err(Error::invalid(format!(
                    "{name} is {value}, but the communicator's {field} is {count}"
                )));
            }
        }
        Ok(context as usize * indices as usize + index as usize)
    }
}
