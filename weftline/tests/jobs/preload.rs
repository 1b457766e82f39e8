//! `weftline run --nccl` never starts a program on another library than ours. The wheel's tests run the preload itself.

use std::path::Path;
use std::process::Command;

use crate::assert_refused;
use crate::command::{End, PROGRAM, isolated, weftline};

/// Installs the command in `prefix`, with a libnccl made of the C in `source`, and has it print `LD_PRELOAD`.
fn run_beside(prefix: &Path, source: Option<&str>, options: &[&str]) -> End {
    let [bin, lib] = ["bin", "lib"].map(|name| prefix.join(name));
    [&bin, &lib].iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    std::fs::hard_link(PROGRAM, bin.join("weftline")).unwrap();
    if let Some(source) = source {
        std::fs::write(lib.join("nccl.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(lib).args(["-shared", "-fPIC", "-o", "libnccl.so.2", "nccl.c"]);
        assert!(cc.status().unwrap().success());
    }
    let mut command = isolated(bin.join("weftline").to_str().unwrap());
    command.args(["run", "--nccl"]).args(options).args(["--", "sh", "-c", "echo $LD_PRELOAD; exit 7"]);
    command.env("LD_PRELOAD", "libm.so.6").output().unwrap().into()
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn of_version(version: &str) -> String {
    format!("const char *weftlineGetVersion(void) {{ return {version:?}; }}")
}

#[test]
fn the_library_comes_before_the_users_own_preloads() {
    for (options, copies) in [(&[][..], 1), (&["-n", "2"], 2)] {
        let prefix = folder();
        let end = run_beside(prefix.path(), Some(&of_version(env!("CARGO_PKG_VERSION"))), options);
        let line =
            format!("{}/lib/libnccl.so.2:libm.so.6\n", prefix.path().canonicalize().unwrap().display());
        assert_eq!((end.status, end.stdout), (7, line.repeat(copies)));
    }
}

#[test]
fn a_library_that_would_not_be_ours_is_refused() {
    let (ours, older) = (of_version(env!("CARGO_PKG_VERSION")), of_version("0.0.1"));
    for (name, source, words) in [
        ("none", None, "there is no"),
        ("foreign", Some("int ncclGetVersion(int *version) { return 0; }"), "is not the libnccl of Weftline"),
        ("older", Some(&older), "is of Weftline 0.0.1"),
        ("broken", Some("extern int absent; int *pointer = &absent;"), "undefined symbol"),
        ("my tools", Some(&ours), "spaces and colons"),
    ] {
        let end = run_beside(&folder().path().join(name), source, &[]);
        assert_eq!((end.status, &*end.stdout), (1, ""), "{name}");
        assert!(end.stderr.contains(words), "{}", end.stderr);
    }
}

#[test]
fn the_options_of_ranks_need_their_number() {
    for arguments in ["run -- true", "run --nccl --tag -- true", "run --nccl --root localhost:1 -- true"] {
        assert_refused(&weftline(arguments.split(' '), &[]), &["--ranks"]);
    }
}
