//! Passes the library's `tracing` events to the logger `weftline`.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{self, Attributes, Id};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

use crate::courier;

/// The logger's level when it was last read, and the number of the tenth of a second in which that was.
///
/// Only a thread with the GIL can read the level, and `logging` tells nobody of a change. So an event below that level is
/// dropped only while the reading is fresh. Otherwise `logging` judges it, and the level is read again.
static THRESHOLD: AtomicU32 = AtomicU32::new(0);
static READ_AT: AtomicU64 = AtomicU64::new(0);

/// The number of `logging.WARNING`.
const WARNING: u32 = 30;

pub struct Record {
    level: u32,
    message: String,
}

impl Record {
    /// Shows a warning that comes too late for `logging`, as that does when it has no handler.
    pub fn print(&self) {
        if self.level >= THRESHOLD.load(Ordering::Relaxed).max(WARNING) {
            let _ = writeln!(std::io::stderr(), "{}", self.message);
        }
    }
}

pub fn install() {
    // The module has its own copy of `tracing`, so this fails only if it is initialised again.
    let _ = tracing::subscriber::set_global_default(Bridge);
}

/// Makes a level that the program has just set apply to the next event.
pub fn forget_level() {
    READ_AT.store(0, Ordering::Relaxed);
}

pub fn deliver(py: Python<'_>, records: Vec<Record>) {
    let attempt = || -> PyResult<()> {
        let logger = py.import("logging")?.call_method1("getLogger", ("weftline",))?;
        THRESHOLD.store(logger.call_method0("getEffectiveLevel")?.extract()?, Ordering::Relaxed);
        READ_AT.store(now(), Ordering::Relaxed);
        for Record { level, message } in records {
            logger.call_method1("log", (level, message))?;
        }
        Ok(())
    };
    attempt().unwrap_or_else(|error| error.write_unraisable(py, None));
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(1, |time| (time.as_millis() / 100) as u64)
}

fn number(metadata: &Metadata<'_>) -> u32 {
    match *metadata.level() {
        Level::ERROR => 40,
        Level::WARN => WARNING,
        Level::INFO => 20,
        _ => 10,
    }
}

struct Bridge;

impl Subscriber for Bridge {
    /// Traces come with every launch, and `logging` has no level for them.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.is_event() { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        number(metadata) >= THRESHOLD.load(Ordering::Relaxed).min(20)
            || READ_AT.load(Ordering::Relaxed) != now()
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        courier::post(Record { level: number(event.metadata()), message });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
