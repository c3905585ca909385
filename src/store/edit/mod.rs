//! Transactions: changes to a file that happen wholly or not at all.

mod in_place;
mod original;
mod replace;
#[cfg(test)]
mod tests;
mod ties;

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use self::in_place::InPlace;
use super::open::Opener;
use super::save::pending::Pending;
use super::save::target::{Target, blame};
use super::save::warn::Warn;
use super::{OpenOptions, Progress, Renaming, SaveOptions, Store};
use crate::dtype::Element;
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::gguf::llama::gguf_value;
use crate::format::safetensors::extras;
use crate::format::shard_index::TOTAL_SIZE;
use crate::format::{Format, Metadata, TensorSpec, Value};
use crate::storage::{Access, OpenFile, disk};
use crate::tensor::TensorRef;
use crate::tree::renamed::renamed;

/// A transaction on a safetensors model, a GGUF, or a NumPy file.
///
/// Changes are only noted until [`commit`](Self::commit), which makes them all durable at once.
/// After a crash the file is wholly old or wholly new. Dropping an edit aborts it, and a change
/// that is refused leaves it as it was.
///
/// The tensors that it is given are read at the commit, some megabytes at a time. Changing one of
/// two tied tensors unties it, unless the tie is [kept](Self::set_keep_ties). Checksums stay true,
/// metadata that is not touched survives, and `vocab_size` in a model's `config.json` follows the
/// rows of its token embedding.
///
/// ```
/// use tensorfile::{Edit, Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tensorfile::save(&path, [("embed", Tensor::from_vec(vec![1f32; 4], &[2, 2])?)])?;
///
/// let mut edit = Edit::open_in_place(&path)?;
/// edit.append("embed", Tensor::from_vec(vec![2f32, 3.0], &[1, 2])?)?;
/// edit.set_metadata("vocabulary", "3")?;
/// edit.commit()?;
///
/// assert_eq!(Store::open_unmapped(&path)?.tensor("embed")?.shape(), [3, 2]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[must_use = "an edit does nothing until it is committed"]
pub struct Edit<'a> {
    /// Unmapped.
    source: Store,
    /// Held open, so that no later index can be given its number and pass for it.
    _index: Option<OpenFile>,
    in_place: Option<InPlace>,
    /// A forked child must not commit what its parent began.
    opener: u32,
    /// The source's entries by number, then those added. `None` where one was removed.
    tensors: Vec<Option<Pending<'a>>>,
    by_name: HashMap<String, usize>,
    /// Members that cannot be carried over, and have not been given up.
    unreadable: BTreeSet<String>,
    metadata: Metadata,
    /// The shape of the saved tree.
    tree: Option<String>,
    adds_checksums: bool,
    keeps_ties: bool,
    progress: Progress,
    /// The other settings of a commit by replacement.
    options: SaveOptions,
}

impl OpenOptions {
    /// Like [`Edit::open`].
    pub fn edit<'a>(&self, path: impl AsRef<Path>) -> Result<Edit<'a>> {
        Edit::new(self, path.as_ref(), false)
    }

    /// Like [`Edit::open_in_place`].
    pub fn edit_in_place<'a>(&self, path: impl AsRef<Path>) -> Result<Edit<'a>> {
        Edit::new(self, path.as_ref(), true)
    }
}

