//! Builds and runs libnccl's tests in C, against the layout that `dist` makes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell;

/// The test program, in a layout.
struct Tests<'a>(&'a Path);

impl<'a> Tests<'a> {
    fn build(folder: &'a Path) -> Result<Self> {
        let mut sources = Vec::new();
        for entry in std::fs::read_dir(source_folder())? {
            sources.extend(Some(entry?.path()).filter(|path| path.extension().is_some_and(|end| end == "c")));
        }
        let mut compile = Command::new("cc");
        compile
            .current_dir(folder)
            .args("-D_GNU_SOURCE -Wall -Wextra -Werror -Iinclude -Llib -o tests".split(' '));
        shell::run(compile.args(sources).args(["-lnccl", "-ldl"]))?;
        Ok(Self(folder))
    }

    /// The command for one of the program's modes, with none of the user's settings. `job` runs under the launcher.
    fn command(&self, mode: &str) -> Command {
        let mut command = Command::new(self.0.join(if mode == "job" { "bin/weftline" } else { "tests" }));
        if mode == "job" {
            command.args(["run", "-n", "3", "--"]).arg(self.0.join("tests"));
        }
        command.arg(mode).env_clear().env("LD_LIBRARY_PATH", self.0.join("lib"));
        command.envs([("WEFTLINE_TOKEN", "ours"), ("NCCL_DEBUG", "NONE"), ("NCCL_CONF_FILE", "/dev/null")]);
        command
    }
}

fn source_folder() -> PathBuf {
    shell::root().join("nccl-abi/tests/c")
}

pub fn test_on_host(folder: &Path) -> Result<()> {
    let tests = Tests::build(folder)?;
    shell::run(tests.command("alone").arg(source_folder().join("symbols.txt")))?;
    shell::run(&mut tests.command("thread"))?;
    shell::run(&mut tests.command("job"))?;
    shell::run(tests.command("job").envs([("WEFTLINE_DISABLE", "p2p,shm"), ("WEFTLINE_NET", "tcp")]))?;

    let print = |command: &mut Command| anyhow::Ok(String::from_utf8(command.output()?.stdout)?);
    let library = print(&mut tests.command("version"))?;
    let command = print(Command::new(folder.join("bin/weftline")).arg("--version"))?;
    ensure!(
        command == format!("weftline {library}"),
        "the command is {command:?}, but libnccl is {library:?}"
    );
    Ok(())
}

/// Runs the tests on the stand-in for CUDA's driver in the folder `driver`, as a machine that has multicast. `command` is the
/// `weftline` program.
pub fn test_on_stand_in(command: &Path, driver: &Path) -> Result<()> {
    let folder = command.with_file_name("dist");
    crate::dist::lay_out(command, &folder)?;
    let (tests, libraries) = (Tests::build(&folder)?, std::env::join_paths([driver, &folder.join("lib")])?);
    let settings =
        [("WEFTLINE_BACKEND", "cuda"), ("STAND_IN_MACHINE", "h100_nvswitch"), ("HAS_MULTICAST", "1")];
    let run = |mode| shell::run(tests.command(mode).env("LD_LIBRARY_PATH", &libraries).envs(settings));
    run("job").and_then(|()| run("thread"))
}
