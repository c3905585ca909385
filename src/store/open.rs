//! Opening: from a source to its files, their catalogs, and one store of them all.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;

use super::join::join;
use super::recover::{self, Interruption};
use super::source::Place;
use super::{Fallback, Headerless, Inventory, OpenOptions, Part, Source, Store};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::format::dataset_files::parse_headerless;
use crate::format::{
    self, Catalog, Companions, Entry, External, Format, Input, Parsed, ShardIndex, TensorSpec,
    gguf, strip_suffix,
};
use crate::limits::{AllocBudget, within};
use crate::model::locate;
use crate::storage::remote::{HeaderCache, RemoteFile, RemoteFolder, is_safe};
use crate::storage::{
    Access, Buffer, DiskFile, FileSystem, FolderLock, GroupLock, Identity, Locking, MapPermit,
    OpenFile, Origin, ReadAt, folder_of, lock,
};

pub(crate) struct Opener<'o> {
    pub options: &'o OpenOptions,
    pub access: Access,
    pub permit: Option<MapPermit>,
    /// What its paths are in.
    pub file_system: &'o FileSystem,
}

/// One file, open and not yet mapped.
pub(super) struct Opened {
    pub part: Part,
    pub origin: Option<Origin>,
    name: Option<OsString>,
    /// For a remote file that is being parsed.
    headers: Option<HeaderCache>,
}

impl Opened {
    fn new(part: Part, origin: Option<Origin>, name: Option<OsString>) -> Self {
        Self { part, origin, name, headers: None }
    }

    fn reader(&self) -> Result<&dyn ReadAt> {
        match (&self.headers, &self.part.buffer) {
            (Some(cache), Buffer::Remote(_)) => Ok(cache),
            (_, buffer) => buffer.reader(),
        }
    }
}

/// The files of a store that is being opened.
#[derive(Default)]
pub(super) struct Files {
    catalogs: Vec<Catalog>,
    pub parts: Vec<Part>,
    pub origins: Vec<Option<Origin>>,
    members: usize,
    budget: AllocBudget,
    group: Option<Arc<GroupLock>>,
}

impl<'o> Opener<'o> {
    pub fn new(options: &'o OpenOptions, access: Access, permit: Option<MapPermit>) -> Self {
        Self { options, access, permit, file_system: &FileSystem::Local }
    }

    pub fn open(&self, source: Source<'_>) -> Result<Store> {
        let Source { place, name } = source;
        let opened = match place {
            Place::Path(path) => return self.open_path(&path, name).map_err(|e| e.in_file(&*path)),
            Place::File(file) => {
                let file = OpenFile::new(file, None)?;
                if self.access == Access::Update && !file.is_updatable() {
                    bail!(
                        ReadOnly,
                        "update mode needs a regular file open to read and write, not to append"
                    );
                }
                Opened { name, ..self.adopt(file)? }
            }
            Place::Bytes(memory) => {
                let part = Part { buffer: Buffer::Memory(memory), fallback: None };
                Opened::new(part, None, name)
            }
            Place::Reader(reader) => Opened::new(Part::from_stream(reader)?, None, name),
            Place::Blob(_) | Place::Folder(..) if self.access == Access::Update => bail!(
                ReadOnly,
                "a remote file can only be read; convert it to a local one, and change that"
            ),
            Place::Blob(blob) => {
                Opened { name, ..self.adopt_remote(RemoteFile::new(blob, None, self.permit)?) }
            }
            Place::Folder(folder, within) => {
                let folder = Arc::new(RemoteFolder::new(folder));
                let (path, file_system) =
                    (folder.path_of(&within)?, FileSystem::Remote(folder.clone()));
                let opened = Opener { file_system: &file_system, ..*self }.attempt(&path, name);
                folder.close_probed();
                let replaced = || error!(Conflict, "the model was replaced while it was opened");
                return opened
                    .and_then(|it| it.ok_or_else(replaced))
                    .map_err(|e| e.in_file(&*path));
            }
        };
        let (inventory, parts) = self.read(opened)?;
        Ok(Store::new(inventory, parts, self.options.verify))
    }

