//! One safetensors file: 8 bytes with the length of a JSON header, the header, and then the tensors' data.
//!
//! The file is read rather than mapped, so one that is cut short or replaced meanwhile cannot crash the process.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result};
use safetensors::tensor::{Metadata, TensorInfo};

/// The format's limit on the header's length.
const LONGEST_HEADER: u64 = 100_000_000;

#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

fn failure(path: &Path, cause: io::Error) -> Error {
    Error::msg(format!("reading {}: {cause}", path.display()))
}

/// The header, and where the data starts.
fn read_header(mut file: &File) -> io::Result<(Metadata, u64)> {
    let invalid = |why: String| Err(io::Error::other(why));
    let (found, mut prefix) = (file.metadata()?.len(), [0; 8]);
    let cut_short =
        |needed: u64| invalid(format!("it has {found} bytes of at least {needed}; download it again"));
    if found < 8 {
        return cut_short(8);
    }
    file.read_exact(&mut prefix)?;
    let length = u64::from_le_bytes(prefix);
    if prefix == *b"version " {
        return invalid("it is a Git LFS pointer, and not the weights; run `git lfs pull`".into());
    }
    if length > LONGEST_HEADER {
        return invalid("it is not a safetensors file".into());
    }
    let data_start = 8 + length;
    if found < data_start {
        return cut_short(data_start);
    }
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    let header: Metadata = match serde_json::from_slice(&text) {
        Ok(header) => header,
        Err(cause) => return invalid(format!("it has no valid safetensors header: {cause}")),
    };
    match data_start.saturating_add(header.data_len() as u64) {
        needed if found < needed => cut_short(needed),
        // A copy in text mode adds bytes among the data, so the tensors are not where the header says.
        needed if found > needed => {
            invalid(format!("it has {found} bytes, but its header describes {needed}"))
        }
        _ => Ok((header, data_start)),
    }
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| failure(path, cause))?;
        let (header, data_start) = read_header(&file).map_err(|cause| failure(path, cause))?;
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.header.info(name)
    }

    /// These ranges of the data's bytes, one after another.
    pub fn read(&self, runs: impl Iterator<Item = Range<usize>> + Clone) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; runs.clone().map(|run| run.len()).sum()], 0);
        for run in runs {
            let (target, offset) = (&mut bytes[filled..][..run.len()], self.data_start + run.start as u64);
            self.file.read_exact_at(target, offset).map_err(|cause| failure(&self.path, cause))?;
            filled += run.len();
        }
        Ok(bytes)
    }
}
