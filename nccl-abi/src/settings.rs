//! NCCL's config struct and variables, in Weftline's terms. A `WEFTLINE_` variable wins over NCCL's.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::offset_of;
use std::sync::{Arc, Once};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use weftline::hal::Backend;
use weftline::{Builder, Error, Features, Result};

use crate::boundary::VERSION;
use crate::signals::SignalConfig;

const UNSET: c_int = c_int::MIN;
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

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A number from the variable `name` if that is set, and otherwise from the config's field.
pub fn number(name: &str, field: c_int, allowed: std::ops::RangeInclusive<c_int>) -> Result<Option<c_int>> {
    let Some(text) = variable(name).or_else(|| (field != UNSET).then(|| field.to_string())) else {
        return Ok(None);
    };
    let number = text.parse().ok().filter(|number| allowed.contains(number));
    number.map(Some).ok_or_else(|| {
        let (least, most) = allowed.into_inner();
        Error::invalid(format!(
            "{name}, or its field in the config, must be from {least} to {most}, not {text}"
        ))
    })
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

    pub fn builder(&self, device: usize) -> Result<Builder> {
        let mut builder = Builder::new().backend(backend()?.name()).device(device);
        // As with NCCL, calls have no deadline by default. A failed call holds its stream, because the program may
        // use a result without checking for errors.
        builder = builder.patient(variable("WEFTLINE_TIMEOUT").is_none());
        // A program that shrinks with NCCL's call names the ranks that go on, and may keep any few.
        if variable("WEFTLINE_MAJORITY").is_none() {
            builder = builder.majority(false);
        }
        if variable("WEFTLINE_HOLD").is_none() {
            builder = builder.hold(HOLD);
        }
        if let (Some(mixes), None) =
            (number("NCCL_GRAPH_MIXING_SUPPORT", UNSET, 0..=1)?, variable("WEFTLINE_GRAPH_MIXING"))
        {
            builder = builder.graph_mixing(mixes == 1);
        }
        if let Some(name) = interface()? {
            builder = builder.interface(name);
        }
        if let (Some(blocks), None) = (self.max_blocks, variable("WEFTLINE_MAX_WORKERS")) {
            builder = builder.max_workers(blocks);
        }
        Ok(if self.wants_sockets && variable("WEFTLINE_NET").is_none() {
            builder.net("tcp")
        } else {
            builder
        })
    }
}

/// The backend to use. It is the CPU only on request, since the CPU backend would dereference a device's pointers.
pub fn backend() -> Result<Arc<dyn Backend>> {
    match weftline::backend_from_env()? {
        Some(backend) => Ok(backend),
        None => {
            weftline::backend("cuda").map_err(|error| error.with_hint("for CPUs, set WEFTLINE_BACKEND=host"))
        }
    }
}

/// The calling thread's device. As in CUDA, that is the first until it has chosen one.
pub fn current_device() -> Result<usize> {
    Ok(backend()?.current_device().unwrap_or(0))
}

/// The device with this number. On the CPU, every number means the one device.
pub fn device(number: c_int) -> Result<usize> {
    let backend = backend()?;
    let count = backend.device_count()?;
    match usize::try_from(number) {
        Ok(_) if backend.name() == "host" => Ok(0),
        Ok(index) if index < count => Ok(index),
        _ => Err(Error::invalid(format!("there is no device {number}: this process sees {count}"))),
    }
}

pub fn allows(feature: Features) -> Result<bool> {
    let disabled = variable("WEFTLINE_DISABLE").unwrap_or_default().parse::<Features>();
    Ok(!disabled.map_err(|error| error.during("WEFTLINE_DISABLE"))?.contains(feature))
}

