//! Opening a checkpoint through its manifest, at any moment of a commit.

use std::fs;
use std::path::{Path, PathBuf};

use super::files::SHARDED;
use super::open::Parsed;
use super::state::Saved;
use super::write::STAGING;
use crate::error::{ErrorKind, IoContext, Result, bail, error};
use crate::format::distributed::manifest::{
    MANIFEST, Manifest, SHARD_ID, is_shard_name, matches_pattern,
};
use crate::format::distributed::{Item, is_sharding_key};
use crate::format::{self, Catalog, Format, Input, Value};
use crate::limits::Limits;
use crate::storage::{Buffer, FileSystem};
use crate::store::open::Opener;

/// Either of these makes a folder one of torch's native checkpoints, whatever else it holds. Torch
/// prefers the last.
pub(super) const NATIVE_METADATA: [&str; 2] = ["__0.metadata", ".metadata"];

/// Whether `folder` has a manifest, and none of torch's writers has saved there since.
pub(super) fn has_current_manifest(file_system: &FileSystem, folder: &Path) -> Result<bool> {
    if !file_system.is_file(&folder.join(MANIFEST))? {
        return Ok(false);
    }
    let folder = Listing::of(file_system, folder)?;
    if folder.is_native()? {
        return Ok(false);
    }
    let mut shards = folder.names.iter().filter(|name| is_shard_name(name)).peekable();
    let is_overwritten = shards.peek().is_some() && shards.all(|name| folder.is_torchs(name));
    let has_model = folder.has_torchs_model();
    if !is_overwritten && !has_model {
        return Ok(true);
    }
    // One that cannot be read is for opening to report.
    let Ok(Some(manifest)) = read_manifest(file_system, folder.path) else { return Ok(true) };
    Ok((manifest.beside_model || !has_model)
        && (!is_overwritten || folder.is_committing(&manifest)))
}

/// `None` if there is none, or if it is damaged: saving over a damaged checkpoint must work.
pub(super) fn read_manifest(file_system: &FileSystem, folder: &Path) -> Result<Option<Manifest>> {
    use ErrorKind::{Damaged, FileNotFound, Malformed, Truncated};
    let file = open_regular(file_system, &folder.join(MANIFEST));
    match file.and_then(|file| Manifest::parse(file.reader()?, &Limits::default())) {
        Err(error) if matches!(error.kind(), FileNotFound | Damaged | Malformed | Truncated) => {
            Ok(None)
        }
        parsed => parsed.map(Some),
    }
}

fn open_regular(file_system: &FileSystem, path: &Path) -> Result<Buffer<'static>> {
    // Opening a pipe would wait for ever.
    if file_system.is_local() && !fs::metadata(path).while_trying("examine the file")?.is_file() {
        bail!(Malformed, "it is not a regular file");
    }
    file_system.open(path)
}

/// A checkpoint's folder, and the names in it at one moment.
pub(super) struct Listing<'f> {
    file_system: &'f FileSystem,
    path: &'f Path,
    /// In order. There are none if the folder cannot be listed.
    pub names: Vec<String>,
}

impl<'f> Listing<'f> {
    pub fn of(file_system: &'f FileSystem, path: &'f Path) -> Result<Self> {
        let entries = file_system.list(path)?.unwrap_or_default();
        let name = |entry: &PathBuf| Some(entry.file_name()?.to_str()?.to_owned());
        let mut names = Vec::from_iter(entries.iter().filter_map(name));
        names.sort_unstable();
        Ok(Self { file_system, path, names })
    }

    pub fn is_native(&self) -> Result<bool> {
        let [of_rank, of_all] = NATIVE_METADATA.map(|name| self.path.join(name));
        Ok(self.file_system.is_file(&of_all)? || self.file_system.is_file(&of_rank)?)
    }

    /// Whether torch has saved whole tensors here, or consolidated its shards into them.
    pub fn has_torchs_model(&self) -> bool {
        let first =
            self.names.iter().find(|name| matches_pattern(name, "model-#-of-#.safetensors"));
        first
            .is_some_and(|first| self.names.iter().any(|it| it == SHARDED) || self.is_torchs(first))
    }

    fn is_committing(&self, manifest: &Manifest) -> bool {
        self.names.iter().any(|name| STAGING.id_in(name) == Some(&manifest.id))
    }

