use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use weftline_candle::Checkpoint;

use crate::{assert_fails, assert_same, noise};

fn save(path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
    candle_core::safetensors::save(&HashMap::from([(name, tensor.clone())]), path)
}

fn open(path: &Path) -> Result<Checkpoint> {
    Checkpoint::open(path, DType::F32, &Device::Cpu)
}

#[test]
fn shards_come_from_the_files_that_an_index_lists() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (folder, cube) = (folder.path(), noise(1, (3, 4, 5))?.to_dtype(DType::BF16)?);
    let (numbers, index) =
        (Tensor::new(&[1_i64, 2, 3], &Device::Cpu)?, folder.join("model.safetensors.index.json"));
    save(&folder.join("b.safetensors"), "cube", &cube)?;
    save(&folder.join("a.safetensors"), "numbers", &numbers)?;
    assert_fails(open(folder), "has neither model.safetensors nor");

    let text = "\u{feff}{\"weight_map\": {\"cube\": \"b.safetensors\",\r\n\"numbers\": \"a.safetensors\"}}";
    for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(&index, bytes)?;
        let checkpoint = open(folder)?;
        assert_same(&checkpoint.tensor("numbers")?, &numbers)?;
        for (dim, start, len) in [(0, 1, 2), (1, 1, 2), (2, 4, 1), (1, 0, 4), (2, 5, 0)] {
            let expected = cube.to_dtype(DType::F32)?.narrow(dim, start, len)?;
            assert_same(&checkpoint.shard("cube", dim, start..start + len)?, &expected)?;
        }
        assert_fails(checkpoint.shard("cube", 1, 2..5), "no part 2..5 along dimension 1");
        assert_fails(checkpoint.shard("cube", 3, 0..1), "no part 0..1 along dimension 3");
    }

    fs::write(&index, text.replace("b.safetensors", "a.safetensors"))?;
    assert_fails(open(folder), "lists cube in a.safetensors, which does not have it");
    fs::write(&index, text.replace("b.safetensors", "c.safetensors"))?;
    assert_fails(open(folder), "c.safetensors: No such file");
    Ok(())
}

#[test]
fn a_shard_reads_only_its_own_bytes() -> Result<()> {
    let read_so_far = || -> Result<usize> {
        let counters = fs::read_to_string("/proc/thread-self/io")?;
        Ok(counters.split_whitespace().nth(1).unwrap().parse()?)
    };
    if let Err(cause) = read_so_far() {
        eprintln!("skipped, since the kernel does not count a thread's reads: {cause}");
        return Ok(());
    }
    let file = tempfile::NamedTempFile::new()?;
    save(file.path(), "square", &Tensor::zeros((256, 256), DType::F32, &Device::Cpu)?)?;
    for dim in [0, 1] {
        let before = read_so_far()?;
        open(file.path())?.shard("square", dim, 64..128)?;
        // The header and the counters themselves are read too.
        assert!((65_536..66_536).contains(&(read_so_far()? - before)));
    }
    Ok(())
}

#[test]
fn a_damaged_file_is_refused_with_its_cause() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    save(file.path(), "row", &noise(1, 16)?)?;
    assert_fails(Checkpoint::open(file.path(), DType::U8, &Device::Cpu), "but not u8");
    let good = fs::read(file.path())?;
    for (bytes, words) in [
        (&good[..0], "download it again"),
        (&good[..20], "download it again"),
        (&good[..good.len() - 1], "download it again"),
        (&[&good[..], b"\r"].concat(), "its header describes"),
        (&[&good[..8], b"x", &good[9..]].concat(), "no valid safetensors header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "not a safetensors file"),
    ] {
        fs::write(file.path(), bytes)?;
        assert_fails(open(file.path()), words);
    }
    Ok(())
}
