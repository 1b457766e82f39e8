//! Lays out the command, libnccl under both its names, and the headers.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to put `bin`, `include` and `lib`
    #[arg(default_value = "dist")]
    folder: PathBuf,
}

pub fn main(Arguments { folder }: &Arguments) -> Result<()> {
    lay_out(&shell::release()?, folder)?;
    println!("LD_PRELOAD={}", folder.canonicalize()?.join("lib/libnccl.so.2").display());
    Ok(())
}

/// Takes the build in which `command` is the `weftline` program.
pub fn lay_out(command: &Path, folder: &Path) -> Result<()> {
    let files = [
        (command.to_owned(), "bin/weftline"),
        (command.with_file_name("libnccl.so"), "lib/libnccl.so.2"),
        (shell::root().join("nccl-abi/include/nccl.h"), "include/nccl.h"),
        (shell::root().join(crate::device_header::HEADER), "include/weftline/device.h"),
    ];
    for (source, name) in files {
        // A new file, since a running job may have the old one mapped.
        let (target, fresh) = (folder.join(name), folder.join(name).with_extension("new"));
        let copied = std::fs::create_dir_all(target.parent().unwrap_or(folder))
            .and_then(|()| std::fs::copy(&source, &fresh))
            .and_then(|_| std::fs::rename(&fresh, &target));
        copied.with_context(|| format!("copying {} to {}", source.display(), target.display()))?;
    }
    shell::run(Command::new("ln").args(["-sf", "libnccl.so.2"]).arg(folder.join("lib/libnccl.so")))
}
