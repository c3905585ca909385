//! Update mode changes the elements of GGUF and dataset files, and refuses what is compressed.

use std::fs;
use std::path::Path;

use tensorfile::{ErrorKind, StoreMut, Tensor};

use crate::Outcome;

fn open_for_update(path: &Path, is_mapped: bool) -> tensorfile::Result<StoreMut> {
    match is_mapped {
        // SAFETY: each test has files of its own, and changes none under a view.
        true => unsafe { StoreMut::open(path) },
        false => StoreMut::open_unmapped(path),
    }
}

/// `files` lays out four values. The tensor `name` of the first file is given new ones, which
/// must leave each file as it would have been written with those.
fn assert_updates(name: &str, files: impl Fn([i32; 4]) -> Vec<(&'static str, Vec<u8>)>) -> Outcome {
    const NEW: [i32; 4] = [9, 8, 7, 6];
    for is_mapped in [true, false] {
        let (folder, old) = (tempfile::tempdir()?, files([1, 2, 3, 4]));
        for (file, bytes) in &old {
            fs::write(folder.path().join(file), bytes)?;
        }
        let mut store = open_for_update(&folder.path().join(old[0].0), is_mapped)?;
        let mut tensor = store.tensor_mut(name)?;
        assert_eq!(tensor.as_tensor().to_vec::<i32>()?, [1, 2, 3, 4]);
        tensor.copy_from(&Tensor::from_vec(NEW.to_vec(), tensor.shape())?)?;
        store.close()?;
        for (file, bytes) in files(NEW) {
            assert_eq!(fs::read(folder.path().join(file))?, bytes, "{file}, mapped: {is_mapped}");
        }
    }
    Ok(())
}

fn words(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn shorts(values: [i32; 4]) -> Vec<u8> {
    values.iter().flat_map(|&value| (value as u16).to_le_bytes()).collect()
}

fn idx(values: [i32; 4]) -> Vec<u8> {
    [0x0c01, 4].iter().chain(&values).flat_map(|word| word.to_be_bytes()).collect()
}

#[test]
fn gguf() -> Outcome {
    // Version 3, one tensor and no keys; then "w", of four elements of type 26 at offset 0.
    let header = [b"GGUF", &words(&[3, 1, 0, 0, 0, 1, 0])[..], b"w", &words(&[1, 4, 0, 26, 0, 0])];
    assert_updates("w", |values| {
        vec![("a.gguf", [header.concat(), vec![0; 7], words(&values)].concat())]
    })
}

#[test]
fn big_endian_idx() -> Outcome {
    assert_updates("data", |values| vec![("labels-idx1-int", idx(values))])
}

#[test]
fn vecs_keep_the_dimension_of_each_row() -> Outcome {
    assert_updates("data", |[a, b, c, d]| vec![("a.ivecs", words(&[2, a, b, 2, c, d]))])
}

#[test]
fn fbin_and_its_kin() -> Outcome {
    assert_updates("data", |[a, b, c, d]| vec![("a.ibin", words(&[2, 2, a, b, c, d]))])
}

#[test]
fn llmc_tokens() -> Outcome {
    assert_updates("data", |values| {
        vec![("a.bin", [words(&[20240520, 1, 4]), vec![0; 1012], shorts(values)].concat())]
    })
}

#[test]
fn megatron_tokens() -> Outcome {
    // One sequence of four u16 tokens, in one document.
    let arrays = words(&[1, 0, 2, 0, 4, 0, 0, 0, 0, 1, 0]);
    let index = [b"MMIDIDX\0\0", &words(&[1, 0])[..], &[8], &arrays].concat();
    assert_updates("tokens", |values| vec![("a.idx", index.clone()), ("a.bin", shorts(values))])
}

fn assert_refused(path: &Path, why: &str) -> Outcome {
    let before = fs::read(path)?;
    for is_mapped in [true, false] {
        let error = open_for_update(path, is_mapped).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ReadOnly, "{error}");
        assert!([why, "convert"].iter().all(|word| error.to_string().contains(word)), "{error}");
    }
    assert_eq!(fs::read(path)?, before);
    Ok(())
}

#[test]
fn a_zip_is_refused() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.npz");
    tensorfile::save(&path, [("w", Tensor::from_vec(vec![1u8], &[1])?)])?;
    assert_refused(&path, "CRC")
}

#[cfg(feature = "deflate")]
#[test]
fn gzip_is_refused() -> Outcome {
    use std::io::Write;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("labels.gz");
    let mut file = flate2::write::GzEncoder::new(fs::File::create(&path)?, Default::default());
    file.write_all(&idx([1, 2, 3, 4]))?;
    file.finish()?;
    assert_refused(&path, "gzipped")
}
