//! A checkpoint of `torch.distributed.checkpoint`, as a store of whole tensors.
//!
//! The store's first parts are the checkpoint's files. Each tensor is a further part, whose tiles
//! are its chunks in those files.

mod chunks;
mod commit;
#[cfg(test)]
mod commit_tests;
mod files;
mod manifest;
mod open;
mod state;
mod values;
mod write;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chunks::{Chunks, DataFiles};
pub use commit::Commit;
pub(super) use commit::repair;
use files::Layout;
use indexmap::IndexMap;
use manifest::has_current_manifest;
use state::Saved;
pub use state::{State, state};
pub use write::shard_writer;

use super::{Part, Store};
use crate::error::Result;
use crate::format::distributed::{Location, Step};
use crate::storage::FileSystem;

/// What a store keeps of the checkpoint that it was opened from.
pub(crate) struct Checkpoint {
    /// As the caller gave it: the folder, or its `.metadata`.
    pub path: PathBuf,
    /// Made absolute, if it is local.
    pub folder: PathBuf,
    layout: Layout,
    /// The store's first parts.
    data: Arc<DataFiles>,
    /// By the number of its part.
    tensors: HashMap<usize, Arc<Chunks>>,
    /// The plain values in our manifest, or else where the native layout has each.
    saved: Option<Saved>,
    values: Vec<(String, Location)>,
    paths: IndexMap<String, Vec<Step>>,
}

impl Checkpoint {
    /// Whether its path now stands for another set of files.
    pub fn leads_elsewhere(&self, path: &Path) -> bool {
        let resolved = crate::model::locate::resolve(path, None);
        !matches!(files::find(&FileSystem::Local, path, &resolved), Ok(Some((_, now))) if now == self.layout)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Store {
    /// The parts that are files, and not tensors that are made from those.
    pub(crate) fn files(&self) -> &[Part] {
        let parts = self.stored().parts();
        &parts[..self.inventory.checkpoint.as_ref().map_or(parts.len(), |it| it.data.files.len())]
    }

    /// The chunks of an entry, if it is a tensor of a distributed checkpoint.
    pub(crate) fn chunks(&self, index: usize) -> Option<&Chunks> {
        let tensors = &self.inventory.checkpoint.as_ref()?.tensors;
        tensors.get(&self.catalog().file(index)).map(|chunks| &**chunks)
    }

    pub(crate) fn is_distributed(&self) -> bool {
        self.inventory.checkpoint.is_some()
    }
}

/// Says where the checkpoint is, if a model was found beside it that is probably not what is meant.
pub(super) fn warn_if_hidden(file_system: &FileSystem, model: &Path) {
    let metadata = model.with_file_name(files::METADATA);
    if model.extension().is_some_and(|it| it == "pt")
        && file_system.is_file(&metadata).unwrap_or(false)
    {
        log::warn!(
            target: "tensorfile",
            "{model:?} was opened; for the distributed checkpoint beside it, name {metadata:?}"
        );
    }
}

/// Lets a failure pass as a warning if the caller asked to salvage what there is.
fn unless_salvaging(salvage: bool, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if salvage => log::warn!(target: "tensorfile::loss", "{error}"),
        outcome => outcome?,
    }
    Ok(())
}
