//! What the path given to a write means: which file, and in which format.

use std::fs;
use std::path::{self, Path, PathBuf};

use super::commit::plain_file_of;
use super::{SaveOptions, Warn};
use crate::error::{Result, bail};
use crate::format::{Format, INDEX_SUFFIX, strip_suffix};
use crate::store::{Store, locate};

/// Who is writing. They differ only over a path whose extension names no format.
#[derive(Clone, Copy)]
pub(crate) enum Caller<'s> {
    /// Writes safetensors, into a folder if shards are asked for.
    Save,
    /// Keeps the format of its source, and its shards.
    Edit(&'s Store),
    /// Does not guess, unless shards are asked for.
    Convert(&'s Store),
}

/// Where a write goes.
pub(crate) struct Target<'s> {
    pub format: Format,
    /// The file to write if one will do.
    pub file: PathBuf,
    /// The index to write in its place if there are shards.
    pub index: PathBuf,
    pub sharding: Sharding,
    /// The folder that the caller named, which may not exist yet.
    pub folder: Option<PathBuf>,
    /// The store that the tensors come from.
    pub source: Option<&'s Store>,
    /// Whether the write replaces that store, which then must not have changed since it was read.
    pub is_source: bool,
    /// Whether this is an edit of the shards that the index names, and of nothing else.
    pub is_edited_index: bool,
}

/// Whether a target is written in shards.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharding {
    Never,
    /// If the tensors need more than one, or the model there has an index already.
    IfNeeded,
    Always,
}

impl<'s> Target<'s> {
    pub fn choose(
        path: &Path,
        caller: Caller<'s>,
        options: &SaveOptions,
        warn: &mut Warn<'_>,
    ) -> Result<Self> {
        let wants_shards = options.max_shard_size.is_some();
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with(path::is_separator);
        let may_be_folder = Format::for_path(path).is_none() && !path.exists();
        let names_index = path.file_name().and_then(|n| strip_suffix(n, INDEX_SUFFIX)).is_some();
        let named = options.format.or_else(|| Format::for_path(path));
        let (source, format, is_folder, names_index) = match caller {
            Caller::Save => {
                let is_folder = wants_shards && (is_folder || may_be_folder) && !names_index;
                let format = named.map_or_else(|| fallback(path, Format::Safetensors), Ok)?;
                (None, format, is_folder, names_index)
            }
            Caller::Edit(source) if is_sharded(source) && named.is_none() => {
                let names_index = locate::is_index_name(path);
                let is_folder = (is_folder || may_be_folder) && !names_index;
                (Some(source), Format::Safetensors, is_folder, names_index)
            }
            Caller::Edit(source) => {
                if locate::is_index_name(path) && !names_index {
                    bail!(Unsupported, "the name of an index must end in {INDEX_SUFFIX:?}");
                }
                let own = Some(source.format()).filter(|own| Format::WRITABLE.contains(own));
                let own = own.unwrap_or(Format::Safetensors);
                (Some(source), named.map_or_else(|| fallback(path, own), Ok)?, false, names_index)
            }
            Caller::Convert(source) => match named {
                Some(format) if !is_folder => (Some(source), format, false, names_index),
                _ if is_folder || (wants_shards && path.extension().is_none()) => {
                    (Some(source), Format::Safetensors, is_folder || may_be_folder, false)
                }
                _ => bail!(
                    Unsupported,
                    "the extension names no format that can be written; use .safetensors, .npy, \
                     .npz or .gguf, or end a folder's name with a slash"
                ),
            },
        };
        if (wants_shards || names_index) && format != Format::Safetensors {
            bail!(Unsupported, "only safetensors can be saved in shards, not {format}");
        }
        if named.is_none() && !is_folder && !names_index {
            warn_of_extension(path, format, warn);
        }

        let (file, index) = match (is_folder, names_index) {
            (_, true) => (plain_file_of(path), path.to_owned()),
            (true, _) => with_index(path.join("model.safetensors")),
            _ => with_index(path.to_owned()),
        };
        let keeps_shards =
            matches!(caller, Caller::Edit(source) if is_sharded(source) && is_folder);
        let sharding = match () {
            _ if names_index || keeps_shards => Sharding::Always,
            _ if wants_shards || is_folder => Sharding::IfNeeded,
            _ => Sharding::Never,
        };
        // A plain file takes the place of the index beside it, since readers look for it first.
        let own = source.and_then(own_path).and_then(|own| fs::canonicalize(own).ok());
        let is_own = |path: &Path| own.is_some() && own == fs::canonicalize(path).ok();
        let (is_source, folder) = (is_own(&file) || is_own(&index), is_folder.then(|| path.into()));
        let is_edited_index = matches!(caller, Caller::Edit(_)) && is_own(&index);
        Ok(Self { format, file, index, sharding, folder, source, is_source, is_edited_index })
    }

    /// The file or the index that `source` was opened from.
    pub fn replacing(source: &'s Store) -> Result<Self> {
        let Some(path) = own_path(source) else { bail!(Unsupported, "the file has no path") };
        let ((file, index), sharding) = match is_sharded(source) {
            true => ((plain_file_of(path), path.to_owned()), Sharding::Always),
            false => (with_index(path.to_owned()), Sharding::Never),
        };
        let (format, source) = (source.format(), Some(source));
        Ok(Self {
            format,
            file,
            index,
            sharding,
            folder: None,
            source,
            is_source: true,
            is_edited_index: true,
        })
    }

    /// Run under the folder's lock, just before the commit.
    pub fn check(&self) -> Result<()> {
        if self.is_source && self.source.is_some_and(Store::is_stale) {
            bail!(
                Conflict,
                "another writer changed the file after it was read, so it was left alone"
            );
        }
        Ok(())
    }
}

/// Whether `store` is safetensors in shards.
pub(crate) fn is_sharded(store: &Store) -> bool {
    store.inventory().index.is_some() && store.format() == Format::Safetensors
}

/// The absolute path of a store's index, or else of its first file.
fn own_path(store: &Store) -> Option<&Path> {
    let inventory = store.inventory();
    let index = inventory.index.as_ref().map(|(origin, _)| origin);
    index.or(inventory.origins.first()?.as_ref())?.absolute_path()
}

fn with_index(file: PathBuf) -> (PathBuf, PathBuf) {
    let index = locate::index_beside(&file);
    (file, index)
}

/// `format`, unless the extension promises one that we only read.
fn fallback(path: &Path, format: Format) -> Result<Format> {
    let extension = path.extension().unwrap_or_default();
    if Format::refuses_save(path) {
        bail!(
            Unsupported,
            "{extension:?} files can be read but not written; use .safetensors, .npy, .npz or .gguf"
        );
    }
    Ok(format)
}

/// Warns of a name such as `m.onnx`, but not of `m` or `m.safetensors.tmp`.
fn warn_of_extension(path: &Path, format: Format, warn: &mut Warn<'_>) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    if let Some(extension) = path.extension().filter(|_| !name.contains(&format!(".{format}"))) {
        warn.other(format!(
            "{} is written as {format}, since {extension:?} names no format that can be written",
            path.display()
        ));
    }
}