    /// Whether the file is a sound shard that torch wrote, and not we.
    fn is_torchs(&self, name: &str) -> bool {
        let parsed = open_regular(self.file_system, &self.path.join(name)).and_then(|file| {
            let (source, limits) = (file.reader()?, &Limits::default());
            format::parse(&Input { source, file_name: None, limits })
        });
        let Ok(format::Parsed::Tensors(shard)) = parsed else { return false };
        id_of(&shard).is_none() && shard.metadata.iter().any(|(key, _)| is_sharding_key(key))
    }
}

fn id_of(shard: &Catalog) -> Option<&str> {
    shard.metadata.get(SHARD_ID).and_then(Value::as_str)
}

impl Opener<'_> {
    /// Starts again if a commit comes between the manifest and its shards.
    pub(super) fn parse_manifest(&self, folder: &Path) -> Result<Parsed> {
        loop {
            // While it is open, no later manifest can be given its number and pass for it.
            let opened = self.open_sibling(&folder.join(MANIFEST))?;
            let manifest = Manifest::parse(opened.part.buffer.reader()?, &self.options.limits)?;
            let parsed = self.parse_listed(folder, manifest);
            let is_replaced = || opened.origin.as_ref().is_some_and(|origin| origin.is_replaced());
            if !self.file_system.is_local() || !is_replaced() {
                let descriptions = Vec::from_iter(opened.origin);
                return parsed.map(|parsed| Parsed { descriptions, ..parsed });
            }
        }
    }

    fn parse_listed(&self, folder: &Path, manifest: Manifest) -> Result<Parsed> {
        let (mut parsed, staging) = (self.parsed(), STAGING.path(folder, &manifest.id));
        let listing = Listing::of(self.file_system, folder)?;
        let is_committing = listing.is_committing(&manifest);
        let open = |&(name, id): &(&String, &String)| {
            // Files only ever move up, so one that is missed below is found above.
            let staged = is_committing.then(|| self.open_sibling(&staging.join(name)).ok());
            let path = folder.join(name);
            let mut opened = staged.flatten().map_or_else(|| self.open_sibling(&path), Ok)?;
            let shard = self.parse(&mut opened).and_then(|shard| match shard {
                Ok(shard) if shard.format == Format::Safetensors && id_of(&shard) == Some(id) => {
                    Ok(shard)
                }
                _ => bail!(Conflict, "it is not the file that the manifest lists; {MIXED}"),
            });
            Ok((shard.map_err(|error| error.in_file(&*path))?, opened))
        };
        for group in Vec::from_iter(&manifest.files).chunks(self.files_at_once()) {
            for ((name, _), (shard, opened)) in group.iter().zip(self.file_system.map(group, open)?)
            {
                let added = parsed.index.add_shard(name, &shard);
                added.map_err(|error| error.in_file(&*folder.join(name)))?;
                self.add(&mut parsed.files, self.no_tensors(), opened)?;
            }
        }
        let is_later = |name: &&String| {
            is_shard_name(name) && !manifest.files.contains_key(*name) && listing.is_torchs(name)
        };
        if !is_committing && let Some(name) = listing.names.iter().find(is_later) {
            let error = error!(Conflict, "the manifest does not list it; {MIXED}");
            return Err(error.in_file(&*folder.join(name)));
        }

        let mut found = std::mem::take(&mut parsed.index.items);
        for (name, shape) in manifest.shapes {
            let Some(mut item) = found.swap_remove(&name) else {
                return Err(error!(Malformed, "no shard has any of it").in_tensor(&name));
            };
            if let Item::Tensor(tensor) = &mut item {
                tensor.shape = Some(shape);
            }
            parsed.index.items.insert(name, item);
        }
        if let Some((name, _)) = found.first() {
            return Err(error!(Malformed, "the manifest gives no shape for it").in_tensor(name));
        }
        let saved = Saved::parse(manifest.id, manifest.state.get(), &self.options.limits)?;
        parsed.metadata = saved.metadata();
        parsed.index.paths = saved.paths();
        parsed.saved = Some(saved);
        Ok(parsed)
    }
}

const MIXED: &str = "the folder has shards of two saves, as after a copy or another writer's save \
                     over a part of it. Remove the older shards and their manifest";
