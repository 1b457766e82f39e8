//! Regenerates the committed PTX, and builds and checks what is made from the kernels' sources.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use weftline_kernels_cuda::recipe::{self, MODULES, TOOLKIT};
use weftline_kernels_cuda::{SWITCHED_PTX, ptx_for};

use crate::shell;

/// A release whose assembler knows sm_100, and whose headers have fabric handles.
const NEWER_TOOLKIT: &str = "12.9";

pub fn main() -> Result<()> {
    let (folder, nvcc) = (shell::root().join("kernels-cuda"), nvcc()?);
    std::fs::create_dir_all(shell::root().join(".tools"))?;
    for (name, oldest) in MODULES {
        let scratch = shell::root().join(format!(".tools/{name}.ptx"));
        let arguments = [format!("{name}.cu"), "-ptx".into(), format!("-arch=compute_{oldest}")];
        compile(&nvcc, &arguments, &scratch)?;
        // The toolkit's assembler is the one that the oldest supported driver has.
        assemble(&nvcc.with_file_name("ptxas"), &scratch, oldest, Path::new("/dev/null"))?;

        let (code, target) = (std::fs::read_to_string(&scratch)?, folder.join(format!("ptx/{name}.ptx")));
        std::fs::write(&target, format!("{}\n{code}", recipe::stamp(&folder.join("cuda"), &code)?))?;
        println!("wrote {}", target.display());
    }
    Ok(())
}

/// Writes the multicast module with loops in place of `multimem`, where the suite looks for it: in
/// the folder of its program. It is assembled for sm_90, and a later GPU's driver compiles it.
pub fn build_looped(folder: &Path) -> Result<()> {
    // The tests' folder comes first, for its version of the instructions.
    let arguments = ["run_switched.cu", "-I../../tests/looped-multicast", "-fatbin", "-arch=sm_90"];
    compile(
        &nvcc()?,
        &arguments.map(String::from),
        &std::path::absolute(folder)?.join("looped-multicast.fatbin"),
    )
}

/// Assembles the committed PTX for each architecture, and compares the backend's declarations with
/// NVIDIA's headers.
pub fn check() -> Result<()> {
    let packages = ["cuda-nvcc-tools", "cuda-nvdisasm", "cuda-cudart-dev", "cuda-nvml-dev", "cuda-version"];
    let prefix = shell::conda_prefix("cuda-newer", &packages.map(|name| format!("{name}={NEWER_TOOLKIT}")))?;
    let check_module = |(name, oldest): (&str, u32)| -> Result<()> {
        for architecture in [80, 90, 100].into_iter().filter(|&architecture| architecture >= oldest) {
            let binary = shell::root().join(format!(".tools/{name}.cubin"));
            let ptx = binary.with_extension("ptx");
            let plain = || ptx_for(architecture as i32 / 10);
            std::fs::write(&ptx, &*if name == "run_switched" { SWITCHED_PTX.into() } else { plain() })?;
            assemble(&prefix.join("bin/ptxas"), &ptx, architecture, &binary)?;
            if name == "run_switched" {
                let listing = shell::output(Command::new(prefix.join("bin/nvdisasm")).arg("-c").arg(binary))?;
                ensure!(listing.contains("LDGMC"), "{name} has no multicast load on sm_{architecture}");
            }
            println!("{name} assembles for sm_{architecture}");
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = MODULES.map(|module| scope.spawn(move || check_module(module)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the check does not panic"))
    })?;
    let target = if cfg!(target_arch = "aarch64") { "sbsa" } else { std::env::consts::ARCH };
    let mut test = shell::cargo(&["test", "--package", "weftline-hal-cuda", "--lib", "--", "--ignored"]);
    shell::run(test.env("CUDA_HEADERS", prefix.join(format!("targets/{target}-linux/include"))))
}

fn compile(nvcc: &Path, arguments: &[String], output: &Path) -> Result<()> {
    let mut command = Command::new(nvcc);
    command.current_dir(shell::root().join("kernels-cuda/cuda")).args(arguments).args(recipe::arguments());
    shell::run(command.args(["-ccbin", "g++", "-o"]).arg(output))
}

fn assemble(ptxas: &Path, ptx: &Path, architecture: u32, output: &Path) -> Result<()> {
    shell::run(Command::new(ptxas).arg(format!("-arch=sm_{architecture}")).arg("-o").arg(output).arg(ptx))
}

/// The `nvcc` on the path if it is of the right release, and otherwise one that is installed for this.
fn nvcc() -> Result<PathBuf> {
    let version = shell::output(Command::new("nvcc").arg("--version"));
    if version.is_ok_and(|version| version.contains(&format!("release {TOOLKIT},"))) {
        return Ok("nvcc".into());
    }
    let packages = ["cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-version"];
    Ok(shell::conda_prefix("cuda", &packages.map(|package| format!("{package}={TOOLKIT}")))?.join("bin/nvcc"))
}
