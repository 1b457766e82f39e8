//! The `WEFTLINE_*` variables.

use std::str::FromStr;
use std::sync::Once;
use std::time::Duration;

use weftline_hal_core::{Error, Result};

const PREFIX: &str = "WEFTLINE_";
const KNOWN: &[&str] = &[
    "ALGO",
    "BACKEND",
    "DISABLE",
    "EXCLUDE",
    "FAMILY",
    "GRAPH_MIXING",
    "HOLD",
    "IFACE",
    "LOCAL_RANK",
    "LOG",
    "MAJORITY",
    "MAX_WORKERS",
    "MODEL",
    "MPI_LIBRARY",
    "NCCL_CONF",
    "NET",
    "NICS",
    "PLUGINS",
    "PORTS",
    "RANK",
    "REPRODUCIBLE",
    "ROOT",
    "SCRATCH",
    "SILENCE",
    "SIZE",
    "TIMEOUT",
    "TOKEN",
    "TRACE_DIR",
];

/// `given` if there is one, and otherwise the variable `WEFTLINE_<name>`, which is unset if it is blank.
pub(crate) fn setting<T>(
    given: Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    debug_assert!(KNOWN.contains(&name));
    if given.is_some() {
        return Ok(given);
    }
    let name = format!("{PREFIX}{name}");
    let Some(value) = std::env::var_os(&name) else { return Ok(None) };
    let text = value.to_str().ok_or_else(|| Error::invalid(format!("{name} is not valid UTF-8")))?.trim();
    (!text.is_empty()).then(|| parse(text)).transpose().map_err(|error| error.during(name))
}

/// Warns, once per process, of variables that look like ours and are not.
pub(crate) fn warn_of_unknown_names() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for (name, _) in std::env::vars_os() {
            if let Some(nearest) = name.to_str().and_then(suggestion) {
                tracing::warn!("{} is not a setting; did you mean {PREFIX}{nearest}?", name.display());
            }
        }
    });
}

/// The setting nearest to `name`, if `name` has our prefix and is no setting.
fn suggestion(name: &str) -> Option<&'static str> {
    let rest = name.strip_prefix(PREFIX).filter(|rest| !KNOWN.contains(rest))?.to_ascii_uppercase();
    KNOWN
        .iter()
        .copied()
        .max_by(|a, b| strsim::jaro_winkler(&rest, a).total_cmp(&strsim::jaro_winkler(&rest, b)))
}

pub(crate) fn text(text: &str) -> Result<String> {
    Ok(text.into())
}

pub(crate) fn number<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::invalid(format!("{text:?} is not a whole number in range")))
}

pub(crate) fn flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither on nor off"))
            .with_hint("use 1, true, yes, on, 0, false, no or off")),
    }
}

pub(crate) fn seconds(text: &str) -> Result<Duration> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a time"))
            .with_hint("give a number of seconds above 0, such as 600 or 2.5")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_name_gets_the_nearest_setting() {
        assert_eq!(suggestion("WEFTLINE_TIMOUT"), Some("TIMEOUT"));
        assert_eq!(suggestion("WEFTLINE_ALGORITHM"), Some("ALGO"));
        assert_eq!(suggestion("WEFTLINE_backend"), Some("BACKEND"));
        assert_eq!(suggestion("WEFTLINE_TIMEOUT"), None);
        assert_eq!(suggestion("PATH"), None);
    }

    #[test]
    fn flags_forgive_case() {
        for (text, value) in
            [("1", true), ("TRUE", true), ("Yes", true), ("on", true), ("0", false), ("Off", false)]
        {
            assert_eq!(flag(text), Ok(value));
        }
        assert!(flag("maybe").unwrap_err().to_string().contains("use 1, true"));
    }

    #[test]
    fn a_time_is_a_positive_number_of_seconds() {
        assert_eq!(seconds("2.5"), Ok(Duration::from_millis(2500)));
        for bad in ["0", "-1", "nan", "inf", "5s", "1,5"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
