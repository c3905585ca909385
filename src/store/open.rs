//! Opening: from a source to its files, their catalogs, and one catalog for them all.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path};

use super::recover::{self, Interruption};
use super::source::Place;
use super::{Headerless, Inventory, OpenOptions, Part, Source, Store, locate};
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::format::dataset_files::parse_headerless;
use crate::format::{
    self, Catalog, Companions, Entry, External, Format, Input, Parsed, ShardIndex, TensorSpec,
    gguf, strip_suffix,
};
use crate::limits::{AllocBudget, within};
use crate::storage::{
    Access, Buffer, DiskFile, FolderLock, Identity, Locking, MapPermit, OpenFile, Origin, folder_of,
};

/// Beyond this many files, mappings let their descriptors go.
const FEW_FILES: usize = 16;

pub(crate) struct Opener<'o> {
    pub options: &'o OpenOptions,
    pub access: Access,
    pub permit: Option<MapPermit>,
}

/// One file, open and not yet mapped.
struct Opened {
    part: Part,
    origin: Option<Origin>,
    name: Option<OsString>,
}

/// The files of a store that is being put together.
struct Joined {
    catalog: Catalog,
    parts: Vec<Part>,
    origins: Vec<Option<Origin>>,
}

impl Opener<'_> {
    pub fn open(&self, source: Source<'_>) -> Result<Store> {
        let Source { place, name } = source;
        let (part, origin) = match place {
            Place::Path(path) => return self.open_path(&path, name).map_err(|e| e.in_file(&*path)),
            Place::File(file) => {
                let file = OpenFile::new(file, None)?;
                if self.access == Access::Update && !file.is_updatable() {
                    bail!(
                        ReadOnly,
                        "update mode needs a regular file open to read and write, not to append"
                    );
                }
                let origin = file.origin().clone();
                (Part::from_file(file)?, Some(origin))
            }
            Place::Bytes(memory) => (Part { buffer: Buffer::Memory(memory), fallback: None }, None),
            Place::Reader(reader) => (Part::from_stream(reader)?, None),
        };
        self.finish(Opened { part, origin, name })
    }

    /// Waits for a file's lock only between attempts, with the folder's lock let go: holding that
    /// meanwhile would stop every save in the folder.
    fn open_path(&self, path: &Path, name: Option<OsString>) -> Result<Store> {
        if self.options.locking != Locking::Wait {
            return self.attempt_path(path, name);
        }
        let options = &self.options.clone().wait_for_lock(false);
        loop {
            let attempt = Opener { options, ..*self }.attempt_path(path, name.clone());
            // What Windows refuses for a mapping's sake has no lock to wait for.
            let is_lock = |e: &&Error| e.kind() == ErrorKind::Locked && e.io_error().is_none();
            let locked = attempt.as_ref().err().filter(is_lock);
            match locked.and_then(Error::path) {
                // Whatever else befalls the file meanwhile, the next attempt will find.
                Some(file) if !file.is_dir() => {
                    drop(OpenFile::open(file, self.access, Locking::Wait))
                }
                _ => return attempt,
            }
        }
    }

    fn attempt_path(&self, path: &Path, name: Option<OsString>) -> Result<Store> {
        // A model's shards are all opened under one lock, and so are all of one version.
        let (_lock, path) = if path.is_dir() {
            let folder = locate::current_snapshot(path);
            (Some(FolderLock::take(&folder, Access::Read)?), locate::model_in(&folder)?)
        } else if locate::is_index_name(path) || !path.exists() {
            let lock = FolderLock::take(folder_of(path), Access::Read)?;
            (Some(lock), locate::file_or_index(path).unwrap_or(path.to_owned()))
        } else {
            (None, path.to_owned())
        };
        let access = if locate::is_index_name(&path) { Access::Read } else { self.access };
        let opened = self.open_file(&path, access)?;
        self.finish(Opened { name: name.or(opened.name), ..opened }).map_err(|e| e.in_file(&*path))
    }

    fn open_file(&self, path: &Path, access: Access) -> Result<Opened> {
        let file = OpenFile::open(path, access, self.options.locking)?;
        let (origin, name) = (Some(file.origin().clone()), path.file_name().map(OsStr::to_owned));
        Ok(Opened { part: Part::from_file(file).map_err(|e| e.in_file(path))?, origin, name })
    }

    fn finish(&self, mut opened: Opened) -> Result<Store> {
        let parsed = self.parse(&mut opened)?;
        let (mut index, origin) = (None, opened.origin.clone());
        let joined = match parsed {
            Ok(mut catalog) => match std::mem::take(&mut catalog.companions) {
                Companions::None => self.alone(catalog, opened),
                Companions::External(tensors) => {
                    self.with_external(self.alone(catalog, opened), folder(&origin)?, &tensors)?
                }
                Companions::Splits(names) => {
                    // It is opened again in its turn, and must not be locked against itself.
                    drop(opened);
                    self.join_splits(folder(&origin)?, &names)?
                }
            },
            Err(shards) => {
                let joined = self.join_shards(folder(&origin)?, &shards)?;
                index = origin.map(|origin| (origin, shards));
                joined
            }
        };
        let Joined { catalog, parts, origins } = joined;
        Ok(Store::new(Inventory { catalog, origins, index }, parts, self.options.verify))
    }

    /// The file's catalog, or else the index that it is.
    fn parse(&self, opened: &mut Opened) -> Result<Result<Catalog, ShardIndex>> {
        if self.options.headerless.is_none()
            && let Some(interruption) =
                Interruption::find(opened.part.buffer.reader()?, &self.options.limits)?
            && !self.mend(opened, |file| interruption.resolve(file))?
        {
            opened.part = interruption.read_past(opened.part.buffer.clone());
        }
        let parsed = self.parse_whole_version(opened)?;
        if let (Ok(catalog), Access::Update) = (&parsed, self.access)
            && let Some(end) = recover::start_of_zero_tail(catalog, opened.part.buffer.reader()?)?
        {
            self.mend(opened, |file| recover::cut(file, end))?;
        }
        Ok(parsed)
    }

    /// Lets `change` mend the file if it is open for update, and says whether it is.
    fn mend(
        &self,
        opened: &mut Opened,
        change: impl FnOnce(&DiskFile) -> Result<()>,
    ) -> Result<bool> {
        let (Some(file), Access::Update) = (opened.part.file(), self.access) else {
            return Ok(false);
        };
        change(&DiskFile::new(file.clone()))?;
        let mended = file.duplicate()?;
        opened.origin = Some(mended.origin().clone());
        opened.part = Part::from_file(mended)?;
        Ok(true)
    }

    fn parse_whole_version(&self, opened: &mut Opened) -> Result<Result<Catalog, ShardIndex>> {
        let limits = &self.options.limits;
        let unzipped_name = opened.name.as_deref().and_then(|name| strip_suffix(name, ".gz"));
        let file_name = unzipped_name.or(opened.name.as_deref());
        loop {
            let input = Input { source: opened.part.buffer.reader()?, file_name, limits };
            let is_gzip = || {
                unzipped_name.is_some()
                    && input.source.read_array(0).is_ok_and(|m| m == [0x1f, 0x8b, 8])
            };
            let parsed = match &self.options.headerless {
                Some(_)
                    if opened.part.fallback != Some(super::Fallback::Compressed) && is_gzip() =>
                {
                    Parsed::Gzip
                }
                Some(Headerless { dtype, shape, offset, byte_order }) => {
                    return parse_headerless(
                        &input,
                        *dtype,
                        shape.as_deref(),
                        *offset,
                        *byte_order,
                    )
                    .map(Ok);
                }
                None => format::parse(&input)?,
            };
            match parsed {
                Parsed::Tensors(catalog) => return Ok(Ok(*catalog)),
                Parsed::Index(index) => return Ok(Err(index)),
                Parsed::Gzip => opened.part = opened.part.gunzipped(limits)?,
            }
        }
    }

    fn alone(&self, catalog: Catalog, opened: Opened) -> Joined {
        Joined {
            catalog,
            parts: vec![opened.part.mapped(self.permit, true)],
            origins: vec![opened.origin],
        }
    }

    /// Opens one of `count` files that belong together.
    fn open_member(&self, path: &Path, count: usize) -> Result<(Catalog, Opened)> {
        let mut opened = self.open_companion(path)?;
        match self.parse(&mut opened).map_err(|error| error.in_file(path))? {
            Ok(catalog) => Ok((
                catalog,
                Opened { part: opened.part.mapped(self.permit, count <= FEW_FILES), ..opened },
            )),
            Err(_) => Err(error!(Malformed, "a shard cannot itself be an index").in_file(path)),
        }
    }

    /// One file under two names would be locked against itself.
    fn refuse_twins(&self, folder: &Path, names: &[impl AsRef<Path>]) -> Result<()> {
        let mut seen = HashSet::new();
        let mut paths =
            names.iter().map(|name| folder.join(name)).filter(|_| self.access == Access::Update);
        match paths.find(|path| Identity::at(path).is_some_and(|file| !seen.insert(file))) {
            Some(twin) => {
                Err(error!(Overlap, "it is the same file as another shard").in_file(&*twin))
            }
            None => Ok(()),
        }
    }

    fn open_companion(&self, path: &Path) -> Result<Opened> {
        match std::fs::metadata(path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                let name = path.file_name().unwrap_or_default();
                let message = format!("the shard {name:?} is missing; was a download interrupted?");
                Err(Error::new(ErrorKind::FileNotFound, message))
            }
            // Opening a pipe would wait for ever.
            Ok(metadata) if !metadata.is_file() => {
                Err(error!(Malformed, "a shard must be a file").in_file(path))
            }
            _ => self.open_file(path, self.access),
        }
    }

    fn join_splits(&self, folder: &Path, names: &[OsString]) -> Result<Joined> {
        self.refuse_twins(folder, names)?;
        let mut joined = self.nothing(Format::Gguf);
        for (file, name) in names.iter().enumerate() {
            let path = folder.join(name);
            let (catalog, opened) = self.open_member(&path, names.len())?;
            let adopt = |index| joined.catalog.adopt(&catalog, index, file).map(drop);
            let adopted = gguf::check_split(&catalog, file, names.len())
                .and_then(|()| (0..catalog.len()).try_for_each(adopt));
            adopted.map_err(|error| error.in_file(&*path))?;
            adopt_unreadable(&mut joined.catalog, &catalog)?;
            joined.catalog.adopt_unread(&catalog, file);
            if file == 0 {
                joined.catalog.metadata = catalog.metadata;
            }
            joined.push(opened);
        }
        gguf::check_joined(&joined.catalog)?;
        Ok(joined)
    }

    /// Where shards and index disagree about where a tensor is, the index decides.
    fn join_shards(&self, folder: &Path, index: &ShardIndex) -> Result<Joined> {
        let (mut joined, mut catalogs) = (self.nothing(Format::Safetensors), Vec::new());
        let shards = index.shards();
        self.refuse_twins(folder, &shards)?;
        let (limits, mut members, mut budget) = (&self.options.limits, 0, AllocBudget::default());
        for shard in &shards {
            let (catalog, opened) = self.open_member(&folder.join(shard), shards.len())?;
            members += catalog.members();
            within!(limits.tensors, members, "tensors")?;
            // The file itself counts as a few items.
            budget.claim((catalog.members() + catalog.metadata.len() + 8) * AllocBudget::ITEM)?;
            joined.push(opened);
            catalogs.push(catalog);
        }

        let all = &mut joined.catalog;
        all.reserve(index.weight_map.len())?;
        let numbers: HashMap<&str, usize> = shards.iter().copied().zip(0..).collect();
        let unreadable = catalogs
            .iter()
            .enumerate()
            .flat_map(|(file, catalog)| catalog.unreadable().map(move |(name, _)| (file, name)));
        let unreadable: HashSet<(usize, &str)> = unreadable.collect();
        for (name, shard) in &index.weight_map {
            let (file, shard) = (numbers[&**shard], Quoted(shard));
            let catalog = &catalogs[file];
            match catalog.find(name) {
                Some(entry) => drop(all.adopt(catalog, entry, file)?),
                None if unreadable.contains(&(file, name)) => {}
                None => {
                    return Err(error!(Malformed, "the index puts it in {shard}, which lacks it")
                        .in_tensor(name));
                }
            }
        }
        for (file, catalog) in catalogs.iter().enumerate() {
            adopt_leftovers(all, catalog, file, shards[file])?;
        }
        for catalog in catalogs.into_iter().rev() {
            all.format = catalog.format;
            all.metadata.extend(catalog.metadata.iter().map(|(key, value)| (key, value.clone())));
            all.tree = catalog.tree.or(all.tree.take());
        }
        all.metadata.extend(index.metadata().iter().map(|(key, value)| (key, value.clone())));
        Ok(joined)
    }

    fn with_external(&self, mut joined: Joined, folder: &Path, all: &[External]) -> Result<Joined> {
        let (mut files, limits) = (HashMap::new(), &self.options.limits);
        for External { file, spec, offset, ends_file } in all {
            let TensorSpec { name, dtype, shape, .. } = spec;
            let mut steps = Path::new(file).components();
            if !steps.all(|step| matches!(step, Component::Normal(_) | Component::CurDir)) {
                let error = error!(Malformed, "its file, {file:?}, would leave the model's folder");
                return Err(error.in_tensor(name));
            }
            let path = locate::with_extension_in_any_case(folder.join(file));
            let number = *files.entry(path.clone()).or_insert(joined.parts.len());
            if number == joined.parts.len() {
                let opened = self.open_companion(&path)?;
                let part = opened.part.mapped(self.permit, number <= FEW_FILES);
                joined.push(Opened { part, ..opened });
            }
            let found = joined.parts[number].buffer.reader()?.len();
            let stored = *offset..offset.saturating_add(spec.byte_len()?);
            if *ends_file && found > stored.end {
                let error = error!(
                    Malformed,
                    "it has {found} bytes, but its index describes {}", stored.end
                );
                return Err(error.in_file(&*path));
            }
            let mut catalog = Catalog::of_len(joined.catalog.format, found, limits);
            let entry = Entry { name, dtype: *dtype, shape, stored, placement: None };
            let index = catalog.push(entry).map_err(|error| error.in_file(&*path))?;
            joined.catalog.adopt(&catalog, index, number)?;
        }
        Ok(joined)
    }

    fn nothing(&self, format: Format) -> Joined {
        let input = Input { source: &&[][..], file_name: None, limits: &self.options.limits };
        Joined { catalog: Catalog::new(format, &input), parts: Vec::new(), origins: Vec::new() }
    }
}

