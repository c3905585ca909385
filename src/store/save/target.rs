//! What the path given to a write means: which file, and in which format.

use std::fs;
use std::path::{self, Path, PathBuf};

use super::commit::plain_file_of;
use super::{SaveOptions, Warn};
use crate::error::{Error, IoContext, Result, bail};
use crate::format::{Format, INDEX_SUFFIX, strip_suffix};
use crate::store::{Store, locate};

/// Who is writing. They differ only over a path whose extension names no format.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    /// Writes safetensors, into a folder if shards are asked for.
    Save,
    /// Keeps the format of its source, and its shards.
    Edit,
    /// Does not guess, unless shards are asked for.
    Convert,
}

/// Where a write goes.
pub(crate) struct Target<'s> {
    pub format: Format,
    /// The file to write if one will do.
    pub file: PathBuf,
    /// The index to write in its place if there are shards.
    pub index: PathBuf,
    /// Whether there must be shards.
    pub is_index: bool,
    /// Whether the caller named the folder that the file is in. It may not exist yet.
    pub is_folder: bool,
    /// The store that the tensors come from.
    pub source: Option<&'s Store>,
    /// Whether the write replaces that store, which then must not have changed since it was read.
    pub is_source: bool,
}

impl<'s> Target<'s> {
    pub fn choose(
        path: &Path,
        caller: Caller,
        source: Option<&'s Store>,
        options: &SaveOptions,
        warn: &mut Warn<'_>,
    ) -> Result<Self> {
        let (name, extension) = (path.file_name(), path.extension().unwrap_or_default());
        let named = options.format.or_else(|| Format::for_path(path));
        let wants_shards = options.max_shard_size.is_some();
        let keeps_shards = caller == Caller::Edit && source.is_some_and(is_sharded);
        let is_index = name.and_then(|name| strip_suffix(name, INDEX_SUFFIX)).is_some()
            || (caller == Caller::Edit && locate::is_index_name(path));
        let is_dir = path.is_dir() || path.to_string_lossy().ends_with(path::is_separator);
        let is_new = Format::for_path(path).is_none() && !path.exists() && !is_index;
        let is_folder = match caller {
            Caller::Convert => is_dir || (wants_shards && is_new && extension.is_empty()),
            _ => (wants_shards || keeps_shards) && (is_dir || is_new),
        };
        let format = match named {
            _ if is_folder && caller != Caller::Save => Format::Safetensors,
            Some(format) => format,
            None if caller == Caller::Convert && !(wants_shards && extension.is_empty()) => bail!(
                Unsupported,
                "the extension names no format that can be written; use .safetensors, .npy, .npz \
                 or .gguf, or end a folder's name with a slash"
            ),
            None if Format::refuses_save(path) => {
                bail!(
                    Unsupported,
                    "{extension:?} files can be read but not written; use .safetensors, .npy, .npz or .gguf"
                )
            }
            None => (source.map(Store::format))
                .filter(|own| caller == Caller::Edit && Format::WRITABLE.contains(own))
                .unwrap_or(Format::Safetensors),
        };
        if (wants_shards || is_index) && format != Format::Safetensors {
            bail!(Unsupported, "only safetensors can be saved in shards, not {format}");
        }
        // `m.onnx` promises another format, but `m` and `m.safetensors.tmp` do not.
        let says_format = name.is_some_and(|name| name.to_string_lossy().contains(format.name()));
        if named.is_none() && !(is_folder || is_index || extension.is_empty() || says_format) {
            let reason = format!("{extension:?} names no format that can be written");
            warn.other(format!("{} is written as {format}, since {reason}", path.display()));
        }

        // The working directory may change while we write.
        let path = &path::absolute(path).while_trying("resolve the path")?;
        let path = if is_folder { &path.join("model.safetensors") } else { path };
        let target = Self::at(path, format, is_index && !is_folder, source);
        // A plain file takes the place of the index beside it, since readers look for it first.
        let own =
            source.and_then(|source| fs::canonicalize(source.inventory().absolute_path()?).ok());
        let is_own = |path: &Path| own.is_some() && own == fs::canonicalize(path).ok();
        let is_source = is_own(&target.file) || is_own(&target.index);
        let is_index = target.is_index || (keeps_shards && is_folder);
        Ok(Self { is_index, is_folder, is_source, ..target })
    }

    /// The file or the index that `source` was opened from.
    pub fn replacing(source: &'s Store) -> Result<Self> {
        let path = source.inventory().absolute_path().expect("an edit is opened by its path");
        Ok(Self::at(path, source.format(), is_sharded(source), Some(source)))
    }

    fn at(path: &Path, format: Format, is_index: bool, source: Option<&'s Store>) -> Self {
        let (file, index) = match is_index {
            true => (plain_file_of(path), path.to_owned()),
            false => (path.to_owned(), locate::index_beside(path)),
        };
        Self { format, file, index, is_index, is_folder: false, source, is_source: true }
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

/// Makes an error of a write to `path` name that, as the caller spelled it.
pub(crate) fn blame(error: Error, path: &Path) -> Error {
    error.instead_of(&path::absolute(path).unwrap_or_default(), path)
}

/// Whether `store` is safetensors in shards.
pub(crate) fn is_sharded(store: &Store) -> bool {
    store.inventory().index.is_some() && store.format() == Format::Safetensors
}
