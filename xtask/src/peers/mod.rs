//! Times Weftline beside its peers, and publishes the ratios.

mod cells;
mod comparisons;
mod cpu;
mod gpu;
mod inference;
mod page;
mod plot;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::cells::{Device, Record};
use crate::shell;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to measure [default: the CPU, and the GPU if there is one]
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(clap::Subcommand)]
enum Part {
    /// Measure beside Open MPI, MPICH and Intel MPI. It needs root, for a network namespace
    Cpu,
    /// Measure beside NCCL, PyTorch's symmetric memory and vLLM's kernel, with all ranks on one GPU
    Gpu {
        /// Run nothing, and write the programs to this folder for a machine that has no cargo
        #[arg(long, value_name = "FOLDER")]
        bundle: Option<PathBuf>,
    },
    /// Measure the fused norm, dispatch and combine beside NCCL, its expert library and FlashInfer, on one GPU
    Inference {
        /// Run nothing, and write the programs to this folder for a machine that has no cargo
        #[arg(long, value_name = "FOLDER")]
        bundle: Option<PathBuf>,
    },
    /// Publish what a bundle's `run` has printed
    Publish { file: PathBuf },
    /// Print every case in what a bundle's `run` has printed, which may be only some, and publish nothing
    Show { file: PathBuf },
}

pub fn main(Arguments { part }: &Arguments) -> Result<()> {
    match part {
        Some(Part::Cpu) => publish(cpu::measure()?),
        Some(Part::Gpu { bundle: Some(folder) }) => gpu::bundle(gpu::collectives, folder),
        Some(Part::Gpu { bundle: None }) => publish(gpu::measure(gpu::collectives)?),
        Some(Part::Inference { bundle: Some(folder) }) => gpu::bundle(gpu::inference, folder),
        Some(Part::Inference { bundle: None }) => publish(gpu::measure(gpu::inference)?),
        Some(Part::Publish { file }) => publish(read(file)?),
        Some(Part::Show { file }) => {
            let results = read(file)?.results()?;
            let overview =
                if results.device == Device::Inference { inference::overview } else { page::overview };
            println!("{}", overview(&results));
            Ok(())
        }
        None => {
            publish(cpu::measure()?)?;
            if Path::new("/dev/nvidiactl").exists() {
                publish(gpu::measure(gpu::collectives)?)?;
                return publish(gpu::measure(gpu::inference)?);
            }
            println!("NCCL is skipped, because this machine has no NVIDIA GPU.");
            Ok(())
        }
    }
}

fn read(file: &Path) -> Result<Record> {
    let text = std::fs::read_to_string(file).map_err(Into::into);
    text.and_then(|text| Record::parse(&text)).with_context(|| format!("reading {}", file.display()))
}

/// Writes the record's JSON, its part of the page, and its plot if it has one.
fn publish(record: Record) -> Result<()> {
    let (results, docs) = (record.results()?, shell::root().join("docs"));
    let (folder, page) = (docs.join("performance"), docs.join("performance.md"));
    let (name, is_inference) = (results.device.name(), results.device == Device::Inference);
    let tables = if is_inference { inference::tables(&results) } else { page::tables(&results) }?;
    let text = page::replace(&std::fs::read_to_string(&page)?, name, &tables)?;
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join(name).with_extension("json"), results.to_json()?)?;
    std::fs::write(page, text)?;
    println!("{tables}");
    if is_inference { Ok(()) } else { plot::draw(&results, &folder.join(name).with_extension("svg")) }
}
