//! Packs the suite and the command for a machine that has no cargo.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{kernels, shell};

pub fn write(folder: &Path, backend: &str) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
    for name in ["conformance", "weftline", "chaos", "nccl_from_cudarc", "nccl_failures"] {
        let program = shell::build(&["build", "--release", "--workspace"], name)?;
        shell::run(Command::new("strip").arg("-o").arg(folder.join(name)).arg(program))?;
    }
    if backend == "cuda" {
        let library =
            shell::build(&["build", "--release", "--workspace"], "weftline")?.with_file_name("libnccl.so");
        shell::run(Command::new("strip").arg("-o").arg(folder.join("libnccl.so")).arg(library))?;
        kernels::build_looped(folder)?;
    }
    let script = folder.join("run");
    fs::write(
        &script,
        format!("#!/bin/sh\nexec \"$(dirname \"$0\")/conformance\" --backend {backend} \"$@\"\n"),
    )?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    println!("copy {} to the other machine, and start `run` in it", folder.display());
    Ok(())
}