/// The interface that `NCCL_SOCKET_IFNAME` picks, unless that is unset or `WEFTLINE_IFACE` overrides it.
pub fn interface() -> Result<Option<String>> {
    let (Some(filter), None) = (variable("NCCL_SOCKET_IFNAME"), variable("WEFTLINE_IFACE")) else {
        return Ok(None);
    };
    let mut interfaces =
        if_addrs::get_if_addrs().map_err(|cause| Error::system("listing interfaces", cause))?;
    // A direct cable often has only a link-local IPv4 address. One of IPv6 means nothing on another host.
    interfaces.retain(|interface| !interface.is_link_local() || interface.ip().is_ipv4());
    interfaces.sort_by_key(|interface| {
        (interface.is_loopback(), !interface.is_oper_up(), interface.is_link_local())
    });
    let mut seen = std::collections::HashSet::new();
    let names = Vec::from_iter(
        interfaces.iter().map(|interface| interface.name.as_str()).filter(|&name| seen.insert(name)),
    );
    pick(&filter, &names).map(|name| Some(name.into())).ok_or_else(|| {
        Error::invalid(format!("NCCL_SOCKET_IFNAME={filter} matches none of {}", names.join(", ")))
    })
}

/// A filter lists prefixes, or after `=` whole names. After `^` they are the ones to avoid.
fn pick<'a>(filter: &str, names: &[&'a str]) -> Option<&'a str> {
    let (avoids, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (is_exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let patterns = || filter.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
    let matches =
        |name: &str, pattern: &str| if is_exact { name == pattern } else { name.starts_with(pattern) };
    names.iter().copied().find(|name| patterns().any(|pattern| matches(name, pattern)) != avoids)
}

/// Starts logging, once. Warnings are on unless a variable says otherwise, since they name the cause of a failure.
pub fn start_logging() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let debug = variable("NCCL_DEBUG").map(|name| name.to_ascii_uppercase());
        let theirs = match debug.as_deref() {
            Some("NONE") => LevelFilter::OFF,
            Some("INFO") => LevelFilter::DEBUG,
            Some("TRACE") => LevelFilter::TRACE,
            _ => LevelFilter::WARN,
        };
        let ours = variable("WEFTLINE_LOG").map(|name| name.parse().map_err(|_| name));
        let level = ours.clone().and_then(std::result::Result::ok).unwrap_or(theirs);
        let file = variable("NCCL_DEBUG_FILE").map(|pattern| {
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            let path = pattern.replace("%h", &host).replace("%p", &std::process::id().to_string());
            std::fs::File::create(&path).map_err(|cause| format!("NCCL_DEBUG_FILE: {path}: {cause}"))
        });
        let (writer, complaint) = match file {
            Some(Ok(file)) => (BoxMakeWriter::new(Arc::new(file)), None),
            other => (BoxMakeWriter::new(std::io::stderr), other.and_then(std::result::Result::err)),
        };
        // This library has its own copy of `tracing`, so the program's subscriber is not displaced.
        let _ =
            tracing_subscriber::fmt().with_ansi(false).with_max_level(level).with_writer(writer).try_init();
        if let Some(complaint) = complaint {
            tracing::warn!("{complaint}");
        }
        if let Some(Err(name)) = ours {
            tracing::warn!("WEFTLINE_LOG: {name:?} is none of off, error, warn, info, debug and trace");
        }
        if debug.is_some() {
            let (minor, patch) = (VERSION / 100 % 100, VERSION % 100);
            tracing::warn!("Weftline {} stands in for NCCL 2.{minor}.{patch}", env!("CARGO_PKG_VERSION"));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_filter_has_prefixes_whole_names_and_exclusions() {
        let names = ["docker0", "eth10", "eth1", "ib0", "lo"];
        let cases = [
            ("eth", "eth10"),
            ("=eth1", "eth1"),
            ("x, ib", "ib0"),
            ("^docker,eth", "ib0"),
            ("^=docker0,eth1", "eth10"),
        ];
        for (filter, expected) in cases {
            assert_eq!(pick(filter, &names), Some(expected), "{filter}");
        }
        assert_eq!(pick("=eth", &names), None);
    }
}
