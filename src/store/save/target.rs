//! What the path given to a write means: which file, in which format, and what goes with it.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use super::commit::names::{is_index, plain_file_of};
use super::folder::FolderUpdate;
use super::{SaveOptions, Warn};
use crate::error::{Error, IoContext, Result, bail, error};
use crate::format::Format;
use crate::model::config::ConfigChanges;
use crate::model::locate;
use crate::model::names::{self, WeightsName};
use crate::model::quantization;
use crate::model::side_files::{SideFiles, Weights};
use crate::storage::folder_of;
use crate::store::Store;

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
    no_clobber: bool,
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
        let wants_shards = options.max_shard_size.is_some();
        let keeps_shards = caller == Caller::Edit && source.is_some_and(is_sharded);
        let names_index = is_index(path);
        let by_name = Format::for_path(if names_index { plain_file_of(path) } else { path.into() });
        let is_index = names_index || (caller == Caller::Edit && locate::is_index_name(path));
        let is_dir = names_folder(path);
        let is_new = by_name.is_none() && !path.exists() && !is_index;
        let from_folder = source.is_some_and(|source| source.inventory().folder().is_some());
        let is_folder = match caller {
            Caller::Save => wants_shards && (is_dir || is_new),
            Caller::Edit => is_dir || ((wants_shards || keeps_shards) && is_new),
            Caller::Convert => {
                is_dir || ((wants_shards || from_folder) && is_new && extension.is_empty())
            }
        };
        let own = (source.map(Store::format))
            .filter(|own| caller == Caller::Edit && Format::WRITABLE.contains(own))
            .unwrap_or(Format::Safetensors);
        let named = options.format.or(by_name);
        let format = match named {
            _ if is_folder && caller != Caller::Save => {
                if wants_shards {
                    Format::Safetensors
                } else {
                    own
                }
            }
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
            None => own,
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
        let target = match is_folder {
            true => {
                let name = source.and_then(|source| name_in_folder(source, format));
                let file = path.join(name.unwrap_or_else(|| format!("model.{format}")));
                Self {
                    index: names::index_of(&file, |_| true),
                    ..Self::at(&file, format, false, source)
                }
            }
            false => Self::at(path, format, is_index, source),
        };
        // A plain file takes the place of the index beside it, since readers look for it first.
        let own =
            source.and_then(|source| fs::canonicalize(source.inventory().absolute_path()?).ok());
        let is_own = |path: &Path| own.is_some() && own == fs::canonicalize(path).ok();
        let is_source = is_own(&target.file) || is_own(&target.index);
        let is_index = target.is_index || (keeps_shards && is_folder);
        Ok(Self { is_index, is_folder, is_source, no_clobber: options.no_clobber, ..target })
    }

    /// The file or the index that `source` was opened from.
    pub fn replacing(source: &'s Store) -> Result<Self> {
        let path = source.inventory().absolute_path().expect("an edit is opened by its path");
        Ok(Self::at(path, source.format(), is_sharded(source), Some(source)))
    }

    /// A destination that has no path.
    pub fn stream(format: Format) -> Self {
        Self { is_source: false, ..Self::at(Path::new(""), format, false, None) }
    }

    fn at(path: &Path, format: Format, is_index: bool, source: Option<&'s Store>) -> Self {
        let (file, index) = match is_index {
            true => (plain_file_of(path), path.to_owned()),
            false => (path.to_owned(), names::index_beside(path)),
        };
        Self {
            format,
            file,
            index,
            is_index,
            is_folder: false,
            source,
            is_source: true,
            no_clobber: false,
        }
    }

    /// Run under the folder's lock, just before the commit.
    pub fn check(&self) -> Result<()> {
        if self.is_source && self.source.is_some_and(Store::is_stale) {
            bail!(
                Conflict,
                "another writer changed the file after it was read, so it was left alone"
            );
        }
        self.check_vacant()
    }

    /// Fails if there is a model of this name, and the caller wants none replaced.
    pub fn check_vacant(&self) -> Result<()> {
        let mut there =
            [&self.file, &self.index].into_iter().filter(|path| path.symlink_metadata().is_ok());
        match self.no_clobber.then(|| there.next()).flatten() {
            Some(path) => {
                let error = error!(Io, "it was left alone, as `--no-clobber` (`no_clobber`) asks");
                Err(error.caused_by(io::Error::from(io::ErrorKind::AlreadyExists)).in_file(&**path))
            }
            None => Ok(()),
        }
    }

    /// Makes the target's folder, copies the source's side files to it, and readies its config.
    pub fn update_folder(
        &self,
        options: &SaveOptions,
        warn: &mut Warn<'_>,
    ) -> Result<FolderUpdate> {
        let folder = folder_of(&self.index);
        let mut update = FolderUpdate::new(folder);
        let source =
            self.source.filter(|_| !options.weights_only && (self.is_folder || self.is_source));
        let changes = match source.is_some_and(|source| self.is_configured(source)) {
            true => &options.config,
            false => &ConfigChanges::default(),
        };
        update.stage_config(changes, warn)?;
        if source.is_some_and(Store::is_derived) {
            let schemes = quantization::OWN_FILES.map(|name| folder.join(name));
            for path in schemes.iter().filter(|path| path.exists()) {
                warn.other(format!("{} describes quantized weights; remove it", path.display()));
            }
        }
        if !self.is_folder {
            return Ok(update);
        }
        let from = source.and_then(|source| source.inventory().folder());
        let is_remote = source.is_some_and(|source| !source.inventory().file_system.is_local());
        let is_other = |from: &&Path| fs::canonicalize(from).ok() != fs::canonicalize(folder).ok();
        let from = from.filter(|from| is_remote || is_other(from));
        let side =
            from.zip(source).map(|(from, source)| side_files(source, from, folder)).transpose()?;
        update.create_folder(folder)?;
        from.zip(side).map(|(from, side)| update.copy(from, &side, changes, warn)).transpose()?;
        Ok(update)
    }

    /// Whether a `config.json` beside the target describes it, and not some other weights.
    fn is_configured(&self, source: &Store) -> bool {
        let file = if self.is_index { plain_file_of(&self.index) } else { self.file.clone() };
        let Some(name) = WeightsName::of(&file).filter(|_| self.format == Format::Safetensors)
        else {
            return false;
        };
        if name.is_configured() && name.variant().is_none() {
            return true;
        }
        let main = locate::resolve(folder_of(&file), None).ok();
        let is_alone =
            main.and_then(|main| WeightsName::of(&main)).is_none_or(|main| main.base == name.base);
        is_alone
            && (name.is_configured()
                || (name.rank().is_none() && source.inventory().folder().is_some()))
    }
}

