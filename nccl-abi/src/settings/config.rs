//! `ncclConfig_t`, and the builder that it and the variables describe.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::time::Duration;

use weftline::hal::Backend;
use weftline::{Builder, Error, Result};

use super::variables::{self, is_set, variable};
use super::{algorithms, features, network};
use crate::signals::SignalConfig;
use crate::versioned::UNSET;

/// How long a failed call holds its stream. It outlasts the minute for which PyTorch's watchdog sleeps before it acts.
const HOLD: Duration = Duration::from_secs(120);

/// The start of `ncclConfig_t`, as far as the last field that matters here.
#[repr(C)]
pub struct RawConfig {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    net_name: *const c_char,
}

#[derive(Default)]
pub struct Config {
    pub is_blocking: Option<bool>,
    pub signals: SignalConfig,
    max_blocks: Option<u32>,
    wants_sockets: bool,
}

/// A number from the variable `name` if that has one in range, and otherwise from the config's `field`.
pub fn number(name: &str, field: c_int, allowed: RangeInclusive<c_int>) -> Result<Option<c_int>> {
    match variables::number(name, allowed.clone()) {
        None if field == UNSET => Ok(None),
        None if !allowed.contains(&field) => {
            let (least, most) = allowed.into_inner();
            Err(Error::invalid(format!(
                "the config's field for {name} must be from {least} to {most}, not {field}"
            )))
        }
        number => Ok(number.or(Some(field))),
    }
}

impl Config {
    /// # Safety
    /// `given` must be null, or as large as its first field says.
    pub unsafe fn read(given: *const RawConfig) -> Result<Self> {
        const MAGIC: c_uint = 0xcafe_beef;
        let mut raw = RawConfig {
            size: 0,
            magic: 0,
            version: 0,
            blocking: UNSET,
            cluster_size: UNSET,
            min_blocks: UNSET,
            max_blocks: UNSET,
            net_name: std::ptr::null(),
        };
        if !given.is_null() {
            // SAFETY: the caller's promise. Fields that an older struct lacks stay unset.
            unsafe {
                let size = given.cast::<usize>().read().min(size_of::<RawConfig>());
                let whole = if size < size_of::<RawConfig>() {
                    size.min(offset_of!(RawConfig, net_name)) & !3
                } else {
                    size
                };
                (&raw mut raw).cast::<u8>().copy_from_nonoverlapping(given.cast(), whole);
            }
            if raw.magic != MAGIC {
                return Err(Error::invalid("the config was not set to NCCL_CONFIG_INITIALIZER"));
            }
            // Before 2.17 the struct ended with `blocking`, and its size counted the padding after that.
            if raw.version < 21700 {
                (raw.max_blocks, raw.net_name) = (UNSET, std::ptr::null());
            }
        }
        // SAFETY: the caller's promise covers the name.
        let net = (!raw.net_name.is_null())
            .then(|| unsafe { CStr::from_ptr(raw.net_name) }.to_string_lossy().into());
        Ok(Self {
            // SAFETY: the caller's promise.
            signals: unsafe { SignalConfig::read(given) }?,
            is_blocking: number("NCCL_COMM_BLOCKING", raw.blocking, 0..=1)?.map(|number| number == 1),
            max_blocks: number("NCCL_MAX_CTAS", raw.max_blocks, 1..=c_int::MAX)?.map(|number| number as u32),
            wants_sockets: variable("NCCL_NET").or(net).is_some_and(|net| net.eq_ignore_ascii_case("socket")),
        })
    }

    /// The settings of a communicator on `device`, as the variables are now.
    ///
    /// A bad variable or a missing driver fails the connection and not this call. Hosts differ, so the other ranks may
    /// know nothing of it, and would wait for ever.
    pub fn builder(&self, device: usize) -> Builder {
        variables::name_ignored();
        let builder = super::backend().and_then(|backend| self.translate(&*backend, device));
        builder.unwrap_or_else(|reason| Builder::new().decline(reason))
    }

    fn translate(&self, backend: &dyn Backend, device: usize) -> Result<Builder> {
        let disabled = features::disabled(backend, device)?;
        let mut builder = Builder::new().backend(backend.name()).device(device).disable(disabled);
        // As with NCCL, calls have no deadline by default. A failed call holds its stream, because the program may
        // use a result without checking for errors.
        builder = builder.patient(!is_set("WEFTLINE_TIMEOUT")).default_hold(HOLD);
        // A program that shrinks with NCCL's call names the ranks that go on, and may keep any few.
        if !is_set("WEFTLINE_MAJORITY") {
            builder = builder.majority(false);
        }
        if !is_set("WEFTLINE_GRAPH_MIXING") {
            builder =
                variables::flag("NCCL_GRAPH_MIXING_SUPPORT").into_iter().fold(builder, Builder::graph_mixing);
        }
        if !is_set("WEFTLINE_MAX_WORKERS") {
            builder = self.max_blocks.into_iter().fold(builder, Builder::max_workers);
        }
        if self.wants_sockets && !is_set("WEFTLINE_NET") {
            builder = builder.net("tcp");
        }
        builder = network::interface()?.into_iter().fold(builder, Builder::interface);
        builder = network::family()?.into_iter().fold(builder, Builder::family);
        builder = network::nics().into_iter().fold(builder, Builder::nics);
        Ok(builder.exclude(algorithms::exclusions()?))
    }
}
