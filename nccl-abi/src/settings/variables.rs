//! The values of variables, and the warnings about those that have no effect.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::sync::Mutex;

use super::files;
use crate::boundary::lock;

const PREFIX: &str = "NCCL_";

/// The variables that this library reads, without their prefix.
const HONOURED: &[&str] = &[
    "ALGO",
    "COMM_BLOCKING",
    "COMM_ID",
    "CUMEM_ENABLE",
    "DEBUG",
    "DEBUG_FILE",
    "GRAPH_MIXING_SUPPORT",
    "IB_DISABLE",
    "IB_HCA",
    "MAX_CTAS",
    "MNNVL_ENABLE",
    "NUM_RMA_CTX",
    "NVLS_ENABLE",
    "P2P_DISABLE",
    "RMA_EAGER_INIT",
    "SHM_DISABLE",
    "SOCKET_FAMILY",
    "SOCKET_IFNAME",
];

/// Names with NCCL's prefix that are for containers, builds and PyTorch, and so are not this library's to honour.
const FOR_OTHERS: &[&str] = &[
    "ASYNC_ERROR_HANDLING",
    "BLOCKING_WAIT",
    "HOME",
    "INCLUDE_DIR",
    "LIB_DIR",
    "ROOT",
    "ROOT_DIR",
    "VERSION",
];

/// A variable's value, unless it is blank. One of NCCL's that the environment lacks may come from the files.
pub fn variable(name: &str) -> Option<String> {
    let value = match std::env::var_os(name) {
        Some(value) => value.to_string_lossy().into_owned(),
        None => files::get().entries.get(name).filter(|_| name.starts_with(PREFIX))?.value.clone(),
    };
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn is_set(name: &str) -> bool {
    variable(name).is_some()
}

/// A variable's name for a message, with the file that has set it if the environment has not.
pub fn describe(name: &str) -> String {
    match files::get().entries.get(name).filter(|_| std::env::var_os(name).is_none()) {
        Some(entry) => format!("{name} (in {})", entry.file.display()),
        None => name.into(),
    }
}

/// A whole number in decimal or hexadecimal. As in NCCL, any other value leaves the default and is no error.
pub fn number(name: &str, allowed: RangeInclusive<c_int>) -> Option<c_int> {
    let text = variable(name)?.to_ascii_lowercase();
    let number = text.strip_prefix("0x").map_or(text.parse(), |digits| c_int::from_str_radix(digits, 16));
    let (least, most) = (allowed.start(), allowed.end());
    match number {
        Ok(number) if allowed.contains(&number) => return Some(number),
        Ok(_) => disregard(name, &format!("{text} is not from {least} to {most}")),
        Err(_) => disregard(name, &format!("{text:?} is not a whole number")),
    }
    None
}

/// Whether a variable is a number other than 0. NCCL's -1 and -2 stand for its default.
pub fn flag(name: &str) -> Option<bool> {
    number(name, -2..=c_int::MAX).filter(|&number| number >= 0).map(|number| number > 0)
}

/// Warns, once, that a variable has no effect for this `reason`.
pub fn disregard(name: &str, reason: &str) {
    warn_once(format!("ignoring {}: {reason}", describe(name)));
}

pub fn warn_once(message: String) {
    if is_news(&message) {
        tracing::warn!("{message}");
    }
}

/// Whether this is the first time that the process asks about `subject`.
fn is_news(subject: &str) -> bool {
    static KNOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    lock(&KNOWN).insert(subject.into())
}

/// Warns of the variables that are set and that this library does not read, unless an earlier call has named them.
pub fn name_ignored() {
    let is_ignored = |name: &str| match name.strip_prefix(PREFIX) {
        Some("NET") => variable(name).is_some_and(|net| !net.eq_ignore_ascii_case("socket")),
        // A file cannot name another.
        Some("CONF_FILE") => std::env::var_os(name).is_none(),
        Some(rest) => is_set(name) && !HONOURED.contains(&rest) && !FOR_OTHERS.contains(&rest),
        // NCCL would pass a file's other variables on to the libraries that it loads.
        None => std::env::var_os(name).is_none(),
    };
    let environment = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = BTreeSet::from_iter(environment.chain(files::get().entries.keys().cloned()));
    let ignored = names.iter().filter(|name| is_ignored(name) && is_news(name));
    let list = Vec::from_iter(ignored.map(|name| describe(name))).join(", ");
    if !list.is_empty() {
        tracing::warn!("Weftline ignores {list}");
    }
}