    /// Waits for a lock only between attempts, so that no other lock is held meanwhile.
    fn open_path(&self, path: &Path, name: Option<OsString>) -> Result<Store> {
        let Locking::Wait(timeout) = self.options.locking else {
            return self.open_one_version(path, &name);
        };
        let (options, mut refusal) = (&self.options.clone().wait_for_lock(false), None);
        let attempt = || match (Opener { options, ..*self }).open_one_version(path, &name) {
            // What Windows refuses for a mapping's sake has no lock to wait for.
            Err(error) if error.kind() == ErrorKind::Locked && error.io_error().is_none() => {
                refusal.get_or_insert_with(|| log::info!(target: "tensorfile", "waiting: {error}"));
                Ok(None)
            }
            outcome => outcome.map(Some),
        };
        lock::poll(timeout, attempt)?
            .map_or_else(|| Opener { options, ..*self }.open_one_version(path, &name), Ok)
    }

    /// Readers hold up no commit: they open a model's files, and start again if one came between.
    fn open_one_version(&self, path: &Path, name: &Option<OsString>) -> Result<Store> {
        // A commit may also fall between finding a folder's model and opening it.
        const RETRIES_IF_MISSING: usize = 2;
        let mut missing = 0;
        let attempt = || match self.attempt(path, name.clone()) {
            Err(error)
                if error.kind() == ErrorKind::FileNotFound && missing < RETRIES_IF_MISSING =>
            {
                missing += 1;
                Ok(None)
            }
            outcome => outcome,
        };
        lock::poll(lock::FOLDER_TIMEOUT, attempt)?
            .ok_or_else(|| error!(Conflict, "the model keeps being replaced while it is opened"))
    }

    /// `None` if the model was replaced meanwhile.
    fn attempt(&self, asked: &Path, name: Option<OsString>) -> Result<Option<Store>> {
        let resolved = locate::resolve_in(self.file_system, asked, self.options.variant.as_deref());
        if let Some(store) = self.open_checkpoint(asked, &resolved)? {
            let is_mixed = self.file_system.is_local() && store.inventory.is_replaced();
            return Ok((!is_mixed).then_some(store));
        }
        let path = resolved?;
        if path != asked {
            super::distributed::warn_if_hidden(self.file_system, &path);
        }
        let is_index = locate::is_index_name(&path);
        // A commit looks for updaters of the shards under this lock, before it replaces them.
        let _lock = (is_index && self.access == Access::Update)
            .then(|| FolderLock::take(folder_of(&path)))
            .transpose()?;
        let opened = self.open_file(&path, if is_index { Access::Read } else { self.access })?;
        // While it is open, no later index can be given its number and pass for it.
        let index = opened.part.file().filter(|_| is_index).cloned();
        match self.read(Opened { name: name.or(opened.name), ..opened }) {
            Err(_) if index.is_some_and(|index| index.origin().is_replaced()) => Ok(None),
            Err(error) => Err(error.in_file(&*path)),
            Ok((mut inventory, parts)) => {
                inventory.located_from = self.located_from(asked, &path);
                inventory.variant.clone_from(&self.options.variant);
                let is_mixed = inventory.index.is_some() && inventory.is_replaced();
                if asked != path && self.has_gained_manifest(asked) {
                    return Ok(None);
                }
                let store = Store::new(inventory, parts, self.options.verify);
                // A writer that keeps growing keeps rewriting the index.
                let has_grown = || self.options.locking == Locking::Live && !store.is_replaced();
                Ok((!is_mixed || has_grown()).then_some(store))
            }
        }
    }

