//! The library's log.

use std::sync::{Arc, Once};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use super::files;
use super::variables::{disregard, variable};
use crate::boundary::VERSION;

/// Starts logging, once. Warnings are on unless a variable says otherwise, since they name the cause of a failure.
pub fn start_logging() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let debug = variable("NCCL_DEBUG").map(|name| name.to_ascii_uppercase());
        let theirs = match debug.as_deref() {
            Some("NONE") => Some(LevelFilter::OFF),
            None | Some("VERSION" | "WARN" | "ATTN" | "ABORT") => Some(LevelFilter::WARN),
            Some("INFO") => Some(LevelFilter::DEBUG),
            Some("TRACE") => Some(LevelFilter::TRACE),
            Some(_) => None,
        };
        let ours = variable("WEFTLINE_LOG").map(|name| name.parse().map_err(|_| name));
        let level = ours.clone().and_then(std::result::Result::ok).or(theirs).unwrap_or(LevelFilter::WARN);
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
        for complaint in files::get().complaints.iter().chain(&complaint) {
            tracing::warn!("{complaint}");
        }
        if let Some(Err(name)) = ours {
            tracing::warn!("WEFTLINE_LOG: {name:?} is none of off, error, warn, info, debug and trace");
        }
        if theirs.is_none() {
            disregard("NCCL_DEBUG", "it is none of NONE, VERSION, WARN, INFO and TRACE");
        }
        if debug.is_some() {
            let (minor, patch) = (VERSION / 100 % 100, VERSION % 100);
            tracing::warn!("Weftline {} stands in for NCCL 2.{minor}.{patch}", env!("CARGO_PKG_VERSION"));
        }
    });
}
