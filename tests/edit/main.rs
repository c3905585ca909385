//! Transactions, through the public API.

#[cfg(target_os = "linux")]
mod attributes;
mod changes;
#[cfg(target_os = "linux")]
mod full_disk;
mod leftovers;
mod model;
#[cfg(target_os = "linux")]
mod mounts;
mod processes;
mod recovery;
mod renaming;
mod shards;
mod waiting;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tensorfile::{Edit, OpenOptions, Result, Store, Tensor};

type Opening = fn(&Path) -> Result<Edit<'static>>;

/// The two ways to commit.
const BOTH_WAYS: [Opening; 2] = [|path| Edit::open(path), |path| Edit::open_in_place(path)];

fn scratch(name: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    (folder, path)
}

fn filled(value: f32, shape: &[usize]) -> Tensor {
    Tensor::from_vec(vec![value; shape.iter().product()], shape).unwrap()
}

/// Opens a store whose tensors fail if they do not match their checksums.
fn verified(path: &Path) -> Store {
    OpenOptions::new().verify(true).open_unmapped(path).unwrap()
}

fn contents(path: &Path) -> BTreeMap<String, Vec<f32>> {
    let store = verified(path);
    let tensors = store.tensors().unwrap();
    tensors.iter().map(|(name, tensor)| (name.to_string(), tensor.to_vec().unwrap())).collect()
}

/// Writes a file with the `safetensors` crate, which leaves no room in its header.
fn stock_file(path: &Path, tensors: &[(&str, Tensor)], metadata: &[(&str, &str)]) {
    use safetensors::tensor::{Dtype, TensorView};

    let bytes: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.view_bytes().unwrap()).collect();
    let views = tensors.iter().zip(&bytes).map(|((name, tensor), bytes)| {
        (*name, TensorView::new(Dtype::F32, tensor.shape().to_vec(), bytes).unwrap())
    });
    let metadata =
        metadata.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    fs::write(path, safetensors::serialize(views, Some(metadata)).unwrap()).unwrap();
}

/// The names that the `safetensors` crate finds, in order. Panics if it refuses the file.
fn stock_names(path: &Path) -> Vec<String> {
    let bytes = fs::read(path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut names: Vec<_> = file.names().into_iter().map(str::to_owned).collect();
    names.sort();
    names
}

fn file_names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