    /// What to remember of the path that was `asked` for, which led to the file `found`.
    fn located_from(&self, asked: &Path, found: &Path) -> Option<PathBuf> {
        match self.file_system {
            FileSystem::Local => std::path::absolute(asked).ok().filter(|_| asked != found),
            FileSystem::Remote(_) => (found.parent() == Some(asked)).then(|| asked.to_owned()),
        }
    }

    fn adopt_remote(&self, file: Arc<RemoteFile>) -> Opened {
        let origin = file.origin().clone();
        let name = origin.path().and_then(Path::file_name).map(OsStr::to_owned);
        Opened::new(Part::from_remote(file, self.permit.is_some()), Some(origin), name)
    }

    fn open_file(&self, path: &Path, access: Access) -> Result<Opened> {
        if let FileSystem::Remote(folder) = self.file_system {
            return Ok(self.adopt_remote(folder.open(path, self.permit)?));
        }
        self.adopt(OpenFile::open(path, access, self.options.locking)?).map_err(|e| e.in_file(path))
    }

    fn adopt(&self, file: OpenFile) -> Result<Opened> {
        let name = file.path().and_then(Path::file_name).map(OsStr::to_owned);
        let (origin, options) = (Some(file.origin().clone()), self.options);
        let detects =
            self.access == Access::Read && options.detect_changes.unwrap_or(options.verify);
        Ok(Opened::new(Part::from_file(file.detecting_changes(detects))?, origin, name))
    }

    /// Parses a file, and opens the others that it names.
    fn read(&self, mut opened: Opened) -> Result<(Inventory, Vec<Part>)> {
        let (mut files, mut index, origin) = (Files::default(), None, opened.origin.clone());
        let mut is_split = false;
        match self.parse(&mut opened)? {
            Ok(mut catalog) => match std::mem::take(&mut catalog.companions) {
                Companions::None => self.add(&mut files, catalog, opened)?,
                Companions::External(tensors) => {
                    self.add(&mut files, catalog, opened)?;
                    self.add_external(&mut files, folder(&origin)?, &tensors)?;
                }
                Companions::Splits(names) => {
                    // It is opened again in its turn, and must not be locked against itself.
                    drop(opened);
                    is_split = true;
                    let check =
                        |catalog: &_, number| gguf::check_split(catalog, number, names.len());
                    self.add_shards(&mut files, folder(&origin)?, &names, check)?;
                }
            },
            Err(shards) => {
                let folder = folder(&origin)?;
                let added = self.add_shards(&mut files, folder, &shards.shards(), |_, _| Ok(()));
                added.map_err(|error| self.or_stale_index(error, &shards, folder))?;
                index = origin.map(|origin| (origin, shards));
            }
        }
        let Files { mut catalogs, parts, origins, .. } = files;
        if catalogs.is_empty() {
            catalogs.push(Catalog::of_len(Format::Safetensors, 0, &self.options.limits));
        }
        let catalog = join(catalogs, index.as_ref().map(|(_, index)| index))?;
        if is_split {
            gguf::check_joined(&catalog)?;
        }
        let file_system = self.file_system.clone();
        Ok((Inventory { index, file_system, ..Inventory::new(catalog, origins) }, parts))
    }

