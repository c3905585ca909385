//! The whole jobs of `tensorfile::ops`, on real files.

mod cache;
mod casts;
mod convert;
mod diff;
mod edit;
mod folders;
mod logged;
mod losses;
mod records;
mod statistics;
mod verify;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tensorfile::{Element, Store, Tensor, ops};

/// A folder that lasts as long as the test.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn save<const N: usize>(&self, name: &str, tensors: [(&str, Tensor); N]) -> Store {
        tensorfile::save(self.path(name), tensors).unwrap();
        self.open(name)
    }

    fn open(&self, name: &str) -> Store {
        // SAFETY: the tests change a file only when none of its bytes are viewed.
        unsafe { Store::open(self.path(name)) }.unwrap()
    }

    fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn vector<T: Element>(elements: impl IntoIterator<Item = T>) -> Tensor {
    let elements: Vec<T> = elements.into_iter().collect();
    let len = elements.len();
    Tensor::from_vec(elements, &[len]).unwrap()
}

/// Flips one bit of a tensor's first element, in whichever file holds it.
fn damage(path: &Path, name: &str) {
    let store = Store::open_unmapped(path).unwrap();
    let tensor = ops::list(&store).unwrap().into_iter().find(|info| info.name == name).unwrap();
    let mut bytes = fs::read(tensor.file.unwrap()).unwrap();
    bytes[tensor.offset.unwrap() as usize] ^= 1;
    fs::write(tensor.file.unwrap(), bytes).unwrap();
}
