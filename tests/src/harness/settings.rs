//! Keeps the user's own `WEFTLINE_` and `NCCL_` variables, and their `nccl.conf` files, away from the tests.
//!
//! xtask and the programs that test libnccl include this file too, so it needs only the standard library.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// Says that the settings in the environment are meant for the tests. Runners set it for their children.
pub const KEEP: &str = "KEEP_WEFTLINE_SETTINGS";

/// The variable and the value that keep libnccl from reading any file.
const NO_FILES: (&str, &str) = ("WEFTLINE_NCCL_CONF", "off");

/// Starts this program again without the user's settings, if there is a file of them or any is set but those in `kept`.
///
/// Removing the variables in place would race with the threads that a backend may already have started.
pub fn restart_without_users(kept: &[&str]) {
    let is_users = |name: &String| {
        (name.starts_with("WEFTLINE_") || name.starts_with("NCCL_")) && !kept.contains(&&**name)
    };
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names = Vec::from_iter(names.filter(is_users));
    if std::env::var(NO_FILES.0).is_ok_and(|value| value == NO_FILES.1) {
        names.retain(|name| name != NO_FILES.0);
    } else {
        let files =
            [std::env::home_dir().unwrap_or_default().join(".nccl.conf"), PathBuf::from("/etc/nccl.conf")];
        names.extend(files.iter().filter(|file| file.exists()).map(|file| file.display().to_string()));
    }
    if names.is_empty() || std::env::var_os(KEEP).is_some() {
        return;
    }
    let list = names.join(", ");
    eprintln!("note: the tests ignore {list}, unless {KEEP} is set");
    let cause = std::env::current_exe().map_or_else(
        |cause| cause,
        |program| {
            let mut command = Command::new(program);
            for name in &names {
                command.env_remove(name);
            }
            command.env(NO_FILES.0, NO_FILES.1).args(std::env::args_os().skip(1)).exec()
        },
    );
    eprintln!("error: starting again without {list}: {cause}; unset them");
    std::process::exit(2)
}
