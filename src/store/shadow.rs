//! One name, two models: a plain `model.safetensors` beside the index of shards that stand for it.
//!
//! transformers reads the file, as we do. huggingface_hub, diffusers and vLLM read the shards.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::save::commit::{plain_file_of, shards_of};
use super::{Meter, OpenOptions, Store, crc32_of};
use crate::error::Result;
use crate::format::Format;
use crate::limits::Limits;
use crate::model::names::{WeightsName, index_beside};
use crate::model::side_files::entries;
use crate::storage::{Locking, folder_of};

/// Says what is wrong, if `store` shares its name with a model that has other tensors. It may read
/// both through.
pub(crate) fn conflict(store: &Store) -> Option<String> {
    let own =
        store.inventory().absolute_path().filter(|_| store.format() == Format::Safetensors)?;
    let (file, index, other) = match store.inventory().index {
        Some(_) => (plain_file_of(own), own.to_owned(), plain_file_of(own)),
        None => (own.to_owned(), index_beside(own), index_beside(own)),
    };
    let is_same = || same_tensors(store, &open(&other, store.catalog().limits)?);
    (other.is_file() && !is_same().unwrap_or(false)).then(|| describe(&file, &index))
}

pub(crate) fn open(path: &Path, limits: Limits) -> Result<Store> {
    let mut options = OpenOptions::new().limits(limits);
    options.locking = Locking::Skip;
    options.open_unmapped(path)
}

pub(crate) fn describe(file: &Path, index: &Path) -> String {
    let [file, index] = [file, index].map(|path| path.file_name().unwrap_or_default());
    format!(
        "{file:?} and the shards of {index:?} are two models under one name: transformers loads \
         the file, but huggingface_hub, diffusers and vLLM load the shards; remove the stale one"
    )
}

fn same_tensors(a: &Store, b: &Store) -> Result<bool> {
    let same_spec = |name| a.spec(name).ok() == b.spec(name).ok();
    if (a.len(), a.unreadable().len()) != (b.len(), b.unreadable().len())
        || !a.names().all(same_spec)
    {
        return Ok(false);
    }
    // Some tools write an index that names the plain file as its only shard.
    if own_files(a).eq(own_files(b)) {
        return Ok(true);
    }
    let crc32 = |store: &Store, name| {
        let index = store.inventory().lookup(name)?;
        match store.catalog().checksum(index) {
            Some(checksum) => Ok(checksum.crc32),
            None => crc32_of(&store.tensor_at(index)?, &Meter::silent()),
        }
    };
    for name in a.names() {
        if crc32(a, name)? != crc32(b, name)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn own_files(store: &Store) -> impl Iterator<Item = PathBuf> {
    let origins = store.inventory().origins.iter().flatten();
    origins.filter_map(|origin| fs::canonicalize(origin.absolute_path()?).ok())
}

/// The shards beside `store` that no index names: any, if its folder was opened, and otherwise those
/// with its stem.
pub(crate) fn stray_shards(store: &Store) -> Vec<PathBuf> {
    let (inventory, path) = (store.inventory(), store.inventory().absolute_path());
    let Some((path, own)) = path.zip(path.and_then(WeightsName::of)) else { return Vec::new() };
    let (folder, is_folder) = (folder_of(path), inventory.folder().is_some());
    if own.is_shard && !is_folder {
        return Vec::new();
    }
    let files = entries(folder).unwrap_or_default().into_iter();
    let files: Vec<_> = files.filter_map(|file| Some((WeightsName::of(&file)?, file))).collect();
    let indexes = files.iter().filter(|(name, _)| name.is_index);
    let named = indexes.flat_map(|(_, index)| shards_of(index).unwrap_or_default());
    let named = named.filter_map(|shard| fs::canonicalize(folder.join(shard)).ok());
    let used: HashSet<_> = named.chain(own_files(store)).collect();
    let is_stray = |(name, file): &(WeightsName, PathBuf)| {
        name.is_shard
            && name.extension == "safetensors"
            && (is_folder || name.stem() == own.stem())
            && fs::canonicalize(file).is_ok_and(|file| !used.contains(&file))
    };
    files.into_iter().filter(is_stray).map(|(_, file)| file).collect()
}