impl Joined {
    fn push(&mut self, opened: Opened) {
        self.parts.push(opened.part);
        self.origins.push(opened.origin);
    }
}

/// Takes in a shard's aliases, and notes whatever else of it the index does not mention.
fn adopt_leftovers(
    all: &mut Catalog,
    shard: &Catalog,
    file: usize,
    shard_name: &str,
) -> Result<()> {
    for (index, name) in shard.names().enumerate() {
        let target = shard.alias_target(index).and_then(|target| all.find(shard.name(target)));
        match target.filter(|&target| all.file(target) == file) {
            _ if all.find(name).is_some() => {}
            Some(target) => {
                let alias = all.adopt(shard, index, file)?;
                all.aliases.push((alias, target));
            }
            None => {
                let why =
                    error!(Malformed, "it is in {}, but not in the index", Quoted(shard_name));
                all.push_unreadable(name, &why)?;
            }
        }
    }
    all.adopt_unread(shard, file);
    adopt_unreadable(all, shard)
}

fn adopt_unreadable(all: &mut Catalog, file: &Catalog) -> Result<()> {
    file.unreadable().try_for_each(|(name, why)| all.push_unreadable(name, &why))
}

/// Siblings are found beside the path as given: where a cache's link ends, there are none.
fn folder(origin: &Option<Origin>) -> Result<&Path> {
    let path = origin.as_ref().and_then(Origin::path);
    path.map(folder_of).ok_or_else(|| {
        error!(Unsupported, "this file refers to others, so it must be opened by its path")
    })
}
