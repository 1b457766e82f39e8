//! Reads tensors, or only parts of them, from safetensors files.

mod file;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use safetensors::tensor::TensorInfo;

use self::file::TensorFile;

/// What Hugging Face's libraries call a model in one file, and the index of one in several. The first wins.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// A model's weights, in one safetensors file or several.
///
/// Opening it reads only the files' headers, and a [shard](Self::shard) reads only its own bytes. So no rank needs the
/// memory, or the time, for a whole model.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    files: Vec<TensorFile>,
    /// For each tensor, its file's place in `files`.
    homes: HashMap<String, usize>,
    dtype: DType,
    device: Device,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens a safetensors file, the `.json` index of several, or a folder that has `model.safetensors` or
    /// `model.safetensors.index.json`.
    ///
    /// Tensors are put on `device`. Floats of 16 bits or more are converted to `dtype`, and other types stay as stored.
    pub fn open(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        if !is_wide_float(dtype) {
            bail!("a checkpoint's floats can become f16, bf16, f32 or f64, but not {}", dtype.as_str());
        }
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let Some(found) = USUAL_NAMES.iter().map(|name| path.join(name)).find(|file| file.exists())
            else {
                bail!(
                    "{} has neither {}; give the file's own path",
                    path.display(),
                    USUAL_NAMES.join(" nor ")
                );
            };
            path = found;
        }
        let is_index = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let (files, homes) = if is_index {
            open_listed(&path)?
        } else {
            let file = TensorFile::open(&path)?;
            let homes = file.names().into_iter().map(|name| (name, 0)).collect();
            (vec![file], homes)
        };
        Ok(Self { path, files, homes, dtype, device: device.clone() })
    }

    /// The names of the files that an index lists, relative to its folder. These are the files to download.
    pub fn files_in_index(index: impl AsRef<Path>) -> Result<BTreeSet<String>> {
        Ok(read_index(index.as_ref())?.into_values().collect())
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.homes.contains_key(name)
    }

    /// The shape of a whole tensor.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.find(name)?.1.shape)
    }

    /// The type of a tensor in its file.
    pub fn stored_dtype(&self, name: &str) -> Result<DType> {
        let stored = self.find(name)?.1.dtype;
        let dtype = DType::try_from(stored).ok().filter(|_| stored.bitsize() >= 8);
        dtype.ok_or_else(|| Error::msg(format!("{name} is stored as {stored}, which cannot be loaded")))
    }

    /// Reads a whole tensor.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let (file, info) = self.find(name)?;
        let (start, end) = info.data_offsets;
        self.convert(name, &file.read(std::iter::once(start..end))?, &info.shape)
    }

    /// Reads the part of a tensor that lies in `range` along `dim`.
    pub fn shard(&self, name: &str, dim: usize, range: Range<usize>) -> Result<Tensor> {
        let (file, info) = self.find(name)?;
        let mut shape = info.shape.clone();
        if range.start > range.end || shape.get(dim).is_none_or(|&size| range.end > size) {
            bail!("{name} has the shape {shape:?}, and so no part {range:?} along dimension {dim}");
        }
        let size = std::mem::replace(&mut shape[dim], range.len());
        // The bytes at one index of `dim`. Each index of the dimensions before it has one run of these to read.
        let step = shape[dim + 1..].iter().product::<usize>() * self.stored_dtype(name)?.size_in_bytes();
        let runs = if shape.contains(&0) { 0 } else { shape[..dim].iter().product() };
        let run = |index: usize| {
            let start = info.data_offsets.0 + index * size * step;
            start + range.start * step..start + range.end * step
        };
        self.convert(name, &file.read((0..runs).map(run))?, &shape)
    }

    fn convert(&self, name: &str, bytes: &[u8], shape: &[usize]) -> Result<Tensor> {
        let stored = self.stored_dtype(name)?;
        let tensor = Tensor::from_raw_buffer(bytes, stored, shape, &self.device)?;
        if is_wide_float(stored) { tensor.to_dtype(self.dtype) } else { Ok(tensor) }
    }

    fn find(&self, name: &str) -> Result<(&TensorFile, &TensorInfo)> {
        let file = self.homes.get(name).map(|&home| &self.files[home]);
        let found = file.and_then(|file| Some((file, file.info(name)?)));
        found.ok_or_else(|| Error::msg(format!("{} has no tensor {name}", self.path.display())))
    }
}

/// Whether values of this type are weights by themselves. Narrower ones mean nothing without their scales.
pub fn is_wide_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// The name of each tensor's file.
fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    let failed =
        |cause: &dyn std::fmt::Display| Error::msg(format!("reading the index {}: {cause}", path.display()));
    let bytes = std::fs::read(path).map_err(|cause| failed(&cause))?;
    let index: Index =
        serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|cause| failed(&cause))?;
    Ok(index.weight_map)
}

fn open_listed(index: &Path) -> Result<(Vec<TensorFile>, HashMap<String, usize>)> {
    let listed = read_index(index)?;
    let names = Vec::from_iter(BTreeSet::from_iter(listed.values()));
    let files =
        names.iter().map(|name| TensorFile::open(&index.with_file_name(name))).collect::<Result<Vec<_>>>()?;
    let mut homes = HashMap::new();
    for (tensor, name) in &listed {
        let home = names.partition_point(|other| *other < name);
        if files[home].info(tensor).is_none() {
            bail!("{} lists {tensor} in {name}, which does not have it", index.display());
        }
        homes.insert(tensor.clone(), home);
    }
    // A tensor that the index leaves out still counts, or a layer would lose its bias in silence.
    for (home, file) in files.iter().enumerate() {
        file.names().into_iter().for_each(|tensor| _ = homes.entry(tensor).or_insert(home));
    }
    Ok((files, homes))
}