/// Whether `path` is a folder, or ends in a slash.
pub(crate) fn names_folder(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with(path::is_separator)
}

/// The name under which their consumer looks for the weights of `source`, if we can tell.
fn name_in_folder(source: &Store, format: Format) -> Option<String> {
    let inventory = source.inventory();
    let mut name = WeightsName::of(inventory.location()?)?;
    let is_ours = source.format() == format && (inventory.folder().is_some() || name.is_index);
    if format != Format::Safetensors
        || (is_ours && name.rank().is_none() && inventory.folder().is_some())
    {
        return Some(format!("{}.{format}", name.base));
    }
    // `model.best.pt` is no variant.
    if !is_ours
        && inventory.variant.is_none()
        && !name.variant().is_some_and(names::is_usual_variant)
    {
        name.base = name.stem().to_owned();
    }
    name.as_safetensors()
}

fn side_files(source: &Store, from: &Path, to: &Path) -> Result<SideFiles> {
    let (inventory, catalog) = (source.inventory(), source.stored().catalog());
    let lengths =
        (0..catalog.len()).filter_map(|index| catalog.entry(index).spec().byte_len().ok());
    let name = inventory.location().and_then(WeightsName::of);
    let own = inventory.all_origins().filter_map(|origin| origin.absolute_path().or(origin.path()));
    let schemes = quantization::OWN_FILES.map(|name| from.join(name));
    let outdated = schemes.iter().filter(|_| source.is_derived()).map(PathBuf::as_path);
    let skipped: Vec<_> =
        own.chain(outdated).chain(inventory.file_system.is_local().then_some(to)).collect();
    let weights = Weights { name, bytes: lengths.fold(0, u64::saturating_add) };
    SideFiles::find(&inventory.file_system, from, &weights, &skipped)
}

/// Makes an error of a write to `path` name that, as the caller spelled it.
pub(crate) fn blame(error: Error, path: &Path) -> Error {
    error.instead_of(&path::absolute(path).unwrap_or_default(), path)
}

/// Whether `store` is safetensors in shards.
pub(crate) fn is_sharded(store: &Store) -> bool {
    store.inventory().index.is_some() && store.format() == Format::Safetensors
}