    /// The file's catalog, or else the index that it is.
    pub(super) fn parse(&self, opened: &mut Opened) -> Result<Result<Catalog, ShardIndex>> {
        const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);
        // A change can leave a file's length and times as they were, if it is quick.
        const RETRIES_IF_LIVE: usize = 8;
        if let Buffer::Remote(file) = &opened.part.buffer {
            opened.headers = Some(HeaderCache::new(file.clone()));
            let parsed = self.parse_once(opened);
            return opened.headers.take().expect("it was just set").unless_failed(parsed);
        }
        let is_live = self.options.locking == Locking::Live;
        let is_unlocked =
            self.access == Access::Read && (is_live || self.options.locking == Locking::Skip);
        let Some(mut file) = opened.part.file().filter(|_| is_unlocked).cloned() else {
            return self.parse_once(opened);
        };
        // With no lock, the header and the length may each be of a different version.
        let mut failures = 0;
        let attempt = || match self.parse_once(opened) {
            Err(_)
                if file.origin().is_changed_in_place() || is_live && failures < RETRIES_IF_LIVE =>
            {
                *opened = Opened { name: opened.name.take(), ..self.adopt(file.duplicate()?)? };
                (file, failures) = (opened.part.file().unwrap_or(&file).clone(), failures + 1);
                Ok(None)
            }
            outcome => outcome.map(Some),
        };
        lock::poll(PATIENCE, attempt)?.map_or_else(|| self.parse_once(opened), Ok)
    }

    fn parse_once(&self, opened: &mut Opened) -> Result<Result<Catalog, ShardIndex>> {
        let mut in_place = None;
        if self.options.headerless.is_none()
            && !self.is_whole_remote_file(opened)?
            && let Some(interruption) = Interruption::find(opened.reader()?, &self.options.limits)?
            && !self.recover(opened, |file| interruption.resolve(file))?
        {
            if let (Some(file), Locking::Live) = (opened.part.file(), self.options.locking) {
                in_place = interruption
                    .len_if_only_the_header_changes(&**file)?
                    .map(|len| file.resized(len));
            }
            opened.part = interruption.read_past(opened.part.buffer.clone());
        }
        let parsed = self.parse_whole_version(opened)?;
        if let Some(file) = in_place {
            opened.part = Part::from_file(file)?;
        }
        if let Ok(catalog) = &parsed
            && (self.access == Access::Update || self.options.locking == Locking::Live)
            && let Some(end) = recover::start_of_zero_tail(catalog, opened.part.buffer.reader()?)?
            && !self.recover(opened, |file| recover::cut(file, end))?
            && let Some(file) = opened.part.file()
        {
            // It is a writer's room for a journal, which may be cut off before we map it.
            opened.part = Part::from_file(file.resized(end))?;
        }
        Ok(parsed)
    }

    /// A valid safetensors file has no journal, so its end is not worth a request.
    fn is_whole_remote_file(&self, opened: &Opened) -> Result<bool> {
        use crate::format::safetensors::{is_likely, parse};

        let (source, limits) = (opened.reader()?, &self.options.limits);
        Ok(opened.headers.is_some()
            && source.read_array::<512>(0).is_ok_and(|head| is_likely(&head))
            && parse(&Input { source, file_name: None, limits }).is_ok())
    }

    /// Lets `change` repair the file if it is open for update, and says whether it is.
    fn recover(
        &self,
        opened: &mut Opened,
        change: impl FnOnce(&DiskFile) -> Result<()>,
    ) -> Result<bool> {
        let (Some(file), Access::Update) = (opened.part.file(), self.access) else {
            return Ok(false);
        };
        let name = opened.name.as_deref().unwrap_or_default();
        log::info!(target: "tensorfile", "recovering {name:?} from an interrupted write");
        change(&DiskFile::new(file.clone()))?;
        *opened = Opened { name: opened.name.clone(), ..self.adopt(file.duplicate()?)? };
        Ok(true)
    }

    fn parse_whole_version(&self, opened: &mut Opened) -> Result<Result<Catalog, ShardIndex>> {
        let limits = &self.options.limits;
        let unzipped_name = opened.name.as_deref().and_then(|name| strip_suffix(name, ".gz"));
        let file_name = unzipped_name.or(opened.name.as_deref());
        loop {
            let input = Input { source: opened.reader()?, file_name, limits };
            let is_gzip = || {
                unzipped_name.is_some()
                    && opened.part.fallback != Some(Fallback::Compressed)
                    && input.source.read_array(0).is_ok_and(|m| m == [0x1f, 0x8b, 8])
            };
            let parsed = match &self.options.headerless {
                Some(_) if is_gzip() => Parsed::Gzip,
                Some(Headerless { dtype, shape, offset, byte_order }) => {
                    let shape = shape.as_deref();
                    return parse_headerless(&input, *dtype, shape, *offset, *byte_order).map(Ok);
                }
                // Update mode would take a tail for what an interrupted edit left, and cut it off.
                None if self.options.salvage && self.access == Access::Read => {
                    format::salvage(&input)?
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

    /// Adds a file to the store, and maps it if it can.
    pub(super) fn add(&self, files: &mut Files, catalog: Catalog, opened: Opened) -> Result<()> {
        let limits = &self.options.limits;
        let is_further = !files.parts.is_empty();
        files.members += catalog.members();
        within!(limits.tensors, files.members, "tensors")?;
        if is_further {
            // The file itself counts as a few items.
            let items = catalog.members() + catalog.metadata.len() + 8;
            files.budget.claim(items * AllocBudget::ITEM)?;
        }
        if let (Some(file), Access::Read) = (opened.part.file(), self.access) {
            crate::dataset::limit_to_committed(file, &catalog);
        }
        let can_close = |file: &&Arc<OpenFile>| {
            is_further && self.access == Access::Read && file.holds_scarce_descriptor()
        };
        files.parts.push(match opened.part.file().filter(can_close).cloned() {
            Some(file) => self.without_descriptor(opened.part, &file, &mut files.group),
            None => opened.part.mapped(self.permit, None),
        });
        files.origins.push(opened.origin);
        files.catalogs.push(catalog);
        Ok(())
    }

    /// Maps the file if that needs no descriptor, and otherwise leaves it to be opened for each read.
    fn without_descriptor(
        &self,
        mut part: Part,
        file: &OpenFile,
        group: &mut Option<Arc<GroupLock>>,
    ) -> Part {
        if !file.mapping_needs_descriptor() {
            part = part.mapped(self.permit, None);
        } else if self.permit.is_some() && GroupLock::mark(group, file) {
            part = part.mapped(self.permit, group.clone());
        } else if self.permit.is_some() {
            part.fallback = Some(Fallback::Unmappable);
        }
        part.close(self.options.locking);
        part
    }

    fn add_shards(
        &self,
        files: &mut Files,
        folder: &Path,
        names: &[impl AsRef<Path>],
        check: impl Fn(&Catalog, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let paths = names.iter().map(|name| self.sibling(folder, name.as_ref()));
        let paths = Vec::from_iter(paths.collect::<Result<Vec<_>>>()?.into_iter().enumerate());
        let open = |&(number, ref path): &(usize, PathBuf)| {
            let mut opened = self.open_sibling(path)?;
            let parsed = self.parse(&mut opened).and_then(|parsed| match parsed {
                Ok(catalog) => check(&catalog, number).map(|()| catalog),
                Err(_) => bail!(Malformed, "a shard cannot itself be an index"),
            });
            Ok((parsed.map_err(|error| error.in_file(&**path))?, opened))
        };
        let mut seen = HashSet::new();
        for group in paths.chunks(self.files_at_once()) {
            // One file under two names would be locked against itself.
            for (_, path) in group.iter().filter(|_| self.access == Access::Update) {
                if Identity::at(path).is_some_and(|it| !seen.insert(it)) {
                    let error = error!(Overlap, "it is the same file as another shard");
                    return Err(error.in_file(&**path));
                }
            }
            for (catalog, opened) in self.file_system.map(group, open)? {
                self.add(files, catalog, opened)?;
            }
        }
        Ok(())
    }

    /// Adds the files of bare elements that the first file describes.
    fn add_external(&self, files: &mut Files, folder: &Path, tensors: &[External]) -> Result<()> {
        let mut by_file = IndexMap::<_, Vec<_>>::new();
        tensors.iter().for_each(|tensor| by_file.entry(&tensor.file).or_default().push(tensor));
        let model = files.origins[0].as_ref().and_then(Origin::path).map(Path::to_owned);
        let format = files.catalogs[0].format;
        let open = |(file, tensors): &(&OsString, Vec<&External>)| {
            let leaves = |how| {
                error!(Malformed, "its file, {file:?}, would leave the model's folder{how}")
                    .in_tensor(&tensors[0].spec.name)
            };
            let mut steps = Path::new(file).components();
            if !steps.all(|step| matches!(step, Component::Normal(_) | Component::CurDir)) {
                return Err(leaves(""));
            }
            let path = self.sibling(folder, file.as_ref()).map_err(|_| leaves(""))?;
            let path = locate::with_extension_in_any_case(self.file_system, path)?;
            if tensors[0].confines_links
                && self.file_system.is_local()
                && model.as_ref().is_none_or(|it| locate::links_away_from(it, &path))
            {
                return Err(leaves(" through a link"));
            }
            let opened = self.open_sibling(&path)?;
            let len = opened.part.buffer.reader()?.len();
            let mut catalog = Catalog::of_len(format, len, &self.options.limits);
            let pushed = tensors.iter().try_for_each(|tensor| {
                let TensorSpec { name, dtype, shape, .. } = &tensor.spec;
                let stored = tensor.offset..tensor.offset.saturating_add(tensor.spec.byte_len()?);
                if tensor.ends_file && len > stored.end {
                    bail!(Malformed, "it has {len} bytes, but its index describes {}", stored.end);
                }
                catalog
                    .push(Entry { name, dtype: *dtype, shape, stored, placement: None })
                    .map(drop)
            });
            pushed.map_err(|error| error.in_file(&*path))?;
            Ok((catalog, opened))
        };
        for group in Vec::from_iter(by_file).chunks(self.files_at_once()) {
            for (catalog, opened) in self.file_system.map(group, open)? {
                self.add(files, catalog, opened)?;
            }
        }
        Ok(())
    }

    /// How many files to open before any is added. Adding a local one may free its descriptor.
    pub(super) fn files_at_once(&self) -> usize {
        if self.file_system.is_local() { 1 } else { 256 }
    }

    /// The path of a file in `folder` that another file names.
    pub(super) fn sibling(&self, folder: &Path, name: &Path) -> Result<PathBuf> {
        if !self.file_system.is_local() && !name.to_str().is_some_and(is_safe) {
            bail!(Malformed, "the file {name:?} would leave the model's folder");
        }
        Ok(folder.join(name))
    }

    /// A shard may be missing because the index is that of an earlier upload.
    fn or_stale_index(&self, error: Error, index: &ShardIndex, folder: &Path) -> Error {
        if error.kind() != ErrorKind::FileNotFound {
            return error;
        }
        let entries = self.file_system.list(folder).ok().flatten().unwrap_or_default();
        let names =
            entries.iter().filter_map(|entry| Some(entry.file_name()?.to_str()?.to_owned()));
        index.stale_among(&names.collect()).unwrap_or(error)
    }

    pub(super) fn open_sibling(&self, path: &Path) -> Result<Opened> {
        let name = path.file_name().unwrap_or_default();
        let missing =
            || error!(FileNotFound, "the shard {name:?} is missing; was a download interrupted?");
        if !self.file_system.is_local() {
            let explain =
                |e: Error| if e.kind() == ErrorKind::FileNotFound { missing() } else { e };
            return self.open_file(path, self.access).map_err(explain);
        }
        match std::fs::metadata(path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Err(missing()),
            // Opening a pipe would wait for ever.
            Ok(metadata) if !metadata.is_file() => {
                Err(error!(Malformed, "a shard must be a file").in_file(path))
            }
            _ => self.open_file(path, self.access),
        }
    }
}

/// Siblings are found beside the path as given: where a cache's link ends, there are none.
fn folder(origin: &Option<Origin>) -> Result<&Path> {
    let path = origin.as_ref().and_then(Origin::path);
    path.map(folder_of).ok_or_else(|| {
        error!(Unsupported, "this file refers to others, so it must be opened by its path")
    })
}
