//! Runs the `weftline` command.

use std::process::{Command, Output};

use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_weftline");

pub struct End {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for End {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), stdout, stderr }
    }
}

/// A program on the host backend, with no other setting, and with a home in which nothing can be written.
pub fn isolated(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", "/dev/null").env("WEFTLINE_BACKEND", "host");
    command
}

/// Runs the command [in isolation](isolated), with `variables` set.
pub fn weftline<'a>(arguments: impl IntoIterator<Item = &'a str>, variables: &[(&str, &str)]) -> End {
    isolated(PROGRAM).envs(variables.iter().copied()).args(arguments).output().unwrap().into()
}

pub fn json(arguments: &str, variables: &[(&str, &str)]) -> Value {
    let end = weftline(arguments.split(' ').chain(["--json"]), variables);
    assert_eq!(end.status, 0, "{}", end.stderr);
    serde_json::from_str(&end.stdout).unwrap()
}