impl<'a> Edit<'a> {
    /// Begins an edit that commits by replacement: a new file is renamed over the old, and only
    /// the touched shards of a model are rewritten. Readers are not disturbed.
    ///
    /// The commit fails with [`Conflict`](crate::ErrorKind::Conflict) if another got there first.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        OpenOptions::new().edit(path)
    }

    /// Begins an edit of one safetensors file that commits through a journal in the file itself,
    /// so that its cost follows the change and not the file.
    ///
    /// It holds the exclusive lock, and no program that ignores locks may have the file open. The
    /// commit is refused, with the file untouched, if the new header is longer than the old one's
    /// room, or if much of the file would have to move.
    pub fn open_in_place(path: impl AsRef<Path>) -> Result<Self> {
        OpenOptions::new().edit_in_place(path)
    }

    /// The file as it was when the edit began. Its tensors can be given back to the edit. Reading
    /// one after an in-place commit is an error, since its bytes may be gone.
    pub fn original(&self) -> &Store {
        &self.source
    }

    /// The tensors that there would be after a commit.
    pub fn specs(&self) -> impl Iterator<Item = &TensorSpec> {
        self.tensors.iter().flatten().map(|tensor| &tensor.spec)
    }

    /// The metadata that there would be after a commit.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Adds a tensor, or replaces the one of that name whatever its dtype and shape. Its checksum
    /// is taken from the bytes given, so [verify](OpenOptions::verify) any that come from a file.
    pub fn set(&mut self, name: &str, tensor: impl Borrow<TensorRef<'a>>) {
        let last_file = self.source.parts().len().saturating_sub(1);
        let slot = *self.by_name.entry(name.to_owned()).or_insert_with(|| {
            self.tensors.push(None);
            self.tensors.len() - 1
        });
        let file = self.tensors[slot].as_ref().map_or(last_file, |old| old.file);
        self.tensors[slot].insert(Pending::given(name, tensor.borrow().clone())).file = file;
        self.unreadable.remove(name);
    }

    /// Removes a tensor, or gives up a member that is [unreadable](Store::unreadable).
    pub fn remove(&mut self, name: &str) -> Result<()> {
        if !self.unreadable.remove(name) {
            let slot = self.slot(name)?;
            self.tensors[slot] = None;
            self.by_name.remove(name);
        }
        Ok(())
    }

    /// Gives a tensor a name that no other has.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let slot = self.slot(from)?;
        if self.by_name.get(to).is_some_and(|&other| other != slot) {
            let error =
                error!(InvalidInput, "the name {} is taken; remove that tensor first", Quoted(to));
            return Err(error.in_tensor(from).in_file(self.source.path()));
        }
        self.change(from, |tensor| {
            to.clone_into(&mut tensor.spec.name);
            Ok(())
        })?;
        self.by_name.remove(from);
        self.by_name.insert(to.to_owned(), slot);
        Ok(())
    }

    /// Renames many tensors at once, so that they may swap names. Ties stay, and a saved tree's
    /// keys change to match.
    pub fn rename_all(&mut self, renaming: &Renaming) -> Result<()> {
        let old: Vec<String> = self.specs().map(|spec| spec.name.clone()).collect();
        let (old, blame) =
            (old.iter().map(|name| &**name), |e: Error| e.in_file(self.source.path()));
        let new = renaming.apply(old.clone()).map_err(blame)?;
        if let Some(tree) = self.tree.as_mut().filter(|_| !renaming.is_empty()) {
            *tree = renamed(tree, old.zip(&new).map(|(old, new)| (old, &**new))).map_err(blame)?;
        }
        self.by_name.clear();
        let live =
            self.tensors.iter_mut().enumerate().filter_map(|(at, t)| Some((at, t.as_mut()?)));
        for ((slot, tensor), name) in live.zip(new) {
            tensor.spec.name = name.into_owned();
            self.by_name.insert(tensor.spec.name.clone(), slot);
        }
        Ok(())
    }

    /// Overwrites a slice with `values`, converted to the tensor's dtype. The slice has the shape
    /// of `values`, and its first element is at `corner`; axes that `corner` leaves out start at 0.
    pub fn overwrite(
        &mut self,
        name: &str,
        corner: &[usize],
        values: impl Borrow<TensorRef<'a>>,
    ) -> Result<()> {
        self.change(name, |tensor| tensor.overwrite(corner, values.borrow()))
    }

    /// Adds `rows`, converted to the tensor's dtype, to the end of its first axis.
    pub fn append(&mut self, name: &str, rows: impl Borrow<TensorRef<'a>>) -> Result<()> {
        self.change(name, |tensor| tensor.append(rows.borrow()))
    }

    /// Streams a tensor through `function` during the commit, and keeps what it leaves.
    ///
    /// `function` is given the number of a row of the first axis, and some whole rows from there
    /// on, converted to `T`. It sees each row once, in order. An error from it aborts the commit.
    pub fn map<T: Element>(
        &mut self,
        name: &str,
        function: impl FnMut(usize, &mut [T]) -> Result<()> + Send + 'a,
    ) -> Result<()> {
        self.change(name, |tensor| tensor.map(function))
    }

    /// Sets a key of the metadata. In a GGUF file a key keeps its type, and a new standard key gets
    /// the standard one, as [`gguf_value`](crate::ops::gguf_value) describes.
    pub fn set_metadata(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let value = match self.source.format() {
            Format::Gguf => gguf_value(key, value.into(), &self.metadata)?,
            _ => value.into(),
        };
        self.set_typed_metadata(key, value)
    }

    /// Sets a key of the metadata to a value of exactly this type.
    pub fn set_typed_metadata(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let is_computed = key == TOTAL_SIZE && self.source.inventory().index.is_some();
        if is_computed || key.starts_with(extras::PREFIX) {
            bail!(InvalidInput, "the metadata key {} is reserved", Quoted(key));
        }
        self.metadata.insert(key, value);
        Ok(())
    }

    /// Removes a key of the metadata.
    pub fn remove_metadata(&mut self, key: &str) -> Result<()> {
        let unknown = |metadata: &Metadata| {
            Error::unknown_name("metadata key", key, metadata.iter().map(|(key, _)| key))
        };
        self.metadata
            .remove(key)
            .map(drop)
            .ok_or_else(|| unknown(&self.metadata).in_file(self.source.path()))
    }

    /// Gives a checksum to each tensor of a safetensors file that lacks one, and returns how many
    /// do. The commit reads those through. Checksums that exist are never recomputed, since that
    /// would hide damage.
    pub fn add_checksums(&mut self) -> Result<usize> {
        let format = self.source.format();
        if format != Format::Safetensors {
            let error =
                error!(Unsupported, "checksums can be added only to safetensors, not {format}");
            return Err(error.in_file(self.source.path()));
        }
        (self.adds_checksums, self.options.needs_checksums) = (true, true);
        Ok(self
            .tensors
            .iter()
            .flatten()
            .filter(|tensor| tensor.old_crc32(&self.source).is_none())
            .count())
    }

    /// Makes a change to one of some tied tensors change them all. That is so anyway for a token
    /// embedding whose tie `config.json` declares. Only safetensors can keep a tie.
    pub fn set_keep_ties(&mut self, keep_ties: bool) {
        self.keeps_ties = keep_ties;
    }

    /// Like [`SaveOptions::no_clobber`], for [`commit_to`](Self::commit_to).
    pub fn set_no_clobber(&mut self, no_clobber: bool) {
        self.options.no_clobber = no_clobber;
    }

    /// Like [`SaveOptions::max_shard_size`], for [`commit_to`](Self::commit_to).
    pub fn set_max_shard_size(&mut self, bytes: u64) {
        self.options.max_shard_size = Some(bytes);
    }

    /// Copies no side files, and leaves `config.json` alone.
    pub fn set_weights_only(&mut self, weights_only: bool) {
        self.options.weights_only = weights_only;
    }

    /// Allows the file to be replaced although it has [unread](Store::unread) bytes, which are then
    /// lost.
    pub fn set_drop_unread(&mut self, drop_unread: bool) {
        self.options.drops_unread = drop_unread;
    }

    /// Reports the bytes that the commit writes.
    pub fn set_progress(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// Makes every change, and blocks until they are durable. With no changes it writes nothing.
    ///
    /// After an error the file is wholly old, unless the error [says](Error::is_committed) that it
    /// is wholly new.
    pub fn commit(mut self) -> Result<()> {
        let path = self.source.path().map(Path::to_owned);
        self.options.max_shard_size = None;
        let committed = self.prepare(true).and_then(|()| match self.in_place.take() {
            _ if !self.has_changes() => Ok(()),
            Some(file) => {
                let target = Target::replacing(&self.source)?;
                let folder = target.update_folder(&self.options, &mut Warn::Log)?;
                folder.finish(in_place::commit(self, &file))
            }
            None => replace::commit(self, None),
        });
        committed.map_err(|error| error.in_file(path.as_deref()))
    }

    /// Saves the result at `path`, as [`save`](crate::save) would, and leaves the original alone.
    ///
    /// The extension picks the format. A model in shards stays so if `path` is a folder or an
    /// index, and otherwise becomes one file. In a folder the weights keep their name, and if the
    /// edit was of a folder, its side files are copied there too.
    pub fn commit_to(mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.prepare(Format::for_path(path).is_none_or(|format| format == Format::Safetensors))
            .and_then(|()| replace::commit(self, Some(path)))
            .map_err(|error| blame(error, path))
    }

    fn new(options: &OpenOptions, path: &Path, in_place: bool) -> Result<Self> {
        options.check_allows_changes()?;
        let access = if in_place { Access::Update } else { Access::Read };
        let mut source = Opener::new(options, access, None).open(path.into())?;
        let in_place =
            in_place.then(|| InPlace::new(&mut source)).transpose().map_err(|e| e.in_file(path))?;
        let index = source.inventory().index.as_ref().map(|(origin, _)| origin.clone());
        // On FAT and many shares, Windows would refuse to replace files that we ourselves have open.
        if cfg!(windows) && in_place.is_none() {
            Arc::make_mut(&mut source.parts)
                .iter_mut()
                .for_each(|part| part.close(options.locking));
        }
        Ok(Self {
            _index: index.filter(|_| !cfg!(windows)).as_ref().and_then(OpenFile::reopen),
            in_place,
            opener: disk::process_id(),
            tensors: (0..source.len()).map(|index| Some(Pending::stored(&source, index))).collect(),
            by_name: source.names().map(str::to_owned).zip(0..).collect(),
            unreadable: source.unreadable().map(|(name, _)| name.to_owned()).collect(),
            metadata: source.metadata().clone(),
            tree: source.catalog().tree.clone(),
            adds_checksums: false,
            keeps_ties: false,
            progress: Progress::default(),
            options: SaveOptions { locking: options.locking, ..SaveOptions::new() },
            source,
        })
    }

    fn slot(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| {
            Error::unknown_name("tensor", name, self.specs().map(TensorSpec::name))
                .in_file(self.source.path())
        })
    }

    fn change(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Pending<'a>) -> Result<()>,
    ) -> Result<()> {
        let slot = self.slot(name)?;
        let tensor = self.tensors[slot].as_mut().expect("a name leads to a live slot");
        change(tensor).map_err(|error| error.in_tensor(name).in_file(self.source.path()))
    }

    /// Works out what follows from the changes.
    fn prepare(&mut self, holds_ties: bool) -> Result<()> {
        self.check_committable()?;
        self.settle_ties(
            holds_ties && !matches!(self.source.format(), Format::Gguf | Format::Npz),
        )?;
        self.options.config.vocabulary = self.resized_vocabulary();
        Ok(())
    }

    fn check_committable(&self) -> Result<()> {
        if self.opener != disk::process_id() {
            bail!(ReadOnly, "a forked child cannot commit its parent's edit");
        }
        match self.source.unreadable().find(|(name, _)| self.unreadable.contains(*name)) {
            Some((name, why)) => {
                let message = format!(
                    "it would be lost, so remove it first if you mean that: {}",
                    why.message()
                );
                Err(Error::new(why.kind(), message).in_tensor(name).in_file(self.source.path()))
            }
            None => Ok(()),
        }
    }

    /// The numbers of the source's files whose tensors would differ after a commit.
    fn touched_files(&self) -> BTreeSet<usize> {
        let catalog = self.source.catalog();
        let touched = self.tensors.iter().enumerate().filter_map(|(slot, tensor)| match tensor {
            None => (slot < catalog.len()).then(|| catalog.file(slot)),
            Some(tensor) => {
                let gains_checksum =
                    self.adds_checksums && tensor.old_crc32(&self.source).is_none();
                let is_same =
                    tensor.unchanged_entry().is_some() && tensor.spec.name == catalog.name(slot);
                (gains_checksum || !is_same).then_some(tensor.file)
            }
        });
        touched.collect()
    }

    fn has_changes(&self) -> bool {
        self.metadata != *self.source.metadata()
            || self.unreadable.len() != self.source.unreadable().len()
            || (self.options.drops_unread && self.source.unread().len() > 0)
            || !self.touched_files().is_empty()
    }

    /// Whether new bytes get checksums: they do in a file that has any.
    fn keeps_checksums(&self) -> bool {
        let catalog = self.source.catalog();
        self.adds_checksums
            || catalog.format != Format::Safetensors
            || (0..catalog.len()).any(|index| catalog.checksum(index).is_some())
    }
}

impl fmt::Debug for Edit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.inventory().describe("Edit", f)
    }
}
