//! The files that give defaults for NCCL's variables. Unlike NCCL, this library does not copy them into the environment.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::unistd::{Uid, User};
use weftline::Bytes;

const SYSTEM_FILE: &str = "/etc/nccl.conf";
const LONGEST_FILE: Bytes = Bytes::mib(1);

/// What the files say.
#[derive(Default)]
pub struct Files {
    pub entries: BTreeMap<String, Entry>,
    /// What could not be read. The files are needed to start the log, so these wait until it has started.
    pub complaints: Vec<String>,
}

/// A variable's value, and the file that gave it.
pub struct Entry {
    pub value: String,
    pub file: PathBuf,
}

/// The user's file and then the system's, which are read on first use.
pub fn get() -> &'static Files {
    static FILES: OnceLock<Files> = OnceLock::new();
    FILES.get_or_init(|| {
        let mut files = Files::default();
        let switch = std::env::var("WEFTLINE_NCCL_CONF").unwrap_or_default();
        match switch.trim().to_ascii_lowercase().as_str() {
            "0" | "false" | "no" | "off" => return files,
            "" | "1" | "true" | "yes" | "on" => {}
            _ => files.complaints.push(format!("WEFTLINE_NCCL_CONF: {switch:?} is neither on nor off")),
        }
        match std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()) {
            Some(path) => files.read(path.as_ref(), true),
            None => file_at_home().iter().for_each(|path| files.read(path, false)),
        }
        files.read(SYSTEM_FILE.as_ref(), false);
        files
    })
}

/// NCCL looks in the account's home folder, even if a job's script has moved `HOME`. A container may have no account
/// for its user, so `HOME` comes second.
fn file_at_home() -> Option<PathBuf> {
    let account = User::from_uid(Uid::current()).ok().flatten();
    let homes = account.map(|account| account.dir).into_iter().chain(std::env::home_dir());
    homes.map(|home| home.join(".nccl.conf")).find(|path| path.exists())
}

impl Files {
    /// As in NCCL, a file that cannot be read is no error.
    fn read(&mut self, path: &Path, is_expected: bool) {
        match weftline_hal_support::files::read(path, LONGEST_FILE) {
            Ok(bytes) => self.parse(&bytes, path),
            Err(cause)
                if !is_expected && matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            }
            Err(cause) => self.complaints.push(format!("ignoring {}: {cause}", path.display())),
        }
    }

    /// As in NCCL, the first line that sets a variable wins.
    fn parse(&mut self, bytes: &[u8], path: &Path) {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if text.contains('\0') {
            return self.complaints.push(format!("ignoring {}: it is not text in UTF-8", path.display()));
        }
        let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..);
        for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
            match assignment(line) {
                Some((name, value)) => {
                    self.entries
                        .entry(name.into())
                        .or_insert(Entry { value: value.into(), file: path.into() });
                }
                None => self
                    .complaints
                    .push(format!("ignoring line {number} of {}: it is not NAME=VALUE", path.display())),
            }
        }
    }
}

/// Reads `NAME=VALUE`, also as a line of a shell script has it: with `export`, quotes or a comment.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (left, right) = line.split_once('=')?;
    let (["export", name] | [name]) = Vec::from_iter(left.split_whitespace())[..] else { return None };
    let is_name = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let value = match right.trim_start().split_at_checked(1) {
        Some((quote @ ("\"" | "'"), rest)) => {
            rest.split_once(quote).filter(|(_, after)| without_comment(after).is_empty())?.0
        }
        _ => without_comment(right),
    };
    is_name.then_some((name, value))
}

/// A comment starts with a `#` that follows a space.
fn without_comment(text: &str) -> &str {
    let mut marks = text.match_indices('#').map(|(index, _)| &text[..index]);
    marks.find(|before| before.ends_with(char::is_whitespace)).unwrap_or(text).trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(bytes: &[u8]) -> (Vec<String>, Vec<String>) {
        let mut files = Files::default();
        files.parse(bytes, "nccl.conf".as_ref());
        (
            files.entries.iter().map(|(name, entry)| format!("{name}={}", entry.value)).collect(),
            files.complaints,
        )
    }

    #[test]
    fn a_file_means_the_same_however_it_was_typed_and_saved() {
        let clean =
            "NCCL_ALGO=ring;allreduce:tree\nNCCL_DEBUG_FILE=/logs/a#1\nNCCL_IB_HCA==mlx5_0:1\nNCCL_NET=\n";
        let typed = "# NCCL_NET=IB\n\n  export NCCL_ALGO=\"ring;allreduce:tree\" # why\n\tNCCL_DEBUG_FILE = /logs/a#1 \n\
                     NCCL_IB_HCA='=mlx5_0:1'\nNCCL_NET= # none\nNCCL_ALGO=too late";
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let wide = |order: fn(u16) -> [u8; 2]| Vec::from_iter(marked.encode_utf16().flat_map(order));
        let forms = [clean, typed, &marked, &clean.replace('\n', "\r")].map(Vec::from);
        for bytes in forms.into_iter().chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]) {
            assert_eq!(parsed(&bytes), (clean.lines().map(String::from).collect(), Vec::new()), "{bytes:?}");
        }
    }

    #[test]
    fn what_cannot_be_read_is_named_and_the_rest_counts() {
        for line in
            ["NCCL_NET Socket", "NCCL_NET=\"Socket", "NCCL_NET='a'b", "set NCCL_NET=IB", "=1", "NCCL-NET=IB"]
        {
            let (entries, complaints) = parsed(format!("NCCL_DEBUG=INFO\r\n{line}\r\n").as_bytes());
            assert_eq!(entries, ["NCCL_DEBUG=INFO"], "{line}");
            assert_eq!(complaints, ["ignoring line 2 of nccl.conf: it is not NAME=VALUE"], "{line}");
        }
        assert_eq!(parsed(b"N\0=\0a\0").1, ["ignoring nccl.conf: it is not text in UTF-8"]);
    }
}
