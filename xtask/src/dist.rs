//! Lays out the command, libnccl under both its names, the headers and the files for pkg-config.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to put `bin`, `include` and `lib`
    #[arg(default_value = "dist")]
    folder: PathBuf,
    /// Take the development build, which the tests use, and not the optimised one
    #[arg(long)]
    debug: bool,
}

pub fn main(Arguments { folder, debug }: &Arguments) -> Result<()> {
    lay_out(&if *debug { shell::program("weftline") } else { shell::release() }?, folder)?;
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
    shell::run(Command::new("ln").args(["-sf", "libnccl.so.2"]).arg(folder.join("lib/libnccl.so")))?;
    write_pkg_config(folder)
}

/// Build scripts that ask for `nccl` test the version of NCCL's interface, and those that ask for `weftline` test ours.
fn write_pkg_config(folder: &Path) -> Result<()> {
    let header = std::fs::read_to_string(folder.join("include/nccl.h"))?;
    let number = |name: &str| {
        let value = header.lines().find_map(|line| line.strip_prefix(&format!("#define NCCL_{name} ")));
        value.with_context(|| format!("nccl.h does not define NCCL_{name}"))
    };
    let interface = [number("MAJOR")?, number("MINOR")?, number("PATCH")?].join(".");
    let files = folder.join("lib/pkgconfig");
    std::fs::create_dir_all(&files)?;
    for (name, version) in [("nccl", interface.as_str()), ("weftline", env!("CARGO_PKG_VERSION"))] {
        // Paths start from the file's own folder, so that the whole layout can be moved.
        let text = format!(
            "prefix=${{pcfiledir}}/../..\nlibdir=${{prefix}}/lib\nincludedir=${{prefix}}/include\n\n\
             Name: {name}\nDescription: Weftline's collectives, with the C interface of NCCL {interface}\n\
             Version: {version}\nCflags: -I${{includedir}}\nLibs: -L${{libdir}} -lnccl\n"
        );
        std::fs::write(files.join(format!("{name}.pc")), text)?;
    }
    Ok(())
}
