//! Builds the wheel, installs it in a new virtual environment outside the checkout, and tests it there with no Rust.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{outside, shell};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only install the tools and build the wheel
    #[arg(long, conflicts_with = "wheel")]
    no_run: bool,
    /// Test the wheel in this folder, and build none
    #[arg(long, value_name = "FOLDER")]
    wheel: Option<PathBuf>,
    /// Build the wheel with optimisation, as users do, and also run the tests that take minutes
    #[arg(long)]
    slow: bool,
}

const PACKAGES: [&str; 6] = ["pytorch-cpu=2.14", "numpy", "pip", "pytest", "mypy", "maturin"];

/// Three ranks on loopback. The `torchrun` script would start the interpreter from outside the virtual environment.
const TORCHRUN: &str = "python -m torch.distributed.run --nproc-per-node 3 \
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1";

pub fn main(arguments: &Arguments) -> Result<()> {
    let python = shell::conda_prefix("python", &PACKAGES)?.join("bin/python");
    let wheels = arguments.wheel.clone().map_or_else(|| build(&python, arguments.slow), Ok)?;
    if arguments.no_run {
        return Ok(());
    }
    let folder = outside::scratch("python")?;
    let user = User::install(&python, &wheels.canonicalize()?, folder.path())?;
    user.runs_the_readme().context("the README's Python example failed")?;
    user.builds_and_preloads().context("the wheel's libnccl failed")?;
    // The tests are copied, so that they cannot import the checkout's package.
    let source = shell::root().join("python");
    shell::run(
        user.command("cp").arg("-r").args(["tests", "examples"].map(|name| source.join(name))).arg("."),
    )?;
    user.trains().context("DDP under torchrun failed")?;
    shell::run(user.command("python").args(["-m", "mypy.stubtest", "weftline._native"]))?;
    let marks = if arguments.slow { "" } else { "not slow" };
    shell::run(user.command("python").args(["-m", "pytest", "-ra", "--durations=5", "-m", marks, "tests"]))
}

/// Builds the wheel with pip, and returns its folder.
fn build(python: &Path, is_optimised: bool) -> Result<PathBuf> {
    let folder = shell::root().join("target/wheel");
    let _ = std::fs::remove_dir_all(&folder);
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]).arg(&folder);
    if !is_optimised {
        // Maturin asks for other features than the workspace, so it builds with the other crates from outside.
        let flags = "--profile dev --config profile.dev.opt-level=0 --config profile.dev.debug=0";
        pip.arg("--config-settings=dist-args=--debug").arg(format!(
            "--config-settings=maturin.build-args={flags} --target-dir {:?}",
            outside::target()
        ));
    }
    shell::run(pip.arg(shell::root().join("python"))).map(|()| folder)
}

/// Someone who has the wheel in a virtual environment.
struct User<'a> {
    folder: &'a Path,
}

impl<'a> User<'a> {
    fn install(python: &Path, wheels: &Path, folder: &'a Path) -> Result<Self> {
        // PyTorch and pip come from the interpreter's own packages.
        let create = ["-m", "venv", "--system-site-packages", "--without-pip"];
        shell::run(Command::new(python).args(create).arg(folder.join("venv")))?;
        let (user, install) = (Self { folder }, ["-m", "pip", "install", "--quiet", "--no-index"]);
        shell::run(user.command("python").args(install).arg("--find-links").arg(wheels).arg("weftline"))?;
        Ok(user)
    }

    /// A program on the user's path, which has no cargo.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", format!("{}/venv/bin:/usr/bin:/bin", self.folder.display()));
        command.current_dir(self.folder).env("HOME", self.folder).env_remove("PYTHONPATH");
        command
    }

    fn shell(&self, line: &str) -> Result<String> {
        shell::output(self.command("sh").args(["-ec", line]))
    }

    fn runs_the_readme(&self) -> Result<()> {
        std::fs::write(self.folder.join("readme.py"), outside::readme_example("python")?)?;
        for launcher in ["weftline run -n 3 -- python", TORCHRUN] {
            let printed = self.shell(&format!("{launcher} readme.py"))?;
            ensure!(printed.matches("[3. 3. 3. 3.]").count() == 3, "under {launcher} it printed {printed:?}");
        }
        Ok(())
    }

    fn trains(&self) -> Result<()> {
        let printed = self.shell(&format!("{TORCHRUN} examples/ddp.py"))?;
        ensure!(printed.matches("has the weights of one process").count() == 3, "it printed {printed:?}");
        Ok(())
    }

    fn builds_and_preloads(&self) -> Result<()> {
        let source =
            "#include <nccl.h>\n#include <stdio.h>\nint main(void) { puts(weftlineGetVersion()); }\n";
        std::fs::write(self.folder.join("version.c"), source)?;
        // Only the preload tells the loader where the library is.
        let printed = self.shell(
            "export PKG_CONFIG_PATH=$(python -c 'import weftline; print(*weftline.__path__)')/lib/pkgconfig
             cc version.c -o version $(pkg-config --cflags --libs 'nccl >= 2.32')
             weftline run --nccl -- ./version
             weftline run --nccl -n 2 -- ./version
             weftline --version | cut -d ' ' -f 2
             pkg-config --modversion weftline
             python -c 'import weftline, importlib.metadata as m; print(weftline.__version__, m.version(\"weftline\"))'",
        )?;
        let versions = Vec::from_iter(printed.split_whitespace());
        ensure!(versions == [env!("CARGO_PKG_VERSION"); 7], "the versions are {versions:?}");
        Ok(())
    }
}
